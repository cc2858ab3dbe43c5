"""From an id as the user gives it to an execution."""

from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.settings import checked_name
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord


def execution(store: Store, exec_id: str) -> ExecutionRecord:
    """A unique prefix will do for a generated id. Not for a chosen one: "order-1" must never mean "order-17"."""
    if found := store.executions.get(checked_name(exec_id, "An execution's id")):
        return found
    matches = store.executions.with_prefix(exec_id, limit=5)
    if len(matches) > 1:
        listed = ", ".join(match.exec_id for match in matches)
        raise KitaruUsageError(f"Several execution ids start with {exec_id!r}: {listed}. Give more of the id.")
    if not matches:
        raise KitaruStateError(
            f"There is no execution {exec_id!r} in the store {store.database.location}. "
            "Check the id and the store with `kitaru-adk executions list`."
        )
    return matches[0]


def exactly(store: Store, exec_id: str) -> ExecutionRecord:
    """For an id that was an execution's. Once "17" is deleted, it must not come to mean "17c0ffee..."."""
    if found := store.executions.get(exec_id):
        return found
    raise KitaruStateError(f"Execution {exec_id} has been deleted from the store {store.database.location}.")

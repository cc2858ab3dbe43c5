"""An execution's children: how many there are in each state, and the few that most need a look."""

from dataclasses import dataclass
from typing import Final

from kitaru_adk.runtime import Execution, execution_view
from kitaru_adk.store import Store, children, search
from kitaru_adk.store.records import ExecutionRecord

_MOST_LISTED: Final = 10
_BY_URGENCY: Final = ("failed", "waiting", "running", "queued", "cancelled", "completed")


@dataclass(frozen=True)
class Children:
    counts: dict[str, int]
    """By status. As in the list of executions, a crashed child counts as failed."""
    listed: list[Execution]


def of(store: Store, parent: ExecutionRecord) -> Children | None:
    """None if it has no child."""
    found = children.count_by_status(store.database, parent.exec_id)
    if not found:
        return None
    if "running" in found:
        running = search.newest(store.database, search.Filter(parent=parent.exec_id, status="running"))
        alive = sum(map(store.executions.has_live_owner, running))
        found |= {"running": alive, "failed": found.get("failed", 0) + len(running) - alive}
    counts = {status: found[status] for status in _BY_URGENCY if found.get(status)}
    listed: list[ExecutionRecord] = []
    for status in counts:
        if room := _MOST_LISTED - len(listed):
            wanted = search.Filter(parent=parent.exec_id, status=status, crashed_is_failed=True)
            listed += search.newest(store.database, wanted, limit=room)
    return Children(counts, [execution_view(store, record) for record in listed])

"""Answering a wait, from any process."""

from typing import Any

from kitaru_adk import values
from kitaru_adk.errors import KitaruStateError, KitaruUsageError, KitaruWaitValidationError
from kitaru_adk.runtime.engine.mailbox import json_form, misfit
from kitaru_adk.runtime.engine.waits import read_question
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord, WaitRecord, WaitStatus
from kitaru_adk.values import Secret, View


def give_answer(
    store: Store,
    execution: ExecutionRecord,
    selector: str,
    value: Any,
    by: str | None,
    comment: str | None = None,
    *,
    passed_on_by: str | None = None,
    only_checks: bool = False,
) -> None:
    """The first answer wins. The same one again changes nothing, and a different one is an error.

    `passed_on_by` is another execution, which takes the answer where it is needed. `only_checks` writes nothing.
    """
    wait = _select(store, execution, selector)
    where = f"Wait {wait.name!r} ({wait.wait_id}) of execution {execution.exec_id}"
    question = read_question(store, wait, View.JSON)
    if question["command"]:
        raise KitaruStateError(f"{where} is answered elsewhere. Use `{question['command']}`.")
    values.fingerprint(value, f"The answer to wait {wait.name!r}", envelope=False, fallback=repr)  # its limits
    is_secret = bool(wait.secret) or mentions(value, question["secret_names"])
    if question["schema"] is not None:
        value = _validated(value, question["schema"], where, secret=is_secret)
    answer = {"value": Secret(value) if is_secret else value, "by": by, "comment": comment}
    values.fingerprint(value, f"The answer to wait {wait.name!r}", envelope=False)
    if passed_on_by is not None:
        answer["passed_on_by"] = passed_on_by
    settled = wait
    if not only_checks:
        settled = store.answer(execution.number, wait, values.pack(answer, store.sealer, envelope=True))
    if settled.status == WaitStatus.PENDING:
        return
    if settled.status == WaitStatus.EXPIRED:
        raise KitaruStateError(f"{where} has expired. Resume the execution to let it go on without an answer.")
    if settled.status == WaitStatus.WITHDRAWN:
        raise KitaruStateError(f"{where} is no longer asked: the execution is over, or its question has changed.")
    first = store.load(settled.answer)
    # A fingerprint leaves secrets out, so it would take any two credentials for the same.
    if values.fingerprint(first["value"]) != values.fingerprint(value) or (is_secret and first["value"] != value):
        raise KitaruStateError(
            f"{where} was already answered differently{' by ' + str(first['by']) if first['by'] else ''}. "
            "The first answer stands."
        )


def mentions(value: Any, names: list[str]) -> bool:
    """Whether a key at any depth is one of these names."""
    if isinstance(value, dict):
        return any(name in names or mentions(item, names) for name, item in value.items())
    return isinstance(value, list) and any(mentions(item, names) for item in value)


def _select(store: Store, execution: ExecutionRecord, selector: str) -> WaitRecord:
    waits = [wait for wait in store.executions.waits(execution.number) if not wait.timer]
    named = [wait for wait in waits if selector in (wait.wait_id, wait.name)]
    pending = [wait for wait in named if wait.status == WaitStatus.PENDING]
    if len(pending) > 1:
        raise KitaruUsageError(
            f"Execution {execution.exec_id} has {len(pending)} pending waits named {selector!r}. "
            f"Give the id of one: {', '.join(wait.wait_id for wait in pending)}."
        )
    if not named:
        others = ", ".join(f"{wait.name} ({wait.wait_id})" for wait in waits if wait.status == WaitStatus.PENDING)
        raise KitaruStateError(
            f"Execution {execution.exec_id} is {execution.status} and has no wait {selector!r}. "
            f"Its pending waits are: {others or 'none'}."
        )
    return (pending or named)[-1]


def _validated(value: Any, schema: dict[str, Any], where: str, *, secret: bool) -> Any:
    """The answer as JSON. The process that answers may not have the schema's type, so it checks its JSON Schema."""
    try:
        value = json_form(value)
    except ValueError as error:
        raise KitaruWaitValidationError(f"{where} cannot take this answer: {error}. Give a JSON value.") from None
    if cause := misfit(value, schema, may_quote=not secret):
        raise KitaruWaitValidationError(
            f"{where} cannot take this answer: {cause}. Nothing was recorded; give one that fits its schema."
        )
    return value

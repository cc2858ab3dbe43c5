"""The side of an execution's page: the call that is open, or else the flow's own inputs, result and answers."""

from typing import Any, Final

from kitaru_adk.dashboard import calls
from kitaru_adk.dashboard.timeline import Timeline
from kitaru_adk.governance.approvals import Approvals
from kitaru_adk.runtime import calls_run_again
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord, WaitRecord, WaitStatus
from kitaru_adk.values import View, hash_of

_MOST_LISTED: Final = 20
_MOST_IN_FULL: Final = 200


def version(execution: ExecutionRecord, timeline: Timeline, slot: str | None) -> str:
    """It changes when the panel would. A page that has this version need not load the panel's values again."""
    facts: list[Any] = [execution.status, execution.epoch, timeline.is_live, [wait.status for wait in timeline.waits]]
    if slot is None:
        return hash_of(repr([*facts, execution.metadata]))[:16]
    record = timeline.records[slot]
    progress = record.ended_at or len(timeline.records)  # an unfinished turn gains events
    return hash_of(repr([*facts, slot, record.attempts, progress]))[:16]


def of_call(
    store: Store, execution: ExecutionRecord, timeline: Timeline, record: CheckpointRecord, *, whole: bool
) -> dict[str, Any]:
    verdicts = timeline.verdicts.of(record)[-_MOST_LISTED:]
    asked = {verdict.approval_id for verdict in verdicts if verdict.approval_id}
    acting = [] if timeline.is_live else calls_run_again(store, execution, record.slot)
    later = [each for each in timeline.records.values() if each.position >= record.position]
    return {
        "call": timeline.calls.view(record),
        "child": _child(store, record),
        "verdicts": verdicts,
        "approvals": {approval_id: Approvals(store).get(approval_id) for approval_id in asked},
        "sections": calls.sections(store, execution, record, most=_MOST_IN_FULL if whole else _MOST_LISTED),
        "acting": [(each, timeline.preview(each)) for each in acting[:_MOST_IN_FULL]],
        "more_acting": len(acting[_MOST_IN_FULL:]),
        "starts_children": any(each.kind == "flow" for each in acting),
        "model_calls": sum(each.kind == "model" for each in later),
        "reading_calls": sum(each.kind not in ("model", "flow") and bool(each.read_only) for each in later),
    }


def _child(store: Store, record: CheckpointRecord) -> ExecutionRecord | None:
    """The execution that this call started, if it is in the store. The result of such a call is the id."""
    exec_id = store.load(record.result, View.JSON) if record.kind == "flow" and not record.read_only else None
    return store.executions.get(exec_id) if isinstance(exec_id, str) else None


def of_flow(store: Store, execution: ExecutionRecord, waits: list[WaitRecord]) -> dict[str, Any]:
    settled = [wait for wait in waits if wait.status != WaitStatus.PENDING and not wait.timer]
    return {
        "call": None,
        "sections": calls.of_flow(store, execution),
        "answers": [(wait, store.load(wait.answer, View.JSON) or {}) for wait in settled[-_MOST_LISTED:]],
        "earlier_answers": max(len(settled) - _MOST_LISTED, 0),
    }

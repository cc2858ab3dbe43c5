"""One turn in a flow: run or restore it, publish it to the real session, and report it."""

import asyncio
from typing import Any

from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.gates.gated_calls import ADMISSION_PREFIX
from kitaru_adk.adk.results import ADKCallRecord, ADKRunResult
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions import events
from kitaru_adk.adk.sessions.events import StoredEvent
from kitaru_adk.adk.sessions.registry import append_turn, recorded_events, restore_turn, snapshot_of
from kitaru_adk.adk.turn.call import Turn
from kitaru_adk.adk.turn.report import build_report
from kitaru_adk.runtime import ASYNC, Cancelled, perform
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus


async def run_turn(turn: Turn) -> ADKRunResult:
    scope = turn.scope
    turn.scope.pending.add(turn.lock)  # the attempt waits for the turn to be published, also if its reader has left
    try:
        async with turn.lock:
            await adk_state(scope).sessions.catch_up(turn.real)
            try:
                outcome = await perform(turn.scope, turn, ASYNC)
            except (Exception, Cancelled, asyncio.CancelledError):
                if scope.interruption is None or isinstance(scope.interruption, Cancelled):
                    await _publish(turn, None)
                raise
            stored, warnings = await _publish(turn, outcome)
    finally:
        turn.scope.pending.discard(turn.lock)
    shown = [item.event for item in stored if item.is_shown]
    if turn.transcript is None and turn.listener is not None:
        for event in shown:
            turn.listener(event)
    return build_report(
        shown,
        session_id=turn.real.id,
        pending=turn.real.pending,
        answered=turn.answered_ids,
        state_delta=_state_delta(stored),
        counts=outcome["usage"],
        cost_calculator=turn.turn_context.cost_calculator,
        calls=_calls(turn, outcome),
        warnings=outcome["warnings"] + warnings,
    )


async def _publish(turn: Turn, outcome: dict[str, Any] | None) -> tuple[list[StoredEvent], list[str]]:
    """The turn's events, and any warning. Without an outcome, the turn has failed."""
    scope, record, real = turn.scope, turn.record, turn.real
    if record is None or record.slot not in scope.history.checkpoints:
        return [], []
    if (start := turn.start or await snapshot_of(scope, record)) is None:
        return [], []
    if turn.transcript is None:
        stored = await recorded_events(scope, record, outcome)
        if real.lacks([item.event for item in stored]):
            await turn.hold_session()
        # What a flow itself appends to an in-memory session has new ids on each attempt, and is no stranger's.
        is_overtaken = (
            await restore_turn(real, record, start, stored, is_whole=outcome is not None) and real.is_persistent
        )
    else:
        stored = turn.transcript.events if outcome else events.settled(turn.transcript.events)
        if outcome is None:
            await scope.journal.commit(ASYNC)
        is_overtaken = await append_turn(real, start, stored, is_whole=outcome is not None)
    if not is_overtaken:
        return stored, []
    warning = f"Something else wrote to session {real.id!r} during {turn.label}, which was appended after it."
    turn.turn_context.warn(warning)
    return stored, [warning]


def _state_delta(stored: list[StoredEvent]) -> dict[str, Any]:
    """What cannot be stored is in JSON form, as it will be when the turn is restored."""
    return {
        key: json_form(value) if key in item.loose_keys else value
        for item in stored
        for key, value in item.event.actions.state_delta.items()
    }


def _calls(turn: Turn, outcome: dict[str, Any]) -> list[ADKCallRecord]:
    assert turn.record is not None
    scope = turn.scope
    records = sorted(scope.history.descendants(turn.record.slot), key=lambda record: record.position)
    listed = [record for record in records if record.kind in ("model", "tool") or record.is_denied]
    calls = [_call(record, scope.has_run(record.slot)) for record in listed]
    return calls + [ADKCallRecord(**call) for call in outcome["untracked"]]


def _call(record: CheckpointRecord, has_run: bool) -> ADKCallRecord:
    status: Any = "untracked" if record.status == CheckpointStatus.UNTRACKED else "failed"
    reason = record.reason
    kind: Any = record.kind
    name = record.name
    if record.is_denied:
        status = "denied"
        reason = "a person said no in the source of this replay" if record.reused else reason
        if kind == "function":  # a hand-off, of which only the admission is recorded
            kind, name = "tool", name.removeprefix(ADMISSION_PREFIX)
    elif record.status == CheckpointStatus.COMPLETED:
        status = "executed" if has_run else "reused"
        reason = reason if has_run or record.reused else "finished in an earlier attempt"
    duration = None if record.ended_at is None else (record.ended_at - record.started_at) * 1000
    return ADKCallRecord(kind=kind, name=name, status=status, reason=reason, duration_ms=duration)

"""One turn in a flow: run or restore it, publish it to the real session, and report it."""

import asyncio
from typing import Any

from kitaru_adk.adk.results import ADKCallRecord, ADKRunResult
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions import artifacts, events, fork
from kitaru_adk.adk.sessions.artifacts import TurnArtifacts
from kitaru_adk.adk.sessions.events import StoredEvent
from kitaru_adk.adk.sessions.fork import Place, ReplayedSession
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.adk.turn.call import Turn
from kitaru_adk.adk.turn.report import as_dict, build_report
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.engine.resolve import perform
from kitaru_adk.runtime.interruptions import Cancelled
from kitaru_adk.runtime.sync_async import ASYNC
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus


class Sessions:
    """The real sessions that one attempt has used."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._known: dict[tuple[int, str, str, str], SessionPublisher] = {}
        self._last_used: dict[Place, SessionPublisher] = {}
        self._skipped: list[tuple[CheckpointRecord, SessionSnapshot]] = []
        self._skipped_count = 0

    def find(self, runner: Any, user: str, session_id: str) -> SessionPublisher:
        attempt, kind = self._attempt, SessionPublisher if self._attempt.source is None else ReplayedSession
        session_id = session_id.strip().removesuffix(fork.fork_suffix(attempt))
        key = (id(runner.session_service), runner.app_name, user, session_id)
        if key not in self._known:
            self._known[key] = kind(attempt, runner.session_service, runner.artifact_service, *key[1:])
        real = self._known[key]
        real.artifact_service = runner.artifact_service or real.artifact_service  # runners may share only sessions
        return real

    async def catch_up(self, real: SessionPublisher) -> None:
        """Restore this session's turns that lie inside a checkpoint that was reused whole."""
        attempt = self._attempt
        await real.prepare()
        if real.is_persistent:  # a flow may make a new runner and service for each turn
            previous, self._last_used[real.place] = self._last_used.get(real.place, real), real
            if previous is not real:
                real.follow(previous)
        skipped, self._skipped_count = attempt.skipped[self._skipped_count :], len(attempt.skipped)
        for record in skipped:
            if record.kind == "turn" and (start := await _start_of(attempt, record)):
                self._skipped.append((record, start))
        for record, start in [
            (r, start) for r, start in self._skipped if (start.app, start.user, start.session_id) == real.place
        ]:
            self._skipped.remove((record, start))
            outcome = await attempt.load(ASYNC, record.result)
            stored = await _recorded_events(attempt, record, outcome)
            await _restore(real, record, start, stored, is_whole=outcome is not None)
            real.pending.after((), [as_dict(item.event) for item in stored])


async def run_turn(turn: Turn) -> ADKRunResult:
    attempt = turn.scope.attempt
    turn.scope.pending.add(turn.lock)  # the attempt waits for the turn to be published, also if its reader has left
    try:
        async with turn.lock:
            await attempt.companion(Sessions).catch_up(turn.real)
            try:
                outcome = await perform(turn.scope, turn, ASYNC)
            except (Exception, Cancelled, asyncio.CancelledError):
                if attempt.interruption is None or isinstance(attempt.interruption, Cancelled):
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
    attempt, record, real = turn.scope.attempt, turn.record, turn.real
    if record is None or record.slot not in attempt.history.checkpoints:
        return [], []
    if (start := turn.start or await _start_of(attempt, record)) is None:
        return [], []
    if turn.transcript is None:
        stored = await _recorded_events(attempt, record, outcome)
        if real.lacks([item.event for item in stored]):
            await turn.hold_session()
        # What a flow itself appends to an in-memory session has new ids on each attempt, and is no stranger's.
        is_overtaken = await _restore(real, record, start, stored, is_whole=outcome is not None) and real.is_persistent
    else:
        stored = turn.transcript.events if outcome else events.settled(turn.transcript.events)
        if outcome is None:
            await attempt.commit(ASYNC)
        is_overtaken = await _append(real, start, stored, is_whole=outcome is not None)
    if not is_overtaken:
        return stored, []
    warning = f"Something else wrote to session {real.id!r} during {turn.label}, which was appended after it."
    turn.turn_context.warn(warning)
    return stored, [warning]


async def _append(real: SessionPublisher, start: SessionSnapshot, stored: list[StoredEvent], *, is_whole: bool) -> bool:
    await real.attempt.flush(ASYNC)  # or a power cut could leave events in the session that no record explains
    return await real.publish(start, [item.event for item in stored], is_whole=is_whole)


async def _restore(
    real: SessionPublisher,
    record: CheckpointRecord,
    start: SessionSnapshot,
    stored: list[StoredEvent],
    *,
    is_whole: bool,
) -> bool:
    attempt = real.attempt
    real.known_agents.update(start.agents)
    is_overtaken = await _append(real, start, stored, is_whole=is_whole)
    saves = await attempt.ask_store(ASYNC, artifacts.read, attempt.store, attempt.history.entries.get(record.slot, ()))
    if saves and real.artifact_service is not None:
        service = TurnArtifacts(real.artifact_service, real, record.slot, saves)
        for saved in saves:
            await service.put(saved.filename, saved.part, saved.metadata)
    return is_overtaken


async def _start_of(attempt: Attempt, record: CheckpointRecord) -> SessionSnapshot | None:
    return await attempt.ask_store(
        ASYNC, SessionSnapshot.read, attempt.store, attempt.history.entries.get(record.slot, ())
    )


async def _recorded_events(attempt: Attempt, record: CheckpointRecord, outcome: Any) -> list[StoredEvent]:
    entries = attempt.history.entries.get(record.slot, ())
    stored = await attempt.ask_store(ASYNC, events.read, attempt.store, entries)
    if outcome is None:
        return events.settled(stored)
    by_id = {item.event.id: item for item in stored}
    return [by_id[event_id] for event_id in outcome["events"]]


def _state_delta(stored: list[StoredEvent]) -> dict[str, Any]:
    """What cannot be stored is in JSON form, as it will be when the turn is restored."""
    return {
        key: json_form(value) if key in item.loose_keys else value
        for item in stored
        for key, value in item.event.actions.state_delta.items()
    }


def _calls(turn: Turn, outcome: dict[str, Any]) -> list[ADKCallRecord]:
    assert turn.record is not None
    attempt = turn.scope.attempt
    records = sorted(attempt.history.descendants(turn.record.slot), key=lambda record: record.position)
    calls = [_call(record, record.slot in attempt.ran) for record in records if record.kind in ("model", "tool")]
    return calls + [ADKCallRecord(**call) for call in outcome["untracked"]]


def _call(record: CheckpointRecord, has_run: bool) -> ADKCallRecord:
    status: Any = "untracked" if record.status == CheckpointStatus.UNTRACKED else "failed"
    reason = record.reason
    if record.status == CheckpointStatus.COMPLETED:
        status = "executed" if has_run else "reused"
        reason = reason if has_run or record.reused else "finished in an earlier attempt"
    duration = None if record.ended_at is None else (record.ended_at - record.started_at) * 1000
    kind: Any = record.kind
    return ADKCallRecord(kind=kind, name=record.name, status=status, reason=reason, duration_ms=duration)

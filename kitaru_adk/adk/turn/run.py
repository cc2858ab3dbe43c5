"""One turn in a flow: run or restore it, publish it to the real session, and report it."""

import asyncio
import functools
import operator
from typing import Any

from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.gates.gated_calls import ADMISSION_PREFIX
from kitaru_adk.adk.results import ADKCallRecord, ADKRunResult
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions import artifacts, events
from kitaru_adk.adk.sessions.artifacts import TurnArtifacts
from kitaru_adk.adk.sessions.events import StoredEvent
from kitaru_adk.adk.sessions.lock import TurnLocks
from kitaru_adk.adk.sessions.publication import publication_of
from kitaru_adk.adk.sessions.registry import snapshot_of
from kitaru_adk.adk.sessions.rescue import hold_session
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.adk.turn.call import Turn
from kitaru_adk.adk.turn.report import build_report
from kitaru_adk.runtime import ASYNC, Cancelled, Delivery, resolve
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus


async def run_turn(turn: Turn) -> ADKRunResult:
    """The turn's result, once its session holds it."""
    scope = turn.scope
    # The attempt waits for the turn to be published, also if its reader has left.
    async with Delivery(scope, turn, ASYNC) as delivery:
        await _restore_skipped(turn)
        async with turn.locks:
            try:
                outcome = await resolve(scope, turn, ASYNC, delivery)
            except (Exception, Cancelled, asyncio.CancelledError):
                if scope.interruption is None or isinstance(scope.interruption, Cancelled):
                    _tell_again(turn, await _publish(turn, None))
                raise
            stored = await _publish(turn, outcome)
    _tell_again(turn, stored)
    elsewhere = outcome.get("done_elsewhere", [])  # the events of a turn that gave the same answers first
    if turn.listener is not None:
        for event in elsewhere:
            turn.listener(event)
    return build_report(
        [item.event for item in stored if item.is_shown] + elsewhere,
        session_id=turn.publisher.id,
        pending=turn.publisher.pending,
        answered=turn.answered_ids,
        state_delta=_state_delta(stored),
        counts=outcome["usage"],
        cost_calculator=turn.turn_context.cost_calculator,
        calls=_calls(turn, outcome),
        warnings=dict.fromkeys([*outcome["warnings"], *turn.turn_context.warnings]),
    )


def _tell_again(turn: Turn, stored: list[StoredEvent]) -> None:
    """A stream's reader gets the events of a turn that did not run, also before the error of one that failed."""
    if turn.transcript is None and turn.listener is not None:
        for item in stored:
            if item.is_shown:
                turn.listener(item.event)


async def _publish(turn: Turn, outcome: dict[str, Any] | None) -> list[StoredEvent]:
    """Publish what the session still lacks, and return the turn's events. Without an outcome, the turn has failed."""
    scope, record = turn.scope, turn.record
    if record is None or record.slot not in scope.history.checkpoints:
        return []
    if (start := turn.start or await snapshot_of(scope, record)) is None:
        return []
    if turn.transcript is None or turn.publication is None:
        return await _restore(turn, turn.locks, record, start, outcome)
    if outcome is None:
        await scope.journal.commit(ASYNC)
    await turn.publication.finish([item.event for item in turn.transcript.events], is_whole=outcome is not None)
    turn.locks.is_finished = outcome is not None
    return turn.transcript.events


async def _restore_skipped(turn: Turn) -> None:
    """Restore this session's turns that lie inside a checkpoint that was reused whole."""
    scope, publisher = turn.scope, turn.publisher
    for record, start in await adk_state(scope).sessions.take_skipped(publisher.place):
        async with TurnLocks(scope) as locks:
            stored = await _restore(turn, locks, record, start, await scope.journal.load(ASYNC, record.result))
        publisher.pending.after((), [json_form(item.event) for item in stored])


async def _restore(
    turn: Turn, locks: TurnLocks, record: CheckpointRecord, start: SessionSnapshot, outcome: dict[str, Any] | None
) -> list[StoredEvent]:
    """Bring a recorded turn back into this turn's session and artifact service, as far as they lack it."""
    journal, publisher = turn.scope.journal, turn.publisher
    entries = journal.entries(record.slot)
    stored = await journal.ask_store(ASYNC, events.read, journal.store, entries)
    if outcome is not None:
        by_id = {item.event.id: item for item in stored}
        stored = [by_id[event_id] for event_id in outcome["events"]]
    made = [item.event for item in stored]
    new_publication = functools.partial(publication_of, publisher, start, record.slot, locks, turn.turn_context.warn)

    async def will_write() -> bool:
        return await (await new_publication()).lacks(made)

    if publisher.lacks(made):
        await hold_session(publisher, locks, record.slot, is_new=False, will_write=will_write)
    publisher.known_agents.update(start.agents)
    publication = await new_publication()
    await publication.finish(made, is_whole=outcome is not None)
    saves = await journal.ask_store(ASYNC, artifacts.read, journal.store, entries)
    if saves and (service := turn.services.artifacts) is not None:
        files = TurnArtifacts(service, publisher, start, record.slot, saves)
        for saved in saves:
            await files.put(saved.filename, saved.part, saved.metadata)
    locks.is_finished = outcome is not None
    return stored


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
    records = sorted(scope.history.descendants(turn.record.slot), key=operator.attrgetter("position"))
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

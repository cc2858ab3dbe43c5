"""Putting into the session what an earlier turn finished, and did not live to publish.

The next turn on the session does this before it starts, so that its model knows of the charge that was just made.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions
from google.adk.sessions.state import State
from google.genai import types

from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions import events, newer_state, settling
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.sessions.lock import TurnLocks
from kitaru_adk.adk.sessions.newer_state import InformedWrite, NewerState
from kitaru_adk.adk.sessions.publication import Publication
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.errors import KitaruBackendError, KitaruError
from kitaru_adk.runtime import ASYNC
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus
from kitaru_adk.store.turn_queue import QueuedTurn

logger = logging.getLogger("kitaru_adk")

_UNFINISHED: Final = {"error": "This call was interrupted. It may or may not have taken effect."}
_RESULT_WITHHELD: Final = {"status": "This call has finished. Its result is not available yet."}


@dataclass(frozen=True)
class _FinishedCall:
    record: CheckpointRecord
    result: Any
    effects: dict[str, Any]


@dataclass(frozen=True)
class _Remains:
    start: SessionSnapshot
    events: list[Event]
    calls: list[_FinishedCall]
    informed: list[InformedWrite]
    is_whole: bool


async def hold_session(publisher: SessionPublisher, locks: TurnLocks, slot: str, *, is_new: bool) -> None:
    """Wait until the turn in this slot has the session, with all in it that earlier turns have finished."""
    for left in await publisher.hold(locks, slot):
        is_own_execution = left.execution == publisher.scope.journal.lease.number
        if is_own_execution and left.slot != slot and not is_new:
            continue  # this attempt has yet to come back to it
        if not (is_own_execution and left.slot == slot):
            await _rescue(publisher, left, locks)
        await locks.forget(publisher.queue, left)


async def _rescue(publisher: SessionPublisher, turn: QueuedTurn, locks: TurnLocks) -> None:
    """Publish the recorded events of a turn that left the queue unfinished, and answer its finished calls."""
    journal = publisher.scope.journal
    remains = await journal.ask_store(ASYNC, _read, journal.store, turn)
    if remains is None:
        return
    await publisher.refresh()
    held = await publisher.held_events()
    if not publisher.exists or not _is_still_part(remains, held):
        return
    made = remains.events if remains.is_whole else [*remains.events, *_missing_events(remains, held)]
    newer = NewerState(remains.informed, lambda write: None)
    publication = Publication(publisher, remains.start, turn.slot, locks, newer, logger.info)
    await publication.finish(made, is_whole=remains.is_whole)


def _read(store: Store, turn: QueuedTurn) -> _Remains | None:
    records = store.executions.checkpoints(turn.execution)
    entries = [entry for entry in store.executions.entries(turn.execution) if entry.slot == turn.slot]
    own = next((record for record in records if record.slot == turn.slot), None)
    inside = [record for record in records if record.parent == turn.slot]
    try:
        if own is None or (start := SessionSnapshot.read(store, entries)) is None:
            return None
        made = [stored.event for stored in events.read(store, entries)]
        informed = newer_state.read(store, entries)
        if own.status == CheckpointStatus.COMPLETED:
            by_id = {event.id: event for event in made}
            return _Remains(start, [by_id[name] for name in store.load(own.result)["events"]], [], informed, True)
        calls = [
            _FinishedCall(record, store.load(record.result), store.load(record.effects) or {})
            for record in inside
            if record.kind == "tool" and record.status == CheckpointStatus.COMPLETED
        ]
    except KitaruBackendError:
        raise
    except KitaruError as error:  # such as a class that this program lacks; it must not close the session for good
        logger.warning("An unfinished turn could not be read, so it reaches its session only if it goes on: %s", error)
        return None
    # Without calls of its own it runs again as a whole, and would then make other events.
    return _Remains(start, made, calls, informed, False) if inside else None


def _is_still_part(remains: _Remains, held: dict[str, Event]) -> bool:
    """False if the session was since rewound or made anew, or is another service's under the same ids."""
    start, made = remains.start, remains.events
    if not made or (start.last_id is not None and start.last_id not in held):
        return False
    later = start.later_among(held.values())
    if any(event.actions.rewind_before_invocation_id for event in later):
        return False
    return remains.is_whole or any(settling.is_copy(event, made[0]) for event in later)


def _missing_events(remains: _Remains, held: dict[str, Event]) -> Iterator[Event]:
    """The events that ADK was about to make of the finished calls."""
    answered = {response.id for event in remains.events for response in event.get_function_responses()}
    finished: dict[str | None, _FinishedCall] = {
        call.record.task: call for call in remains.calls if "requests" not in call.effects
    }
    own = {event.id: event for event in remains.events}
    for asking in (held | own).values():  # a call that a person has approved was asked for in an earlier turn
        calls = asking.get_function_calls()
        done = {call.id: finished.pop(call.id) for call in calls if call.id in finished}
        # Its unfinished siblings need an answer too, or the event that asks for them all would stay held back.
        waiting = [call for call in calls if call.id not in answered and (call.id in done or asking.id in own)]
        if done and waiting:
            results = {call_id: _response(remains.start, call.result) for call_id, call in done.items()}
            responses = [
                types.FunctionResponse(id=call.id, name=call.name, response=results.get(call.id, _UNFINISHED))
                for call in waiting
            ]
            content = types.Content(role="user", parts=[types.Part(function_response=each) for each in responses])
            yield _event_after(asking, content, [done[call.id] for call in waiting if call.id in done])
    for task, call in finished.items():  # a workflow's node, which no event asks for
        lane = [event for event in remains.events if str(Lane.of_event(event)) == task]
        is_node = task == call.record.branch and "state" in call.effects
        if is_node and all(event.timestamp < call.record.started_at for event in lane):
            yield _event_after(remains.events[-1], None, [call])


def _response(start: SessionSnapshot, result: Any) -> dict[str, Any]:
    if start.edits_results:  # the record holds the result as it was before a callback redacted it
        return _RESULT_WITHHELD
    response: dict[str, Any] = json_form(result if isinstance(result, dict) else {"result": result})
    return response


def _event_after(earlier: Event, content: types.Content | None, calls: list[_FinishedCall]) -> Event:
    written = {key: value for call in calls for key, value in call.effects.get("state", {}).items()}
    actions = EventActions(
        state_delta={key: value for key, value in written.items() if not key.startswith(State.TEMP_PREFIX)},
        artifact_delta={
            saved["filename"]: saved["version"] for call in calls for saved in call.effects.get("artifacts", ())
        },
    )
    place = {name: getattr(earlier, name) for name in ("invocation_id", "author", "branch", "isolation_scope")}
    event_id = settling.RESCUED_PREFIX + Event.new_id()
    return Event(**place, id=event_id, node_info=earlier.node_info, content=content, actions=actions)

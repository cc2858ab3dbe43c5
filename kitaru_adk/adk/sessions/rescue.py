"""Putting into the session what an earlier turn finished, and did not live to publish.

The next turn on the session does this before it starts, so that its model knows of the charge that was just made.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from google.adk.events.event import Event

from kitaru_adk.adk.sessions import events, newer_state, settling
from kitaru_adk.adk.sessions.lock import TurnLocks
from kitaru_adk.adk.sessions.missing_events import FinishedCall, finished_calls, missing_events
from kitaru_adk.adk.sessions.newer_state import InformedWrite, NewerState
from kitaru_adk.adk.sessions.publication import Publication
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.errors import KitaruBackendError, KitaruError
from kitaru_adk.runtime import ASYNC
from kitaru_adk.store import Store
from kitaru_adk.store.coordination.turn_queue import QueuedTurn
from kitaru_adk.store.records import CheckpointStatus

logger = logging.getLogger("kitaru_adk")


@dataclass(frozen=True)
class _Remains:
    start: SessionSnapshot
    events: list[Event]
    calls: list[FinishedCall]
    informed: list[InformedWrite]
    is_whole: bool


async def hold_session(
    publisher: SessionPublisher,
    locks: TurnLocks,
    slot: str,
    *,
    is_new: bool,
    will_write: Callable[[], Awaitable[bool]] | None = None,
) -> None:
    """Wait until the turn in this slot has the session, with all in it that earlier turns have finished.

    A restored turn says if it `will_write`. If not, it leaves alone a crashed turn, which may yet go on.
    """
    for left in await publisher.hold(locks, slot):
        is_own_execution = left.execution == publisher.scope.journal.lease.number
        if is_own_execution and left.slot != slot and not is_new:
            continue  # this attempt has yet to come back to it
        if not (is_own_execution and left.slot == slot):
            if will_write is not None and not await will_write():
                continue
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
    made = [*remains.events, *missing_events(remains.start, remains.events, remains.calls, held)]
    newer = NewerState(remains.informed, lambda write: None)
    publication = Publication(publisher, remains.start, turn.slot, locks, newer, logger.info)
    await publication.finish(made, is_whole=remains.is_whole)


def _read(store: Store, turn: QueuedTurn) -> _Remains | None:
    records = store.executions.checkpoints(turn.execution)
    all_entries = store.executions.entries(turn.execution)
    entries = [entry for entry in all_entries if entry.slot == turn.slot]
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
        with_events = {entry.slot for entry in all_entries if entry.kind == events.EVENT}
        calls = finished_calls(store, records, turn.slot, with_events)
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

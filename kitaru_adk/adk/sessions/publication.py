"""One turn's events on their way into the real session."""

import asyncio
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Final, TypeAlias

from google.adk.errors import StaleSessionError
from google.adk.events.event import Event

from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.adk.sessions import newer_state, settling
from kitaru_adk.adk.sessions.lock import TurnLocks
from kitaru_adk.adk.sessions.newer_state import NewerState
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.adk.sessions.state import is_shared
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime import ASYNC, with_retries

_RETRIES: Final = 3
_RACES: Final = 5
"""How often in a row someone else may get an append in first, before that counts as an error."""
_TICK_SECONDS: Final = 1e-5  # SQL services keep microseconds, and order events by them

_Choice: TypeAlias = Callable[[list[Event]], list[Event]]
_Read: TypeAlias = Callable[[], Awaitable[None]]


class Publication:
    """Owns which of a turn's events the session still lacks, and appends each of them once.

    An event goes out only after its record is on disk, and a function call only with its answer. No write replaces a
    newer one. While no one else writes to the session an event costs one append, or one look at the session's last
    event if it asks for tools and so is held back.
    """

    def __init__(
        self,
        publisher: SessionPublisher,
        start: SessionSnapshot,
        slot: str,
        locks: TurnLocks,
        newer: NewerState,
        warn: Callable[[str], None],
        earlier: Iterable[Event] = (),
    ) -> None:
        """`earlier` events are those that the turn is expected to make again."""
        self.publisher = publisher
        self.start = start
        self.slot = slot
        self.locks = locks
        self.newer = newer
        self.events: list[Event] = []
        self._warn = warn
        self._earlier = {event.id: event for event in earlier}
        self._positions: dict[str, int] = {}
        self._lacking: list[Event] = []
        self._published: set[str] = set()
        self._furthest = 0
        """The highest position of a published event."""
        self._written_at: dict[str, int] = {}
        """By state key, the position of the last published event that writes it."""
        self._appending = asyncio.Lock()
        # What follows is as of the last time that the session was read.
        self._seen: dict[str, Event] | None = None
        self._target = publisher.id
        self._later: list[Event] = []
        """The session's events that are not in the history that the turn started from."""
        self._own_ids: dict[str, str] = {}
        """For each of those that is one of the turn's, its id in the turn. A service may have given it another."""
        self._lost_history: list[Event] = []
        self._not_before = 0.0

    async def add(self, event: Event, *, at_once: bool) -> None:
        """The running turn has appended an event."""
        self._note(event)
        if at_once:
            starts_tools = event.id not in self._published and bool(event.get_function_calls())
            await self._publish(settling.settled_so_far, self._catch_up if starts_tools else None)

    async def finish(self, made: Sequence[Event], *, is_whole: bool) -> None:
        """The turn has ended with these events. Unless it is whole, those with an open call stay out."""
        publisher = self.publisher
        self.events, self._lacking, self._positions = [], [], {}
        for event in made:
            self._note(event)
        publisher.note_turn(self)
        if publisher.lacks(self._lacking):
            await self._publish(list if is_whole else settling.settled, self._refresh)
        if await publisher.leaves_after(self, is_whole=is_whole):
            await self._publish(list)

    async def lacks(self, made: Sequence[Event]) -> bool:
        """Whether the session is without one of these events, under any id."""
        for event in made:
            self._note(event)
        await self.look()
        return bool(self._lacking)

    async def before_change(self) -> None:
        """The turn is about to save or delete an artifact of its session."""
        await self.look()
        await self.publisher.choose_target(self, writes=True)

    def holds_others(self, *, expects_more: bool = False) -> bool:
        """Whether the session has gone on with events that this turn has not made, or is not about to."""
        is_on_course = expects_more and all(event.id in self._earlier for event in self._lacking)
        made = self._positions.keys() | (self._earlier.keys() if is_on_course else set())
        return any(self._own_ids.get(event.id) not in made for event in self._later)

    def others(self) -> list[Event]:
        """The events that others have appended since the turn began."""
        return [event for event in self._later if event.id not in self._own_ids]

    def by_stored_id(self) -> dict[str, Event]:
        """The turn's events, by their own ids and by those under which the session holds them."""
        made = {event.id: event for event in self.events}
        return made | {real: made[own] for real, own in self._own_ids.items() if own in made}

    async def look(self) -> None:
        """Compare the turn with the session, if that was read anew or is known to have changed."""
        publisher = self.publisher
        held = await publisher.held_events()
        if held is self._seen:
            return
        if self._target != publisher.id or not held:
            self._published.clear()
            self._written_at.clear()
        self._seen, self._target = held, publisher.id
        self._later, self._lost_history, began_at = await self._split(held)
        own = self._earlier | {event.id: event for event in self.events}
        self._own_ids = {event.id: event.id for event in self._later if event.id in own}
        for event in own.values() if self._later else ():
            self._find_copy(event)
        others = self.others()
        is_older = any(event.timestamp < began_at for event in itertools.islice(own.values(), 1))
        self._not_before = max([began_at, *(event.timestamp for event in self._later if others or is_older)])
        if others:
            self._lost_history = []
        self.newer.may_be_shown = publisher.shows_newer_state(has_others=bool(others))
        self.newer.update(self._moved_state())
        made, self.events, self._lacking = self.events, [], []
        for event in made:
            self._note(event)

    def _note(self, event: Event) -> None:
        self._positions[event.id] = len(self.events)
        self.events.append(event)
        if event.id in self._published or event.id in (self._seen or ()) or (self._later and self._find_copy(event)):
            self._note_published(event)
            self._own_ids.setdefault(event.id, event.id)
        else:
            self._lacking.append(event)

    def _note_published(self, event: Event) -> None:
        self._published.add(event.id)
        self._furthest = max(self._furthest, self._positions[event.id])
        for key in event.actions.state_delta:
            self._written_at[key] = max(self._positions[event.id], self._written_at.get(key, 0))

    async def _split(self, held: dict[str, Event]) -> tuple[list[Event], list[Event], float]:
        """The events after the turn's start, the history that the session lacks, and when that history ends."""
        start = self.start
        later = start.later_among(held.values())
        if len(held) - len(later) in (start.length, start.length - start.unread):
            return later, [], held[start.last_id].timestamp if start.last_id else 0.0
        history = await self.publisher.history(start)
        known = {event.id for event in history}
        later = [event for event in held.values() if event.id not in known]
        ended_at = max((held.get(event.id, event).timestamp for event in history), default=0.0)
        # What the turn did not read may have been deleted before it began.
        return later, [event for event in history[start.unread :] if event.id not in held], ended_at

    def _find_copy(self, event: Event) -> bool:
        """Whether the session holds this event under another id: the service's own, or that of a rescue."""
        if event.id in self._own_ids.values():
            return True
        for real in self._later:
            is_free = real.id not in self._own_ids and real.id not in self.publisher.source_ids
            if is_free and settling.is_copy(real, event):
                self._own_ids[real.id] = event.id
                return True
        return False

    def _moved_state(self) -> dict[str, Any]:
        """The values that someone else has written since the turn began."""
        publisher, start = self.publisher, self.start
        expected, by_others = dict(start.state), set[str]()
        for event in self._later:
            if event.id in self._own_ids:
                expected.update(event.actions.state_delta)
                by_others.difference_update(event.actions.state_delta)
            else:
                by_others.update(event.actions.state_delta)
        if self._is_made_anew():
            by_others.clear()
        return {
            key: value
            for key, value in publisher.state.items()
            if (publisher.publishes_shared_state if is_shared(key) else key in by_others)
            and key not in start.loose_keys
            and (key not in expected or keyed_form(value) != keyed_form(expected[key]))
        }

    def _is_made_anew(self) -> bool:
        """Whether the flow has rebuilt a lost session. What it appends itself then has new ids."""
        last_id = self.start.last_id
        return not self.publisher.is_persistent and last_id is not None and last_id not in (self._seen or ())

    async def _refresh(self) -> None:
        self._seen = None
        await self.publisher.refresh()

    async def _catch_up(self) -> None:
        """Where plain ADK would append a call, and so learn that its tool is about to act on stale state."""
        publisher = self.publisher
        if publisher.is_persistent and publisher.scope.source_history is None:
            await publisher.catch_up()
            await publisher.ensure_exists(self.start)

    async def _publish(self, choose: _Choice, read: _Read | None = None) -> None:
        publisher = self.publisher
        try:
            async with self._appending:
                await with_retries(functools.partial(self._publish_once, choose, read), _RETRIES, ASYNC)
        except Exception as cause:
            # A handler in the flow would take it for the turn's failure, and lose or repeat what the turn has done.
            error = KitaruStateError(
                f"Execution {publisher.scope.exec_id} could not append its turn to session {publisher.id!r} of user "
                f"{publisher.user!r}: its {publisher.service_name} raised {type(cause).__name__}: {cause}. "
                "What the turn has done is recorded. Retry the execution to go on."
            )
            error.__cause__ = cause
            raise publisher.scope.refuse(error) from None

    async def _publish_once(self, choose: _Choice, read: _Read | None) -> None:
        publisher = self.publisher
        if read is not None:
            await read()
        for tries_left in reversed(range(_RACES)):
            await self.look()
            if not self._lacking:
                return
            seen, ready = self._seen, choose(self._lacking)
            await publisher.choose_target(self, writes=bool(ready))
            if not (ready := ready if self._seen is seen else choose(self._lacking)):
                return
            # What a parallel branch adds from here on is not yet on disk.
            seen, recorded = self._seen, len(self.events)
            await publisher.prepare_to_append(self.start)
            await self.look()
            if self._seen is not seen:
                ready = choose([event for event in self._lacking if self._positions[event.id] < recorded])
            try:
                await self._append(ready)
                return
            except StaleSessionError:
                if not tries_left:
                    raise

    async def _append(self, ready: list[Event]) -> None:
        publisher = self.publisher
        if not ready:
            return
        is_late = self._positions[ready[0].id] < self._furthest
        withheld: list[str] = []
        history = [publisher.as_published(event, self._delta_of_history(event)) for event in self._lost_history]
        own = [publisher.as_published(event, self._allowed_delta(event, withheld)) for event in ready]
        if history:
            latest = max((event.timestamp for event in (self._seen or {}).values()), default=0.0)
            self._not_before = max(self._not_before, _stamp_after(latest, history))
        self._not_before = _stamp_after(self._not_before, own)
        await publisher.append(history + own)
        self._lost_history = []
        for event in ready:
            self._note_published(event)
            if event.actions.state_delta:
                self.newer.note_published(event.actions.state_delta)
        self._lacking = [event for event in self._lacking if event.id not in self._published]
        has_others = bool(self._later and self.others())
        if has_others and not self._is_made_anew():
            self._warn(
                f"Something else wrote to session {publisher.id!r} during this turn, as when a message comes before a "
                "crashed or waiting turn goes on. The turn's remaining events follow what was written."
            )
        if is_late and not has_others:
            publisher.put_in_order(self._positions)
        for key in withheld:
            self._warn(f"The turn's write to state key {key!r} was withheld: someone has changed the key since.")

    def _delta_of_history(self, event: Event) -> dict[str, Any]:
        """Its `user:` and `app:` writes go along only to keys that still hold what the turn found."""
        state, start = self.publisher.state, self.start.state
        return {
            key: value
            for key, value in event.actions.state_delta.items()
            if not is_shared(key)
            or (self.publisher.publishes_shared_state and keyed_form(state.get(key)) == keyed_form(start.get(key)))
        }

    def _allowed_delta(self, event: Event, withheld: list[str]) -> dict[str, Any]:
        if not event.actions.state_delta:
            return {}
        position, shares = self._positions[event.id], self.publisher.publishes_shared_state
        delta = {
            key: value
            for key, value in event.actions.state_delta.items()
            # While the event was held back, another branch may have written the key.
            if self._written_at.get(key, 0) <= position and (shares or not is_shared(key))
        }
        delta, keys = self.newer.allowed(delta)
        withheld.extend(keys)
        return delta


def _stamp_after(moment: float, events: list[Event]) -> float:
    """Give a new timestamp to each event that is older than what it follows, since SQL services sort by time."""
    for event in events:
        if event.timestamp < moment - _TICK_SECONDS / 2:
            event.timestamp = moment = max(time.time(), moment + _TICK_SECONDS)
    return moment


async def publication_of(
    publisher: SessionPublisher,
    start: SessionSnapshot,
    slot: str,
    locks: TurnLocks,
    warn: Callable[[str], None],
    earlier: Iterable[Event] = (),
) -> Publication:
    """For the turn that this execution has in a slot."""
    journal = publisher.scope.journal
    informed = await journal.ask_store(ASYNC, newer_state.read, journal.store, journal.entries(slot))
    newer = NewerState(informed, lambda write: journal.add_entry(slot, newer_state.INFORMED_WRITE, journal.pack(write)))
    return Publication(publisher, start, slot, locks, newer, warn, earlier)

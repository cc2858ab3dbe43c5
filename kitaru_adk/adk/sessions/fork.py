"""A real session in a replay. The replay sees it as its source did, and leaves it for a fork where the two part."""

import copy
import re
from dataclasses import dataclass
from typing import Any, Final

from google.adk.events.event import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.session import Session

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.adk.sessions import artifacts, events
from kitaru_adk.adk.sessions.lock import Queue, TurnLocks
from kitaru_adk.adk.sessions.publisher import PublishedTurn, SessionPublisher
from kitaru_adk.adk.sessions.services import Place, Services, is_persistent
from kitaru_adk.adk.sessions.snapshot import Opened, SessionSnapshot
from kitaru_adk.adk.sessions.state import is_shared
from kitaru_adk.runtime import ASYNC, Scope
from kitaru_adk.store.coordination.turn_queue import QueuedTurn
from kitaru_adk.store.records import EntryRecord, ExecutionStatus
from kitaru_adk.values import Withheld

_VALID_ID: Final = re.compile(r"[a-z][a-z0-9-]{0,62}")
"""Vertex AI's Agent Engine is the strictest."""


class SharedState:
    """`user:` and `app:` keys, across sessions."""

    def __init__(self) -> None:
        self._by_owner: dict[tuple[str, str | None], dict[str, Any]] = {}

    def of(self, app: str, user: str) -> dict[str, Any]:
        return self._by_owner.get((app, None), {}) | self._by_owner.get((app, user), {})

    def update(self, app: str, user: str, delta: dict[str, Any]) -> None:
        for key in filter(is_shared, delta):
            self._by_owner.setdefault((app, user if key.startswith("user:") else None), {})[key] = delta[key]


@dataclass(frozen=True)
class SourceTurn:
    start: SessionSnapshot
    entries: list[EntryRecord]
    event_ids: set[str]
    drift: dict[str, Any]
    """The shared state that it found and that no earlier turn of the source had found or written."""


class SourceTurns:
    def __init__(self, scope: Scope) -> None:
        assert scope.source_history is not None
        self.turns: list[SourceTurn] = []
        self.written = SharedState()
        """As far as the replay has come."""
        expected = SharedState()
        for entries in scope.source_history.entries.values():
            if (start := SessionSnapshot.read(scope.journal.store, entries)) is None:
                continue
            made = [stored.event for stored in events.read(scope.journal.store, entries)]
            drift = _shared_changes(expected.of(start.app, start.user), start.state)
            for delta in (drift, *(event.actions.state_delta for event in made)):
                expected.update(start.app, start.user, delta)
            self.turns.append(SourceTurn(start, entries, {event.id for event in made}, drift))

    def turns_at(self, place: Place) -> list[SourceTurn]:
        return [turn for turn in self.turns if turn.start.place == place]

    def shared_state(self, app: str, user: str) -> dict[str, Any] | None:
        """None if the source had no turn for this user."""
        first = next((turn.start for turn in self.turns if (turn.start.app, turn.start.user) == (app, user)), None)
        return None if first is None else _shared_changes({}, first.state) | self.written.of(app, user)


def _shared_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {
        key: new[key]
        for key in filter(is_shared, new)
        if key not in old or keyed_form(old[key]) != keyed_form(new[key])
    }


def fork_suffix(scope: Scope) -> str:
    """What ends the id of each of a replay's forks."""
    return f"-replay-{values.hash_of(scope.exec_id)[:8]}"


def fork_id(scope: Scope, session_id: str) -> str:
    """The id of a session's fork, which every ADK session service takes."""
    plain = session_id + fork_suffix(scope)
    return plain if _VALID_ID.fullmatch(plain) else f"s{values.hash_of(session_id)[:16]}{fork_suffix(scope)}"


class ReplayedSession(SessionPublisher):
    """Owns the choice between the real session and a fork of it, which is made once and never taken back.

    A replay writes to a session that its source used only to repair that source: the source is unfinished, the replay
    has taken it over, and the session holds nothing but what the replay has made too. Only then does it take the
    session's lock. All else that it writes goes to the fork, which publishes no `user:` or `app:` state.
    """

    may_delete_caches = False

    def __init__(self, scope: Scope, services: Services, place: Place, *, is_sandboxed: bool) -> None:
        super().__init__(scope, services, place)
        assert scope.source_history is not None
        self._source_execution = scope.source_history.execution
        self._source_has_completed = self._source_execution.status == ExecutionStatus.COMPLETED
        self._is_sandboxed = is_sandboxed
        self._fork_id = fork_id(scope, self.requested_id)
        self._is_fork = False
        self._is_live = False
        """The session is one that users have, and no copy that this replay rebuilds in memory."""
        self._goes_on = False
        """The replay has made something that the session lacks."""
        self._is_ready = False
        self._last: tuple[SessionSnapshot, dict[str, Event]] | None = None
        """The latest turn of this replay: its start, and its events by the ids that they may have in the session."""
        self._turn_count = 0
        self._has_opened = False
        """Whether the current turn was opened in this attempt."""
        self._source: SourceTurns
        self._source_turns: list[SourceTurn] = []

    @property
    def is_fork(self) -> bool:
        return self._is_fork

    @property
    def publishes_shared_state(self) -> bool:  # type: ignore[override]
        return not self._is_fork and not (self._is_live and self._source_has_completed)

    async def prepare(self, source: SourceTurns) -> None:
        """Called before any other method."""
        if self._is_ready:
            return
        self._is_ready = True
        journal = self.scope.journal
        self._source = source
        self._source_turns = source.turns_at(self.place)
        self.source_ids = {event_id for turn in self._source_turns for event_id in turn.event_ids}
        for turn in self._source_turns:
            for saved in await journal.ask_store(ASYNC, artifacts.read, journal.store, turn.entries):
                self.artifacts_ahead[saved.filename][saved.version] = saved.part
        own_id = self.id
        self.id = self.assigned_ids.get(self._fork_id, self._fork_id)
        if await self._fetch() is not None:  # an earlier attempt made the fork
            self._note_fork()
            return
        self.id = own_id
        await self._fetch()
        holds_source = not (self._held or {}).keys().isdisjoint(self.source_ids)
        self._is_live = not self._is_sandboxed and (self.is_persistent or holds_source)

    def follow(self, other: SessionPublisher) -> None:
        super().follow(other)
        assert isinstance(other, ReplayedSession)
        self.artifacts_ahead = other.artifacts_ahead
        self._session = other._session
        self._held = copy.copy(other._held)
        self._is_fork = other._is_fork
        self._goes_on = other._goes_on
        self._last = other._last
        self._turn_count = other._turn_count

    async def hold(self, locks: TurnLocks, slot: str) -> list[QueuedTurn]:
        """Its turns queue among themselves only."""
        self.slot = slot
        await locks.acquire(Queue(values.hash_of(id(self.scope), *self.place), self.requested_id, []), slot)
        return []

    async def lets_through(self, service: object, session_id: str | None) -> bool:
        """Whether a write of the agents may reach a real service. `session_id` is an artifact's, if it has one."""
        if session_id == self.id:
            return True  # `choose_target` has seen to it
        if self._is_fork:
            return False
        if not is_persistent(service) and not self._is_live:
            return True  # it is being rebuilt along with the session
        return self._goes_on and not self._source_has_completed and await self.scope.take_over_source(ASYNC)

    def shows_newer_state(self, *, has_others: bool) -> bool:
        return self._is_live and not (self._is_fork or self._source_has_completed or has_others)

    async def open(self, initial_state: dict[str, Any] | None, recent: GetSessionConfig | None = None) -> Opened:
        """The session is whole, whatever the runner will ask for, since a fork may be made of it."""
        self._has_opened = True
        if self._last is not None:
            session, created = await self._continued(*self._last), False
        elif self._source_turns:
            found = self._source_turns[0].start
            session, created = await self._as_found(found, initial_state), found.created
        else:
            opened = await super().open(initial_state)
            session, created = opened.session, opened.created
        if self._turn_count < len(self._source_turns):
            self._note_shared(self._source_turns[self._turn_count].drift)
        if created:
            self._note_shared(initial_state or {})
        shared = self._source.shared_state(self.app, self.user)
        if shared is None and created:
            shared = {
                key: value for key, value in ({**session.state, **(initial_state or {})}).items() if is_shared(key)
            }
        if shared is not None:
            own = {key: value for key, value in session.state.items() if not is_shared(key)}
            session.state = own | copy.deepcopy(shared)
        return Opened(session, created)

    async def _as_found(self, found: SessionSnapshot, initial_state: dict[str, Any] | None) -> Session:
        real = await self._fetch()
        if real is not None and not real.events and not found.length and not self.is_persistent:
            return self._private_session([], copy.deepcopy(real.state))  # this process has made it anew, as it wants
        state = copy.deepcopy(found.state)
        if found.created:
            state = {key: self._as_kept(value) for key, value in copy.deepcopy(initial_state or {}).items()}
            own, theirs = ({k: v for k, v in each.items() if not is_shared(k)} for each in (state, found.state))
            if real is not None and keyed_form(own) != keyed_form(theirs):
                await self._fork()
        elif real is not None:
            state |= {key: real.state[key] for key in found.loose_keys if key in real.state}
        return self._private_session(await self.history(found), state)

    async def _continued(self, start: SessionSnapshot, made: dict[str, Event]) -> Session:
        """The latest turn's session with that turn in it, and whatever the flow has appended since."""
        seen, real = set(self._held or ()), await self._fetch()
        before = {event.id: event for event in await self.history(start)}
        mine = before | made
        history = [event for event in real.events if event.id in mine or event.id not in seen] if real else []
        history = [self._with_shared_writes(event, mine.get(event.id, event)) for event in history]
        if all(event.id in mine for event in history):  # else the flow has made its own additions anew
            history = await self._with_interlude(history)
        state = copy.deepcopy(start.state)
        for event in history:
            if event.id not in before:
                state.update(copy.deepcopy(self._written_by(event, made.get(event.id))))
        if real is not None:
            state |= {key: real.state[key] for key in start.loose_keys if key in real.state}
        return self._private_session(history, state)

    def _written_by(self, stored: Event, made: Event | None) -> dict[str, Any]:
        """A SQL service keeps a model or bytes in one form in an event, and in another in the state."""
        delta = stored.actions.state_delta
        own = made.actions.state_delta.items() if made and self.is_persistent else ()
        return delta | {key: self._as_kept(new) for key, new in own if key in delta and not isinstance(new, Withheld)}

    def _with_shared_writes(self, stored: Event, made: Event) -> Event:
        """An event of the session, with the `user:` and `app:` writes that were kept out of it."""
        delta = made.actions.state_delta
        if not (withheld := set(filter(is_shared, delta)) - stored.actions.state_delta.keys()):
            return stored
        return self.as_published(stored, stored.actions.state_delta | {k: self._as_kept(delta[k]) for k in withheld})

    async def _with_interlude(self, history: list[Event]) -> list[Event]:
        """Add what others, or a checkpoint that is now reused, appended before the source's next turn."""
        if self._turn_count >= len(self._source_turns):
            return history
        last, upcoming = self._source_turns[self._turn_count - 1 : self._turn_count + 1]
        if upcoming.start.length == last.start.length + len(last.event_ids):
            return history
        theirs, mine = await self.history(upcoming.start), {event.id for event in history}
        if mine <= {event.id for event in theirs} and last.event_ids <= mine:
            return theirs
        known = mine | last.event_ids | {event.id for event in await self.history(last.start)}
        return history + [event for event in theirs if event.id not in known]

    async def choose_target(self, turn: PublishedTurn, *, writes: bool) -> None:
        self._goes_on = True
        if self._is_fork:
            return
        if self._must_fork(turn) or (writes and self._is_live and not await self._claim(turn)):
            await turn.locks.release(self.queue, is_finished=True)
            await self._fork()
            await self.ensure_exists(turn.start)
        await turn.look()

    def _must_fork(self, turn: PublishedTurn) -> bool:
        was_the_sources = self._is_live and bool(self._source_turns)
        if was_the_sources and (self._source_has_completed or not self.exists):
            return True
        return turn.holds_others(expects_more=True)

    async def _claim(self, turn: PublishedTurn) -> bool:
        """Whether the replay may write to the real session. If so it has the lock, and the source's work."""
        locks = turn.locks
        if locks.holds(self.queue):
            return True
        unfinished = await locks.acquire(self.queue, turn.slot)
        await self.refresh()
        await turn.look()
        if self._must_fork(turn) or not await self.scope.take_over_source(ASYNC):
            return False
        for left in unfinished:
            if left.execution in (self._source_execution.number, self.scope.journal.lease.number):
                await locks.forget(self.queue, left)
        return True

    def note_turn(self, turn: PublishedTurn) -> None:
        if not self._has_opened:
            self._note_shared(turn.start.state)
        self._turn_count += 1
        self._has_opened = False
        for event in turn.events:
            self._note_shared(event.actions.state_delta)

    async def leaves_after(self, turn: PublishedTurn, *, is_whole: bool) -> bool:
        """It does if it is only the beginning of a turn that the source made."""
        ids = {event.id for event in turn.events}
        recorded = ({entry.event_id for entry in each.entries if entry.event_id} for each in self._source.turns)
        ends_early = is_whole and any(not theirs.isdisjoint(ids) and not theirs <= ids for theirs in recorded)
        await turn.look()
        self._last = (turn.start, turn.by_stored_id())
        if self._is_fork or not ends_early or not turn.holds_others():
            return False
        await self._fork()
        return True

    async def ensure_exists(self, start: SessionSnapshot) -> None:
        if not self.exists and not self._is_fork and self._is_live and start.session_id == self.requested_id:
            await self._fork()  # it was deleted
        if self._session is not None:
            return
        withheld = is_shared if self._is_fork else self._is_elsewhere
        await self._create({key: value for key, value in start.state.items() if not withheld(key)})

    async def _create(self, state: dict[str, Any]) -> Session:
        shares, asked = self.publishes_shared_state, self.id
        session = await super()._create({key: value for key, value in state.items() if shares or not is_shared(key)})
        if self._is_fork and self.id != asked and self.artifact_service is not None:
            await artifacts.copy_session(self, self.artifact_service, asked)  # the service has chosen another id
        return session

    async def _fork(self) -> None:
        if self._is_fork:
            return
        source_id, self.id = self.id, self._fork_id
        if self.artifact_service is not None:
            await artifacts.copy_session(self, self.artifact_service, source_id)
        self._session = self._held = None
        self._note_fork()

    def _note_fork(self) -> None:
        self._is_fork = True
        self.scope.note_fork()
        for filename, versions in self.artifacts_ahead.items():
            if not filename.startswith(artifacts.USER_PREFIX):  # those it still reads where its source saved them
                versions.clear()

    def _note_shared(self, delta: dict[str, Any]) -> None:
        kept = {key: self._as_kept(value) for key, value in delta.items() if is_shared(key)}
        self._source.written.update(self.app, self.user, kept)

    def _as_kept(self, value: Any) -> Any:
        return internals.as_stored_in_state(value) if self.is_persistent else value

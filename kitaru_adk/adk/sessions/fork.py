"""A real session in a replay. The replay sees it as its source did, and leaves it for a fork where the two part."""

import copy
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

from google.adk.events.event import Event
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session

from kitaru_adk import values
from kitaru_adk.adk.serialization import json_form, keyed_form
from kitaru_adk.adk.sessions import artifacts, events
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.adk.sessions.state import is_shared
from kitaru_adk.runtime import ASYNC, Scope
from kitaru_adk.store.records import EntryRecord

Place: TypeAlias = tuple[str, str, str]
"""App, user and session id."""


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
        return [turn for turn in self.turns if (turn.start.app, turn.start.user, turn.start.session_id) == place]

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
    return f"-replay-{values.hash_of(scope.exec_id)[:8]}"


class ReplayedSession(SessionPublisher):
    _is_ready = False
    _last: tuple[SessionSnapshot, list[Event]] | None = None
    """The latest turn of this replay."""
    _turn_count = 0
    _has_opened = False
    """Whether the current turn was opened in this attempt."""
    _source: SourceTurns
    _source_turns: list[SourceTurn]

    @functools.cached_property
    def _fork_id(self) -> str:
        return self.requested_id + fork_suffix(self.scope)

    async def prepare(self, source: SourceTurns) -> None:
        """Called before any other method."""
        if self._is_ready:
            return
        self._is_ready, scope = True, self.scope
        self._source = source
        self._source_turns = self._source.turns_at(self.place)
        self.id = self._fork_id
        if await self._fetch() is None:  # else an earlier attempt made the fork
            self.id = self.requested_id
            for turn in self._source_turns:
                for saved in await scope.journal.ask_store(ASYNC, artifacts.read, scope.journal.store, turn.entries):
                    self.artifacts_ahead[saved.filename].append(saved.version)

    def follow(self, other: SessionPublisher) -> None:
        super().follow(other)
        assert isinstance(other, ReplayedSession)
        self.id, self.artifacts_ahead, self._held = other.id, other.artifacts_ahead, copy.copy(other._held)
        self._last, self._turn_count = other._last, other._turn_count
        if isinstance(other.service, _Scratch):
            self.service = other.service

    async def open(self, initial_state: dict[str, Any] | None) -> tuple[Session, bool]:
        self._has_opened = True
        if self._last is not None:
            session, created = await self._continued(*self._last), False
        elif self._source_turns:
            found = self._source_turns[0].start
            session, created = await self._as_found(found, initial_state), found.created
        else:
            session, created = await super().open(initial_state)
        if self._turn_count < len(self._source_turns):
            self._note_shared(self._source_turns[self._turn_count].drift)
        if created:
            self._note_shared(initial_state or {})
        if (shared := self._source.shared_state(self.app, self.user)) is not None:
            own = {key: value for key, value in session.state.items() if not is_shared(key)}
            session.state = own | copy.deepcopy(shared)
        return session, created

    async def _as_found(self, found: SessionSnapshot, initial_state: dict[str, Any] | None) -> Session:
        real = await self._fetch()
        if real is not None and not real.events and not found.length and not self.is_persistent:
            return real  # this process has made it anew, with the state that it wants
        state = copy.deepcopy(found.state)
        if found.created:
            state = {key: self._as_kept(value) for key, value in copy.deepcopy(initial_state or {}).items()}
            own, theirs = ({k: v for k, v in each.items() if not is_shared(k)} for each in (state, found.state))
            if real is not None and keyed_form(own) != keyed_form(theirs):
                await self._fork()
        elif real is not None:
            state |= {key: real.state[key] for key in found.loose_keys if key in real.state}
        return self._session(await self._history(found), state)

    async def _continued(self, start: SessionSnapshot, events: list[Event]) -> Session:
        """The latest turn's session with that turn in it, and whatever the flow has appended since."""
        seen, real = self._held or set(), await self._fetch()
        before = {event.id for event in await self._history(start)}
        mine = before | {event.id for event in events}
        history = [event for event in real.events if event.id in mine or event.id not in seen] if real else []
        if all(event.id in mine for event in history):  # else the flow has made its own additions anew
            history = await self._with_interlude(history)
        state = copy.deepcopy(start.state)
        for event in history:
            if event.id not in before:
                state.update(copy.deepcopy(event.actions.state_delta))
        if real is not None:
            state |= {key: real.state[key] for key in start.loose_keys if key in real.state}
        return self._session(history, state)

    async def _with_interlude(self, history: list[Event]) -> list[Event]:
        """Add what others, or a checkpoint that is now reused, appended before the source's next turn."""
        if self._turn_count >= len(self._source_turns):
            return history
        last, upcoming = self._source_turns[self._turn_count - 1 : self._turn_count + 1]
        if upcoming.start.length == last.start.length + len(last.event_ids):
            return history
        theirs, mine = await self._history(upcoming.start), {event.id for event in history}
        if mine <= {event.id for event in theirs} and last.event_ids <= mine:
            return theirs
        known = mine | last.event_ids | {event.id for event in await self._history(last.start)}
        return history + [event for event in theirs if event.id not in known]

    async def before_change(self, start: SessionSnapshot, event_ids: Collection[str]) -> None:
        if self.id != self._fork_id and await self._holds_others(start, event_ids):
            await self._fork()

    async def publish(self, start: SessionSnapshot, events: list[Event], *, is_whole: bool) -> bool:
        if not self._has_opened:
            self._note_shared(start.state)
        self._last, self._turn_count, self._has_opened = (start, events), self._turn_count + 1, False
        for event in events:
            self._note_shared(event.actions.state_delta)
        if self._held is None:
            await self._fetch()
        if self.lacks(events) or (is_whole and await self._ends_early(events)):
            await self._fetch()
            await self.before_change(start, [event.id for event in events])
            if self.scope.mode.is_dry_run:
                self._leave_the_service()
        return await super().publish(start, events, is_whole=is_whole)

    async def _ends_early(self, events: list[Event]) -> bool:
        """Whether the turn is only the beginning of one that the source made."""
        ids = {event.id for event in events}
        recorded = ({entry.event_id for entry in turn.entries if entry.event_id} for turn in self._source.turns)
        return any(not theirs.isdisjoint(ids) and not theirs <= ids for theirs in recorded)

    async def _holds_others(self, start: SessionSnapshot, event_ids: Collection[str]) -> bool:
        others = (self._held or set()).difference(event_ids)
        return bool(others) and not others <= {event.id for event in await self._history(start)}

    async def _fork(self) -> None:
        if self.artifact_service is not None and not self.scope.mode.is_dry_run:
            await artifacts.copy_session(self, self.artifact_service, self._fork_id)
        self.id, self._held = self._fork_id, None
        self.artifacts_ahead.clear()

    def _leave_the_service(self) -> None:
        """A dry run changes no session."""
        if not isinstance(self.service, _Scratch):
            self.service, self._held = _Scratch(), None

    async def _create(self, state: dict[str, Any]) -> Session:
        if self.scope.mode.is_dry_run:
            self._leave_the_service()
        return await super()._create(state)

    async def _recreate(self, start: SessionSnapshot) -> Session:
        is_fork = self.id == self._fork_id
        withheld = is_shared if is_fork else self._is_elsewhere
        return await self._create({key: value for key, value in start.state.items() if not withheld(key)})

    def _keys_to_withhold(self, start: SessionSnapshot, lacking: list[Event], session: Session) -> set[str]:
        if self.id != self._fork_id:
            return self._moved_on(start, lacking, session)
        return {key for event in lacking for key in event.actions.state_delta if is_shared(key)}

    def _note_shared(self, delta: dict[str, Any]) -> None:
        kept = {key: self._as_kept(value) for key, value in delta.items() if is_shared(key)}
        self._source.written.update(self.app, self.user, kept)

    def _as_kept(self, value: Any) -> Any:
        return json_form(value) if self.is_persistent else value


class _Scratch(InMemorySessionService):
    pass

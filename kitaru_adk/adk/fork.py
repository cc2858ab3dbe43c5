"""A real session in a replay. The replay sees it as its source did, and leaves it for a fork where the two part."""

import copy
import functools
from collections.abc import Collection
from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session

from kitaru_adk import values
from kitaru_adk.adk import artifacts, forms
from kitaru_adk.adk.session import RealSession
from kitaru_adk.adk.start import Start
from kitaru_adk.adk.state import is_shared
from kitaru_adk.runtime.attempt import Attempt
from kitaru_adk.runtime.pace import LOOPING
from kitaru_adk.store.records import EntryRecord


def fork_suffix(attempt: Attempt) -> str:
    return f"-replay-{values.hash_of(attempt.exec_id)[:8]}"


class _Origins:
    """What the source's turns started from, and the `user:` and `app:` state as this replay has changed it."""

    def __init__(self, attempt: Attempt) -> None:
        assert attempt.source is not None
        self.turns: list[tuple[Start, list[EntryRecord]]] = []
        for entries in attempt.source.recording.entries.values():
            if start := Start.read(attempt.store, entries):
                self.turns.append((start, entries))
        self.written: dict[tuple[str, str | None], dict[str, Any]] = {}

    def shared_state(self, app: str, user: str) -> dict[str, Any] | None:
        """None if the source had no turn for this user."""
        first = next((start for start, _ in self.turns if (start.app, start.user) == (app, user)), None)
        if first is None:
            return None
        found = {key: value for key, value in first.state.items() if is_shared(key)}
        return found | self.written.get((app, None), {}) | self.written.get((app, user), {})


class ReplayedSession(RealSession):
    _is_ready = False
    _last: tuple[Start, list[Event]] | None = None
    """The latest turn of this replay."""
    _origins: _Origins
    _found: Start | None
    """The session as the source first found it."""

    @functools.cached_property
    def _fork_id(self) -> str:
        return self.requested_id + fork_suffix(self.attempt)

    async def prepare(self) -> None:
        if self._is_ready:
            return
        self._is_ready, attempt = True, self.attempt
        self._origins = await attempt.ask_store(LOOPING, attempt.companion, _Origins)
        place = (self.app, self.user, self.requested_id)
        turns = [turn for turn in self._origins.turns if (turn[0].app, turn[0].user, turn[0].session_id) == place]
        self._found = turns[0][0] if turns else None
        self.id = self._fork_id
        if await self._fetch() is None:  # else an earlier attempt made the fork
            self.id = self.requested_id
            for _, entries in turns:
                for saved in await attempt.ask_store(LOOPING, artifacts.read, attempt.store, entries):
                    self.artifacts_ahead[saved.filename].append(saved.version)

    async def open(self, initial_state: dict[str, Any] | None) -> tuple[Session, bool]:
        if self._last is not None:
            session, created = await self._continued(*self._last), False
        elif self._found is not None:
            session, created = await self._as_found(self._found, initial_state), self._found.created
        else:
            session, created = await super().open(initial_state)
        shared = self._origins.shared_state(self.app, self.user)
        if shared is not None:
            own = {key: value for key, value in session.state.items() if not is_shared(key)}
            seeded = {key: value for key, value in (initial_state or {}).items() if is_shared(key) and created}
            self._note_shared(seeded)
            session.state = own | copy.deepcopy(shared | seeded)
        return session, created

    async def _as_found(self, found: Start, initial_state: dict[str, Any] | None) -> Session:
        real = await self._fetch()
        if real is not None and not real.events and not found.length and not self.is_persistent:
            return real  # this process has made it anew, with the state that it wants
        state = copy.deepcopy(found.state)
        if found.created:
            state = {key: self._as_kept(value) for key, value in copy.deepcopy(initial_state or {}).items()}
            own, theirs = ({k: v for k, v in each.items() if not is_shared(k)} for each in (state, found.state))
            if real is not None and forms.keyed_form(own) != forms.keyed_form(theirs):
                await self._fork()
        elif real is not None:
            state |= {key: real.state[key] for key in found.loose_keys if key in real.state}
        return self._session(await self._history(found), state)

    async def _continued(self, start: Start, events: list[Event]) -> Session:
        """The latest turn's session with that turn in it, and whatever the flow has appended since."""
        seen, real = self._held or set(), await self._fetch()
        before = {event.id for event in await self._history(start)}
        mine = before | {event.id for event in events}
        history = [event for event in real.events if event.id in mine or event.id not in seen] if real else []
        state = copy.deepcopy(start.state)
        for event in history:
            if event.id not in before:
                state.update(copy.deepcopy(event.actions.state_delta))
        if real is not None:
            state |= {key: real.state[key] for key in start.loose_keys if key in real.state}
        return self._session(history, state)

    async def before_change(self, start: Start, event_ids: Collection[str]) -> None:
        if self.id != self._fork_id and await self._holds_others(start, event_ids):
            await self._fork()

    async def publish(self, start: Start, events: list[Event], *, is_whole: bool) -> bool:
        self._last = (start, events)
        for event in events:
            self._note_shared({key: value for key, value in event.actions.state_delta.items() if is_shared(key)})
        if self._held is None:
            await self._fetch()
        if self.lacks(events) or (is_whole and await self._ends_early(events)):
            await self._fetch()
            await self.before_change(start, [event.id for event in events])
            if self.attempt.is_dry_run:
                self._leave_the_service()
        return await super().publish(start, events, is_whole=is_whole)

    async def _ends_early(self, events: list[Event]) -> bool:
        """Whether the turn is only the beginning of one that the source made."""
        ids = {event.id for event in events}
        recorded = ({entry.event_id for entry in entries if entry.event_id} for _, entries in self._origins.turns)
        return any(not theirs.isdisjoint(ids) and not theirs <= ids for theirs in recorded)

    async def _holds_others(self, start: Start, event_ids: Collection[str]) -> bool:
        others = (self._held or set()).difference(event_ids)
        return bool(others) and not others <= {event.id for event in await self._history(start)}

    async def _fork(self) -> None:
        if self.artifact_service is not None and not self.attempt.is_dry_run:
            await artifacts.copy_session(self, self.artifact_service, self._fork_id)
        self.id, self._held = self._fork_id, None
        self.artifacts_ahead.clear()

    def _leave_the_service(self) -> None:
        """A dry run changes no session."""
        if not isinstance(self.service, _Scratch):
            self.service, self._held = _Scratch(), None

    async def _create(self, state: dict[str, Any]) -> Session:
        if self.attempt.is_dry_run:
            self._leave_the_service()
        return await super()._create(state)

    async def _recreate(self, start: Start) -> Session:
        is_fork = self.id == self._fork_id
        withheld = is_shared if is_fork else self._is_elsewhere
        return await self._create({key: value for key, value in start.state.items() if not withheld(key)})

    def _keys_to_withhold(self, start: Start, lacking: list[Event], session: Session) -> set[str]:
        if self.id != self._fork_id:
            return self._moved_on(start, lacking, session)
        return {key for event in lacking for key in event.actions.state_delta if is_shared(key)}

    def _note_shared(self, delta: dict[str, Any]) -> None:
        for key, value in delta.items():
            owner = (self.app, self.user if key.startswith("user:") else None)
            self._origins.written.setdefault(owner, {})[key] = self._as_kept(value)

    def _as_kept(self, value: Any) -> Any:
        return forms.json_form(value) if self.is_persistent else value


class _Scratch(InMemorySessionService):
    pass

"""Sessions in a backtest: each turn starts from the history that the source recorded, and no service is written to."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.session import Session

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.sessions import artifacts
from kitaru_adk.adk.sessions.lock import Queue, TurnLocks
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.services import KeptSessions, Place, Services
from kitaru_adk.adk.sessions.snapshot import Opened, SessionSnapshot
from kitaru_adk.adk.sessions.state import is_shared
from kitaru_adk.runtime import ASYNC, Scope
from kitaru_adk.store.coordination.turn_queue import QueuedTurn
from kitaru_adk.store.records import CheckpointRecord


@dataclass(frozen=True)
class _RecordedStart:
    turn: CheckpointRecord
    start: SessionSnapshot


class RecordedStarts:
    """How the source's turns found their sessions. Each start is given to one turn. Making this reads the store."""

    def __init__(self, scope: Scope) -> None:
        source, store = scope.source_history, scope.journal.store
        assert source is not None
        turns = (record for record in source.checkpoints.values() if record.kind == "turn")
        starts = ((turn, SessionSnapshot.read(store, source.entries.get(turn.slot, ()))) for turn in turns)
        self._scope = scope
        self._left = [_RecordedStart(turn, start) for turn, start in starts if start is not None]
        self.saves = [
            (each.start.place, saved)
            for each in self._left
            for saved in artifacts.read(store, source.entries[each.turn.slot])
        ]
        """The artifacts that the source saved, by the session of the turn."""

    def take(self, signature: str, place: Place) -> SessionSnapshot | None:
        """That of the turn with the same message, also if the flow draws its session's id anew. Else the next there."""
        alike = [each for each in self._left if each.turn.signature == signature]
        here = [each for each in self._left if each.start.place == place]
        outermost = [each for each in here if each.turn.parent is None]  # the others may be part of a reused call
        found = next(iter([each for each in alike if each in here] or alike or outermost), None)
        if found is None:
            return None
        self._left.remove(found)
        return found.start

    def was_new(self, place: Place) -> bool:
        """Whether the source found this session without any event."""
        return any(each.start.place == place and not each.start.length for each in self._left)

    async def recall(self, sessions: KeptSessions, place: Place) -> None:
        """Before the flow's own code first reads a session: have it find what the source did, and nothing later."""
        start = next((each.start for each in self._left if each.start.place == place), None)
        if start is not None and not sessions.holds(place):
            sessions.keep(place, None if start.created else _session(place, await self.history(start), start.state))

    async def history(self, start: SessionSnapshot) -> list[Event]:
        """The events that a turn of the source started from."""
        journal = self._scope.journal
        return await journal.ask_store(ASYNC, journal.store.load_chain, start.history)


class BacktestedSession(SessionPublisher):
    """A session of the sandbox, which is set back to the source's before each turn that the source has too."""

    may_delete_caches = False

    def __init__(self, scope: Scope, services: Services, place: Place, starts: RecordedStarts) -> None:
        super().__init__(scope, services, place)
        self._starts = starts
        self._signature = ""
        self._answered_ids: Collection[str | None] = ()
        for saved in (saved for saved_at, saved in starts.saves if saved_at == place):
            self.artifacts_ahead[saved.filename][saved.version] = saved.part

    def expect(self, turn: CheckpointRecord, answered_ids: Collection[str | None]) -> None:
        self._signature = turn.signature
        self._answered_ids = answered_ids

    async def open(self, initial_state: dict[str, Any] | None, recent: GetSessionConfig | None = None) -> Opened:
        sessions, start = self.service, self._starts.take(self._signature, self.place)
        assert isinstance(sessions, KeptSessions)
        if start is None:
            return await super().open(initial_state)
        history = await self._starts.history(start)
        asked = {call.id for event in history for call in event.get_function_calls()} if self._answered_ids else set()
        if not asked.issuperset(self._answered_ids) and sessions.holds(self.place):
            return await super().open(initial_state)  # it answers what was asked anew, which only its own history has
        state = start.state
        if start.created:  # with today's initial state
            given = {
                key: internals.as_stored_in_state(value) if self.is_persistent else value
                for key, value in (initial_state or {}).items()
            }
            state = {key: value for key, value in state.items() if is_shared(key)} | given
        elif start.loose_keys and (live := await self._get()):
            state = state | {key: live.state[key] for key in start.loose_keys if key in live.state}
        sessions.keep(self.place, _session(self.place, history, state))
        return Opened((await super().open(initial_state)).session, start.created)

    async def hold(self, locks: TurnLocks, slot: str) -> list[QueuedTurn]:
        """Its turns queue among themselves only."""
        self.slot = slot
        await locks.acquire(Queue(values.hash_of(id(self.scope), *self.place), self.requested_id, []), slot)
        return []

    def shows_newer_state(self, *, has_others: bool) -> bool:
        return False

    async def ensure_exists(self, start: SessionSnapshot) -> None:
        if not self.exists:
            await self._create(start.state)

    async def prepare_to_append(self, start: SessionSnapshot) -> None:
        await self.ensure_exists(start)

    def _stored_in_memory(self) -> Session | None:
        assert isinstance(self.service, KeptSessions)
        return self.service.kept(self.place)


def _session(place: Place, history: list[Event], state: dict[str, Any]) -> Session:
    app, user, session_id = place
    updated_at = history[-1].timestamp if history else 0.0
    return Session.model_construct(
        id=session_id,
        app_name=app,
        user_id=user,
        state=copy.deepcopy(state),
        events=history,
        last_update_time=updated_at,
    )

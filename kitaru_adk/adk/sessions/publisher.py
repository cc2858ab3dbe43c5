"""A real session, as one attempt's turns use it: they queue for it, start from it, and append to it."""

import collections
import contextlib
import copy
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final, Protocol

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.sessions import window
from kitaru_adk.adk.sessions.lock import Queue, TurnLocks
from kitaru_adk.adk.sessions.outages import Patience
from kitaru_adk.adk.sessions.pending import Pending
from kitaru_adk.adk.sessions.services import Place, Services, is_persistent
from kitaru_adk.adk.sessions.snapshot import Opened, SessionSnapshot, Snapshots
from kitaru_adk.adk.sessions.state import is_shared
from kitaru_adk.adk.sessions.window import Anchor
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime import ASYNC, Scope
from kitaru_adk.store.coordination.turn_queue import QueuedTurn
from kitaru_adk.store.records import CheckpointRecord

ASSIGNED_ID: Final = "assigned session id"

_unfinished: weakref.WeakKeyDictionary[BaseSessionService, dict[tuple[str, Place], list[QueuedTurn]]] = (
    weakref.WeakKeyDictionary()
)
"""For an in-memory service, by store and session: what a store's turn queue keeps for a persistent one."""


class PublishedTurn(Protocol):
    """What a publisher knows of the turn that is being published."""

    start: SessionSnapshot
    slot: str
    locks: TurnLocks
    events: list[Event]

    def holds_others(self, *, expects_more: bool = False) -> bool: ...

    def by_stored_id(self) -> dict[str, Event]: ...

    async def look(self) -> None: ...


class SessionPublisher:
    """Owns one attempt's access to one real session, and what the attempt last saw of it.

    Nothing is appended before its record is on disk, or after the attempt has lost its lease. A session that was
    deleted from a persistent service is not made again. The session is read when a turn starts on it, and after that
    as a whole only if someone else has written to it.

    A `Publication` decides what to append. A replay's `ReplayedSession` also decides where.
    """

    publishes_shared_state = True
    """Whether `user:` and `app:` keys reach the service."""
    may_delete_caches = True
    """Whether ADK may see the context caches that the history names. It deletes one that no longer fits a request."""
    source_ids: Collection[str] = ()
    """In a replay, the ids of its source's events."""

    def __init__(self, scope: Scope, services: Services, place: Place) -> None:
        self.scope = scope
        self.service = services.sessions
        self.artifact_service = services.artifacts
        self.is_persistent = is_persistent(self.service)
        self.place = place
        self.app, self.user, self.requested_id = place
        self.id = self.requested_id
        """Where events go."""
        self.assigned_ids: dict[str, str] = {}
        """For each id under which this execution asked for a new session, the one that the service gave it instead."""
        self.slot: str | None = None
        """The latest turn's."""
        self.snapshots = Snapshots(scope)
        self.pending = Pending()
        self.artifacts_ahead: dict[str, dict[int, types.Part]] = collections.defaultdict(dict)
        """By file name, the versions that were recorded and that this attempt has not yet come to."""
        self.known_agents: set[str] = set()
        self._patience = Patience(self.service)
        self._session: Session | None = None
        """The service's own object, through which events are appended."""
        self._held: dict[str, Event] | None = None
        """The session's events by id. None if they are unknown, and a new dict each time that they are read."""
        self._holds_only_recent = False
        """Those are only the events after an anchor, which serve the turn that was opened on them and no other."""

    @property
    def service_name(self) -> str:
        """For messages."""
        return type(self.service).__name__

    @property
    def exists(self) -> bool:
        """Whether the session was there when it was last read."""
        return self._session is not None

    @property
    def state(self) -> Mapping[str, Any]:
        """As last seen."""
        return self._session.state if self._session else {}

    @property
    def is_fork(self) -> bool:
        """Whether events go to a replay's copy of the session."""
        return False

    @property
    def queue(self) -> Queue:
        """Where this session's turns line up."""
        if self.is_persistent:
            short_id = self.requested_id.rpartition("/sessions/")[2]  # Vertex AI also takes a resource name
            return Queue(values.hash_of(self.app, self.user, short_id), self.requested_id)
        key = (self.scope.journal.store.database.location, self.place)
        name = values.hash_of(id(self.service), *self.place)
        return Queue(name, self.requested_id, _unfinished.setdefault(self.service, {}).setdefault(key, []))

    def follow(self, other: "SessionPublisher") -> None:
        """The last turn on this session reached it through another service object."""
        self.pending = other.pending
        self.known_agents = other.known_agents
        self.assigned_ids = other.assigned_ids
        self.id = other.id

    async def open(self, initial_state: dict[str, Any] | None, recent: GetSessionConfig | None = None) -> Opened:
        """The session for a new turn, whose runner will ask for these `recent` events only."""
        session, anchor = (await self._fetch(), None) if recent is None else await self._fetch_recent(recent)
        if session is None:
            session, is_ours = await self._create(initial_state or {}), True
        else:  # a crash may have come between creating it and recording that
            is_ours = bool(initial_state) and not session.events and initial_state == session.state
        private = self._private_session(list(session.events), copy.deepcopy(session.state))
        private.last_update_time = session.last_update_time
        return Opened(private, is_ours, recent if self.is_persistent else None, anchor)

    async def reopen(self, start: SessionSnapshot) -> Session:
        """The session for an unfinished turn to start from again."""
        await self._fetch()
        await self.ensure_exists(start)
        live = {key: self.state[key] for key in start.loose_keys if key in self.state}
        return self._private_session(await self.history(start), copy.deepcopy(start.state) | live)

    async def history(self, start: SessionSnapshot) -> list[Event]:
        """The events that a turn started from, as the store has them."""
        journal = self.scope.journal
        await journal.commit(ASYNC, durable=False)  # the chain may still be in the journal
        return await journal.ask_store(ASYNC, journal.store.load_chain, start.history)

    async def events_before(self, first: Event) -> list[Event]:
        """What the session holds before this event."""
        stored = session.events if (session := await self._get()) else []
        return stored[: next((at for at, event in enumerate(stored) if event.id == first.id), 0)]

    def lacks(self, events: Iterable[Event]) -> bool:
        """Whether the session may be without one of these events."""
        return self._held is None or any(event.id not in self._held for event in events)

    async def held_events(self) -> dict[str, Event]:
        """The session's events by id, read only if they are unknown. It is the same dict until they are read again."""
        if self._held is None or self._is_outdated():
            await self._fetch()
        assert self._held is not None
        return self._held

    async def refresh(self) -> None:
        """Read the state again, and the events too if there is a new one."""
        if (tail := await self._known_tail()) is None:
            await self._fetch()
        else:
            self._session = tail

    async def catch_up(self) -> None:
        """Read the session again if it has a new event."""
        if await self._known_tail() is None:
            await self._fetch()

    async def _known_tail(self) -> Session | None:
        tail = await self._get(GetSessionConfig(num_recent_events=1)) if self._held else None
        return tail if tail and tail.events and tail.events[-1].id in (self._held or ()) else None

    async def ensure_exists(self, start: SessionSnapshot) -> None:
        """Make a lost session again, as the turn found it."""
        if self._session is not None:
            return
        if self.is_persistent and start.session_id == self.requested_id:
            error = KitaruStateError(
                f"Execution {self.scope.exec_id} cannot go on: session {self.id!r} of user {self.user!r} was "
                f"deleted from its {self.service_name}, and is not brought back. "
                "Restore the session, or replay the execution, which goes on in a new one."
            )
            raise self.scope.refuse(error)
        await self._create({key: value for key, value in start.state.items() if not self._is_elsewhere(key)})

    async def prepare_to_append(self, start: SessionSnapshot) -> None:
        """Put the records on disk, or a power cut could leave events in the session that none explains."""
        if self.is_persistent:
            await self.scope.journal.sync(ASYNC)
        if self._session is None:
            await self.ensure_exists(start)

    def as_published(self, event: Event, state_delta: dict[str, Any]) -> Event:
        """A copy for the service, which may edit it, with this state delta."""
        changes: dict[str, Any] = {"actions": event.actions.model_copy(update={"state_delta": state_delta})}
        return event.model_copy(update=changes if self.may_delete_caches else changes | {"cache_metadata": None})

    async def append(self, events: list[Event]) -> None:
        """Append events. `StaleSessionError` if someone else has written to the session since it was read."""
        held, session = self._held, self._session
        assert held is not None and session is not None
        self._held = None  # after an error there is no telling which of them it has
        by_id = {event.id: event for event in events}
        storage = await internals.storage_of(self.service, session.app_name)
        if append_all := getattr(storage, "append_events", None):  # one transaction; not in ADK 2.12
            await append_all(session, events)
        else:
            for event in events:
                await self.service.append_event(session, event)
        await self.service.flush()
        held.update(by_id)
        self._held = held

    def put_in_order(self, positions: Mapping[str, int]) -> None:
        """Move held-back events to where ADK would have put them. A SQL service does so itself, by their timestamps."""
        if stored := self._stored_in_memory():
            first = max(len(stored.events) - len(positions), 0)
            places = [at for at in range(first, len(stored.events)) if stored.events[at].id in positions]
            ordered = sorted((stored.events[at] for at in places), key=lambda event: positions[event.id])
            for at, event in zip(places, ordered, strict=True):
                stored.events[at] = event

    # A replay overrides the rest of the public methods.

    async def hold(self, locks: TurnLocks, slot: str) -> list[QueuedTurn]:
        """Wait for the turns that came earlier. Returns those of them that ended without finishing."""
        self.slot = slot
        unfinished = await locks.acquire(self.queue, slot)
        if self._holds_only_recent:
            self._held = None
        return unfinished

    def expect(self, turn: CheckpointRecord, answered_ids: Collection[str | None]) -> None:
        """This turn, whose message answers these calls, is about to `open` the session."""

    def shows_newer_state(self, *, has_others: bool) -> bool:
        """Whether calls that still have to run see what has been written since their turn began."""
        return True

    async def choose_target(self, turn: PublishedTurn, *, writes: bool) -> None:
        """The turn has made something that the session lacks. With `writes`, that is about to be written.

        If the target changes, the turn is made to look at it.
        """

    def note_turn(self, turn: PublishedTurn) -> None:
        """The turn has ended."""

    async def leaves_after(self, turn: PublishedTurn, *, is_whole: bool) -> bool:
        """The turn has been published. True if it has to be published elsewhere after all."""
        return False

    def _stored_in_memory(self) -> Session | None:
        if not isinstance(self.service, InMemorySessionService):
            return None
        return self.service.sessions.get(self.app, {}).get(self.user, {}).get(self.id)

    def _is_outdated(self) -> bool:
        """The SQL services refuse an append to a session that has changed. The in-memory one has to be looked at."""
        if not isinstance(self.service, InMemorySessionService):
            return False
        stored = self._stored_in_memory()
        if stored is None or self._session is None:
            return stored is not self._session
        return len(stored.events) != len(self._held or ())

    def _is_elsewhere(self, key: str) -> bool:
        """Whether the service holds this key apart from the session, so that creating one must not set it back."""
        if not is_shared(key) or not isinstance(self.service, InMemorySessionService):
            return is_shared(key)
        scope, _, name = key.partition(":")
        users = self.service.user_state.get(self.app, {})
        return name in (self.service.app_state.get(self.app, {}) if scope == "app" else users.get(self.user, {}))

    async def _create(self, state: dict[str, Any]) -> Session:
        with contextlib.suppress(AlreadyExistsError):
            made = await self.service.create_session(
                app_name=self.app, user_id=self.user, session_id=self.id, state=state
            )
            if made.id != self.id:
                await self._note_assigned_id(made.id)
        session = await self._fetch()
        assert session is not None
        return session

    async def _note_assigned_id(self, assigned: str) -> None:
        assert self.slot is not None
        journal = self.scope.journal
        data = {"exec_id": self.scope.exec_id, "place": self.place, "asked": self.id, "assigned": assigned}
        self.assigned_ids[self.id] = assigned
        self.id = assigned
        journal.add_entry(self.slot, ASSIGNED_ID, journal.pack(data))
        await journal.commit(ASYNC)

    async def _fetch(self) -> Session | None:
        return self._note_read(await self._get())

    async def _fetch_recent(self, recent: GetSessionConfig) -> tuple[Session | None, Anchor | None]:
        if self.is_persistent:
            session, anchor = await window.read(self.scope.journal, self.place, recent, self._get)
            self._note_read(session)
            self._holds_only_recent = anchor is not None
            return session, anchor
        if type(self.service) is not InMemorySessionService or (stored := self._stored_in_memory()) is None:
            return await self._fetch(), None
        if session := await self._get(GetSessionConfig(num_recent_events=1)):
            session.events = list(stored.events)  # its own objects will do: a runner that has a window gets copies
        return self._note_read(session), None

    def _note_read(self, session: Session | None) -> Session | None:
        self._session = session
        self._holds_only_recent = False
        self._held = {event.id: event for event in session.events} if session else {}
        if session is not None:
            self.id = session.id  # a service may take several spellings
        return session

    async def _get(self, config: GetSessionConfig | None = None) -> Session | None:
        place = {"app_name": self.app, "user_id": self.user, "session_id": self.id}
        return await self._patience.read(lambda: self.service.get_session(**place, config=config))

    def _private_session(self, history: list[Event], state: dict[str, Any]) -> Session:
        return Session.model_construct(
            id=self.requested_id if self.is_fork else self.id,
            app_name=self.app,
            user_id=self.user,
            state=state,
            events=history,
            last_update_time=history[-1].timestamp if history else time.time(),
        )

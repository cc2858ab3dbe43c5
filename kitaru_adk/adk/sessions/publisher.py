"""A real session, as one attempt's turns use it: they start from it, and publish to it the events that it lacks."""

import collections
import contextlib
import copy
import functools
import time
from collections.abc import AsyncIterator, Collection
from typing import Any, Final

from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session

from kitaru_adk import values
from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.adk.sessions.pending import Pending
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot, Snapshots
from kitaru_adk.adk.sessions.state import is_shared
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime import ASYNC, Interruption, Scope, with_retries

_LOCK_POLL_SECONDS: Final = 0.02
_PUBLISH_RETRIES: Final = 3
_TICK_SECONDS: Final = 1e-5  # SQL services keep microseconds, and order events by them


class SessionPublisher:
    def __init__(
        self,
        scope: Scope,
        service: BaseSessionService,
        artifact_service: BaseArtifactService | None,
        app: str,
        user: str,
        session_id: str,
    ) -> None:
        self.scope, self.service, self.artifact_service = scope, service, artifact_service
        self.app, self.user, self.requested_id = app, user, session_id
        self.place = (app, user, session_id)
        self.is_persistent = not isinstance(service, InMemorySessionService)
        self.id = session_id
        """Where events go."""
        self.snapshots, self.pending = Snapshots(scope), Pending()
        self.artifacts_ahead: dict[str, list[int]] = collections.defaultdict(list)
        """By file name, the versions that were recorded and that this attempt has not yet come to."""
        self.known_agents: set[str] = set()
        self.lock_holder: str | None = None
        self._held: set[str] | None = None
        """The ids of its events, when it was last seen."""

    def follow(self, other: "SessionPublisher") -> None:
        """The last turn on this session reached it through another service object."""
        self.pending, self.known_agents = other.pending, other.known_agents

    @contextlib.asynccontextmanager
    async def locked(self, holder: str) -> AsyncIterator[None]:
        """Queue behind other turns on a persistent session, in any process."""
        scope, name = self.scope, values.hash_of(self.app, self.user, self.requested_id)
        while not await scope.journal.ask_store(
            ASYNC, scope.journal.store.attempts.lock, scope.journal.lease, name, holder
        ):
            await ASYNC.sleep(_LOCK_POLL_SECONDS)
        self.lock_holder = holder
        try:
            yield
        finally:
            self.lock_holder = None
            with contextlib.suppress(Interruption):  # it ends with the attempt in any case
                await scope.journal.ask_store(ASYNC, scope.journal.store.attempts.unlock, scope.journal.lease, name)

    async def open(self, initial_state: dict[str, Any] | None) -> tuple[Session, bool]:
        """The session for a new turn to start from, and whether the turn created it."""
        session = await self._fetch()
        if session is None:
            return await self._create(initial_state or {}), True
        # A crash may have come between creating it and recording that.
        is_ours = bool(initial_state) and not session.events and initial_state == session.state
        return session, is_ours

    async def reopen(self, start: SessionSnapshot) -> Session:
        """The session for an unfinished turn to start from again."""
        real = await self._existing(start)
        live = {key: real.state[key] for key in start.loose_keys if key in real.state}
        state = copy.deepcopy(start.state) | live
        return self._session(await self._history(start), state)

    def lacks(self, events: list[Event]) -> bool:
        return self._held is None or any(event.id not in self._held for event in events)

    async def before_change(self, start: SessionSnapshot, event_ids: Collection[str]) -> None:
        """A turn that has made these events is about to save an artifact that no record holds."""

    async def publish(self, start: SessionSnapshot, events: list[Event], *, is_whole: bool) -> bool:
        """Append the events that it lacks. True if they went after something that the turn had not seen."""
        try:
            return await with_retries(functools.partial(self._publish_once, start, events), _PUBLISH_RETRIES, ASYNC)
        except Exception as cause:
            # A handler in the flow would take it for the turn's failure, and lose or repeat what the turn has done.
            error = KitaruStateError(
                f"Execution {self.scope.exec_id} could not append its turn to session {self.id!r} of user "
                f"{self.user!r}: its {type(self.service).__name__} raised {type(cause).__name__}: {cause}. "
                "The turn is recorded. Retry the execution to append it."
            )
            error.__cause__ = cause
            raise self.scope.refuse(error) from None

    async def _publish_once(self, start: SessionSnapshot, events: list[Event]) -> bool:
        if not self.lacks(events):
            return False
        session = await self._existing(start)
        assert self._held is not None
        lacking = [event for event in events if event.id not in self._held]
        if not lacking:
            return False
        others = len(self._held) - (len(events) - len(lacking))
        is_overtaken = False
        if others != start.length or (start.last_id is not None and start.last_id not in self._held):
            history = await self._history(start)
            is_overtaken = not self._held <= {event.id for event in (*history, *events)}
            if not is_overtaken:
                lacking = [event for event in history if event.id not in self._held] + lacking
        withheld = self._keys_to_withhold(start, lacking, session)
        lacking = [_without(event, withheld) for event in lacking]
        # Events reused from another execution may be older than those they follow, and SQL services sort by time.
        latest = session.events[-1].timestamp if session.events else 0.0
        if is_overtaken or lacking[0].timestamp < latest - _TICK_SECONDS:
            now = max(time.time(), max(latest, session.last_update_time) + _TICK_SECONDS)
            lacking = [e.model_copy(update={"timestamp": now + n * _TICK_SECONDS}) for n, e in enumerate(lacking)]
        await self._append(session, lacking)
        return is_overtaken

    def _keys_to_withhold(self, start: SessionSnapshot, lacking: list[Event], session: Session) -> set[str]:
        """`user:` and `app:` keys that have moved on since the events were first published, to another session."""
        return self._moved_on(start, lacking, session) if start.session_id != self.id else set()

    def _moved_on(self, start: SessionSnapshot, lacking: list[Event], session: Session) -> set[str]:
        written = {
            key: value for event in lacking for key, value in event.actions.state_delta.items() if is_shared(key)
        }
        return {
            key
            for key in written.keys() & session.state.keys()
            if keyed_form(session.state[key]) not in map(keyed_form, (written[key], start.state.get(key)))
        }

    async def _existing(self, start: SessionSnapshot) -> Session:
        """The session, perhaps with only its last event. A lost one is made again from the start of the turn."""
        if self._held is not None and (tail := await self._get(GetSessionConfig(num_recent_events=1))):
            is_as_last_seen = tail.events[-1].id in self._held if tail.events else not self._held
            if is_as_last_seen:
                return tail
        return await self._fetch() or await self._recreate(start)

    async def _recreate(self, start: SessionSnapshot) -> Session:
        if self.is_persistent and start.session_id == self.id:
            error = KitaruStateError(
                f"Execution {self.scope.exec_id} cannot resume: session {self.id!r} of user {self.user!r} was "
                f"deleted from its {type(self.service).__name__}, and is not brought back unasked. "
                "Restore the session, or replay the execution to rebuild it."
            )
            raise self.scope.refuse(error)
        return await self._create({key: value for key, value in start.state.items() if not self._is_elsewhere(key)})

    def _is_elsewhere(self, key: str) -> bool:
        """Whether the service holds this key apart from the session, so that creating one must not set it back."""
        if not is_shared(key) or not isinstance(self.service, InMemorySessionService):
            return is_shared(key)
        scope, _, name = key.partition(":")
        users = self.service.user_state.get(self.app, {})
        return name in (self.service.app_state.get(self.app, {}) if scope == "app" else users.get(self.user, {}))

    async def _create(self, state: dict[str, Any]) -> Session:
        with contextlib.suppress(AlreadyExistsError):
            await self.service.create_session(app_name=self.app, user_id=self.user, session_id=self.id, state=state)
        session = await self._fetch()
        assert session is not None
        return session

    async def _append(self, session: Session, events: list[Event]) -> None:
        held, self._held = self._held, None  # after an error there is no telling which of them it has
        assert held is not None
        if append_all := getattr(self.service, "append_events", None):  # one transaction; not in ADK 2.12
            await append_all(session, events)
        else:
            for event in events:
                await self.service.append_event(session, event)
        await self.service.flush()
        held.update(event.id for event in events)
        self._held = held

    async def _fetch(self) -> Session | None:
        session = await self._get()
        self._held = None if session is None else {event.id for event in session.events}
        return session

    async def _get(self, config: GetSessionConfig | None = None) -> Session | None:
        return await self.service.get_session(app_name=self.app, user_id=self.user, session_id=self.id, config=config)

    async def _history(self, start: SessionSnapshot) -> list[Event]:
        await self.scope.journal.commit(ASYNC, durable=False)  # the chain may still be in the journal
        return await self.scope.journal.ask_store(ASYNC, self.scope.journal.store.load_chain, start.history)

    def _session(self, history: list[Event], state: dict[str, Any]) -> Session:
        updated_at = history[-1].timestamp if history else time.time()
        return Session.model_construct(
            id=self.requested_id,
            app_name=self.app,
            user_id=self.user,
            state=state,
            events=history,
            last_update_time=updated_at,
        )


def _without(event: Event, keys: set[str]) -> Event:
    if keys.isdisjoint(event.actions.state_delta):
        return event
    delta = {key: value for key, value in event.actions.state_delta.items() if key not in keys}
    return event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": delta})})

"""The services through which a turn reaches the world, and stand-ins that keep a replay's writes away from them."""

import contextvars
import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias, TypeVar

from google.adk.artifacts.base_artifact_service import ArtifactVersion, BaseArtifactService
from google.adk.artifacts.in_memory_artifact_service import InMemoryArtifactService
from google.adk.auth.auth_credential import AuthCredential
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.auth.credential_service.in_memory_credential_service import InMemoryCredentialService
from google.adk.auth.credential_service.session_state_credential_service import SessionStateCredentialService
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events.event import Event
from google.adk.memory.base_memory_service import BaseMemoryService, SearchMemoryResponse
from google.adk.memory.in_memory_memory_service import InMemoryMemoryService
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.runners import Runner
from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig, ListSessionsResponse
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session
from google.genai import types

T = TypeVar("T")

Place: TypeAlias = tuple[str, str, str]
"""App, user and session id."""

LetsThrough: TypeAlias = Callable[[object, str | None], Awaitable[bool]]
"""Whether a write may reach this real service. The string is the session's id, for an artifact that belongs to one."""

_IN_MEMORY: Final = (InMemorySessionService, InMemoryArtifactService, InMemoryMemoryService, InMemoryCredentialService)

in_stand_in = contextvars.ContextVar("kitaru_adk.in_stand_in", default=False)
"""A stand-in is at work, so the calls that it makes of other services are meant for those."""


@dataclass(frozen=True)
class Services:
    """All that a turn's agents can write to, apart from what their tools do."""

    sessions: BaseSessionService
    artifacts: BaseArtifactService | None
    memory: BaseMemoryService | None
    credentials: BaseCredentialService | None

    @classmethod
    def of(cls, runner: Runner) -> "Services":
        """The real ones."""
        return cls(runner.session_service, runner.artifact_service, runner.memory_service, runner.credential_service)

    def give_to(self, runner: Runner) -> None:
        """Make a copy of the user's runner use these."""
        runner.session_service = self.sessions
        runner.artifact_service = self.artifacts
        runner.memory_service = self.memory
        runner.credential_service = self.credentials


def is_persistent(service: object) -> bool:
    """Whether what a service holds, or the real one behind it, outlives the process."""
    return not isinstance(service.real if isinstance(service, _StandIn) else service, _IN_MEMORY)


def recent(session: Session, config: GetSessionConfig | None) -> Session:
    """A deep copy of a session, with the events that the config asks for."""
    return session.model_copy(update={"events": events_in(session.events, config)}).model_copy(deep=True)


def events_in(events: list[Event], config: GetSessionConfig | None) -> list[Event]:
    """Those of a session's events that the config asks for."""
    if config and config.after_timestamp:
        events = [event for event in events if event.timestamp >= config.after_timestamp]
    if config and config.num_recent_events is not None:
        events = events[max(len(events) - config.num_recent_events, 0) :]
    return events


async def _never(service: object, session_id: str | None) -> bool:
    return False


class Sandbox:
    """Holds, for one attempt, the writes that were kept from the real services. Reads see the real data under them."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[object, Any]] = {}

    def around(self, real: Services, lets_through: LetsThrough = _never) -> Services:
        """Stand-ins for these services, which keep every write that is not let through."""
        return Services(
            self.stand_in(real.sessions, BaseSessionService, lets_through),
            self.stand_in(real.artifacts, BaseArtifactService, lets_through),
            self.stand_in(real.memory, BaseMemoryService, lets_through),
            self.stand_in(real.credentials, BaseCredentialService, lets_through),
        )

    def stand_in(self, real: object, kind: type, lets_through: LetsThrough = _never) -> Any:
        """For one service, whose base class is `kind`."""
        if real is None or isinstance(real, SessionStateCredentialService):
            return real
        stand_in, make_kept = _STAND_INS[kind]
        return stand_in(real, self._kept_from(real, make_kept), lets_through)

    def _kept_from(self, service: object, make: Callable[[], T]) -> T:
        # A flow may make a new object for the same persistent service at each turn.
        key = type(service) if is_persistent(service) else id(service)
        kept: T = self._kept.setdefault(key, (service, make()))[1]
        return kept


def _as_stand_in(method: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    @functools.wraps(method)
    async def marked(*args: Any, **kwargs: Any) -> T:
        token = in_stand_in.set(True)
        try:
            return await method(*args, **kwargs)
        finally:
            in_stand_in.reset(token)

    return marked


class _StandIn:
    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if inspect.iscoroutinefunction(method):
                setattr(cls, name, _as_stand_in(method))

    def __init__(self, real: Any, kept: Any, lets_through: LetsThrough) -> None:
        self.real = real
        self._kept = kept
        self._lets_through = lets_through

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    async def _is_real(self, session_id: str | None = None) -> bool:
        return await self._lets_through(self.real, session_id)


class KeptSessions(_StandIn, BaseSessionService):
    """The stand-in for a session service."""

    real: BaseSessionService
    _kept: dict[Place, Session | None]

    def holds(self, place: Place) -> bool:
        """Whether the sandbox has its own word on this session."""
        return place in self._kept

    def kept(self, place: Place) -> Session | None:
        """The sandbox's own object."""
        return self._kept.get(place)

    def keep(self, place: Place, session: Session | None) -> None:
        """From now on this is the session, or there is none, whatever the real service has."""
        self._kept[place] = session

    async def create_session(
        self, *, app_name: str, user_id: str, state: Any = None, session_id: str | None = None, **options: Any
    ) -> Session:
        owner: dict[str, Any] = {"app_name": app_name, "user_id": user_id}
        if await self._is_real():
            return await self.real.create_session(**owner, state=state, session_id=session_id, **options)
        if session_id and await self.get_session(**owner, session_id=session_id):
            raise AlreadyExistsError(f"Session with id {session_id} already exists.")
        session = Session(**owner, id=session_id or Event.new_id(), state=state or {}, last_update_time=time.time())
        self._kept[app_name, user_id, session.id] = session
        return recent(session, None)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        if (place := (app_name, user_id, session_id)) not in self._kept:
            return await self.real.get_session(app_name=app_name, user_id=user_id, session_id=session_id, config=config)
        session = self._kept[place]
        return session and recent(session, config)

    async def append_event(self, session: Session, event: Event) -> Event:
        if (place := (session.app_name, session.user_id, session.id)) not in self._kept:
            if await self._is_real():
                return await self.real.append_event(session, event)
            self._kept[place] = await self.real.get_session(app_name=place[0], user_id=place[1], session_id=place[2])
        await super().append_event(session, event)
        if kept := self._kept[place]:
            await super().append_event(kept, event)
        return event

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        return [await self.append_event(session, event) for event in events]

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        if await self._is_real():
            await self.real.delete_session(app_name=app_name, user_id=user_id, session_id=session_id)
        self._kept[app_name, user_id, session_id] = None

    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        listed = await self.real.list_sessions(app_name=app_name, user_id=user_id)
        sessions = {(app_name, found.user_id, found.id): found for found in listed.sessions} | self._kept
        own = (found for (app, user, _), found in sessions.items() if app == app_name and user_id in (None, user))
        return ListSessionsResponse(sessions=[found.model_copy(update={"events": []}) for found in own if found])

    async def get_user_state(self, **arguments: Any) -> dict[str, Any]:
        return await self.real.get_user_state(**arguments)


@dataclass
class _File:
    """An artifact that was written to in the sandbox."""

    hides_real: bool = False
    versions: dict[int, tuple[types.Part, ArtifactVersion]] = field(default_factory=dict)


class _Artifacts(_StandIn, BaseArtifactService):
    real: BaseArtifactService
    _kept: dict[tuple[str, str, str | None, str], _File]

    async def save_artifact(self, *, artifact: Any, custom_metadata: Any = None, **place: Any) -> int:
        if (key := _file_key(**place)) not in self._kept and await self._is_real(key[2]):
            return await self.real.save_artifact(artifact=artifact, custom_metadata=custom_metadata, **place)
        version = max(await self.list_versions(**place), default=-1) + 1
        part = types.Part.model_validate(artifact).model_copy(deep=True)
        described = ArtifactVersion(
            version=version,
            canonical_uri=f"memory://{place['filename']}/versions/{version}",
            custom_metadata=custom_metadata or {},
            mime_type=part.inline_data.mime_type if part.inline_data else None,
        )
        self._kept.setdefault(key, _File()).versions[version] = (part, described)
        return version

    async def delete_artifact(self, **place: Any) -> None:
        if (key := _file_key(**place)) not in self._kept and await self._is_real(key[2]):
            await self.real.delete_artifact(**place)
        else:
            self._kept[key] = _File(hides_real=True)

    async def load_artifact(self, *, version: int | None = None, **place: Any) -> types.Part | None:
        file = self._file(place)
        if found := file.versions.get(max(file.versions, default=-1) if version is None else version):
            return found[0].model_copy(deep=True)
        return None if file.hides_real else await self.real.load_artifact(version=version, **place)

    async def get_artifact_version(self, *, version: int | None = None, **place: Any) -> ArtifactVersion | None:
        file = self._file(place)
        if found := file.versions.get(max(file.versions, default=-1) if version is None else version):
            return found[1]
        return None if file.hides_real else await self.real.get_artifact_version(version=version, **place)

    async def list_versions(self, **place: Any) -> list[int]:
        file = self._file(place)
        return [*(() if file.hides_real else await self.real.list_versions(**place)), *file.versions]

    async def list_artifact_versions(self, **place: Any) -> list[ArtifactVersion]:
        file = self._file(place)
        real = () if file.hides_real else await self.real.list_artifact_versions(**place)
        return [*real, *(described for _, described in file.versions.values())]

    async def list_artifact_keys(self, **owner: Any) -> list[str]:
        kept = {key[3]: file for key, file in self._kept.items() if key == _file_key(**owner, filename=key[3])}
        real = set(await self.real.list_artifact_keys(**owner)) - kept.keys()
        return sorted(real | {name for name, file in kept.items() if file.versions})

    def _file(self, place: dict[str, Any]) -> _File:
        return self._kept.get(_file_key(**place)) or _File()


def _file_key(
    *, app_name: str, user_id: str, filename: str, session_id: str | None = None
) -> tuple[str, str, str | None, str]:
    return app_name, user_id, None if filename.startswith("user:") else session_id, filename


@dataclass
class _Memories:
    service: InMemoryMemoryService = field(default_factory=InMemoryMemoryService)
    forgotten: set[str] = field(default_factory=set)


class _Memory(_StandIn, BaseMemoryService):
    real: BaseMemoryService
    _kept: _Memories

    async def add_session_to_memory(self, session: Session) -> None:
        await (self.real if await self._is_real() else self._kept.service).add_session_to_memory(session)

    async def add_events_to_memory(self, **arguments: Any) -> None:
        await (self.real if await self._is_real() else self._kept.service).add_events_to_memory(**arguments)

    async def add_memory(self, *, memories: Any, **arguments: Any) -> None:
        if await self._is_real():
            await self.real.add_memory(memories=memories, **arguments)
        else:
            events = [Event(author=memory.author or "user", content=memory.content) for memory in memories]
            await self._kept.service.add_events_to_memory(events=events, **arguments)

    async def delete_memory(self, *, memory_id: str | None = None, **owner: Any) -> None:
        if await self._is_real():
            await self.real.delete_memory(memory_id=memory_id, **owner)
        elif memory_id is not None:
            self._kept.forgotten.add(memory_id)

    async def search_memory(self, **arguments: Any) -> SearchMemoryResponse:
        found: list[MemoryEntry] = list((await self.real.search_memory(**arguments)).memories)
        kept = await self._kept.service.search_memory(**arguments)
        found += [memory for memory in kept.memories if all(memory.content != real.content for real in found)]
        return SearchMemoryResponse(memories=[memory for memory in found if memory.id not in self._kept.forgotten])


class _Credentials(_StandIn, BaseCredentialService):
    real: BaseCredentialService
    _kept: InMemoryCredentialService

    async def load_credential(self, auth_config: Any, callback_context: Any) -> AuthCredential | None:
        kept = await self._kept.load_credential(auth_config, callback_context)
        return kept or await self.real.load_credential(auth_config, callback_context)

    async def save_credential(self, auth_config: Any, callback_context: Any) -> None:
        await (self.real if await self._is_real() else self._kept).save_credential(auth_config, callback_context)


_STAND_INS: Final[dict[type, tuple[type[_StandIn], Callable[[], object]]]] = {
    BaseSessionService: (KeptSessions, dict),
    BaseArtifactService: (_Artifacts, dict),
    BaseMemoryService: (_Memory, _Memories),
    BaseCredentialService: (_Credentials, InMemoryCredentialService),
}

"""Artifacts. A save goes straight to the real service and is recorded with its bytes, so that it can be made again."""

import contextvars
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any, Final, NamedTuple

from google.adk.artifacts.base_artifact_service import ArtifactVersion, BaseArtifactService
from google.adk.events.event import Event
from google.genai import types

from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.services import is_persistent
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.runtime import ASYNC
from kitaru_adk.store import Store
from kitaru_adk.store.records import EntryRecord

ARTIFACT: Final = "artifact"
USER_PREFIX: Final = "user:"
"""Before the name of a file that all of a user's sessions share."""


class Saved(NamedTuple):
    filename: str
    part: types.Part
    metadata: dict[str, Any] | None
    version: int


class CallSaves:
    """What one tool call has saved, in all its tries. A try that saves what an earlier one did adds no version."""

    def __init__(self) -> None:
        self.made: list[Saved] = []
        self._unrepeated: list[Saved] = []
        """The saves of earlier tries that this one may yet make again."""
        self._repeated: dict[str, tuple[TurnArtifacts, Saved]] = {}
        """By file name, this try's latest save, if that was such a repeat."""

    def begin_try(self) -> None:
        """The call is about to run."""
        self._unrepeated, self._repeated = list(self.made), {}

    def repeat(self, service: "TurnArtifacts", filename: str, part: types.Part) -> Saved | None:
        """The earlier try's save that this one repeats. None once the tries differ in what they save to that file."""
        earlier = next((saved for saved in self._unrepeated if saved.filename == filename), None)
        if earlier is None or _payload(earlier.part) != _payload(part):
            self.forget(filename)
            return None
        self._unrepeated.remove(earlier)
        self._repeated[filename] = service, earlier
        return earlier

    def forget(self, filename: str) -> None:
        """What this try saves to the file from now on is really saved."""
        self._unrepeated = [saved for saved in self._unrepeated if saved.filename != filename]
        self._repeated.pop(filename, None)

    def ahead(self, filename: str) -> list[int]:
        """The versions that this try has not come to, of a file whose saves it has begun to repeat."""
        return [
            saved.version for saved in self._unrepeated if saved.filename == filename and filename in self._repeated
        ]

    async def end_try(self) -> dict[str, int]:
        """Where an earlier try went further, make this one's last save the latest again. Gives those new versions."""
        versions = {}
        for filename, (service, saved) in list(self._repeated.items()):
            if self.ahead(filename):
                self.forget(filename)
                versions[filename] = await service.save_own(filename, saved.part, saved.metadata)
        return versions


collectors: contextvars.ContextVar[tuple[CallSaves, ...]] = contextvars.ContextVar("kitaru_adk.saves", default=())
"""One for each enclosing tool call, to gather what it saves."""


def read(store: Store, entries: Iterable[EntryRecord]) -> list[Saved]:
    return [Saved(**store.load(entry.data)) for entry in entries if entry.kind == ARTIFACT]


class TurnArtifacts(BaseArtifactService):
    """The artifact service that one turn sees. Versions that it has not yet come to are hidden from it."""

    def __init__(
        self,
        real: BaseArtifactService,
        session: SessionPublisher,
        start: SessionSnapshot,
        slot: str,
        recorded: list[Saved],
        *,
        earlier_turns: list[Event] | None = None,
        before_change: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """With `earlier_turns`, an earlier attempt may have died between a save and its record."""
        self._real = real
        self._session = session
        self._start = start
        self._slot = slot
        self._earlier_turns = earlier_turns
        self._before_change = before_change
        self._ahead = session.artifacts_ahead
        self._recorded = {(saved.filename, saved.version) for saved in recorded}
        for saved in recorded:
            self._ahead[saved.filename].setdefault(saved.version, saved.part)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    async def save_artifact(self, **arguments: Any) -> int:
        if not self._is_own(arguments):
            return await self._real.save_artifact(**arguments)
        part = types.Part.model_validate(arguments["artifact"]).model_copy(deep=True)
        return await self.save_own(arguments["filename"], part, arguments.get("custom_metadata"))

    async def save_own(self, filename: str, part: types.Part, metadata: dict[str, Any] | None) -> int:
        """Save a file of the turn's session, and record that."""
        if repeated := list(filter(None, (call.repeat(self, filename, part) for call in collectors.get()))):
            return repeated[0].version
        saved = Saved(filename, part, metadata, await self.put(filename, part, metadata))
        if (filename, saved.version) not in self._recorded:
            self._recorded.add((filename, saved.version))
            scope = self._session.scope
            with scope.journal.guarded():
                data = scope.journal.pack(saved._asdict(), f"The artifact {filename!r}")
            scope.journal.add_entry(self._slot, ARTIFACT, data)
            await scope.journal.commit(ASYNC, durable=False)  # so that a crash leaves at most one save unexplained
        for collector in collectors.get():
            collector.made.append(saved)
        return saved.version

    async def put(self, filename: str, part: types.Part, metadata: dict[str, Any] | None) -> int:
        """Save an artifact, unless this very save has been made before."""
        ahead = self._ahead[filename]
        recorded = next((version for version in ahead if _payload(ahead[version]) == _payload(part)), None)
        if recorded is not None and self._keeps_what_was_saved(filename):
            version = recorded  # if it is gone, someone has deleted it
        elif (found := await self._find(filename, part)) is not None:
            version = found
        else:
            if recorded is None:
                await self._about_to_change()
            version = await self._real.save_artifact(**self._place(filename), artifact=part, custom_metadata=metadata)
        ahead.pop(version, None)
        return version

    def _keeps_what_was_saved(self, filename: str) -> bool:
        """Whether the recorded saves of this file went to the very place that it would now be saved to."""
        session = self._session
        is_same_place = filename.startswith(USER_PREFIX) or self._start.session_id == session.requested_id
        return is_same_place and is_persistent(self._real) and not session.is_fork

    async def _find(self, filename: str, part: types.Part) -> int | None:
        if not self._ahead[filename] and self._earlier_turns is None:
            return None
        versions = await self._real.list_versions(**self._place(filename))
        candidates = [version for version in self._ahead[filename] if version in versions]
        if versions and self._is_unexplained(filename, versions[-1]):
            candidates.append(versions[-1])
        for version in candidates:
            if _payload(await self._real.load_artifact(**self._place(filename), version=version)) == _payload(part):
                return version
        return None

    async def load_artifact(self, **arguments: Any) -> types.Part | None:
        pinned = await self._pinned(arguments)
        return pinned and await self._real.load_artifact(**pinned)

    async def get_artifact_version(self, **arguments: Any) -> ArtifactVersion | None:
        pinned = await self._pinned(arguments)
        return pinned and await self._real.get_artifact_version(**pinned)

    async def list_versions(self, **arguments: Any) -> list[int]:
        hidden = self._hidden(arguments)
        return [v for v in await self._real.list_versions(**self._redirected(arguments)) if v not in hidden]

    async def list_artifact_versions(self, **arguments: Any) -> list[ArtifactVersion]:
        hidden = self._hidden(arguments)
        listed = await self._real.list_artifact_versions(**self._redirected(arguments))
        return [found for found in listed if found.version not in hidden]

    async def list_artifact_keys(self, **arguments: Any) -> list[str]:
        names = await self._real.list_artifact_keys(**self._redirected(arguments))
        return [name for name in names if await self._pinned(arguments | {"filename": name})]

    async def delete_artifact(self, **arguments: Any) -> None:
        await self._about_to_change()
        await self._real.delete_artifact(**self._redirected(arguments))
        if self._is_own(arguments):
            self._ahead[arguments["filename"]].clear()  # so that what the turn saves next is really saved
            for call in collectors.get():
                call.forget(arguments["filename"])

    async def _about_to_change(self) -> None:
        if self._before_change is not None:
            await self._before_change()

    def _is_unexplained(self, filename: str, version: int) -> bool:
        if self._earlier_turns is None or (filename, version) in self._recorded:
            return False
        return all(event.actions.artifact_delta.get(filename) != version for event in self._earlier_turns)

    def _place(self, filename: str) -> dict[str, Any]:
        session = self._session
        return {"app_name": session.app, "user_id": session.user, "session_id": session.id, "filename": filename}

    def _is_own(self, arguments: dict[str, Any]) -> bool:
        session = self._session
        is_own_user = (arguments["app_name"], arguments["user_id"]) == (session.app, session.user)
        return is_own_user and arguments.get("session_id") in (session.requested_id, session.id)

    def _redirected(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {"session_id": self._session.id} if self._is_own(arguments) else arguments

    def _hidden(self, arguments: dict[str, Any]) -> Collection[int]:
        if not self._is_own(arguments):
            return ()
        filename = arguments["filename"]
        return {*self._ahead.get(filename, ()), *(n for call in collectors.get() for n in call.ahead(filename))}

    async def _pinned(self, arguments: dict[str, Any]) -> Any:
        """The arguments, with "the latest version" made the latest that is not hidden. None if there is none."""
        if arguments.get("version") is not None or not self._hidden(arguments):
            return self._redirected(arguments)
        versions = await self.list_versions(**{name: value for name, value in arguments.items() if name != "version"})
        return self._redirected(arguments) | {"version": versions[-1]} if versions else None


async def copy_session(session: SessionPublisher, service: BaseArtifactService, source_id: str) -> None:
    """Give a fork its source's artifacts, as far as the replay has come. After a crash it adds only the rest."""
    owner: dict[str, Any] = {"app_name": session.app, "user_id": session.user}
    for filename in await service.list_artifact_keys(**owner, session_id=source_id):
        if filename.startswith(USER_PREFIX):
            continue
        old, new = (owner | {"filename": filename, "session_id": place} for place in (source_id, session.id))
        listed = await service.list_artifact_versions(**old)
        reached = [found for found in listed if found.version not in session.artifacts_ahead[filename]]
        for found in reached[len(await service.list_versions(**new)) :]:
            if part := await service.load_artifact(**old, version=found.version):
                await service.save_artifact(**new, artifact=part, custom_metadata=found.custom_metadata or None)


def _payload(part: types.Part | None) -> Any:
    """What survives every service: some give text back as bytes."""
    if part is None or part.file_data:
        return part and part.file_data
    return part.inline_data.data if part.inline_data else (part.text or "").encode(errors="surrogatepass")

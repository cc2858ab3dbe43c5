"""The sessions that one attempt has used, and the one place where a turn's services are chosen."""

from dataclasses import dataclass
from typing import Any

from google.adk.runners import Runner

from kitaru_adk.adk.sessions import fork, redirection
from kitaru_adk.adk.sessions.backtested import BacktestedSession, RecordedStarts
from kitaru_adk.adk.sessions.connections import share_across_loops
from kitaru_adk.adk.sessions.fork import ReplayedSession, SourceTurns
from kitaru_adk.adk.sessions.publisher import ASSIGNED_ID, SessionPublisher
from kitaru_adk.adk.sessions.services import Place, Sandbox, Services
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.runtime import ASYNC, Mode, Scope
from kitaru_adk.store.records import CheckpointRecord


@dataclass(frozen=True)
class TurnServices:
    """A turn's one way to the world: `services` for its agents, and a `publisher` for its own session."""

    services: Services
    publisher: SessionPublisher


class Sessions:
    """Owns one attempt's publishers, one for each session, and its sandbox."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._sandbox = Sandbox()
        self._known: dict[tuple[int, Place], SessionPublisher] = {}
        self._last_used: dict[Place, SessionPublisher] = {}
        self._skipped: list[tuple[CheckpointRecord, SessionSnapshot]] = []
        self._skipped_count = 0
        self._source: SourceTurns | None = None
        self._starts: RecordedStarts | None = None
        self._assigned_ids: dict[Place, dict[str, str]] | None = None

    async def for_turn(self, runner: Runner, user: str, session_id: str) -> TurnServices:
        """The services that the execution's mode allows: the real ones, a fork's, or a sandbox's."""
        scope, real = self._scope, Services.of(runner)
        share_across_loops(real.sessions)
        is_sandboxed = scope.mode.is_dry_run
        services = self._sandbox.around(real) if is_sandboxed else real
        place = await self._place(runner.app_name, user, session_id.strip())
        starts = await self._recorded_starts() if scope.mode is Mode.BACKTEST else None
        if (publisher := self._known.get(key := (id(real.sessions), place))) is None:
            if starts is not None:
                publisher = BacktestedSession(scope, services, place, starts)
            elif scope.source_history is None:
                publisher = SessionPublisher(scope, services, place)
            else:
                publisher = ReplayedSession(scope, services, place, is_sandboxed=is_sandboxed)
            assert self._assigned_ids is not None
            publisher.assigned_ids = self._assigned_ids.setdefault(place, {})
            publisher.id = publisher.assigned_ids.get(publisher.id, publisher.id)
            self._known[key] = publisher
        publisher.artifact_service = services.artifacts or publisher.artifact_service  # runners may share only sessions
        if isinstance(publisher, ReplayedSession):
            self._source = self._source or await scope.journal.ask_store(ASYNC, SourceTurns, scope)
            await publisher.prepare(self._source)
            if not is_sandboxed:
                services = self._sandbox.around(real, publisher.lets_through)
        if publisher.is_persistent:  # a flow may make a new runner and service for each turn
            previous = self._last_used.get(place, publisher)
            self._last_used[place] = publisher
            if previous is not publisher:
                publisher.follow(previous)
        return TurnServices(services, publisher)

    async def redirect(self, real: object, kind: type, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In a backtest: make in the sandbox a call that was made of a real service, whose base class is `kind`."""
        stand_in = self._sandbox.stand_in(real, kind)
        return await redirection.redirected(stand_in, await self._recorded_starts(), name, args, kwargs)

    async def _recorded_starts(self) -> RecordedStarts:
        if self._starts is None:
            starts = await self._scope.journal.ask_store(ASYNC, RecordedStarts, self._scope)
            self._starts = self._starts or starts  # a turn beside this one may have been quicker
        return self._starts

    async def take_skipped(self, place: Place) -> list[tuple[CheckpointRecord, SessionSnapshot]]:
        """This session's turns that lie inside a checkpoint that was reused whole, and are not yet restored."""
        scope = self._scope
        skipped, self._skipped_count = scope.skipped[self._skipped_count :], len(scope.skipped)
        for record in skipped:
            if record.kind == "turn" and (start := await snapshot_of(scope, record)):
                self._skipped.append((record, start))
        taken = [(record, start) for record, start in self._skipped if start.place == place]
        self._skipped = [(record, start) for record, start in self._skipped if start.place != place]
        return taken

    async def _place(self, app: str, user: str, session_id: str) -> Place:
        """A result names the session that its turn went to. A request for that one means the session it stands for."""
        scope = self._scope
        if self._assigned_ids is None:
            self._assigned_ids = await scope.journal.ask_store(ASYNC, self._read_assigned_ids)
        is_fork = session_id.endswith(fork.fork_suffix(scope))
        for place, assigned in self._assigned_ids.items():
            is_meant = session_id in assigned.values() or (is_fork and session_id == fork.fork_id(scope, place[2]))
            if is_meant and place[:2] == (app, user):
                return place
        return app, user, session_id.removesuffix(fork.fork_suffix(scope))

    def _read_assigned_ids(self) -> dict[Place, dict[str, str]]:
        scope = self._scope
        assigned: dict[Place, dict[str, str]] = {}
        for entries in list(scope.history.entries.values()):
            for data in (scope.journal.store.load(entry.data) for entry in entries if entry.kind == ASSIGNED_ID):
                if data["exec_id"] == scope.exec_id:  # and not copied with another execution's turn
                    assigned.setdefault(tuple(data["place"]), {})[data["asked"]] = data["assigned"]
        return assigned


async def snapshot_of(scope: Scope, record: CheckpointRecord) -> SessionSnapshot | None:
    """The session as a recorded turn found it. None if the turn never got that far."""
    journal = scope.journal
    return await journal.ask_store(ASYNC, SessionSnapshot.read, journal.store, journal.entries(record.slot))

"""The real sessions that one attempt has used, and bringing its recorded turns back into them."""

from typing import Any

from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions import artifacts, events, fork
from kitaru_adk.adk.sessions.artifacts import TurnArtifacts
from kitaru_adk.adk.sessions.events import StoredEvent
from kitaru_adk.adk.sessions.fork import Place, ReplayedSession, SourceTurns
from kitaru_adk.adk.sessions.publisher import SessionPublisher
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.runtime import ASYNC, Scope
from kitaru_adk.store.records import CheckpointRecord


class Sessions:
    """The real sessions that one attempt has used."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._known: dict[tuple[int, str, str, str], SessionPublisher] = {}
        self._last_used: dict[Place, SessionPublisher] = {}
        self._skipped: list[tuple[CheckpointRecord, SessionSnapshot]] = []
        self._skipped_count = 0
        self._source: SourceTurns | None = None

    def find(self, runner: Any, user: str, session_id: str) -> SessionPublisher:
        scope = self._scope
        session_id = session_id.strip().removesuffix(fork.fork_suffix(scope))
        key = (id(runner.session_service), runner.app_name, user, session_id)
        if key not in self._known:
            arguments = (scope, runner.session_service, runner.artifact_service, *key[1:])
            is_replay = scope.source_history is not None
            self._known[key] = ReplayedSession(*arguments) if is_replay else SessionPublisher(*arguments)
        real = self._known[key]
        real.artifact_service = runner.artifact_service or real.artifact_service  # runners may share only sessions
        return real

    def _read_source(self) -> SourceTurns:
        self._source = self._source or SourceTurns(self._scope)
        return self._source

    async def catch_up(self, real: SessionPublisher) -> None:
        """Restore this session's turns that lie inside a checkpoint that was reused whole."""
        scope = self._scope
        if isinstance(real, ReplayedSession):
            await real.prepare(await scope.journal.ask_store(ASYNC, self._read_source))
        if real.is_persistent:  # a flow may make a new runner and service for each turn
            previous, self._last_used[real.place] = self._last_used.get(real.place, real), real
            if previous is not real:
                real.follow(previous)
        skipped, self._skipped_count = scope.skipped[self._skipped_count :], len(scope.skipped)
        for record in skipped:
            if record.kind == "turn" and (start := await snapshot_of(scope, record)):
                self._skipped.append((record, start))
        for record, start in [
            (r, start) for r, start in self._skipped if (start.app, start.user, start.session_id) == real.place
        ]:
            self._skipped.remove((record, start))
            outcome = await scope.journal.load(ASYNC, record.result)
            stored = await recorded_events(scope, record, outcome)
            await restore_turn(real, record, start, stored, is_whole=outcome is not None)
            real.pending.after((), [json_form(item.event) for item in stored])


async def append_turn(
    real: SessionPublisher, start: SessionSnapshot, stored: list[StoredEvent], *, is_whole: bool
) -> bool:
    await real.scope.journal.flush(ASYNC)  # or a power cut could leave events in the session that no record explains
    return await real.publish(start, [item.event for item in stored], is_whole=is_whole)


async def restore_turn(
    real: SessionPublisher,
    record: CheckpointRecord,
    start: SessionSnapshot,
    stored: list[StoredEvent],
    *,
    is_whole: bool,
) -> bool:
    scope = real.scope
    real.known_agents.update(start.agents)
    is_overtaken = await append_turn(real, start, stored, is_whole=is_whole)
    saves = await scope.journal.ask_store(
        ASYNC, artifacts.read, scope.journal.store, scope.journal.entries(record.slot)
    )
    if saves and real.artifact_service is not None:
        service = TurnArtifacts(real.artifact_service, real, record.slot, saves)
        for saved in saves:
            await service.put(saved.filename, saved.part, saved.metadata)
    return is_overtaken


async def snapshot_of(scope: Scope, record: CheckpointRecord) -> SessionSnapshot | None:
    return await scope.journal.ask_store(
        ASYNC, SessionSnapshot.read, scope.journal.store, scope.journal.entries(record.slot)
    )


async def recorded_events(scope: Scope, record: CheckpointRecord, outcome: Any) -> list[StoredEvent]:
    entries = scope.journal.entries(record.slot)
    stored = await scope.journal.ask_store(ASYNC, events.read, scope.journal.store, entries)
    if outcome is None:
        return events.settled(stored)
    by_id = {item.event.id: item for item in stored}
    return [by_id[event_id] for event_id in outcome["events"]]

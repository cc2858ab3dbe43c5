"""What a flow does with its children, as recorded calls: starting one, and reading how they stand or how they ended.

They are containers, so a replay never answers them from its source: it replays the child, and reads that.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NoReturn

from kitaru_adk import hints
from kitaru_adk.errors import KitaruStateError, KitaruTimeoutError, KitaruUsageError
from kitaru_adk.runtime.api.handle import error_of
from kitaru_adk.runtime.engine.call import Call
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.engine.waits import Question
from kitaru_adk.runtime.execution.children import ChildLauncher
from kitaru_adk.runtime.execution.driver import DRY_RUN_STOPPED
from kitaru_adk.runtime.execution.views import require_execution
from kitaru_adk.runtime.failures import rebuild_error
from kitaru_adk.runtime.host import wake_from
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store import children
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus, Influence
from kitaru_adk.values import Packed, View

_POLL_SECONDS: Final = 0.05
_RECHECK_SECONDS: Final = 10.0
"""How often a parked parent looks at an execution that is not its own child, and so will not wake it."""


@dataclass(frozen=True)
class Child:
    """A child, as its parent's code knows it."""

    launcher: ChildLauncher
    exec_id: str
    slot: str
    """Of the call that started it. Unlike its id, that is the same in a replay."""


@dataclass(kw_only=True, eq=False)
class _ChildCall(Call):
    kind = "flow"

    scope: Scope
    io: IOMode
    is_container: bool = True
    _failed: dict[str, int] = field(default_factory=dict)
    """By id, the epoch of each child whose failure this call has met."""

    async def inputs(self) -> dict[str, Any]:
        return {"arguments": self.arguments}

    def effects(self) -> Any:
        return {"failed": list(map(list, self._failed.items()))} if self._failed else None

    async def admit(self, scope: Scope, io: IOMode) -> None:
        """The call has an error only if its parent is retried for it. Each failure is retried once, by its epoch."""
        assert self.record is not None
        journal = scope.journal
        if self.record.failure is not None and (effects := await journal.load(io, self.record.effects)):
            failed = dict(effects["failed"])
            for child in await journal.ask_store(io, journal.store.attempts.retry_children, journal.lease, failed):
                await wake_from(io, journal.store, child)

    async def _fail_with(self, unsuccessful: Sequence[ExecutionRecord]) -> NoReturn:
        journal, first = self.scope.journal, unsuccessful[0]
        self._failed = {child.exec_id: child.epoch for child in unsuccessful}
        error = await journal.ask_store(self.io, error_of, journal.store, first)
        if first.status == ExecutionStatus.FAILED:
            raise error from rebuild_error(await journal.load(self.io, first.failure))
        raise error


@dataclass(kw_only=True, eq=False)
class Start(_ChildCall):
    """`run`, `run_async` or `submit`. Its result is the child's id."""

    launcher: ChildLauncher
    bound: dict[str, Packed]

    @property
    def label(self) -> str:
        return self.launcher.definition.label

    async def inputs(self) -> dict[str, Any]:
        return {"arguments": self.bound}

    def check_substitute(self, value: Any) -> Any:
        raise KitaruUsageError(
            f"The start of {self.label} has no result to replace. Replace what is read of it, "
            f"as in outputs={{'{self.name}.get': ...}}."
        )

    async def run(self) -> str:
        assert self.record is not None
        scope, launcher, io = self.scope, self.launcher, self.io
        if self.is_atomic:
            return launcher.put_in_journal(scope, self.record, self.bound).exec_id
        child = await launcher.create(scope, self.record, self.bound, io)
        while child.inline or not launcher.queues:
            child = await launcher.carry_on(scope, child, io)
            if child.status != ExecutionStatus.RUNNING or child.parent_id != scope.exec_id:
                break
            await io.sleep(_POLL_SECONDS)  # after a crash or a retry, a worker may have come to it first
            child = await scope.journal.ask_store(io, require_execution, launcher.store, child.exec_id)
        if scope.mode.is_dry_run and child.status == ExecutionStatus.CANCELLED and child.failure is not None:
            stop = (await scope.journal.load(io, child.failure, View.JSON))["message"]
            raise scope.end_dry_run(f"{stop.removeprefix(DRY_RUN_STOPPED).removesuffix('.')} (in {self.label})")
        if child.status == ExecutionStatus.FAILED and not launcher.queues:
            await self._fail_with([child])
        return child.exec_id


@dataclass(kw_only=True, eq=False)
class _Read(_ChildCall):
    children: Sequence[Child]
    _seen: list[ExecutionRecord] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.name}()"

    async def admit(self, scope: Scope, io: IOMode) -> None:
        assert self.record is not None
        self.record.read_only = True
        await super().admit(scope, io)
        await self._look(scope)
        if (consent := scope.attempt.consent) is not None:
            numbers = [child.number for child in self._seen]
            if await scope.journal.ask_store(io, children.has_chance, scope.journal.store.database, numbers):
                self.record.influence = Influence.CHANCE
                consent.note_running(self.record)

    async def _look(self, scope: Scope) -> None:
        """Read the children, and carry on those that are not left to the workers."""
        self._seen = await scope.journal.ask_store(self.io, self._read)
        for index, (child, seen) in enumerate(zip(self.children, self._seen, strict=True)):
            if seen.ended_at is None and (seen.inline or not child.launcher.queues or self._holds_its_thread):
                self._seen[index] = await child.launcher.carry_on(scope, seen, self.io)

    @property
    def _holds_its_thread(self) -> bool:
        return False

    def _read(self) -> list[ExecutionRecord]:
        store = self.scope.journal.store
        found = children.by_ids(store.database, [child.exec_id for child in self.children])
        return [
            child.launcher.last_to_take_over(found.get(child.exec_id) or require_execution(store, child.exec_id))
            for child in self.children
        ]


@dataclass(kw_only=True, eq=False)
class Status(_Read):
    """`handle.status`."""

    async def run(self) -> str:
        return str(self._seen[0].status)


@dataclass(kw_only=True, eq=False)
class Results(_Read):
    """`gather`. It parks until the children have ended. Inside a checkpoint, which cannot park, it blocks."""

    timeout: float | None = None
    may_block: bool = True
    keeps_failures: bool = False
    """Its result then gives the indexes of the children that did not complete, and it raises for none."""

    async def wait_for_order(self, effects: Any, *, recorded: bool) -> None:
        """Another branch has parked, so this call will not start. The children's end must wake the parent even so."""
        scope = self.scope
        if not recorded and scope.call is None and scope.attempt.lifecycle.parking:
            self._seen = await scope.journal.ask_store(self.io, self._read)
            self._prepare_to_park()

    @property
    def _holds_its_thread(self) -> bool:
        return self.scope.call is not None and self.may_block  # so no worker may be free for the children

    @property
    def _unfinished(self) -> list[ExecutionRecord]:
        return [child for child in self._seen if not ExecutionStatus(child.status).is_finished]

    async def _look(self, scope: Scope) -> None:
        began = time.monotonic()
        await super()._look(scope)
        if self.scope.call is None and self._prepare_to_park():
            raise await scope.park_after_others(self.io)
        while self._holds_its_thread and self._unfinished and not scope.is_left_behind:
            if self.timeout is not None and time.monotonic() >= began + self.timeout:
                break
            await self.io.sleep(_POLL_SECONDS)
            await scope.journal.check_in(self.io)
            await super()._look(scope)

    def _prepare_to_park(self) -> bool:
        """Say what is to wake the parent. False if there is nothing to wait for, or no time left."""
        assert self.record is not None
        scope, record, unfinished = self.scope, self.record, self._unfinished
        if not unfinished:
            return False
        if self.timeout is not None:
            about = f"children {record.slot} {record.attempts}"
            if scope.ask(Question(name=self.name, about=about, timer=True, expires_in=self.timeout)) is not None:
                return False
        if own := [child.number for child in unfinished if child.parent_id == scope.exec_id]:
            scope.attempt.awaited_children.update(own)
        else:
            scope.waits.keep_open([], recheck_in=_RECHECK_SECONDS)
        return True

    async def run(self) -> Any:
        for child in self._unfinished:
            if self.timeout is not None:
                raise KitaruTimeoutError(
                    f"Execution {child.exec_id} is still {child.status} after {self.timeout:g} s. It was not stopped."
                )
            raise KitaruStateError(
                f"Execution {child.exec_id} is {child.status}, and a checkpoint or tool cannot park until it has a "
                "result. Call get() in the flow's body, or wait() to block here. "
                f"See `{hints.command(self.scope.journal.store, 'get', child.exec_id)}`."
            )
        failed = [index for index, child in enumerate(self._seen) if child.status != ExecutionStatus.COMPLETED]
        if failed and not self.keeps_failures:
            await self._fail_with([self._seen[index] for index in failed])
        results = await self.scope.journal.ask_store(self.io, self._results)
        return {"results": results, "failed": failed} if self.keeps_failures else results

    def _results(self) -> list[Any]:
        return [self.scope.journal.store.load(child.result) for child in self._seen]


@dataclass(kw_only=True, eq=False)
class Result(Results):
    """`handle.get()` or `handle.wait()`."""

    def check_substitute(self, value: Any) -> Any:
        return self.children[0].launcher.definition.signature.typed("return", value)

    async def run(self) -> Any:
        [result] = await super().run()
        return result


@dataclass(kw_only=True, eq=False)
class IdElsewhere(Call):
    """The id of an execution that a flow starts in another store, where it can be no child."""

    kind = "flow"

    scope: Scope

    async def inputs(self) -> dict[str, Any]:
        return {"arguments": self.arguments}

    async def run(self) -> str:
        assert self.record is not None
        return self.branch or self.scope.history.idempotency_key(self.record)[:16]

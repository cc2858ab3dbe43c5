"""Replaying one recorded execution in a backtest's own store, and saying how that ended."""

import contextlib
import contextvars
import fcntl
import importlib
import itertools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from kitaru_adk.backtests.runs import family
from kitaru_adk.client import exports
from kitaru_adk.client.exports.archive import Export
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import (
    DRY_RUN_STOPPED,
    AttemptResult,
    Definition,
    Host,
    Launcher,
    Live,
    Mode,
    Options,
    find_execution,
    key_after_export,
)
from kitaru_adk.store import transfer
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, ExecutionRecord, WaitRecord, WaitStatus
from kitaru_adk.store.scratch import ScratchStore
from kitaru_adk.values import View

_UNANSWERED: Final = (WaitStatus.PENDING, WaitStatus.WITHDRAWN)


@dataclass(frozen=True)
class Replayed:
    """How a replay in the sandbox ended."""

    launcher: Launcher
    outcome: AttemptResult
    would_run: CheckpointRecord | None
    """The call at which it stopped."""
    asked: list[WaitRecord]
    """The questions at which it stopped."""
    is_still_waiting: bool
    """Those are the questions that its source has no answer to either."""

    @property
    def stop(self) -> str:
        """What it stopped at, as a clause."""
        failure = self.launcher.store.load(self.outcome.execution.failure, View.JSON)
        if failure is None:
            return f"wait {self.asked[0].name!r} would be asked" if self.asked else "it waits"
        return str(failure["message"]).removeprefix(DRY_RUN_STOPPED).removesuffix(".")


def copy_in(store: ScratchStore, source: ExecutionRecord | Export) -> ExecutionRecord:
    """Give the backtest's store an execution of its source store, with its children, or an export."""
    if isinstance(source, Export):
        _expire_again([wait for contents in source.family for wait in contents.waits])
        if store.executions.get(source.contents.execution.exec_id) is None:
            exports.add(store, source)
        return find_execution(store, source.contents.execution.exec_id)
    assert store.source is not None
    for member in family(store.source, source):
        contents = store.read_source(member)
        _expire_again(contents.waits)
        transfer.add(store.database, [(contents, [])])  # an interrupted backtest may have
    return find_execution(store, source.exec_id)


def _expire_again(waits: list[WaitRecord]) -> None:
    for wait in waits:
        if wait.status == WaitStatus.WITHDRAWN and wait.settled_at is not None:  # its expiry failed the execution
            wait.status = WaitStatus.EXPIRED


async def replay(
    store: ScratchStore,
    definition: Definition,
    source: ExecutionRecord,
    host: Host,
    *,
    live: Live = False,
    flow_overrides: dict[str, Any] | None = None,
    outputs: dict[str, Any] | None = None,
) -> Replayed:
    """Replay an execution that has been copied in. Without `host.trial`, nothing at all may run.

    It is written for the flow's I/O mode: run it through `Definition.run` or `run_async`.
    """
    if "google.adk.runners" in sys.modules:
        importlib.import_module("kitaru_adk.adk.patches").install_backtests()
    launcher = Launcher(definition, store, Options(retries=0), host)
    outcome = await launcher.replay(source, None, flow_overrides, outputs, Mode.BACKTEST, live)
    if outcome.execution.status in ("completed", "failed"):
        return Replayed(launcher, outcome, None, [], False)

    def unanswered(execution: ExecutionRecord) -> list[WaitRecord]:
        waits = (wait for member in family(store, execution) for wait in store.executions.waits(member.number))
        return [wait for wait in waits if wait.status in _UNANSWERED]

    members = family(store, outcome.execution)
    calls = (call for member in members for call in store.executions.checkpoints(member.number))
    would_run = next((call for call in calls if call.status == CheckpointStatus.WOULD_RUN), None)
    asked, parked_at = unanswered(outcome.execution), set(map(key_after_export, unanswered(source)))
    is_still_waiting = bool(asked) and would_run is None and parked_at.issuperset(map(key_after_export, asked))
    return Replayed(launcher, outcome, would_run, asked, is_still_waiting)


_work: contextvars.ContextVar[Callable[[], Awaitable[None]]] = contextvars.ContextVar("kitaru_adk.backtest_work")


async def _do_work() -> None:
    await _work.get()()


_ASIDE: Final = Definition(_do_work, "backtest:aside", (), Options())


async def metered(store: ScratchStore, host: Host, work: Callable[[], Awaitable[None]]) -> BaseException | None:
    """Do work that is no replay, such as a judge's, so that its model calls count as its trial's. Gives its error."""
    token = _work.set(work)
    try:
        return (await Launcher(_ASIDE, store, host=host).start((), {})).error
    finally:
        _work.reset(token)


@dataclass
class Workplace:
    """The folder of one backtest's store."""

    path: Path
    is_kept: bool = True
    """It stays afterwards, for the same backtest to go on from."""


@contextlib.contextmanager
def workplace(name: str, parent: str | os.PathLike[str] | None) -> Iterator[Workplace]:
    """The folder of this name that an interrupted backtest has left, or a new one. No two processes share one."""
    with contextlib.ExitStack() as stack:
        try:
            root = _private_folder() if parent is None else Path(parent).expanduser().resolve()
            for number in itertools.count():
                path = root / f"backtest-{name}-{number}"
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
        except OSError as error:
            raise KitaruUsageError(
                f"The backtest cannot keep its progress in {error.filename} ({error.strerror}). "
                "Name a folder that you may write to as its workdir."
            ) from None
        place = Workplace(path)
        try:
            yield place
        finally:
            if not place.is_kept:
                shutil.rmtree(path, ignore_errors=True)


def _private_folder() -> Path:
    """Not beside the source's store, whose folder may be read-only."""
    path = Path(tempfile.gettempdir(), f"kitaru-adk-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise PermissionError(0, "it is not this user's alone", str(path))
    return path

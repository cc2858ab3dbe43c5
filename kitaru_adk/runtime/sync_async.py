"""One body of logic for sync and async callers.

The runtime is written as coroutines that wait only through an `IOMode`. In the `BLOCKING` mode nothing ever suspends,
so `complete` can run them without an event loop.
"""

import asyncio
import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from kitaru_adk.store.database import LOCK_TIMEOUT_SECONDS, Busy, Database, this_thread

T = TypeVar("T")

POLL_SECONDS: Final = 0.005

_own_loop: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar(
    "kitaru_adk.own_loop", default=None
)
_blocked_loops: contextvars.ContextVar[tuple[asyncio.AbstractEventLoop, ...]] = contextvars.ContextVar(
    "kitaru_adk.blocked_loops", default=()
)


@dataclass(frozen=True)
class IOMode:
    """Whether a piece of the runtime waits by blocking its thread or by awaiting."""

    blocking: bool

    async def sleep(self, seconds: float) -> None:
        if self.blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def run(self, database: Database, operation: Callable[..., T], *arguments: Any) -> T:
        """Run a store operation. On an event loop it never waits for the store: it tries again, or uses a thread.

        The operation is begun again after `Busy`, so it must change nothing before its first use of the store.
        """
        if self.blocking:
            return operation(*arguments)
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        pause = 0.0005
        while time.monotonic() < deadline:
            this_thread.must_not_wait = True
            try:
                return operation(*arguments)
            except Busy:
                pause = min(pause * 1.5, 0.01)
            finally:
                this_thread.must_not_wait = False
            if database.threads is not None:
                result: T = await _Operation(database.threads, functools.partial(operation, *arguments))
                return result
            await asyncio.sleep(pause)
        raise database.locked_error()

    async def flush(self, database: Database, commits: int) -> None:
        """Return once this many of the process's commits are on disk."""
        if database.flushed >= commits:
            return
        if self.blocking:
            database.flush()
        else:
            await asyncio.wrap_future(database.flush_soon())


class _Operation(asyncio.Future[Any]):
    """A store operation on a thread. A task that is cancelled sees it to its end: it may hold a finished call."""

    def __init__(self, threads: ThreadPoolExecutor, operation: Callable[[], Any]) -> None:
        super().__init__()
        work = functools.partial(contextvars.copy_context().run, operation)
        contextvars.Context().run(threads.submit, self._run, work)  # it is no work of the flow's

    def cancel(self, msg: Any = None) -> bool:
        return False  # its task is then cancelled as it wakes

    def _run(self, work: Callable[[], Any]) -> None:
        try:
            settle = functools.partial(self.set_result, work())
        except BaseException as error:
            settle = functools.partial(self.set_exception, error)
        with contextlib.suppress(RuntimeError):  # its loop has been closed
            self.get_loop().call_soon_threadsafe(settle)


BLOCKING: Final = IOMode(blocking=True)
ASYNC: Final = IOMode(blocking=False)


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that runs in the blocking mode."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a coroutine in the blocking mode was suspended")


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Start a function on a thread of its own, in this context. A pool would queue it behind long flows."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="kitaru-adk-work", daemon=True).start()
    return outcome


def on_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also from a thread that already runs a loop, as a notebook's does."""
    blocked = running_loop()
    context = contextvars.copy_context()

    def run() -> T:
        with asyncio.Runner() as runner:
            context.run(_own_loop.set, runner.get_loop())
            if blocked is not None:
                context.run(_blocked_loops.set, (*_blocked_loops.get(), blocked))
            return runner.run(coroutine, context=context)

    return run() if blocked is None else in_thread(run).result()


def is_on_own_loop() -> bool:
    """Whether the running event loop is one of `on_new_loop`, which lasts for one call."""
    return _own_loop.get() is asyncio.get_running_loop()


def blocked_loops() -> tuple[asyncio.AbstractEventLoop, ...]:
    """The event loops that stand still until the running code has ended, since it was called from them and blocks."""
    return _blocked_loops.get()


running_loop: Final[Callable[[], asyncio.AbstractEventLoop | None]] = asyncio._get_running_loop
"""`asyncio.get_running_loop` without its error. asyncio exports it, despite its name."""


def current_task() -> asyncio.Task[Any] | None:
    loop = running_loop()
    return asyncio.current_task(loop) if loop else None

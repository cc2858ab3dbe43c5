"""The `asyncio.timeout` blocks and `wait_for` calls that are open around a call.

Knowing them lets a resume repeat a timeout without waiting for it, and keeps one from expiring only because the
runtime holds a result back.
"""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from kitaru_adk.runtime.engine.concurrency.task_names import TaskName, running_name
from kitaru_adk.runtime.sync_async import running_loop


class OpenTimeout:
    """One `asyncio.Timeout` that a flow has entered. Only the thread of its loop may pause or expire it."""

    def __init__(self, timeout: asyncio.Timeout) -> None:
        self.timeout = timeout
        self.loop = asyncio.get_running_loop()
        self.was_left = False
        self._pauses = 0
        self._remaining: float | None = None

    def pause(self) -> None:
        """Stop its clock until each `pause` has had its `resume`."""
        self._pauses += 1
        if self.is_ticking and (deadline := self.timeout.when()) is not None and deadline > self.loop.time():
            self._remaining = deadline - self.loop.time()
            self.timeout.reschedule(None)

    def resume(self) -> None:
        """Undo one `pause`."""
        self._pauses -= 1
        if not self._pauses and self._remaining is not None:
            if self.is_ticking and self.timeout.when() is None:
                self.timeout.reschedule(self.loop.time() + self._remaining)
            self._remaining = None

    def expire(self) -> None:
        """Make its time run out now."""
        if self.is_ticking:
            self.timeout.reschedule(self.loop.time())

    @property
    def is_ticking(self) -> bool:
        """Whether it can still run out."""
        return not (self.was_left or self.timeout.expired())


def note_entered(timeout: asyncio.Timeout) -> None:
    """The running task has entered this block."""
    if (name := running_name()) is not None:
        name.timeouts = (*name.timeouts, OpenTimeout(timeout))


def note_left(timeout: asyncio.Timeout) -> None:
    """The running task is leaving this block."""
    if (name := running_name()) is not None:
        for entered in name.timeouts:
            entered.was_left |= entered.timeout is timeout
        name.timeouts = tuple(entered for entered in name.timeouts if entered.timeout is not timeout)


def expired_around(name: TaskName) -> list[int]:
    """The depths of the timeouts around a task that have run out."""
    return [depth for depth, entered in enumerate(name.timeouts) if entered.timeout.expired()]


def expire_around(name: TaskName, depths: Collection[int]) -> None:
    """Make the timeouts at these depths run out. Any thread may ask."""
    for depth, entered in enumerate(name.timeouts):
        if depth in depths and not entered.was_left:
            entered.loop.call_soon_threadsafe(entered.expire)


def have_expired(name: TaskName, depths: Collection[int]) -> bool:
    """Whether none of the timeouts at these depths is still to run out."""
    return not any(depth in depths and entered.is_ticking for depth, entered in enumerate(name.timeouts))


async def times_out_before(call: asyncio.Task[Any]) -> bool:
    """For a task that is being cancelled: stay inside its timeouts until one of them runs out or the call ends."""
    name, loop = running_name(), running_loop()
    around = [entered for entered in name.timeouts if entered.loop is loop and not entered.was_left] if name else []
    while not any(entered.timeout.expired() for entered in around):
        if call.done() or all(entered.was_left for entered in around):
            return False
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([call])
    return True


@contextlib.contextmanager
def timeouts_paused() -> Iterator[None]:
    """Count none of this time against the timeouts around the running task or thread."""
    name, loop = running_name(), running_loop()
    around = [entered for entered in name.timeouts if not entered.was_left] if name else []
    for entered in around:
        if entered.loop is loop:
            entered.pause()
        else:
            entered.loop.call_soon_threadsafe(entered.pause)
    try:
        yield
    finally:
        for entered in around:
            if entered.loop is loop:
                entered.resume()
            elif not entered.was_left:
                entered.loop.call_soon_threadsafe(entered.resume)

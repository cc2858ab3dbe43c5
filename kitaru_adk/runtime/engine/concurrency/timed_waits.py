"""Timeouts that cancel nothing: those of `asyncio.wait`, and of a pool's `wait`, `as_completed` and `result`.

A call's record counts the timeouts that it outlasted. A later attempt holds its outcome back until they have run out
again, which each does as soon as all that it still waits for is held in this way.
"""

import asyncio
import concurrent.futures
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any, Final, TypeAlias

from kitaru_adk.runtime.engine.concurrency.task_names import PendingCall, TaskName, current_name
from kitaru_adk.runtime.sync_async import POLL_SECONDS

_LONGEST_POLL_SECONDS: Final = 0.25
_THREAD: Final = "_kitaru_adk_thread"

_Futures: TypeAlias = set["asyncio.Future[Any]"]


def note_thread(future: Any, name: TaskName) -> None:
    """This is a pool's future for the work of that name, or an asyncio future that wraps it."""
    setattr(future, _THREAD, name)


class TimedWait:
    """One wait with a timeout, by a flow's own code."""

    def __init__(self, waiter: TaskName, futures: Collection[Any], seconds: float) -> None:
        self._waiter = waiter
        self._futures = futures
        self._deadline = time.monotonic() + seconds

    def slices(self) -> Iterator[float]:
        """The spans to wait for in turn. They end when the time is up, or the record says that it will be."""
        span = POLL_SECONDS
        while True:
            yield max(0.0, min(span, self._deadline - time.monotonic()))
            if time.monotonic() >= self._deadline or self._ran_out_before():
                return
            span = min(span * 1.5, _LONGEST_POLL_SECONDS)

    def note_timeout(self) -> None:
        """The waiter is about to be told that time is up."""
        unfinished = self._unfinished()
        for call in {call for calls in self._calls_of(unfinished).values() for call in calls}:
            call.note_outlasted(self._waiter.name, lambda name: any(_futures_behind(name, unfinished)))

    def _ran_out_before(self) -> bool:
        calls_of = self._calls_of(self._unfinished())
        is_held = [any(call.awaits_timeout(self._waiter.name) for call in calls) for calls in calls_of.values()]
        return bool(is_held) and all(is_held)

    def _unfinished(self) -> dict[Any, Any]:
        """The futures that are not done, by each task and each thread's name that they stand for."""
        return {part: future for future in self._futures if not future.done() for part in _parts(future)}

    def _calls_of(self, unfinished: Mapping[Any, Any]) -> dict[Any, list[PendingCall]]:
        calls: dict[Any, list[PendingCall]] = {future: [] for future in unfinished.values()}
        for call in list(self._waiter.tasks.calls):
            for future in _futures_behind(call.origin, unfinished):
                calls[future].append(call)
        return calls


def _parts(future: Any) -> Iterator[Any]:
    yield getattr(future, _THREAD, future)
    for gathered in getattr(future, "_children", ()):
        yield from _parts(gathered)


def _futures_behind(name: TaskName | None, unfinished: Mapping[Any, Any]) -> Iterator[Any]:
    """Those that stand for this task or thread, or for one that started it."""
    while name is not None:
        for part in (name, name.task and name.task()):
            if part in unfinished:
                yield unfinished[part]
        name = name.creator


def _may_make_calls(futures: Collection[Any]) -> bool:
    return any(isinstance(part, asyncio.Task | TaskName) for future in futures for part in _parts(future))


def wait_for_tasks(
    wait: Callable[..., Awaitable[tuple[_Futures, _Futures]]],
    futures: _Futures,
    timeout: float | None,
    return_when: str,
    loop: asyncio.AbstractEventLoop,
) -> Awaitable[tuple[_Futures, _Futures]]:
    """In place of `wait`, the function that does the work of `asyncio.wait`."""
    waiter = current_name.get()
    if waiter is None or timeout is None or not _may_make_calls(futures):
        return wait(futures, timeout, return_when, loop)
    timed = TimedWait(waiter, futures, timeout)
    return _in_slices(timed, lambda seconds: wait(futures, seconds, return_when, loop), return_when)


async def _in_slices(
    timed: TimedWait, wait: Callable[[float], Awaitable[tuple[_Futures, _Futures]]], return_when: str
) -> tuple[_Futures, _Futures]:
    for seconds in timed.slices():
        done, pending = await wait(seconds)
        if not pending or (done and return_when == asyncio.FIRST_COMPLETED):
            return done, pending
        if return_when == asyncio.FIRST_EXCEPTION and any(not each.cancelled() and each.exception() for each in done):
            return done, pending
    timed.note_timeout()
    return done, pending


def wait_for_event(event: threading.Event, futures: Collection[Any], timeout: float | None) -> bool:
    """`event.wait`, for an event that these futures of a pool set."""
    waiter = current_name.get()
    if waiter is None or timeout is None:
        return threading.Event.wait(event, timeout)
    timed = TimedWait(waiter, futures, timeout)
    if any(threading.Event.wait(event, seconds) for seconds in timed.slices()):
        return True
    if all(future.done() for future in futures) or event.is_set():
        return True
    timed.note_timeout()
    return False


class _FuturesEvent(threading.Event):
    """What `concurrent.futures.wait` and `as_completed` block on."""

    def __init__(self, futures: Collection[Any], *, raises: bool) -> None:
        super().__init__()
        self._futures = weakref.WeakSet(futures)  # `as_completed` lets go of those that it has yielded
        self._total = len(futures)
        self._raises = raises

    def wait(self, timeout: float | None = None) -> bool:
        is_set = wait_for_event(self, self._futures, timeout)
        if self._raises and not is_set:  # `as_completed` goes by the clock, on which time may not be up
            unfinished = sum(not future.done() for future in self._futures)
            raise TimeoutError(f"{unfinished} (of {self._total}) futures unfinished")
        return is_set


def make_waiter(make: Callable[..., Any], futures: Collection[concurrent.futures.Future[Any]], return_when: str) -> Any:
    """In place of `make`, by which `concurrent.futures` begins to wait. Its caller holds the futures' locks."""
    waiter = make(futures, return_when)
    if current_name.get() is not None and _may_make_calls(futures):
        waiter.event = _FuturesEvent(futures, raises=return_when == "_AS_COMPLETED")
    return waiter

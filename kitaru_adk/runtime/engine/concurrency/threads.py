"""Carrying a flow's scope into the work that it hands to a thread.

The scope goes with each piece of work, and never with a pool's thread, so a pool may serve any number of flows.
"""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime.engine.concurrency import timed_waits
from kitaru_adk.runtime.engine.concurrency.task_names import TaskName, current_name
from kitaru_adk.runtime.interruptions import Interruption

_this_thread = threading.local()


class ThreadWork:
    """A function that a flow has handed to another thread. Make it on the thread that hands it over."""

    def __init__(self, creator: TaskName, function: Any) -> None:
        self.name = creator.child(function)
        self.name.task = creator.task
        self.on_next_step: Callable[[], None] | None = None
        """Called once, when the work has acted on its last call's outcome: at its next call, or at its end."""
        self.on_given_up: Callable[[], None] | None = None
        """Called if the flow stops waiting for the work while it is in a call."""
        self.was_given_up = False
        # Only our own variables: for all others, a thread starts as it does outside a flow.
        self._context = contextvars.Context()
        for variable, value in contextvars.copy_context().items():
            if variable.name.startswith("kitaru_adk."):
                self._context.run(variable.set, value)
        self._context.run(current_name.set, self.name)
        self.name.tasks.alive.add(self.name.name)

    def run(self, function: Callable[[], Any]) -> Any:
        """Call a function on this thread, as this work."""
        _this_thread.work = self
        try:
            return self._context.run(function)
        finally:
            _this_thread.work = None
            self.end()

    def step(self) -> None:
        """The work has come to its next call."""
        callback, self.on_next_step = self.on_next_step, None
        if callback is not None:
            callback()

    def end(self) -> None:
        """The work has ended, or will never begin."""
        self.name.tasks.alive.discard(self.name.name)
        self.step()

    def give_up(self) -> None:
        """The flow has stopped waiting for it. A thread cannot be stopped, so it goes on."""
        self.was_given_up = True
        if (callback := self.on_given_up) is not None:
            callback()


def current_work() -> ThreadWork | None:
    """What this thread is doing for a flow, if a flow handed it work."""
    return getattr(_this_thread, "work", None)


def run_as_own_thread(work: ThreadWork, run: Callable[[], None]) -> None:
    """The body of a `threading.Thread` that a flow started."""
    with contextlib.suppress(Interruption):  # the attempt remembers it, and a traceback would only alarm
        work.run(run)


def run_in_thread_pool(work: ThreadWork, function: Callable[[], Any]) -> Any:
    """For `multiprocessing.pool.ThreadPool`, which would wait for ever for work that raises no `Exception`."""
    try:
        return work.run(function)
    except Interruption as interruption:
        raise KitaruStateError("The flow is being stopped, so this work was not finished.") from interruption


class PoolFuture(Future[Any]):
    """What a `ThreadPoolExecutor` gives a flow. The pool calls `run`, unless a borrowed thread has come first."""

    def __init__(self, work: ThreadWork, function: Callable[[], Any]) -> None:
        super().__init__()
        self._work = work
        self._function: Callable[[], Any] | None = function
        self._running = threading.Lock()
        self.name = work.name
        timed_waits.note_thread(self, work.name)
        ended = self._ended = threading.Event()
        self.add_done_callback(lambda _: ended.set())
        work.name.tasks.queued[self.run] = None
        work.name.tasks.last_submit = time.monotonic()

    def run(self) -> None:
        """Do the work once. A second caller waits for the first, so that the pool's shutdown waits too."""
        self._work.name.tasks.queued.pop(self.run, None)
        with self._running:
            function, self._function = self._function, None
            if function is not None:
                self._work.run(lambda: self._settle(function))

    def follow(self, place: Future[None]) -> None:
        """Its place in the pool's queue is settled. A pool that was shut down, or broke, has never called `run`."""
        if place.cancelled():
            if super().cancel():
                self.run()  # only to tell those who wait for it
        elif (error := place.exception()) is not None:
            self.withdraw()
            with contextlib.suppress(InvalidStateError):
                self.set_exception(error)

    def withdraw(self) -> None:
        """The pool will not run it."""
        self._work.name.tasks.queued.pop(self.run, None)
        self._work.end()

    def cancel(self) -> bool:
        """As for any future. asyncio calls this when the task that awaits the work is cancelled."""
        if self.running():
            self._work.give_up()
        return super().cancel()

    def result(self, timeout: float | None = None) -> Any:
        """As for any future."""
        if timeout is not None and not self.done() and not timed_waits.wait_for_event(self._ended, [self], timeout):
            self._work.give_up()
            raise TimeoutError
        return super().result()

    def _settle(self, function: Callable[[], Any]) -> None:
        if self.set_running_or_notify_cancel():
            try:
                result = function()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(result)

"""Names for asyncio tasks that are the same on every attempt.

A task is named by its creator's name, its coroutine, and how many such the creator had made before. The names tell
a task that has changed its mind (a divergence) from tasks that merely arrive in another order.
"""

import asyncio
import collections
import contextvars
import sys
import weakref
from typing import Any

from kitaru_adk.runtime.sync_async import current_task


class TaskName:
    def __init__(self, name: str = "", task: asyncio.Task[Any] | None = None) -> None:
        self.name = name
        self.task = None if task is None else weakref.ref(task)
        self.handled: BaseException | None = None
        """The error that was being handled where the task was created."""
        self._children: dict[str, int] = collections.defaultdict(int)

    def child(self, coroutine: Any) -> "TaskName":
        function = getattr(coroutine, "__name__", "")
        self._children[function] += 1
        child = TaskName(f"{self.name}/{function}.{self._children[function]}"[-200:])
        child.handled = sys.exception() or self.handled
        return child


current_name: contextvars.ContextVar[TaskName | None] = contextvars.ContextVar("kitaru_adk.task_name", default=None)


def task_name() -> str:
    """The name of the running task. A thread goes by the name of the task that started it."""
    known, task = current_name.get(), current_task()
    if known is None:
        return ""
    if task is not None and (known.task is None or known.task() is not task):
        # Made on a loop that we do not watch, as after asyncio.run() in a sync flow: named on arrival instead.
        known = known.child(task.get_coro())
        known.task = weakref.ref(task)
        current_name.set(known)
    return known.name


def handled_error() -> BaseException | None:
    """The error that is being handled here, or was where the running task was created."""
    known = current_name.get()
    return sys.exception() or (known.handled if known else None)


def responsible_task() -> asyncio.Task[Any] | None:
    """The running task or, in a thread, the task that started it."""
    known = current_name.get()
    return current_task() or (known.task() if known and known.task else None)


def name_tasks_on(loop: asyncio.AbstractEventLoop) -> None:
    """Name the tasks that flows create on this loop. Other tasks are made exactly as before."""
    if not isinstance(factory := loop.get_task_factory(), _NamingFactory):
        loop.set_task_factory(_NamingFactory(factory))


class _NamingFactory:
    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        creator = current_name.get()
        if creator is None or options.get("context") is not None:
            return self._create(loop, coroutine, options)
        child = creator.child(coroutine)
        token = current_name.set(child)  # the new task copies this context
        try:
            task = self._create(loop, coroutine, options)
        finally:
            current_name.reset(token)
        child.task = weakref.ref(task)
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> Any:
        if self._previous is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        return self._previous(loop, coroutine, **options)

"""Names for a flow's asyncio tasks and threads that are the same on every attempt.

A task is named by its creator's name, its coroutine, and how many such the creator had made before. The names tell
a task that has changed its mind (a divergence) from tasks that merely arrive in another order.
"""

import asyncio
import collections
import contextvars
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from kitaru_adk.runtime.sync_async import current_task


class PendingCall(Protocol):
    """What a timed wait knows of a call whose caller does not yet have the outcome."""

    origin: "TaskName"
    """The task or thread that made it."""

    def awaits_timeout(self, waiter: str) -> bool: ...

    def note_outlasted(self, waiter: str, is_waited_for: Callable[["TaskName"], bool]) -> None: ...


@dataclass(slots=True)
class Tasks:
    """The tasks and threads that one scope's code has started."""

    alive: set[str] = field(default_factory=set)
    queued: dict[Callable[[], None], None] = field(default_factory=dict)
    """Work that waits for a thread of its pool, oldest first. Calling it runs it."""
    last_submit: float = 0.0
    """When work was last given to a pool, by `time.monotonic`."""
    calls: set[PendingCall] = field(default_factory=set)


class TaskName:
    """One task or thread of a scope, with what it has inherited from its creator."""

    def __init__(self, name: str = "", task: asyncio.Task[Any] | None = None, tasks: Tasks | None = None) -> None:
        self.name = name
        self.creator: TaskName | None = None
        self.task = None if task is None else weakref.ref(task)
        self.handled: BaseException | None = None
        """The error that was being handled where the task was created."""
        self.tasks = tasks or Tasks()
        self.timeouts: tuple[Any, ...] = ()
        """The `OpenTimeout`s around its code, outermost first."""
        self.is_own_thread = False
        """It is, or was started by, a thread that no pool owns. Such a thread may outlive its flow."""
        self._children: dict[str, int] = collections.defaultdict(int)

    def child(self, work: Any) -> "TaskName":
        """The name of the next task or thread that this one starts for a coroutine or a function."""
        function = getattr(work, "__name__", "")
        self._children[function] += 1
        child = TaskName(f"{self.name}/{function}.{self._children[function]}"[-200:], tasks=self.tasks)
        child.creator = self
        child.handled = sys.exception() or self.handled
        child.timeouts = self.timeouts
        child.is_own_thread = self.is_own_thread
        return child

    def runs_beside(self, other: str) -> bool:
        """Whether the task of that name is alive, or may yet be started, on a branch that is not this one's."""
        while not f"{self.name}/".startswith(f"{other}/"):
            if other in self.tasks.alive:
                return True
            if not other:
                break
            other = other.rpartition("/")[0]
        return False


current_name: contextvars.ContextVar[TaskName | None] = contextvars.ContextVar("kitaru_adk.task_name", default=None)


def running_name() -> TaskName | None:
    """The running task or thread, or None outside a flow. `asyncio.to_thread` goes by the name of its caller."""
    known = current_name.get()
    if known is not None and (task := current_task()) and (known.task is None or known.task() is not task):
        # Made on a loop that we do not watch, as after asyncio.run() in a sync flow: named on arrival instead.
        known = known.child(task.get_coro())
        known.task = weakref.ref(task)
        current_name.set(known)
    return known


def task_name() -> str:
    """The text of `running_name`."""
    known = running_name()
    return "" if known is None else known.name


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
        self._create: Any = asyncio.Task if previous is None else functools.partial(_made_by, previous)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        creator = current_name.get()
        if creator is None or options.get("context") is not None:
            return self._create(coroutine, loop=loop, **options)
        child = creator.child(coroutine)
        token = current_name.set(child)  # the new task copies this context
        try:
            task = self._create(coroutine, loop=loop, **options)
        finally:
            current_name.reset(token)
        child.task = weakref.ref(task)
        child.tasks.alive.add(child.name)
        task.add_done_callback(lambda _: child.tasks.alive.discard(child.name))
        return task


def _made_by(factory: Any, coroutine: Any, *, loop: asyncio.AbstractEventLoop, **options: Any) -> Any:
    return factory(loop, coroutine, **options)

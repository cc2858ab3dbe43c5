"""Pass-throughs on the standard library's threads, processes and timeouts. Outside a flow each does nothing.

They are put in place when a process makes its first attempt.
"""

import asyncio
import concurrent.futures._base
import contextvars
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from kitaru_adk.runtime.engine.concurrency import threads, timed_waits, timeouts
from kitaru_adk.runtime.engine.concurrency.processes import is_child_of_flow, run_as_child
from kitaru_adk.runtime.engine.concurrency.task_names import TaskName, current_name, running_name
from kitaru_adk.runtime.engine.concurrency.threads import PoolFuture, ThreadWork
from kitaru_adk.runtime.engine.scope import leave_all_scopes

_first_caller = threading.Lock()


def install() -> None:
    """Patch the standard library, once."""
    with _first_caller:
        _install()


@functools.cache
def _install() -> None:
    _patch(threading.Thread, "start", _start_thread)
    _patch(ThreadPoolExecutor, "submit", _submit_to_thread)
    _patch(BaseProcess, "start", _start_process)
    _patch(ProcessPoolExecutor, "submit", _submit_to_process)
    _patch(Pool, "__init__", _make_pool)
    _patch(Pool, "apply_async", _apply)
    for method in ("map", "map_async", "imap", "imap_unordered"):
        _patch(Pool, method, _map)
    for method in ("starmap", "starmap_async"):
        _patch(Pool, method, _starmap)
    _patch(asyncio.Timeout, "__aenter__", _enter_timeout)
    _patch(asyncio.Timeout, "__aexit__", _exit_timeout)
    # These lie inside the public functions, which a flow's module may have imported by name already.
    _wrap(asyncio.tasks, "_wait", timed_waits.wait_for_tasks)
    _wrap(asyncio.futures, "_chain_future", _chain_future)
    _wrap(concurrent.futures._base, "_create_and_install_waiters", timed_waits.make_waiter)
    if sys.version_info < (3, 12):  # since then it is built on `asyncio.timeout`
        asyncio.wait_for = _with_timeout_block(asyncio.wait_for)
    os.register_at_fork(after_in_child=_after_fork)


def _patch(cls: type, method: str, in_flow: Callable[..., Any]) -> None:
    """In a flow, call `in_flow` with the original method and the caller's name before the method's own arguments."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def pass_through(*args: Any, **kwargs: Any) -> Any:
        if (creator := running_name()) is None:
            return original(*args, **kwargs)
        return in_flow(original, creator, *args, **kwargs)

    setattr(cls, method, pass_through)


def _wrap(module: ModuleType, function: str, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper` with the original function before its own arguments. It must not name a task, as `_patch` does."""
    setattr(module, function, functools.partial(wrapper, getattr(module, function)))


def _chain_future(chain: Any, source: Any, destination: Any) -> None:
    if isinstance(source, PoolFuture):
        timed_waits.note_thread(destination, source.name)
    chain(source, destination)


def _outside_flows(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For what starts a pool's workers, which belong to no flow."""
    context = contextvars.copy_context()
    context.run(leave_all_scopes)
    return context.run(function, *args, **kwargs)


def _start_thread(start: Any, creator: TaskName, thread: Any) -> None:
    if thread.name.startswith("kitaru-adk-") or thread.ident is not None:  # ours serve every flow
        _outside_flows(start, thread)
        return
    work = ThreadWork(creator, getattr(thread, "_target", None) or type(thread))
    work.name.is_own_thread = True
    run = thread.run

    def run_in_scope() -> None:
        del thread.run  # or the thread would refer to itself
        threads.run_as_own_thread(work, run)

    thread.run = run_in_scope
    start(thread)


def _submit_to_thread(submit: Any, creator: TaskName, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
    future = PoolFuture(ThreadWork(creator, fn), functools.partial(fn, *args, **kwargs))
    try:
        _outside_flows(submit, pool, future.run).add_done_callback(future.follow)
    except BaseException:
        future.withdraw()
        raise
    return future


def _start_process(start: Any, creator: TaskName, process: Any) -> None:
    process.run = functools.partial(run_as_child, process.run)
    try:
        start(process)
    finally:
        del process.run


def _submit_to_process(submit: Any, creator: TaskName, pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _outside_flows(submit, pool, run_as_child, fn, *args, **kwargs)


def _make_pool(initialise: Any, creator: TaskName, /, *args: Any, **kwargs: Any) -> None:
    _outside_flows(initialise, *args, **kwargs)


def _for_pool(pool: Pool, creator: TaskName, func: Any, args: Iterable[Any], kwds: Any) -> Callable[[], Any]:
    call = functools.partial(func, *args, **kwds)
    if isinstance(pool, ThreadPool):
        return functools.partial(threads.run_in_thread_pool, ThreadWork(creator, func), call)
    return functools.partial(run_as_child, call)


def _apply(
    apply: Any, creator: TaskName, /, pool: Pool, func: Any, args: Any = (), kwds: Any = None, *rest: Any, **named: Any
) -> Any:
    return apply(pool, _for_pool(pool, creator, func, args, kwds or {}), (), {}, *rest, **named)


def _map(map_: Any, creator: TaskName, /, pool: Pool, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
    context = contextvars.copy_context()  # `imap` draws its items on a thread of the pool
    calls = (context.run(_for_pool, pool, creator, func, [item], {}) for item in iterable)
    return map_(pool, operator.call, calls, *rest, **named)


def _starmap(starmap: Any, creator: TaskName, /, pool: Pool, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
    calls = [[_for_pool(pool, creator, func, args, {})] for args in iterable]
    return starmap(pool, operator.call, calls, *rest, **named)


def _enter_timeout(enter: Any, name: TaskName, timeout: asyncio.Timeout) -> Any:
    timeouts.note_entered(timeout)
    return enter(timeout)


def _exit_timeout(exit_: Any, name: TaskName, timeout: asyncio.Timeout, *error: Any) -> Any:
    timeouts.note_left(timeout)
    return exit_(timeout, *error)


def _with_timeout_block(original: Any) -> Any:
    @functools.wraps(original)
    async def wait_for(fut: Any, timeout: float | None) -> Any:
        if current_name.get() is None or timeout is None or timeout <= 0:
            return await original(fut, timeout)
        async with asyncio.timeout(timeout):
            return await asyncio.ensure_future(fut)

    return wait_for


def _after_fork() -> None:
    global _first_caller
    _first_caller = threading.Lock()
    if current_name.get() is not None:
        leave_all_scopes()
        is_child_of_flow.set(True)

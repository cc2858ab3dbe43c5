"""The activity: one attempt at an execution, if the store says that there is one to make."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Coroutine
from typing import Any, Final

from temporalio import activity

from kitaru_adk.errors import KitaruError
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus
from kitaru_adk.temporal.names import ACTIVITY
from kitaru_adk.workers.temporal.workflow import Report
from kitaru_adk.workers.worker import Worker

logger = logging.getLogger("kitaru_adk")

HEARTBEAT_SECONDS: Final = 1.0
_CAPACITY_WAIT_SECONDS: Final = 2.0
"""How long a task waits for a full worker, before it is offered to the others."""
_TROUBLE_SECONDS: Final = 10.0
"""How long an execution rests that this worker could not continue. Another may have newer code."""


class Attempts:
    """Made on the worker's event loop, where the flows run, and used on Temporal's."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._store = worker, worker.store
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._capacity = asyncio.Semaphore(worker.concurrency)
        self.under_way: set[asyncio.Task[Report]] = set()

    @activity.defn(name=ACTIVITY)
    async def attempt(self, exec_id: str) -> Report:
        task = asyncio.create_task(self._report(exec_id))
        self.under_way.add(task)
        task.add_done_callback(self.under_way.discard)
        while not task.done():
            activity.heartbeat()
            # Temporal cancels an activity that it has lost sight of. The attempt still has its lease, and goes on.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=HEARTBEAT_SECONDS)
        return task.result()

    async def _report(self, exec_id: str) -> Report:
        try:
            execution = await asyncio.to_thread(self._find, exec_id)
            if execution is not None and self._store.executions.can_continue(execution):
                await self._continue(execution)
                execution = await asyncio.to_thread(self._find, exec_id)
        except Exception as error:  # raised, its text would go into Temporal's history, and it may quote a value
            is_foreseen = isinstance(error, KitaruError)
            logger.warning("Execution %s will be tried again: %s", exec_id, error, exc_info=not is_foreseen)
            return Report("unknown", _TROUBLE_SECONDS)
        if execution is None:
            return Report("deleted", None, is_over=True)
        return Report(execution.status, self._sleep(execution), ExecutionStatus(execution.status).is_finished)

    def _find(self, exec_id: str) -> ExecutionRecord | None:
        execution = self._store.executions.get(exec_id)
        # Once an execution is deleted, one of another flow may take its id.
        return execution if execution is not None and execution.flow in self._worker.flow_names else None

    async def _continue(self, execution: ExecutionRecord) -> None:
        try:
            async with asyncio.timeout(_CAPACITY_WAIT_SECONDS):
                await self._capacity.acquire()
        except TimeoutError:
            return
        try:
            if not self._worker.leaving.is_set():
                await self._on_the_workers_loop(self._worker.resume(execution))
        finally:
            self._capacity.release()

    async def _on_the_workers_loop(self, work: Coroutine[Any, Any, object]) -> None:
        # In the activity's own context, a flow that uses Temporal itself would take itself for an activity.
        await asyncio.wrap_future(self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop))

    def _sleep(self, execution: ExecutionRecord) -> float | None:
        now = self._store.database.now()
        if (rest := self._worker.set_aside_until(execution) - time.monotonic()) > 0:
            return min(rest, _TROUBLE_SECONDS)
        if execution.status != ExecutionStatus.RUNNING:
            return None if execution.wake_at is None else max(execution.wake_at - now, 0.0)
        # Its owner may be alive. Just after a restart of the database it is given longer than its lease says.
        return max(self._store.executions.lease_left(execution), HEARTBEAT_SECONDS)

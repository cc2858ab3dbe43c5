"""The worker for one machine: it polls the store."""

import asyncio
import collections
import contextlib
import itertools
import logging
import math
import time
from typing import Final

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.runtime import ASYNC
from kitaru_adk.store.coordination import workers
from kitaru_adk.store.records import ExecutionRecord
from kitaru_adk.workers.worker import Worker, is_suspect

logger = logging.getLogger("kitaru_adk.worker")

POLL_SECONDS: Final = 0.1
_OWNER_CHECK_SECONDS: Final = 0.5
_PAGE: Final = 100
_FRONT: Final = (-1.0, 0)


async def serve(worker: Worker) -> None:
    """Run the worker's executions until it is leaving, and then until they have been handed back."""
    backlog, running, has_room = _Backlog(worker), dict[int, asyncio.Task[None]](), asyncio.Event()
    suspects: set[int] = set()

    async def attempt(execution: ExecutionRecord) -> None:
        try:
            await worker.resume(execution)
        finally:
            del running[execution.number]
            suspects.discard(execution.number)
            has_room.set()

    try:
        while not worker.leaving.is_set():
            has_room.clear()
            # Whatever is taken behind a suspect would only wait for it.
            if len(running) < worker.concurrency and not suspects:
                for execution in await backlog.take(worker.concurrency - len(running), set(running)):
                    running[execution.number] = asyncio.create_task(attempt(execution))
                    if is_suspect(execution):
                        suspects.add(execution.number)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(has_room.wait(), POLL_SECONDS)
    finally:
        worker.leaving.set()
        await asyncio.gather(*running.values(), return_exceptions=True)


class _Backlog:
    """What the worker could do next. A poll costs the same however long the queue is."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._database = worker, worker.store.database
        self._passed: dict[str, tuple[float, int]] = {}
        """For each flow, how far the front of its queue holds only what the worker has set aside."""
        self._rewind_at, self._owner_check_at = math.inf, 0.0
        self._is_out = False
        self._turns = itertools.count(1)
        self._last_turn: dict[str, int] = {}
        """When each flow last had an execution taken."""

    async def take(self, count: int, taken: set[int]) -> list[ExecutionRecord]:
        """Executions whose owner died, then those that are due: from each flow in turn, longest due first."""
        try:
            found = await ASYNC.run(self._database, self._read, count, taken)
        except KitaruBackendError as error:
            if not self._is_out:
                logger.warning("The worker cannot look for work, and keeps trying. %s", error)
            self._is_out = True
            return []
        if self._is_out:
            logger.info("The store answers again.")
        self._is_out = False
        self._last_turn.update((execution.flow, next(self._turns)) for execution in found)
        return found

    def _read(self, count: int, taken: set[int]) -> list[ExecutionRecord]:
        now = time.monotonic()
        if now >= self._rewind_at:
            self._passed, self._rewind_at = {}, math.inf
        checks_owners = now >= self._owner_check_at
        ownerless = workers.ownerless(self._database, self._worker.flow_names) if checks_owners else []
        due = [found for flow in self._worker.flow_names for found in self._due(flow, count + len(taken), now)]
        due.sort(key=_queue_position)
        ownerless, due = (
            [found for found in listed if found.number not in taken and self._worker.set_aside_until(found) <= now]
            for listed in (ownerless, due)
        )
        due = self._in_turns(due)
        if checks_owners and not ownerless:
            self._owner_check_at = now + _OWNER_CHECK_SECONDS
        # By number, since an execution may have moved from one list to the other between the two reads.
        return list({found.number: found for found in ownerless + due}.values())[:count]

    def _in_turns(self, due: list[ExecutionRecord]) -> list[ExecutionRecord]:
        """So that one flow's backlog keeps no other flow waiting."""
        rounds: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
        return sorted(due, key=lambda found: (next(rounds[found.flow]), self._last_turn.get(found.flow, 0)))

    def _due(self, flow: str, limit: int, now: float) -> list[ExecutionRecord]:
        while True:
            page = workers.due(self._database, flow, self._passed.get(flow, _FRONT), limit)
            aside = list(itertools.takewhile(lambda found: self._worker.set_aside_until(found) > now, page))
            if not aside:
                return page
            self._passed[flow], limit = _queue_position(aside[-1]), max(limit, _PAGE)
            self._rewind_at = min(self._rewind_at, *map(self._worker.set_aside_until, aside))


def _queue_position(execution: ExecutionRecord) -> tuple[float, int]:
    return execution.wake_at or 0.0, execution.number

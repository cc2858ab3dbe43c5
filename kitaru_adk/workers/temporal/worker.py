"""Serving a worker's flows: a task queue for each, so that no worker is given a flow that it does not have."""

import asyncio
from datetime import timedelta
from typing import Final

from temporalio.client import Client
from temporalio.exceptions import TemporalError
from temporalio.worker import FixedSizeSlotSupplier, PollerBehaviorSimpleMaximum, WorkerTuner
from temporalio.worker import Worker as TemporalWorker
from temporalio.workflow import NondeterminismError

from kitaru_adk.background import in_background
from kitaru_adk.temporal import connection
from kitaru_adk.temporal.names import Names
from kitaru_adk.workers.temporal.attempts import HEARTBEAT_SECONDS, Attempts
from kitaru_adk.workers.temporal.slots import Slots
from kitaru_adk.workers.temporal.sweep import Sweep
from kitaru_adk.workers.temporal.workflow import Execution
from kitaru_adk.workers.worker import Worker

_CONNECT_SECONDS: Final = 10.0
_PARTING_SECONDS: Final = 5.0
"""How long a worker that has handed everything back waits to tell Temporal so."""


async def serve(worker: Worker, address: str) -> None:
    """Run what Temporal hands out until the worker is leaving and its attempts have ended."""
    names = await asyncio.to_thread(Names.of, worker.store)
    await asyncio.wrap_future(in_background(_serve(worker, address, names, Attempts(worker))))


async def _serve(worker: Worker, address: str, names: Names, attempts: Attempts) -> None:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            client = await connection.client(address)
        slots = Slots(worker.concurrency)
        pollers = [_poller(client, names.queue(flow), attempts, slots) for flow in worker.flow_names]
        await _run(pollers, worker, attempts, Sweep(worker.store, worker.flow_names, address, names))
    except (TemporalError, *connection.FAILURES) as error:
        raise connection.unusable(address, error) from None


async def _run(pollers: list[TemporalWorker], worker: Worker, attempts: Attempts, sweep: Sweep) -> None:
    sweeping = asyncio.create_task(sweep.run())
    tasks = [sweeping, *(asyncio.create_task(poller.run()) for poller in pollers)]
    ended: set[asyncio.Task[None]] = set()
    while not ended and not worker.leaving.is_set():
        ended, _ = await asyncio.wait(tasks, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
    worker.leaving.set()  # also when a task has failed
    sweeping.cancel()
    stopping = [asyncio.create_task(poller.shutdown()) for poller in pollers]
    while attempts.under_way:
        await asyncio.wait(attempts.under_way)
    await asyncio.wait(stopping, timeout=_PARTING_SECONDS)
    for task in ended:
        task.result()


def _poller(client: Client, queue: str, attempts: Attempts, slots: Slots) -> TemporalWorker:
    few = FixedSizeSlotSupplier(4)
    return TemporalWorker(
        client,
        task_queue=queue,
        workflows=[Execution],
        activities=[attempts.attempt],
        tuner=WorkerTuner.create_composite(
            activity_supplier=slots, workflow_supplier=few, local_activity_supplier=few, nexus_supplier=few
        ),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        disable_eager_activity_execution=True,  # or whoever ran the workflow's task would jump the queue
        max_cached_workflows=0,  # a cached workflow's next task waits for the worker that has it, even a dead one
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        graceful_shutdown_timeout=timedelta(days=1),
        workflow_failure_exception_types=[NondeterminismError],  # the sweep then starts it afresh
        build_id="kitaru-adk",  # the default is a hash of every loaded module, which takes seconds with ADK
    )

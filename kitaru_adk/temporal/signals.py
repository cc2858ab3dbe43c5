"""Waking an execution's workflow, and starting it if there is none."""

import asyncio
from datetime import timedelta
from typing import Final

from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import TemporalError

from kitaru_adk import settings
from kitaru_adk.background import in_background
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord
from kitaru_adk.temporal import connection
from kitaru_adk.temporal.names import SIGNAL, SILENCE, WORKFLOW, Names

TIMEOUT_SECONDS: Final = 2.0


def signal(store: Store, execution: ExecutionRecord) -> None:
    """Tell the configured Temporal, from any thread. Raises `KitaruBackendError` if that fails."""
    if address := settings.temporal():
        in_background(send(address, Names.of(store), execution)).result()


async def send(address: str, names: Names, execution: ExecutionRecord, *, only_start: bool = False) -> None:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            client = await connection.client(address)
            await client.start_workflow(
                WORKFLOW,
                execution.exec_id,
                id=names.workflow(execution),
                task_queue=names.queue(execution.flow),
                task_timeout=SILENCE,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=None if only_start else SIGNAL,
                rpc_timeout=timedelta(seconds=TIMEOUT_SECONDS),
            )
    except (TemporalError, *connection.FAILURES) as error:
        raise connection.unusable(address, error) from None

"""Where an execution stands, and what it takes to move it on."""

from dataclasses import dataclass

from kitaru_adk import hints
from kitaru_adk.runtime import Execution
from kitaru_adk.store import Store
from kitaru_adk.store.coordination import workers
from kitaru_adk.store.records import ExecutionRecord


@dataclass(frozen=True)
class Handover:
    """An execution is ready to go on, and it takes a worker to do that."""

    flow: str
    has_worker: bool
    command: str
    """What continues it without one."""


def state(execution: Execution) -> str:
    return "crashed" if execution.crashed else str(execution.status)


def handover(store: Store, record: ExecutionRecord) -> Handover | None:
    if not store.executions.can_continue(record):
        return None
    has_worker = workers.serving(store.database, record.flow)
    return Handover(record.flow, has_worker, hints.command(store, "resume", record.exec_id))

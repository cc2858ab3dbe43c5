"""`--resume`, after an answer."""

from kitaru_adk.client.executions import Executions
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime import Execution
from kitaru_adk.store.records import ExecutionStatus


def resume_answered(executions: Executions, exec_id: str) -> Execution:
    """Continue an execution, unless a server or a worker takes it on while this process loads its code."""
    try:
        return executions.resume(exec_id)
    except KitaruStateError:
        execution = executions.get(exec_id)
        if execution.status in (ExecutionStatus.WAITING, ExecutionStatus.QUEUED) or execution.crashed:
            raise
        return execution

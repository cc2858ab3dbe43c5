"""One execution in full, as each command that shows or runs one reports it."""

from collections.abc import Iterator
from typing import Any

from rich.text import TextType

from kitaru_adk.cli.display import execution_json, execution_text
from kitaru_adk.cli.display.next_steps import next_steps
from kitaru_adk.client.executions import Executions
from kitaru_adk.errors import KitaruExecutionError
from kitaru_adk.runtime import Execution
from kitaru_adk.store import Store, children
from kitaru_adk.store.records import ExecutionStatus
from kitaru_adk.values import View


class Report:
    def __init__(self, store: Store, execution: Execution) -> None:
        self._store = store
        self._execution, self._waits = execution, Executions(store).pending_waits(execution.exec_id)
        self._children = children.count_by_status(store.database, execution.exec_id)
        self._steps = next_steps(store, execution, self._waits, self._children)

    def shape(self) -> dict[str, Any]:
        return execution_json.details(self._execution, self._waits, self._steps)

    def drawing(self) -> Iterator[TextType]:
        return execution_text.details(self._execution, self._waits, self._steps, self._children, self._started())

    def _started(self) -> dict[str, Execution]:
        """The children, by the id of the checkpoint that started each."""
        if not self._children:
            return {}
        by_id = {child.exec_id: child for child in self._execution.children}
        flows = {child.flow_name for child in by_id.values()}
        started = {}
        for record in self._store.executions.checkpoints(self._execution._record.number):
            if record.kind == "flow" and record.name in flows:
                result = self._store.load(record.result, View.JSON)
                if isinstance(result, str) and result in by_id:
                    started[record.slot] = by_id[result]
        return started


def unless_well(execution: Execution) -> KitaruExecutionError | None:
    if execution.status in (ExecutionStatus.FAILED, ExecutionStatus.CANCELLED):
        return KitaruExecutionError(f"Execution {execution.exec_id} is {execution.status}.", exec_id=execution.exec_id)
    return None

"""Which failed calls run again when their scope is tried again: those whose errors the code did not handle."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from kitaru_adk.runtime.engine.concurrency.task_names import handled_error, responsible_task
from kitaru_adk.runtime.failures import cause_chain
from kitaru_adk.runtime.sync_async import current_task
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus

CLEANUP: Final = " (cleanup)"
"""Ends the task name of a call that was made while an error was on its way out."""


@dataclass(frozen=True)
class _Raised:
    error: BaseException
    record: CheckpointRecord
    task: asyncio.Task[object] | None
    is_late: bool
    """It came after the scope had failed."""


class FailureTracker:
    """The errors of the calls made directly inside one scope."""

    def __init__(self) -> None:
        self.has_failed = False
        self._raised: list[_Raised] = []
        self._latest: dict[str, CheckpointRecord] = {}
        """Each task's latest call."""
        self._made_while_handling: list[tuple[BaseException, CheckpointRecord]] = []

    def note_call(self, record: CheckpointRecord) -> None:
        self._latest[record.task] = record
        if (error := handled_error() or self._last_error_behind_thread()) is not None:
            self._made_while_handling.append((error, record))

    def _last_error_behind_thread(self) -> BaseException | None:
        """A thread cannot see what the task that started it is handling. That task's last error stands in."""
        if not self._raised or current_task() is not None or (task := responsible_task()) is None:
            return None
        return next((raised.error for raised in reversed(self._raised) if raised.task is task), None)

    def note_error(self, error: BaseException, record: CheckpointRecord) -> None:
        self._raised.append(_Raised(error, record, responsible_task(), self.has_failed))

    def assign(self, error: BaseException) -> Iterator[CheckpointRecord]:
        """Change the records for a scope that ends with this error, and yield those that changed."""
        causes = cause_chain(error, stop_at={id(raised.error) for raised in self._raised})
        failing = False
        for raised in self._raised:
            # gather() reports only its first error. Those that end other tasks after it were not handled either.
            if id(raised.error) in causes or ((failing or raised.is_late) and self._ends_its_task(raised)):
                failing = raised.record.rerun = True
                yield raised.record
        for handled, record in self._made_while_handling:
            # The next try may have no error to clean up after. Then passing this call over is no divergence.
            if id(handled) in causes and record.status == CheckpointStatus.COMPLETED:
                record.task = record.task.removesuffix(CLEANUP) + CLEANUP
                yield record

    def _ends_its_task(self, raised: _Raised) -> bool:
        task = raised.task
        if task is None or task is current_task():
            return False
        if task.done() and not task.cancelled():
            ending = task.exception()
            return ending is not None and id(raised.error) in cause_chain(ending)
        return self._latest[raised.record.task] is raised.record  # the error is still on its way up

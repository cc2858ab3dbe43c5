"""Which cancellations stop being outcomes when their scope fails: those that the code did not go on from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kitaru_adk.runtime.engine.concurrency.task_names import TaskName, current_name, handled_error
from kitaru_adk.runtime.failures import cause_chain
from kitaru_adk.store.records import CheckpointRecord


@dataclass(frozen=True)
class _Cancelled:
    record: CheckpointRecord
    error: BaseException | None
    """None for a call in a thread, which goes on."""
    followed: BaseException | None
    """The error of another call that the scope's code had just been given, as when a `TaskGroup` cancels the rest."""
    later_steps: int | None
    """Where the steps after it begin. None if an earlier attempt has already gone on from it."""


@dataclass(frozen=True)
class _Outlasted:
    """A timed wait has run out on this call, which goes on."""

    record: CheckpointRecord
    before: str | None
    """The record's `outlasted` until then."""
    is_waited_for: Callable[[TaskName], bool]
    later_steps: int


class CancellationTracker:
    """The calls directly inside one scope that the scope's own code has cancelled."""

    def __init__(self) -> None:
        self._cancelled: list[_Cancelled] = []
        self._outlasted: list[_Outlasted] = []
        self._errors: list[BaseException] = []
        self._last_error: BaseException | None = None
        self._steps: list[tuple[BaseException | None, TaskName | None]] = []
        """For each call or wait since the first cancellation or timeout: the error being handled, and who made it."""

    def note_step(self) -> None:
        """The code makes a call, or asks a wait."""
        if self._cancelled or self._outlasted:
            self._steps.append((handled_error(), current_name.get()))

    def note_outcome(self, error: BaseException | None) -> None:
        """The code is given a call's result, or this error."""
        self._last_error = error
        if error is not None:
            self._errors.append(error)

    def note_cancellation(self, record: CheckpointRecord, error: BaseException | None, *, is_repeat: bool) -> None:
        """The code has cancelled this call."""
        followed = None if record.cancellation_terms["timeouts"] else self._last_error
        self._cancelled.append(_Cancelled(record, error, followed, None if is_repeat else len(self._steps)))

    def note_outlasted(self, record: CheckpointRecord, is_waited_for: Callable[[TaskName], bool]) -> None:
        """A timeout is about to be counted in this call's record."""
        self._outlasted.append(_Outlasted(record, record.outlasted, is_waited_for, len(self._steps)))

    def withdraw(self, error: BaseException) -> Iterator[CheckpointRecord]:
        """For a scope that ends with this error, yield the calls that are to be tried again with it."""
        if not (self._cancelled or self._outlasted):
            return
        causes = cause_chain(error, stop_at=set(map(id, self._errors)))
        # A step that only cleans up after the error is no sign that the code went on.
        onward = [(at, name) for at, (handled, name) in enumerate(self._steps) if id(handled) not in causes]
        last_step = onward[-1][0] if onward else -1
        while self._outlasted:
            timeout = self._outlasted.pop()
            if any(at >= timeout.later_steps and not (name and timeout.is_waited_for(name)) for at, name in onward):
                self._outlasted.clear()
            else:
                timeout.record.outlasted = timeout.before
                if timeout.record.attempts or timeout.record.reused:
                    yield timeout.record
        for cancelled in self._cancelled:
            went_on = cancelled.later_steps is None or cancelled.later_steps <= last_step
            if not went_on or id(cancelled.error) in causes or id(cancelled.followed) in causes:
                record = cancelled.record
                record.cancellation = None
                record.rerun = record.failure is not None  # its caller never saw the error
                yield record
        self._cancelled.clear()

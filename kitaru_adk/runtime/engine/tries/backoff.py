"""Retries whose delays the call chooses, as a model call does from what its provider asks. A long delay parks."""

from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from kitaru_adk import values
from kitaru_adk.runtime.engine.call import RetryRule
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.engine.waits import Question, read_question
from kitaru_adk.runtime.failures import describe_error
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus

T = TypeVar("T")

PATIENCE_SECONDS: Final = 60.0
_CHECK_SECONDS: Final = 1.0


class Backoff:
    """The tries of one call. If it parks between two, its timer holds their count for the next attempt."""

    def __init__(self, rule: RetryRule, scope: Callable[[], Scope], record: CheckpointRecord, io: IOMode) -> None:
        """`scope` gives that of the latest try."""
        self._rule = rule
        self._scope = scope
        self._record = record
        self._io = io
        self._journal = scope().journal
        self._now = self._journal.store.database.now
        self._failures = 0
        self._first_failed_at = 0.0

    async def run(self, once: Callable[[], Awaitable[T]], may_repeat: Callable[[Exception], bool]) -> T:
        """The first result of `once`, or the error after which there is to be no other try."""
        if self._record.status == CheckpointStatus.FAILED:
            await self._go_on_waiting()
        while True:
            try:
                return await once()
            except Exception as error:
                self._failures += 1
                self._first_failed_at = self._first_failed_at or self._now()
                elapsed = self._now() - self._first_failed_at
                if not may_repeat(error) or (delay := self._rule(error, self._failures, elapsed)) is None:
                    raise
                failure = error
            await self._wait_until(self._now() + delay, failure)

    @property
    def _timer_id(self) -> str:
        return values.hash_of("retry", self._scope().exec_id, self._record.slot, self._record.attempts)[:12]

    async def _go_on_waiting(self) -> None:
        timer_id = self._timer_id
        if timer := next((wait for wait in self._scope().history.waits if wait.wait_id == timer_id), None):
            content = await self._journal.ask_store(
                self._io, read_question, self._journal.store, timer, values.View.JSON
            )
            self._failures = content["metadata"]["failures"]
            self._first_failed_at = content["metadata"]["first_failed_at"]
            await self._wait_until(timer.expires_at or 0.0, None)

    async def _wait_until(self, moment: float, failure: Exception | None) -> None:
        scope = self._scope()
        while (seconds := moment - self._now()) > 0:
            if scope.may_park and (seconds > PATIENCE_SECONDS or scope.host.leaving.is_set()):
                await self._park(seconds, failure)
            await self._io.sleep(min(seconds, _CHECK_SECONDS))
            if seconds > _CHECK_SECONDS:
                await self._journal.check_in(self._io)

    async def _park(self, seconds: float, failure: Exception | None) -> None:
        scope, record = self._scope(), self._record
        assert scope.parent is not None
        if failure is not None:  # so that it is not in doubt
            record.status = CheckpointStatus.FAILED
            record.rerun = True
            record.ended_at = self._now()
            with self._journal.guarded():
                record.failure = self._journal.pack(describe_error(failure))
            self._journal.put(record)
        timer = Question(
            name="retry",
            about=self._timer_id,
            wait_id=self._timer_id,
            timer=True,
            expires_in=seconds,
            metadata={"failures": self._failures, "first_failed_at": self._first_failed_at},
        )
        if scope.ask(timer) is None:
            scope.in_flight.stalled.add(scope)  # it has failed, so it would take itself for a task that was left behind
            raise await scope.parent.park_after_others(self._io)

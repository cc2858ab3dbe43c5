"""Really running a call: its start, its retries and timeout, and the commit of its result or error."""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Awaitable
from typing import Any, NoReturn

from kitaru_adk import probes
from kitaru_adk.errors import KitaruTimeoutError
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.engine.call import Call, Given, PoorResult
from kitaru_adk.runtime.engine.concurrency.timeouts import times_out_before
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.engine.tries.backoff import Backoff
from kitaru_adk.runtime.engine.tries.limits import Place
from kitaru_adk.runtime.engine.tries.retries import could_go_better, with_retries
from kitaru_adk.runtime.failures import describe_error
from kitaru_adk.runtime.interruptions import Parked
from kitaru_adk.runtime.sync_async import IOMode, complete, in_thread
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus
from kitaru_adk.values import UnstorableError

logger = logging.getLogger("kitaru_adk")


class CallRun:
    def __init__(
        self, outer: Scope, call: Call, record: CheckpointRecord, io: IOMode, cache_key: str | None = None
    ) -> None:
        self.outer, self.call, self.record, self.io, self.cache_key = outer, call, record, io, cache_key
        self.attempt = outer.attempt
        self.scope = Scope(self.attempt, outer, call, record)
        self._last_try = record.attempts
        self._place: Place | None = None

    async def run(self) -> Any:
        in_flight = self.outer.in_flight.running
        in_flight.add(self.scope)  # first, or another thread could end the attempt just after the call is admitted
        if not self.outer.admits_calls:
            in_flight.discard(self.scope)
            raise await self.outer.park_after_others(self.io)
        if self.io.blocking or self.outer.parent is not None:
            return await self._run()
        task = _CallTask(self._run())
        task.attempt = self.attempt
        task.add_done_callback(lambda _: in_flight.discard(self.scope))  # it may be cancelled before it begins
        return await _shielded(task)

    async def finish_with(self, given: Given) -> Any:
        with self.scope.entered():
            result = await self.call.substitute(given.value)
        self.record.reused, self.record.reason, self.cache_key = True, given.reason, None
        return await self._finish(result)

    async def _run(self) -> Any:
        try:
            try:
                result = await self._tries()
            except PoorResult as last:
                result = last.result
            except Exception as error:
                self._refuse_if_interrupted()
                await self._fail(error, CheckpointStatus.IN_DOUBT if self.scope.timed_out else CheckpointStatus.FAILED)
            self._refuse_if_interrupted()
            return await self._finish(result)
        finally:
            try:
                if self._place is not None:
                    await self._leave_place()  # only now, so that nothing comes between a result and its commit
            finally:
                self.outer.in_flight.running.discard(self.scope)

    def _tries(self) -> Awaitable[Any]:
        if (rule := self.call.retry_rule()) is not None:
            backoff = Backoff(rule, lambda: self.scope, self.record, self.io)
            return backoff.run(self._try, lambda error: could_go_better(error) and self._may_repeat())
        retries = self.call.config.get("retries")
        return with_retries(self._try, retries, self.io, self._may_repeat) if retries else self._try()

    async def _leave_place(self) -> None:
        place, self._place = self._place, None
        if place is not None:
            inside = self.attempt.history.descendants(self.record.slot)
            has_worked = not self.call.is_container or any(self.scope.has_run(call.slot) for call in inside)
            await place.leave(counts=bool(place.tokens) or (has_worked and not self.call.is_refused))

    def _refuse_if_interrupted(self) -> None:
        """A call that swallowed an interruption did only part of its work, so its outcome is not recorded."""
        if self.scope.was_interrupted and self.attempt.lifecycle.interruption is not None:
            raise self.attempt.lifecycle.interruption from None
        if self.record.attempts != self._last_try:
            raise Parked  # a timeout left it behind, and its record has passed to a later try

    def _may_repeat(self) -> bool:
        in_doubt = self.scope.timed_out and self.record.asks
        return self.call.may_be_retried and not (in_doubt or self.scope.was_interrupted or self.outer.is_left_behind)

    async def _try(self) -> Any:
        attempt, record = self.attempt, self.record
        if is_retry := self.scope.was_entered:  # the calls that the last try finished are history to this one
            last, self.scope = self.scope, Scope(attempt, self.outer, self.call, record)
            self.outer.in_flight.running.add(self.scope)
            self.outer.in_flight.running.discard(last)
        attempt.lifecycle.check()
        if is_retry:
            await self._leave_place()
        limit = self.call.config.get("rate_limit")
        if limit is not None and not (attempt.mode.is_dry_run and self.call.is_container):
            self._place = Place(limit, self.scope, self.call, self.io, is_retry=is_retry)
            await self._place.take()  # before the gate, whose approval would be spent on a try that then parks
        if self.call.kind == "model" and (trial := attempt.host.trial) and not trial.budget.may_spend():
            trial.ran_out = True
            raise self.scope.end_dry_run("its budget is spent")
        await self.call.admit(self.scope, self.io)
        if attempt.host.trial is not None and not record.attempts:
            record.started_at = time.time()  # a wait under a rate limit is no part of a model's latency
        await self._start()
        if self._place is not None:
            await self._place.confirm()
        try:
            with self.scope.entered(), self._place.occupied() if self._place else contextlib.nullcontext():
                timeout = self.call.config.get("timeout")
                return await (self.call.run() if timeout is None else self._within(timeout))
        except Exception as error:
            self.scope.failures.has_failed = True
            if not self.scope.timed_out:
                await self.scope.drain(self.io)  # or the next try would run them a second time
            self.scope.fail(error)
            await self._leave_place()
            raise
        except asyncio.CancelledError as cancellation:
            self.scope.failures.has_failed = True
            self.scope.withdraw_cancellations(cancellation)
            if self.record.attempts == self._last_try:
                with contextlib.suppress(UnstorableError):
                    self._note_effects()  # if its caller goes on, a later attempt finds what it had done
            raise

    async def _start(self) -> None:
        attempt, record = self.attempt, self.record
        # The epoch is checked after the sync, which may be slow, so that the check is as fresh as it can be.
        await attempt.journal.flush(self.io)
        attempt.lifecycle.check()
        record.start()
        self._last_try = record.attempts
        if not self.call.is_atomic:
            await attempt.journal.commit(self.io, starting=record, durable=bool(record.asks))
        attempt.ran.add(record.slot)
        if record.asks:
            await attempt.journal.flush(self.io)
        if probes.observer is not None and not self.call.is_container:
            probes.reach(f"start of {self.call.label}")

    async def _within(self, seconds: float) -> Any:
        if self.io.blocking:
            # A thread cannot be stopped. It is left to finish, and may start no further call.
            running = in_thread(lambda: complete(self.call.run()))
            if concurrent.futures.wait([running], seconds).done:
                return running.result()
        else:
            try:
                async with asyncio.timeout(seconds) as timer:
                    result = await self.call.run()
                if asyncio.get_running_loop().time() > (timer.when() or 0):
                    logger.warning(
                        "%s outlasted its timeout of %g s by blocking the event loop, where no timeout can stop it. "
                        "Its result is kept. Make it async, with its blocking part in asyncio.to_thread.",
                        self.call.label,
                        seconds,
                    )
                return result
            except TimeoutError:
                if not timer.expired():
                    raise
        self.scope.timed_out = True
        for scope in list(self.outer.in_flight.running):
            if scope is not self.scope and self.scope in scope.lineage():
                self.outer.in_flight.running.discard(scope)  # a nested call may be what hangs
        raise KitaruTimeoutError(
            f"{self.call.label} did not finish within its timeout of {seconds:g} s, and may yet have taken effect. "
            "Raise its timeout, or retry the execution."
        )

    async def _finish(self, result: Any) -> Any:
        attempt, record, call = self.attempt, self.record, self.call
        try:
            with attempt.journal.guarded():
                packed, result = call.pack(result, attempt.journal.sealer)
                record.effects = None if (effects := call.effects()) is None else attempt.journal.pack(effects)
        except UnstorableError as error:
            await self._fail(error, CheckpointStatus.IN_DOUBT)
        record.result, record.failure = attempt.journal.keep(packed), None
        record.status = CheckpointStatus.COMPLETED if call.repeatable else CheckpointStatus.UNTRACKED
        record.cache_key = self.cache_key if call.repeatable else None
        if usage := call.usage(result):
            record.usage = attempt.journal.pack(usage)
        await self._commit()
        return result

    async def _fail(self, error: Exception, status: CheckpointStatus) -> NoReturn:
        record = self.record
        record.status, record.rerun = status, not self.call.repeatable
        with self.attempt.journal.guarded():
            record.failure = self.attempt.journal.pack(describe_error(error))
        if not isinstance(error, UnstorableError):
            self._note_effects()
        await self._commit()
        raise error

    def _note_effects(self) -> None:
        with self.attempt.journal.guarded():
            effects = self.call.effects()
            self.record.effects = None if effects is None else self.attempt.journal.pack(effects)

    async def _commit(self) -> None:
        if self.outer.orders(self.record):
            self.outer.finish_order.number(self.record)
        await self.attempt.journal.commit(self.io, ending=self.record, durable=not self.call.is_atomic)


async def _shielded(task: "_CallTask") -> Any:
    """Let a call outlive the cancellation that a `TaskGroup` or `asyncio.run` sends it when the flow is interrupted."""
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        lifecycle = task.attempt.lifecycle
        if lifecycle.unwinding and (caller := asyncio.current_task()) and await times_out_before(task):
            lifecycle.cancelled_by_flow.add(caller)
        if not lifecycle.unwinding or asyncio.current_task() in lifecycle.cancelled_by_flow:
            task.cancel()
            await asyncio.wait([task])
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # it is recorded, so do not log it
        raise


class _CallTask(asyncio.Task[Any]):
    attempt: Attempt

    def cancel(self, msg: Any = None) -> bool:
        # On its way out, asyncio.run() stops the loop, cancels every task and then runs the loop until they end.
        if self.attempt.lifecycle.unwinding and not self.get_loop().is_running():
            return False
        return super().cancel(msg)

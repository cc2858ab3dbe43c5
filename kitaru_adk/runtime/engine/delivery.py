"""The way of a call's outcome to its caller: in the recorded order, or not at all if the caller has cancelled the call.

A cancellation by the flow's own code, such as a timeout or the end of a race, is an outcome. One by the runtime or the
host is not: the call is left as after a crash.
"""

import asyncio
import collections
import itertools
import json
import time
from collections.abc import Callable
from typing import Final, NoReturn

from kitaru_adk.errors import KitaruContextError
from kitaru_adk.runtime.engine import ordering
from kitaru_adk.runtime.engine.call import Call
from kitaru_adk.runtime.engine.concurrency.task_names import TaskName, running_name
from kitaru_adk.runtime.engine.concurrency.threads import current_work
from kitaru_adk.runtime.engine.concurrency.timeouts import expire_around, expired_around, have_expired, timeouts_paused
from kitaru_adk.runtime.engine.input_diff import as_digests
from kitaru_adk.runtime.engine.ordering import OutOfOrder, Place
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.interruptions import Interruption, Parked
from kitaru_adk.runtime.sync_async import POLL_SECONDS, IOMode, running_loop
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus

_LAST_POLLS: Final = 20
"""How long a cancellation is still waited for once the scope is unwinding. Its branch may lead to a wait."""
_WAITER_SECONDS: Final = 0.025
"""For a thread whose wait has timed out to see which futures are done."""


class Delivery:
    """An async context manager around one call, from when it is made until its caller gets the outcome."""

    def __init__(self, scope: Scope, call: Call, io: IOMode) -> None:
        self._scope = scope
        self._call = call
        self._io = io
        self._caller = running_name() or TaskName()
        self._began = time.monotonic()
        self._work = current_work()
        self.is_in_thread = self._work is not None and running_loop() is None
        self.origin = self._work.name if self._work is not None and self.is_in_thread else self._caller
        self._place: Place | None = None
        self._has_had_turn = False
        self._is_restored = False
        self._outlasted: dict[str, int] = collections.defaultdict(int)
        """In this attempt: how many timeouts of each waiter have run out on the call."""

    async def __aenter__(self) -> "Delivery":
        if self._scope.attempt.lifecycle.closed and self._caller.is_own_thread:
            raise KitaruContextError(
                f"{self._call.label} was called in a thread that execution {self._scope.exec_id} started and has left "
                "behind, where it cannot be recorded. Nothing was run. Join the thread before the flow waits or "
                "returns. If it serves several flows, use a ThreadPoolExecutor in its place."
            )
        if self._work is not None:
            self._work.step()
        self._scope.cancellations.note_step()
        self._scope.pending.add(self)
        return self

    def begin(self, record: CheckpointRecord) -> None:
        """The call has found its record."""
        if self._scope.orders(record):
            self._place = self._scope.finish_order.enter(record, self._caller)
            self._is_restored = record.has_outcome
            self._caller.tasks.calls.add(self)
        if self._work is not None and self.is_in_thread:
            self._work.on_given_up = self._note_cancellation

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope = self._scope
        try:
            if error is None or isinstance(error, Exception):
                if self._caller.timeouts:  # however long its outcome is now held, the call has ended
                    self._note_outlived_timeouts()
                    with timeouts_paused():
                        await self._hold()
                else:
                    await self._hold()
        except BaseException as stop:
            error = stop
            raise
        finally:
            if self._work is not None:
                self._work.on_given_up = None
            if isinstance(error, asyncio.CancelledError):
                self._note_cancellation(error)
            elif isinstance(error, Interruption):
                scope.was_interrupted |= scope.interruption is not None
            else:
                scope.cancellations.note_outcome(error)
            if self._place is not None:
                self._caller.tasks.calls.discard(self)
                is_delivered = error is None or isinstance(error, Exception | asyncio.CancelledError)
                scope.finish_order.leave(self._place, is_delivered=is_delivered and self._is_recorded)
            scope.pending.discard(self)

    async def await_turn(self) -> None:
        """Wait now, and not on the way out, until the outcomes before this one have been delivered."""
        with timeouts_paused():
            await self._await_turn()
        self._has_had_turn = True

    async def repeat_cancellation(self, record: CheckpointRecord) -> None:
        """Wait for the caller to cancel the call as it did before. Returns only if the call went on all the same."""
        scope, terms = self._scope, record.cancellation_terms
        if terms.get("went_on"):
            expire_around(self._caller, terms["timeouts"])
            blocks_loop = self._io.blocking and running_loop() is not None
            while not (blocks_loop or scope.is_unwinding or have_expired(self._caller, terms["timeouts"])):
                await self._io.sleep(POLL_SECONDS)
            await self._io.sleep(POLL_SECONDS)  # for their blocks to be left
            return
        if not self.is_in_thread:
            await self.await_turn()
        expire_around(self._caller, terms["timeouts"])
        deadline = time.monotonic() + terms["after"] + ordering.PATIENCE_SECONDS
        last_polls = itertools.count()
        while not (self.is_in_thread and self._work is not None and self._work.was_given_up):
            if scope.is_unwinding and next(last_polls) == _LAST_POLLS:
                raise scope.interruption or Parked
            if time.monotonic() > deadline:
                self._diverge(f"the flow cancelled {self._call.label} and went on, and has not cancelled it again")
            await self._io.sleep(POLL_SECONDS)

    def awaits_timeout(self, waiter: str) -> bool:
        """Whether a timed wait of this task or thread ran out on the call before, and has yet to do so again."""
        assert self._place is not None
        return self._outlasted[waiter] < self._place.record.timeouts_outlasted.get(waiter, 0)

    def note_outlasted(self, waiter: str, is_waited_for: Callable[[TaskName], bool]) -> None:
        """A timed wait has run out on the call. `is_waited_for` tells the tasks and threads that it gave up on."""
        assert self._place is not None
        scope, record = self._scope, self._place.record
        is_new = not (self.awaits_timeout(waiter) or self._is_restored or scope.is_unwinding)
        self._outlasted[waiter] += 1
        if is_new:
            scope.cancellations.note_outlasted(record, is_waited_for)
            record.outlasted = json.dumps(record.timeouts_outlasted | {waiter: self._outlasted[waiter]})
            if self._is_recorded:  # else it goes out with the call's start
                scope.journal.put(record)

    async def _await_timeouts(self, record: CheckpointRecord) -> None:
        scope = self._scope
        if self._io.blocking and running_loop() is not None:
            return  # waiting would block the very loop that it waits for
        took = max(0.0, (record.ended_at or 0.0) - record.started_at)
        deadline = time.monotonic() + took + ordering.PATIENCE_SECONDS
        last_polls = itertools.count()
        while any(map(self.awaits_timeout, record.timeouts_outlasted)):
            if scope.is_unwinding and next(last_polls) == _LAST_POLLS:
                raise scope.interruption or Parked
            if time.monotonic() > deadline:
                self._diverge(f"the flow's wait for {self._call.label} timed out, and has not timed out again")
            await self._io.sleep(POLL_SECONDS)
        if self.is_in_thread:
            await self._io.sleep(_WAITER_SECONDS)

    @property
    def _is_recorded(self) -> bool:
        return self._call.record is not None and self._call.record.slot in self._scope.history.checkpoints

    async def _hold(self) -> None:
        scope = self._scope
        if scope.parent is None and not scope.attempt.lifecycle.abandoned:
            await scope.journal.flush(self._io)  # the flow body may act on what it gets
        if self._place is not None and not self._has_had_turn:
            await self._await_turn()

    async def _await_turn(self) -> None:
        scope, place = self._scope, self._place
        if place and place.record.outlasted is not None:
            await self._await_timeouts(place.record)
        try:
            if place and not await scope.finish_order.await_turn(place, self._io, lambda: scope.is_unwinding):
                raise scope.interruption or Parked
        except OutOfOrder as late:
            self._diverge(
                f"{late.awaited.kind} {late.awaited.name!r} ended before {self._call.label}, "
                f"and has not been called again in {ordering.PATIENCE_SECONDS:g} s"
            )

    def _diverge(self, what: str) -> NoReturn:
        raise self._scope.diverge(what, "Undo the change to the flow and retry") from None

    def _note_outlived_timeouts(self) -> None:
        """Under `asyncio.shield`, a call goes on although the timeout around it has run out."""
        record, depths = self._call.record, expired_around(self._caller)
        if depths and record is not None and record.cancellation is None and self._scope.has_run(record.slot):
            record.cancellation = json.dumps({"timeouts": depths, "after": 0, "went_on": True})
            self._scope.journal.put(record)

    def _note_cancellation(self, error: asyncio.CancelledError | None = None) -> None:
        """The record goes out with the next commit, so before anything that the flow does about it."""
        scope, call, record = self._scope, self._call, self._call.record
        if record is None or not scope.is_cancelled_by_own_code():
            return
        is_repeat = record.cancellation is not None
        if not is_repeat:
            terms = {"timeouts": expired_around(self._caller), "after": round(time.monotonic() - self._began, 3)}
            record.cancellation = json.dumps(terms)
            if error is not None and record.status == CheckpointStatus.RUNNING:
                record.status = CheckpointStatus.IN_DOUBT
                record.reason = "cancelled by the flow"
                record.ended_at = time.time()
            if record.inputs is None:
                record.inputs = scope.journal.pack(as_digests({"arguments": call.arguments}))
            if error is not None and self._place is not None:
                scope.finish_order.number(record)
            scope.journal.put(record)
        scope.cancellations.note_cancellation(record, error, is_repeat=is_repeat)

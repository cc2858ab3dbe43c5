"""Giving the outcomes of concurrent calls to their callers in the same order on every attempt.

Code can see that order, through `as_completed`, a race or a list that its branches append to, and may act on it. Each
outcome is numbered as it is committed. A resume delivers the recorded ones by number, and the new ones after them.
"""

import asyncio
import collections
import concurrent.futures
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Final

from kitaru_adk.runtime.engine.concurrency.task_names import TaskName
from kitaru_adk.runtime.engine.concurrency.threads import current_work
from kitaru_adk.runtime.engine.failure_tracking import CLEANUP
from kitaru_adk.runtime.sync_async import IOMode, in_thread, running_loop
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus

PATIENCE_SECONDS: Final = 60.0
"""How long a resume waits, without progress, for the code to do what it did before."""

_RECHECK_SECONDS: Final = 0.05
_GRACE_SECONDS: Final = 0.5
"""How long to wait for a call that may be stuck behind the very call that waits."""
_LOOP_TURNS: Final = 12
"""For a task to act on an outcome before the next is delivered, through a few layers of `gather` and `wait`."""
_THREAD_SECONDS: Final = 0.025
"""The same for a thread that neither ends nor makes another call."""
_SUBMIT_SECONDS: Final = 0.01
"""For a flow to finish handing a batch of work to a pool."""


class OutOfOrder(Exception):
    """A call that ended before this one last time has not been made again."""

    def __init__(self, awaited: CheckpointRecord) -> None:
        self.awaited = awaited


@dataclass(slots=True, eq=False)
class Place:
    """A call that has been made in this attempt, and whose caller does not yet have its outcome."""

    record: CheckpointRecord
    caller: TaskName
    is_resumed: bool
    """It was in flight when the last attempt died, so no recorded outcome depends on its own."""
    has_turn: bool = False
    wake: Future[None] | None = None


class FinishOrder:
    """The order of the outcomes directly under one scope.

    `put` writes a record whose number has changed.
    """

    def __init__(self, records: Sequence[CheckpointRecord], put: Callable[[CheckpointRecord], None]) -> None:
        self._recorded: collections.OrderedDict[str, CheckpointRecord] = collections.OrderedDict()
        """The outcomes of earlier attempts that are still to be delivered."""
        self._optional: set[str] = set()
        """Those that may have followed from a failure that is now tried again."""
        self._unmade: collections.OrderedDict[str, CheckpointRecord] = collections.OrderedDict()
        """The calls of earlier attempts that have not been made again, in the order in which they started."""
        self._new: collections.OrderedDict[str, Place] = collections.OrderedDict()
        self._places: dict[str, Place] = {}
        self._numbers = itertools.count(self._expect(records) + 1 if records else 1)
        self._put = put
        self._was_overtaken = False
        self._progressed_at = time.monotonic()
        self._last_caller: TaskName | None = None
        self._acted: threading.Event | None = None
        """Set once the thread that got the last outcome has acted on it."""
        self._lock = threading.RLock()
        self.held_by_events = 0
        """How many of the scope's calls wait for their place among a turn's events, which outranks this order."""

    def _expect(self, records: Sequence[CheckpointRecord]) -> int:
        """Gives the highest number among them."""
        ended = sorted(filter(_has_place, records), key=_rank)
        is_due = [record.has_outcome or record.cancellation is not None for record in ended]
        self._recorded.update((record.slot, record) for record in itertools.compress(ended, is_due))
        self._optional.update(record.slot for record in ended[[*is_due, False].index(False) :])
        self._unmade.update((record.slot, record) for record in records if _has_started(record))
        return max((record.sequence or 0 for record in ended), default=0)

    def enter(self, record: CheckpointRecord, caller: TaskName) -> Place:
        """A call has found its record."""
        is_resumed = record.status == CheckpointStatus.RUNNING and record.attempts > 0 and not record.sequence
        with self._lock:
            place = self._places[record.slot] = Place(record, caller, is_resumed)
            if self._unmade.pop(record.slot, None) is not None:
                self._wake_next()
            return place

    def number(self, record: CheckpointRecord) -> None:
        """A new outcome, or a cancellation, is about to be committed."""
        with self._lock:
            record.sequence = next(self._numbers)
            if (place := self._places.get(record.slot)) is not None:
                self._new[record.slot] = place
                self._new.move_to_end(record.slot)
                if not self._awaits_recorded(place):
                    self._overtake_recorded()

    async def await_turn(self, place: Place, io: IOMode, is_unwinding: Callable[[], bool]) -> bool:
        """Hold an outcome until those before it are delivered. False if the scope is unwinding and they will not be."""
        if io.blocking and running_loop() is not None:
            return True  # waiting would block the very loop that it waits for
        if not self._recorded and len(self._places) == 1 and self._last_caller in (None, place.caller):
            return True  # as in all code that makes one call after another
        arrived_at = time.monotonic()
        loan: Future[None] | None = None
        while True:
            with self._lock:
                self._line_up_again(place.record)
                awaited = self._awaited(place)
                if awaited is None and (not self._is_early(place.record, arrived_at) or is_unwinding()):
                    place.has_turn = True
                    break
                idle = time.monotonic() - max(arrived_at, self._progressed_at)
                if awaited is not None and idle > _GRACE_SECONDS:
                    if awaited.slot in self._new or self.held_by_events:
                        self._drop(awaited)
                        continue
                    if is_unwinding():
                        return False
                if awaited is not None and idle > PATIENCE_SECONDS + awaited.cancellation_terms["after"]:
                    raise OutOfOrder(awaited)
                wake = place.wake = Future[None]()
            if idle >= _RECHECK_SECONDS and current_work() is not None and (loan is None or loan.done()):
                loan = _lend_thread(place.caller)
            if io.blocking:
                concurrent.futures.wait([wake], _RECHECK_SECONDS)
            else:
                await asyncio.wait([asyncio.wrap_future(wake)], timeout=_RECHECK_SECONDS)
        await self._let_last_caller_act(place, io)
        return True

    def leave(self, place: Place, *, is_delivered: bool) -> None:
        """The call returns to its caller, with its outcome or without."""
        record = place.record
        with self._lock:
            del self._places[record.slot]
            was_recorded = self._recorded.pop(record.slot, None) is not None
            if is_delivered:
                if not was_recorded:
                    self._overtake_all_before(place)
                if record.sequence == 0 and (self._was_overtaken or not self._recorded):
                    record.sequence = next(self._numbers)
                    self._put(record)
                self._note_delivery(place)
            self._new.pop(record.slot, None)
            self._wake_next()

    def _line_up_again(self, record: CheckpointRecord) -> None:
        """An outcome that was dropped goes to the back. Else several could be delivered at once, but never again."""
        is_dropped = record.sequence == 0 and record.has_outcome and record.slot not in self._recorded
        if is_dropped and (self._was_overtaken or not self._recorded):
            self.number(record)
            self._put(record)

    def _awaited(self, place: Place) -> CheckpointRecord | None:
        """The outcome that must be delivered before this one."""
        record = place.record
        if record.slot not in self._recorded:
            if self._awaits_recorded(place):
                return next(iter(self._recorded.values()))
            if record.slot not in self._new:
                return None
            first = next(other for other in self._new.values() if not self._awaits_recorded(other))
            return None if first is place else first.record
        while (first_due := next(iter(self._recorded.values()))) is not record:
            is_optional = self._was_overtaken or first_due.slot in self._optional or first_due.cancellation is not None
            is_passed_over = first_due.task == record.task and first_due.slot not in self._places
            if not is_passed_over and (not is_optional or self._is_coming(first_due, place)):
                return first_due
            self._drop(first_due)
        return None

    def _is_early(self, record: CheckpointRecord, arrived_at: float) -> bool:
        """Whether a call that began while this one ran is still to be made, and has not had as long as it took then.

        The code that made it had not seen this outcome, perhaps because `asyncio.wait` had timed out.
        """
        if record.slot not in self._recorded or record.ended_at is None or record.cancellation is not None:
            return False
        for other in self._unmade.values():
            if other.started_at >= record.ended_at:
                break
            if (lag := other.started_at - record.started_at) > 0:
                lag = lag if record.attempts == 1 else min(lag, PATIENCE_SECONDS)  # else it spans several attempts
                if time.monotonic() < arrived_at + lag + _GRACE_SECONDS:
                    return True
        return False

    def _awaits_recorded(self, place: Place) -> bool:
        """A new outcome waits for the recorded ones, unless they wait for it: the code may have gained a call."""
        if not self._recorded:
            return False
        first = next(iter(self._recorded.values()))
        is_certain = bool(first.sequence) and first.slot not in self._optional and first.cancellation is None
        return self._is_coming(first, place) or (place.is_resumed and is_certain and first.task != place.record.task)

    def _is_coming(self, record: CheckpointRecord, waiting: Place) -> bool:
        return record.slot in self._places or waiting.caller.runs_beside(record.task)

    def _overtake_all_before(self, place: Place) -> None:
        """A cancellation cannot be held back, nor can a sync call on an event loop."""
        if place.record.slot in self._new:
            while (first := next(iter(self._new.values()))) is not place:
                self._drop(first.record)
                if first.has_turn:  # it is past asking, and is delivered next
                    self._line_up_again(first.record)
            if not self._awaits_recorded(place):
                self._overtake_recorded()

    def _overtake_recorded(self) -> None:
        """Their numbers would make the next attempt wait for ever. Each gets a new one if it is delivered."""
        if self._recorded and not self._was_overtaken:
            self._was_overtaken = True
            for record in self._recorded.values():
                record.sequence = 0
                self._put(record)

    def _drop(self, record: CheckpointRecord) -> None:
        """Wait for it no longer, in this attempt or a later one."""
        self._recorded.pop(record.slot, None)
        self._new.pop(record.slot, None)
        if record.sequence != 0 and record.cancellation is None:
            record.sequence = 0
            if record.ended_at is not None:  # else its own commit is yet to come
                self._put(record)
        self._wake_next()

    def _wake_next(self) -> None:
        self._progressed_at = time.monotonic()
        for queue in (self._recorded, self._new):
            if queue and (place := self._places.get(next(iter(queue)))) and place.wake and not place.wake.done():
                place.wake.set_result(None)

    def _note_delivery(self, place: Place) -> None:
        self._last_caller = place.caller
        self._acted = None
        if (work := current_work()) is not None and running_loop() is None:
            self._acted = threading.Event()
            work.on_next_step = self._acted.set

    async def _let_last_caller_act(self, place: Place, io: IOMode) -> None:
        """Or a race that had one winner would have two, since recorded outcomes are all ready at once."""
        if place.record.slot in self._recorded and current_work() is not None:
            # What has ended before `as_completed` is called comes from it in no order at all.
            deadline = time.monotonic() + _GRACE_SECONDS
            while (early := min(place.caller.tasks.last_submit + _SUBMIT_SECONDS, deadline) - time.monotonic()) > 0:
                await io.sleep(early)
        if self._last_caller is None or self._last_caller is place.caller:
            return
        if (acted := self._acted) is not None:
            deadline = time.monotonic() + _THREAD_SECONDS
            while not acted.is_set() and time.monotonic() < deadline:
                await io.sleep(0.0005)
        if io.blocking:
            time.sleep(0.001)  # for whoever waits for that thread
        for _ in range(0 if io.blocking else _LOOP_TURNS):
            await asyncio.sleep(0)


def _has_place(record: CheckpointRecord) -> bool:
    if record.task.endswith(CLEANUP):
        return False
    if record.sequence is None:  # format 1 kept the order of functions, by the clock
        return record.kind == "function" and record.ended_at is not None
    return record.sequence > 0


def _has_started(record: CheckpointRecord) -> bool:
    is_certain = record.cancellation is None and not record.task.endswith(CLEANUP)
    return is_certain and record.sequence is not None and record.attempts > 0


def _rank(record: CheckpointRecord) -> tuple[int, float]:
    return record.sequence or 0, record.ended_at or 0.0


def _lend_thread(caller: TaskName) -> Future[None] | None:
    """A thread that is held keeps its place in a pool, behind which the awaited call may be queued. Run the next."""
    for run in list(caller.tasks.queued):
        if caller.tasks.queued.pop(run, True) is None:
            return in_thread(run)
    return None

"""Where running code stands: in a flow body, or in a checkpoint."""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.errors import KitaruContextError
from kitaru_adk.runtime.engine.attempt import POLL_SECONDS, Attempt
from kitaru_adk.runtime.engine.call import Call
from kitaru_adk.runtime.engine.failure_tracking import FailureTracker
from kitaru_adk.runtime.engine.history import Claims
from kitaru_adk.runtime.engine.ordering import FinishOrder
from kitaru_adk.runtime.engine.task_names import TaskName, current_name
from kitaru_adk.runtime.interruptions import Interruption, Parked
from kitaru_adk.runtime.sync_async import IOMode, current_task
from kitaru_adk.store.records import CheckpointRecord

_LOOP_TURNS: Final = 5


class Scope:
    """One try at a flow body or at a call. The calls made inside it are matched against those recorded under it."""

    def __init__(
        self,
        attempt: Attempt,
        parent: "Scope | None" = None,
        call: Call | None = None,
        record: CheckpointRecord | None = None,
    ) -> None:
        self.attempt, self.parent, self.call, self.record = attempt, parent, call, record
        self.slot = record.slot if record else None
        recorded = attempt.history.children.get(self.slot, ())
        self.claims, self.finish_order = Claims(self.slot, recorded), FinishOrder(recorded)
        self.metadata: dict[str, Any] = attempt.metadata if record is None else {}
        self.was_entered = self.timed_out = False
        self.was_interrupted = False
        """A call inside it was stopped by the runtime."""
        self.pending: set[object] = set()
        """The calls made directly inside it whose callers do not yet have the outcome."""
        self.failures = FailureTracker()

    def lineage(self) -> Iterator["Scope"]:
        """This scope, then each that encloses it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self.was_entered = True
        tokens = _scope.set(self), current_name.set(TaskName(task=current_task()))
        try:
            yield
        finally:
            _scope.reset(tokens[0])
            current_name.reset(tokens[1])

    @property
    def is_left_behind(self) -> bool:
        """It, or a call around it, has timed out: code that still runs here has no one waiting for it."""
        return any(scope.timed_out for scope in self.lineage())

    @property
    def admits_calls(self) -> bool:
        """Whether a call may start here. One that is in flight when the flow parks may make its nested calls."""
        leaving = self.attempt.leaving
        if leaving and leaving.is_set() and all(s.call is None or s.call.is_container for s in self.lineage()):
            self.attempt.was_handed_back = True
            return False
        if self.parent is None:
            return not (self.attempt.parking or self.attempt.over)
        return not (self in self.attempt.stalled or self.failures.has_failed or self.is_left_behind)

    def park(self) -> Interruption:
        """Begin to unwind this scope and those around it. Returns what to raise."""
        self.attempt.stalled.update(self.lineage())
        return self.attempt.interrupt(Parked())

    async def park_after_others(self, io: IOMode) -> Interruption:
        """`park`, once the other calls in flight have finished: unwinding makes ADK cancel them."""
        if self.attempt.over or self.failures.has_failed or self.is_left_behind:
            return Parked()  # a task or thread that was left behind; the attempt's outcome is not its to change
        interruption = self.park()
        if not io.blocking:
            await self.attempt.wait_for_calls(io)
        return interruption

    async def drain(self, io: IOMode) -> None:
        """Its own code has ended. Wait until the calls on its other branches have too."""
        while self.pending and not self.attempt.abandoned:
            await io.sleep(POLL_SECONDS)
        for _ in range(0 if io.blocking else _LOOP_TURNS):
            await asyncio.sleep(0)  # for the tasks that made those calls to act on the outcomes

    def fail(self, error: BaseException) -> None:
        """This scope ends with an error. Mark the calls that caused it, so that trying again runs them again."""
        for record in self.failures.assign(error):
            self.attempt.journal.put(record)


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("kitaru_adk.scope", default=None)
current_scope = _scope.get


def current_execution_id() -> str | None:
    """The id of the execution that this code runs in, or None outside a flow."""
    scope = current_scope()
    return scope.attempt.exec_id if scope else None


def idempotency_key() -> str:
    """A key that is equal on every attempt at the running checkpoint or tool call, and different for any other."""
    scope = current_scope()
    if scope is None or scope.call is None or scope.record is None or not scope.call.has_idempotency_key:
        raise KitaruContextError(
            "idempotency_key() names one recorded call, and none is running here. Call it inside a @checkpoint, or "
            "inside a tool that is recorded under checkpoint_strategy='calls', in a flow."
        )
    return scope.attempt.history.idempotency_key(scope.record)


def log(**metadata: Any) -> None:
    """Attach values to the running checkpoint, or in a flow body to the execution. A repeated name is replaced."""
    scope = current_scope()
    if scope is None:
        raise KitaruContextError("log() attaches values to an execution, and none is running. Call it inside a flow.")
    attempt = scope.attempt
    for name, value in values.with_secrets_marked(metadata).items():
        scope.metadata[name] = values.pack(value, attempt.store.sealer, f"The value {name!r} given to log()")
    packed = attempt.journal.pack(scope.metadata)
    if scope.record is None:
        attempt.journal.put_metadata(packed)
    else:
        scope.record.metadata = packed

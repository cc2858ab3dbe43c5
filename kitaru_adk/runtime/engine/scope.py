"""Where running code stands: in a flow body, or in a checkpoint."""

import asyncio
import contextlib
import contextvars
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

from kitaru_adk import hints
from kitaru_adk.errors import KitaruDivergenceError, KitaruError
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.engine.concurrency.cancellations import CancellationTracker
from kitaru_adk.runtime.engine.concurrency.task_names import TaskName, current_name
from kitaru_adk.runtime.engine.failure_tracking import CLEANUP, FailureTracker
from kitaru_adk.runtime.engine.history import Claims, History
from kitaru_adk.runtime.engine.ordering import FinishOrder
from kitaru_adk.runtime.engine.replay import Mode
from kitaru_adk.runtime.engine.waits import Answer, Question
from kitaru_adk.runtime.interruptions import DryRunOver, Interruption, Parked, Refused
from kitaru_adk.runtime.options import CheckpointConfig
from kitaru_adk.runtime.sync_async import POLL_SECONDS, IOMode, current_task
from kitaru_adk.store.records import CheckpointRecord, ExecutionStatus, Influence

_LOOP_TURNS: Final = 5
_has_timed_out: Final = operator.attrgetter("timed_out")


class RunningCall(Protocol):
    """What a scope knows of the `Call` that it belongs to."""

    @property
    def label(self) -> str: ...

    @property
    def config(self) -> CheckpointConfig: ...

    @property
    def is_container(self) -> bool: ...

    @property
    def has_idempotency_key(self) -> bool: ...


@dataclass
class CallsInFlight:
    """The scopes of an attempt's calls that have started and have no outcome yet."""

    running: set["Scope"] = field(default_factory=set)
    stalled: set["Scope"] = field(default_factory=set)
    """Those that are being unwound, because something inside them has parked."""
    idle: set["Scope"] = field(default_factory=set)
    """Those that have long to wait under a rate limit."""
    busy_at: float = -math.inf
    """When a call that waits under a rate limit last knew of one that does not, by `time.monotonic()`."""

    def are_all_idle(self) -> bool:
        """Whether nothing is under way that parking would have to wait for."""
        return all(scope.call and scope.call.is_container for scope in self.running - self.idle - self.stalled)


class Scope:
    """One try at a flow's body or at a call, and the engine's interface to the layers above.

    It owns the records directly under it: each answers at most one of the calls made inside it. Through it a caller
    reads the `history`, writes to the `journal`, asks a question, or stops the attempt. A method that stops the attempt
    returns the interruption, for its caller to raise.
    """

    def __init__(
        self,
        attempt: Attempt,
        parent: "Scope | None" = None,
        call: RunningCall | None = None,
        record: CheckpointRecord | None = None,
    ) -> None:
        self.attempt = attempt
        self.parent = parent
        self.around: tuple[Scope, ...] = (parent, *parent.around) if parent else ()
        """The scopes that enclose it, innermost first."""
        self.call = call
        self.record = record
        self.slot = record.slot if record else None
        self.exec_id = attempt.exec_id
        self.mode = attempt.mode
        self.host = attempt.host
        self.records_everything = self.mode is Mode.BACKTEST or self.host.trial is not None
        """In a backtest: every model call and tool call comes to the engine, whether or not it is set to."""
        self.history = attempt.history
        self.journal = attempt.journal
        self.waits = attempt.waits
        self.in_flight: CallsInFlight = parent.in_flight if parent else CallsInFlight()
        self.adk_state: Any = None
        """On the `root`: what the ADK layer keeps for as long as the attempt lives."""
        recorded = attempt.history.children.get(self.slot, ())
        self.claims = Claims(self.slot, attempt.history)
        self.cleanups = [call for call in recorded if call.task.endswith(CLEANUP)] if recorded else []
        """The calls that finished here while the error of an earlier try was on its way out."""
        self.finish_order = FinishOrder(list(filter(self.orders, recorded)), self.journal.put)
        self.cancellations = CancellationTracker()
        self.failures = FailureTracker()
        self.metadata: dict[str, Any] = attempt.metadata if record is None else {}
        self.was_entered = False
        self.timed_out = False
        self.was_interrupted = False
        """A call inside it was stopped by the runtime."""
        self.pending: set[object] = set()
        """The calls made directly inside it whose callers do not yet have the outcome."""

    @property
    def root(self) -> "Scope":
        """The scope of the flow's body."""
        return self.around[-1] if self.around else self

    @property
    def source_history(self) -> History | None:
        """In a replay, what its source recorded."""
        return self.attempt.source.history if self.attempt.source else None

    @property
    def skipped(self) -> list[CheckpointRecord]:
        """So far in this attempt, the checkpoints nested in one that was answered whole."""
        return self.attempt.skipped

    @property
    def interruption(self) -> Interruption | None:
        """What has stopped the attempt."""
        return self.attempt.lifecycle.interruption

    @property
    def is_unwinding(self) -> bool:
        """Whether its code has ended or is being stopped, so that a call that it has not made may never come."""
        lifecycle = self.attempt.lifecycle
        if lifecycle.was_aborted or self.failures.has_failed or self.is_left_behind:
            return True
        if self.parent is None:
            return lifecycle.over or lifecycle.interruption is not None
        return self in self.in_flight.stalled or (lifecycle.interruption is not None and not lifecycle.parking)

    @property
    def has_running_calls(self) -> bool:
        """Whether a call directly inside it is really running."""
        return any(scope.parent is self for scope in list(self.in_flight.running))

    def has_run(self, slot: str) -> bool:
        """Whether the call in this slot has really run in this attempt."""
        return slot in self.attempt.ran

    def lineage(self) -> tuple["Scope", ...]:
        """This scope, then each that encloses it."""
        return self, *self.around

    def ask(self, question: Question) -> Answer | None:
        """The answer, or None if there is none yet. The wait is then open, and the caller is to park."""
        self.cancellations.note_step()
        with self.journal.guarded():
            return self.waits.ask(question)

    async def ask_or_park(self, question: Question, io: IOMode) -> Answer:
        """From inside a call: the answer, or else the execution parks until there is one."""
        if (answer := self.ask(question)) is None:
            raise await self.park_after_others(io)
        return answer

    async def take_over_source(self, io: IOMode) -> bool:
        """Before a replay writes to a real session: take an unfinished source over, so that it cannot go on too.

        False if its work is someone else's, or this is a dry run. The replay must then leave the real session alone.
        """
        if (consent := self.attempt.consent) is None:
            return True
        if self.mode.is_dry_run:
            return False
        is_completed = consent.source.history.execution.status == ExecutionStatus.COMPLETED
        return is_completed or await consent.takeover.complete(io)

    def note_fork(self) -> None:
        """This replay has gone on in a fork. It repairs nothing any more, so its acting calls ask."""
        if self.attempt.consent is not None:
            self.attempt.consent.is_forked = True

    def admit_unrecorded(self, label: str, reason: str) -> None:
        """Before a call that has no checkpoint, and so really runs on every attempt. A dry run stops here."""
        if self.mode.is_dry_run:
            raise self.end_dry_run(f"{label} would run: {reason}")

    def note_unrecorded_model(self) -> None:
        """A model is called here and has no checkpoint. In a replay, what follows it may differ by chance."""
        if self.attempt.consent is not None and self.record is not None:
            self.record.influence = Influence.CHANCE
            self.journal.put(self.record)
            self.attempt.consent.note_running(self.record)

    def park(self) -> Interruption:
        """Begin to unwind this scope and those around it."""
        self.in_flight.stalled.update(self.lineage())
        return self.attempt.lifecycle.interrupt(Parked())

    async def park_after_others(self, io: IOMode) -> Interruption:
        """`park`, once the other calls in flight have finished: unwinding makes ADK cancel them."""
        lifecycle = self.attempt.lifecycle
        if lifecycle.over or self.failures.has_failed or self.is_left_behind:
            return Parked()  # a task or thread that was left behind; the attempt's outcome is not its to change
        interruption = self.park()
        while not io.blocking and self.in_flight.running - self.in_flight.stalled and not lifecycle.abandoned:
            await io.sleep(POLL_SECONDS)
        return interruption

    def refuse(self, error: KitaruError) -> Interruption:
        """Fail the execution with an error that no handler in the flow may catch."""
        return self.attempt.lifecycle.interrupt(Refused(error))

    def diverge(self, what: str, advice: str) -> Interruption:
        """`refuse`, because the code no longer does what the history says that it did."""
        replay = hints.command(self.journal.store, "replay", self.exec_id)
        message = (
            f"execution {self.exec_id} cannot resume: {what}. Nothing was run. "
            f"{advice}, or start from the recorded results with `{replay}`."
        )
        return self.refuse(KitaruDivergenceError(message, exec_id=self.exec_id))

    def end_dry_run(self, what: str) -> Interruption:
        """Stop a dry run, which has come to something that would really happen."""
        return self.attempt.lifecycle.interrupt(DryRunOver(what))

    # The rest is the engine's own.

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
        return self.timed_out or any(map(_has_timed_out, self.around))

    @property
    def admits_calls(self) -> bool:
        """Whether a call may start here. One that is in flight when the flow parks may make its nested calls."""
        lifecycle = self.attempt.lifecycle
        if self.host.leaving.is_set() and all(s.call is None or s.call.is_container for s in self.lineage()):
            lifecycle.hand_back()
            return False
        if self.parent is None:
            return not (lifecycle.parking or lifecycle.over)
        return not (self in self.in_flight.stalled or self.failures.has_failed or self.is_left_behind)

    @property
    def may_park(self) -> bool:
        """Whether this call can wait parked at no cost: running the calls around it again repeats nothing."""
        return not self.mode.is_dry_run and all(scope.call is None or scope.call.is_container for scope in self.around)

    def orders(self, record: CheckpointRecord) -> bool:
        """Whether this call has a place in `finish_order`. A turn's model and tool calls follow its events instead."""
        return self.record is None or self.record.kind != "turn" or record.kind in ("function", "turn")

    def is_cancelled_by_own_code(self) -> bool:
        """Whether the running task's cancellation comes from this scope's code, and not the runtime or the host."""
        lifecycle = self.attempt.lifecycle
        return not self.is_unwinding or (not lifecycle.was_aborted and current_task() in lifecycle.cancelled_by_flow)

    async def drain(self, io: IOMode) -> None:
        """Its own code has ended. Wait until the calls on its other branches have too."""
        while self.pending and not self.attempt.lifecycle.abandoned:
            await io.sleep(POLL_SECONDS)
        for _ in range(0 if io.blocking else _LOOP_TURNS):
            await asyncio.sleep(0)  # for the tasks that made those calls to act on the outcomes

    def fail(self, error: BaseException) -> None:
        """This scope ends with an error. Mark the calls that caused it, so that trying again runs them again."""
        for record in self.failures.assign(error):
            self.journal.put(record)
        self.withdraw_cancellations(error)

    def withdraw_cancellations(self, error: BaseException) -> None:
        """This scope ends with an error, or is itself cancelled. The calls that it took with it are tried again."""
        if not isinstance(error, Interruption):
            for record in self.cancellations.withdraw(error):
                self.journal.put(record)


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("kitaru_adk.scope", default=None)
current_scope = _scope.get


def leave_all_scopes() -> None:
    """From here on, the running context belongs to no flow."""
    _scope.set(None)
    current_name.set(None)


@contextlib.contextmanager
def outside_scopes() -> Iterator[None]:
    """In here, the running context belongs to no flow."""
    tokens = _scope.set(None), current_name.set(None)
    try:
        yield
    finally:
        _scope.reset(tokens[0])
        current_name.reset(tokens[1])

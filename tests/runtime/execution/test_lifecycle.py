"""Any order of operations leaves each execution as a simple model says, and makes only the calls that it predicts."""

import collections
import contextlib
import itertools
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kitaru_adk import (
    KitaruClient,
    KitaruError,
    KitaruExecutionError,
    KitaruStateError,
    current_execution_id,
    recover,
    wait,
)

FINISHED = ("completed", "failed", "cancelled")
IDS = st.sampled_from("aab")
TROUBLES = st.sampled_from([{}, {"pay": "failed"}, {"pay": "running"}, {"quote": "failed"}, {"quote": "running"}])
"""For one operation: the step that goes wrong, and the status in which that leaves the execution."""


class Crash(BaseException):
    """Ends an attempt as Ctrl-C does: the call is in doubt, and the execution has no owner."""


RAISED = {"failed": KitaruExecutionError, "running": Crash}


@dataclass
class Expected:
    """An execution of `quote(); approved = wait(); pay(approved)`."""

    status: str = "queued"
    done: set[str] = field(default_factory=set)
    tried: set[str] = field(default_factory=set)
    was_asked: bool = False
    answer: bool | None = None
    source: str | None = None
    taken_over_by: str | None = None
    taker: "Expected | None" = None
    """That replay itself, whose id may have passed to another."""

    @property
    def is_pending(self):
        return self.was_asked and self.answer is None and self.status not in FINISHED

    @property
    def is_due(self):
        return self.status in ("queued", "running") or (self.status == "waiting" and self.answer is not None)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, mode, store):
        super().__init__()
        self.executions = KitaruClient(store).executions
        self.model, self.troubles = {}, {}
        self.calls, self.expected_calls = collections.Counter(), collections.Counter()

        @mode.checkpoint
        async def step(name):
            self.calls[current_execution_id(), name] += 1
            if trouble := self.troubles.get(name.split()[0]):
                raise {"failed": ConnectionError, "running": Crash}[trouble]
            return name

        @mode.flow(name="lifecycle")
        async def job():
            await step("quote")
            return await step(f"pay {wait(schema=bool, name='approve')}")

        self.job = job.with_options(store=store)

    def attempt(self, exec_id):
        """Move the model through one attempt, and give the error that its caller should get."""
        expected = self.model[exec_id]
        source = self.model.get(expected.source, Expected())

        def passes(name):
            # Once a replay has tried a call itself, its source no longer answers for it.
            if name not in expected.done | (source.done - expected.tried):
                expected.tried.add(name)
                if source.status != "completed" and source.taker is None:
                    source.status, source.taken_over_by, source.taker = "cancelled", exec_id, expected
                self.expected_calls[exec_id, name] += 1
                if trouble := self.troubles.get(name.split()[0]):
                    expected.status = trouble
                    return False
            expected.done.add(name)
            return True

        if passes("quote"):
            if not expected.was_asked:
                expected.was_asked, expected.answer = True, source.answer
            if expected.answer is None:
                expected.status = "waiting"
            elif passes(f"pay {expected.answer}"):
                expected.status = "completed"
        return RAISED.get(expected.status)

    @contextlib.contextmanager
    def outcome(self, verb, error):
        raised = None
        try:
            yield
        except (KitaruError, Crash) as caught:
            raised = caught
        assert isinstance(raised, error or type(None)), f"{verb}: expected {error}, got {raised!r}"

    def status(self, exec_id):
        return self.model[exec_id].status if exec_id in self.model else None

    def start(self, exec_id, source):
        expected = self.model.setdefault(exec_id, Expected(source=source))
        if expected.source != source:
            return KitaruStateError
        exec_id = self.last_to_take_over(exec_id)
        return None if self.status(exec_id) in ("completed", "cancelled") else self.attempt(exec_id)

    def last_to_take_over(self, exec_id):
        expected = self.model[exec_id]
        is_taken = expected.taker is not None and self.model.get(expected.taken_over_by) is expected.taker
        return self.last_to_take_over(expected.taken_over_by) if is_taken else exec_id

    @initialize(troubles=TROUBLES, answer=st.sampled_from([True, False, None]))
    def begin(self, troubles, answer):
        self.run("a", troubles)
        if answer is not None:
            self.answer("a", answer)

    @rule(exec_id=IDS, troubles=TROUBLES)
    def run(self, exec_id, troubles):
        self.troubles = troubles
        with self.outcome("run", self.start(exec_id, None)):
            self.job.with_options(exec_id=exec_id).run()

    @rule(exec_id=IDS)
    def submit(self, exec_id):
        expected = self.model.setdefault(exec_id, Expected())
        current = self.model[self.last_to_take_over(exec_id)]
        if current.status == "failed" and not expected.source:
            current.status = "queued"
        with self.outcome("submit", expected.source and KitaruStateError):
            self.job.with_options(exec_id=exec_id).submit()

    @rule(exec_id=st.sampled_from("bca"), source=IDS, troubles=TROUBLES)
    def replay(self, exec_id, source, troubles):
        self.troubles = troubles
        with self.outcome("replay", self.start(exec_id, source) if source in self.model else KitaruStateError):
            self.job.with_options(exec_id=exec_id).replay(source, live=True)

    @rule(exec_id=IDS, value=st.booleans())
    def answer(self, exec_id, value):
        expected = self.model.get(exec_id, Expected())
        verb = "answer" if expected.answer is None else "second answer"
        if expected.is_pending:
            expected.answer = value
        with self.outcome(verb, None if expected.answer is value else KitaruStateError):
            self.executions.input(exec_id, wait="approve", value=value)

    @rule(exec_id=IDS, troubles=TROUBLES)
    def resume(self, exec_id, troubles):
        self.troubles = troubles
        may = self.status(exec_id) in ("queued", "running", "waiting")
        with self.outcome("resume", self.attempt(exec_id) if may else KitaruStateError):
            self.executions.resume(exec_id)

    @rule(exec_id=IDS, troubles=TROUBLES)
    def retry(self, exec_id, troubles):
        self.troubles = troubles
        with self.outcome("retry", self.attempt(exec_id) if self.status(exec_id) == "failed" else KitaruStateError):
            self.executions.retry(exec_id)

    @rule(exec_id=IDS)
    def cancel(self, exec_id):
        if may := self.status(exec_id) not in (None, "completed"):
            self.model[exec_id].status = "cancelled"
        with self.outcome("cancel", None if may else KitaruStateError):
            self.executions.cancel(exec_id)

    @rule(exec_id=IDS)
    def delete(self, exec_id):
        replays = [each for each in self.model.values() if each.source == exec_id]
        is_needed = any(each.status not in ("completed", "cancelled") for each in replays)
        if may := self.status(exec_id) in FINISHED and not is_needed:
            del self.model[exec_id]
        with self.outcome("delete", None if may else KitaruStateError):
            self.executions.delete(exec_id)

    @rule(through_client=st.booleans(), troubles=TROUBLES)
    def recover(self, through_client, troubles):
        self.troubles = troubles
        due = [exec_id for exec_id, expected in self.model.items() if expected.is_due]
        has_crashed = any(self.attempt(exec_id) is Crash for exec_id in due)
        with self.outcome("recover", Crash if has_crashed else None):
            recovered = self.executions.recover(flow=self.job) if through_client else recover(self.job)
            assert [each.exec_id for each in recovered] == due

    @rule(exec_id=st.sampled_from("abc"), troubles=TROUBLES, value=st.booleans())
    def do_what_comes_next(self, exec_id, troubles, value):
        """Operations drawn blindly are mostly refused, and seldom get an execution far."""
        expected = self.model.get(exec_id)
        if expected is None:
            self.replay(exec_id, "a", troubles)
        elif expected.status == "failed":
            self.retry(exec_id, troubles)
        elif expected.status in FINISHED:
            self.delete(exec_id)
        else:
            if expected.is_pending:
                self.answer(exec_id, value)
            self.resume(exec_id, troubles)

    @invariant()
    def only_the_predicted_calls_ran(self):
        assert self.calls == self.expected_calls

    @invariant()
    def the_store_agrees_with_the_model(self):
        listed = self.executions.list()
        assert [each.exec_id for each in reversed(listed)] == list(self.model)
        for found in listed:
            expected = self.model[found.exec_id]
            assert (found.status, found.original_exec_id) == (expected.status, expected.source)
            assert found.taken_over_by == expected.taken_over_by
            assert found.crashed == (expected.status == "running")
            assert (found.ended_at is not None) == (expected.status in FINISHED)
            assert (found.pending_wait is not None) == expected.is_pending
            assert found.result == (f"pay {expected.answer}" if expected.status == "completed" else None)
            if expected.status != "cancelled":  # it keeps the failure that it had
                assert (found.failure is not None) == (expected.status == "failed")


@pytest.mark.costly
def test_executions_follow_the_model_through_any_operations(mode, tmp_path):
    stores = (tmp_path / f"{number}.db" for number in itertools.count())
    budget = settings(
        max_examples=12,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Lifecycle(mode, next(stores)), settings=budget)

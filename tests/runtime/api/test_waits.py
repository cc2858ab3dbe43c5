import contextlib
import multiprocessing
import os
import sys
import threading
import time
from datetime import date, timedelta
from typing import Literal

import pydantic
import pytest

from kitaru_adk import (
    KitaruClient,
    KitaruContextError,
    KitaruExecutionError,
    KitaruStateError,
    KitaruTimeoutError,
    KitaruUsageError,
    KitaruWaitValidationError,
    flow,
    recover,
    sleep,
    wait,
)
from tests.runtime.steps import answer, failure_of, tries
from tests.support.processes import Child, in_child

pytestmark = pytest.mark.both_stores


class Decision(pydantic.BaseModel):
    amount: int

    @pydantic.field_validator("amount")
    @classmethod
    def is_even(cls, amount):
        if amount % 2:
            raise ValueError("must be even")
        return amount


def asking(mode, **options):
    @mode.flow
    async def job():
        return wait(**{"name": "approve"} | options)

    return job.with_options(exec_id="job")


def test_a_wait_parks_and_shows_its_question(mode, executions):
    handle = asking(mode, schema=bool, question="Refund?", metadata={"amount": 5}, expires_in=60).run()
    pending = executions.get("job").pending_wait
    assert (handle.status, pending.question, pending.metadata) == ("waiting", "Refund?", {"amount": 5})
    assert pending.schema == {"type": "boolean"}
    assert round((pending.expires_at - pending.entered_waiting_at).total_seconds()) == 60
    with pytest.raises(KitaruStateError, match="no result yet"):
        handle.get()
    assert executions.resume("job").pending_wait == pending
    assert executions.input("job", wait="approve", value=False).status == "waiting"
    assert executions.resume("job").result is False


@pytest.mark.parametrize(
    ("schema", "wrong", "given", "expected"),
    [
        (bool, "yes", True, True),
        (int, True, 3, 3),
        (list[str], [1], ["a"], ["a"]),
        (Literal["a", "b"], "c", "b", "b"),
        (date, "soon", "2030-01-02", date(2030, 1, 2)),
        (Decision, {}, {"amount": 2}, Decision(amount=2)),
        (Decision, object(), Decision(amount=2), Decision(amount=2)),
    ],
)
def test_an_answer_must_fit_the_schema_and_arrives_as_its_type(mode, schema, wrong, given, expected, executions):
    asking(mode, schema=schema).run()
    with pytest.raises(KitaruWaitValidationError, match="Wait 'approve'"):
        executions.input("job", wait="approve", value=wrong)
    assert repr(answer(executions, "job", given).result) == repr(expected)


def test_an_answer_that_a_validator_rejects_is_asked_for_again(mode, executions):
    asking(mode, schema=Decision).run()
    assert "must be even" in answer(executions, "job", {"amount": 1}).pending_wait.rejection
    assert answer(executions, "job", {"amount": 2}).result == Decision(amount=2)


def test_an_unknown_wait_is_refused_with_the_pending_ones(mode, executions):
    asking(mode).run()
    with pytest.raises(KitaruStateError, match=r"no wait 'aprove'.*approve"):
        executions.input("job", wait="aprove", value=1)


def test_the_first_answer_wins(mode, executions):
    asking(mode).run()
    executions.input("job", wait="approve", value=1, by="finance")
    executions.input("job", wait="approve", value=1)
    with pytest.raises(KitaruStateError, match="already answered differently by finance"):
        executions.input("job", wait="approve", value=True)
    assert repr(executions.resume("job").result) == "1"


def test_of_two_processes_that_answer_at_once_one_wins(mode, executions):
    asking(mode).run()
    barrier = multiprocessing.Barrier(2)

    def give(value):
        own = KitaruClient().executions
        barrier.wait()
        with contextlib.suppress(KitaruStateError):
            own.input("job", wait="approve", value=value)
            return value

    results = [child.result() for child in [Child(give, "yes"), Child(give, "no")]]
    assert [result for result in results if result] == [executions.resume("job").result]


def test_an_expired_wait_returns_its_default_and_takes_no_answer(mode, executions):
    handle = asking(mode, expires_in=timedelta(seconds=0.2), default=None).run()
    assert handle.wait(timeout=10) is None
    with pytest.raises(KitaruStateError, match="expired"):
        executions.input("job", wait="approve", value=True)


def test_an_answer_given_in_time_outlasts_the_expiry(mode, executions):
    asking(mode, expires_in=0.5, default="late").run()
    executions.input("job", wait="approve", value="in time")
    time.sleep(0.5)
    assert executions.resume("job").result == "in time"


def test_an_expiry_that_fails_the_execution_is_asked_again_by_retry(mode, executions):
    error = failure_of(asking(mode, expires_in=0).with_options(retries=tries(2)).run)
    assert isinstance(error.__cause__, KitaruTimeoutError)
    asking(mode, expires_in=60)
    assert executions.retry("job").status == "waiting"
    assert answer(executions, "job", True).result is True


def test_a_handled_expiry_stays_expired(mode, executions, ledger):
    @mode.flow
    async def job():
        with pytest.raises(KitaruTimeoutError):
            wait(expires_in=60 if ledger.calls else 0)
        return 1 / (ledger.note("body") - 1)

    assert executions.retry(failure_of(job.run).exec_id).result == 1


def test_a_loop_of_checkpoints_and_equal_waits_asks_each_once(mode, executions, ledger):
    @mode.checkpoint
    async def draft(feedback):
        ledger.note(feedback)
        return len(ledger.calls)

    @mode.flow
    async def job():
        drafts, feedback = [], "start"
        while feedback != "ok":
            drafts.append(await draft(feedback))
            feedback = wait(schema=str, name="review")
        return drafts

    exec_id = job.run().exec_id
    for feedback in ["shorter", "shorter", "ok"]:
        executions.input(exec_id, wait="review", value=feedback)
        execution = executions.resume(exec_id)
    assert (execution.result, ledger.calls) == ([1, 2, 3], ["start", "shorter", "shorter"])


def test_a_changed_question_is_asked_again(mode, executions):
    asking(mode, question="Refund 5?").run()
    executions.input("job", wait="approve", value=True)
    asking(mode, question="Refund 500?").run()
    stale = executions.get("job").pending_wait
    assert stale.question == "Refund 500?"
    asking(mode, question="Refund 50?").run()
    assert [pending.question for pending in executions.pending_waits("job")] == ["Refund 50?"]
    with pytest.raises(KitaruStateError, match="no longer asked"):
        executions.input("job", wait=stale.wait_id, value=True)


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_no_handler_can_carry_a_flow_past_an_open_wait(mode, caught, executions, ledger):
    @mode.checkpoint
    async def step():
        ledger.note("step")

    @mode.flow(retries=tries(3))
    async def job():
        with contextlib.suppress(caught):
            wait()
        await step()

    handle = job.run()
    assert (handle.status, ledger.calls) == ("waiting", [])
    assert answer(executions, handle.exec_id, None).status == "completed"


def test_a_wait_inside_a_checkpoint_is_refused(mode):
    @mode.checkpoint
    async def step():
        wait()

    @mode.flow
    async def job():
        await step()

    cause = failure_of(job.run).__cause__
    assert isinstance(cause, KitaruContextError)
    assert "inside checkpoint step()" in str(cause)


@pytest.mark.parametrize(
    "options",
    [{"schema": threading.Thread}, {"name": ""}, {"question": 1}, {"expires_in": -1}, {"metadata": ["a"]}],
    ids=lambda options: next(iter(options)),
)
def test_a_malformed_wait_names_its_option(options):
    cause = failure_of(flow(name="job")(lambda: wait(**options)).run).__cause__
    assert isinstance(cause, KitaruUsageError)
    assert next(iter(options)) in str(cause)


def test_sleep_parks_until_its_time(mode, executions, monkeypatch):
    monkeypatch.setattr("kitaru_adk.runtime.api.wait._SHORT_SLEEP_SECONDS", 0.1)

    @mode.flow
    async def job(seconds):
        sleep(seconds)
        return time.time()

    long, began, short = job.run(3600), time.time(), job.run(0.2)
    assert short.wait(timeout=10) >= began + 0.2
    assert recover(job) == []
    assert (executions.resume(long.exec_id).status, executions.pending_waits(long.exec_id)) == ("waiting", [])


def test_sleeping_for_no_time_goes_straight_on_and_logs_nothing(mode, ledger, caplog):
    @mode.checkpoint
    async def poll():
        return ledger.note("poll")

    @mode.flow
    async def job():
        while await poll() < 3:
            sleep(0)

    assert (job.run().status, ledger.counts["poll"], caplog.text) == ("completed", 3, "")


def test_a_sleep_whose_time_has_passed_costs_no_attempt(mode, ledger):
    @mode.flow
    async def job():
        ledger.note("attempt")
        for _ in range(20):
            sleep(0)

    assert (job.run().status, ledger.calls) == ("completed", ["attempt"])


def test_sync_code_waits_out_a_short_sleep_once(executions, ledger, monkeypatch):
    @flow
    def job():
        ledger.note("attempt")
        began = time.time()
        sleep(0.05)
        slept.append(time.time() - began)
        wait()

    slept = []
    exec_id = job.run().exec_id
    assert slept[0] >= 0.049
    monkeypatch.setattr(time, "sleep", lambda seconds: ledger.note("slept again"))
    assert answer(executions, exec_id, None).status == "completed"
    assert ledger.calls == ["attempt", "attempt"]


def test_a_short_sleep_on_an_event_loop_parks(monkeypatch):
    monkeypatch.setattr("kitaru_adk.runtime.api.wait._SHORT_SLEEP_SECONDS", 3600)

    @flow
    async def job():
        sleep(600)

    assert job.run().status == "waiting"


def test_a_loop_that_only_sleeps_can_be_cancelled(executions):
    @flow
    def job():
        executions.cancel("job")
        for _ in range(3):
            sleep(0.05)
        went_on.append(True)

    went_on = []
    assert (job.with_options(exec_id="job").run().status, went_on) == ("cancelled", [])


def test_a_handle_continues_its_execution_when_another_process_answers(mode):
    handle = asking(mode).run()
    with pytest.raises(KitaruTimeoutError, match="still waiting"):
        handle.wait(timeout=0.01)
    child = Child(lambda: KitaruClient().executions.input("job", wait="approve", value=7).exec_id)
    assert handle.wait(timeout=10) == 7
    child.result()


async def test_a_handle_can_be_awaited(mode, executions):
    handle = await asking(mode).run_async()
    executions.input("job", wait="approve", value=7)
    assert await handle.wait_async(timeout=10) == 7


def test_on_a_terminal_a_handle_asks_until_the_answer_fits(mode, monkeypatch, capsys):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(b"perhaps\ny\n")
        assert asking(mode, schema=bool, question="Refund?").run().wait() is True
    assert capsys.readouterr().err.count("Refund? [y/n]") == 2


def test_a_cancelled_execution_asks_nothing_and_never_runs_again(mode, executions):
    handle = asking(mode).run()
    in_child(lambda: KitaruClient().executions.cancel("job").exec_id)
    assert (asking(mode).run().status, executions.pending_waits("job")) == ("cancelled", [])
    with pytest.raises(KitaruExecutionError, match="cancelled"):
        handle.wait()
    with pytest.raises(KitaruStateError, match="no longer asked"):
        executions.input("job", wait="approve", value=True)


def test_a_parked_or_failed_flow_logs_the_next_command(mode, executions, caplog):
    asking(mode, schema=bool, question="Refund?\x1b[2J").run()
    wait_id = executions.get("job").pending_wait.wait_id
    assert f"kitaru-adk executions input job --wait {wait_id} --value true --resume" in caplog.text
    assert "Refund?\\x1b[2J" in caplog.text
    flow(name="nap")(lambda: sleep(60)).with_options(exec_id="nap").run()
    assert "kitaru-adk executions resume nap" in caplog.text
    failure_of(flow(name="bad")(lambda: 1 / 0).with_options(exec_id="bad one").run)
    assert "kitaru-adk executions retry 'bad one'" in caplog.text

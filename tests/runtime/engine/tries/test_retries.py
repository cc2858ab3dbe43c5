import asyncio
import threading

import pydantic
import pytest
import tenacity

from kitaru_adk import KitaruTimeoutError, checkpoint, flow, idempotency_key, wait
from tests.runtime.steps import answer, failure_of, tries

pytestmark = pytest.mark.both_stores


class Declined(Exception):
    def __init__(self, code, *, bank):
        super().__init__(f"declined with {code}")
        self.code, self.bank = code, bank


def calling(mode, step, **options):
    @mode.flow(**options)
    async def job():
        return await step()

    return job


def test_a_count_retries_under_one_idempotency_key(mode, executions, ledger):
    @mode.checkpoint(retries=1)
    async def step():
        if ledger.note(idempotency_key()) == 1:
            raise ConnectionError
        return "done"

    execution = executions.get(calling(mode, step).run().exec_id)
    assert (execution.result, execution.checkpoints[0].attempts) == ("done", 2)
    assert list(ledger.counts.values()) == [2]


def test_the_last_error_fails_the_execution_once_the_count_is_spent(mode, ledger):
    @mode.checkpoint(retries=1)
    async def step():
        raise ConnectionError(ledger.note("step"))

    assert repr(failure_of(calling(mode, step).run).__cause__) == "ConnectionError(2)"


def test_a_policy_chooses_which_errors_are_retried(mode, ledger):
    @mode.checkpoint(retries=tries(9, retry=tenacity.retry_if_exception_type(ConnectionError)))
    async def step():
        raise ConnectionError if ledger.note("step") < 3 else KeyError("final")

    assert isinstance(failure_of(calling(mode, step).run).__cause__, KeyError)
    assert ledger.counts["step"] == 3


def test_a_policy_can_retry_on_a_result(mode, ledger):
    @mode.checkpoint(retries=tries(9, retry=tenacity.retry_if_result(lambda count: count < 3)))
    async def step():
        return ledger.note("step")

    assert calling(mode, step).run().get() == 3


def test_a_flows_policy_sees_and_gives_plain_results(mode, ledger):
    policy = tries(2, retry=tenacity.retry_if_result(lambda result: result is None), retry_error_callback=lambda _: {1})

    @mode.flow(retries=policy)
    async def job():
        ledger.note("body")

    assert job.run().get() == {1}
    assert ledger.counts["body"] == 2


@pytest.mark.parametrize("retries", [1, tries(2)], ids=["count", "policy"])
def test_a_flows_retries_run_only_the_call_that_failed(mode, retries, ledger):
    @mode.checkpoint
    async def step(name):
        if ledger.note(name) == 1 and name == "second":
            raise ConnectionError
        return name

    @mode.flow
    async def job():
        return await step("first"), await step("second")

    assert job.with_options(retries=retries).run().get() == ("first", "second")
    assert ledger.calls == ["first", "second", "second"]


def test_retrying_a_checkpoint_keeps_the_nested_calls_that_finished(mode, ledger):
    @mode.checkpoint
    async def inner(name):
        if ledger.note(name) == 1 and name == "second":
            raise ConnectionError
        return name

    @mode.checkpoint(retries=tries(2))
    async def outer():
        return await inner("first"), await inner("second")

    assert calling(mode, outer).run().get() == ("first", "second")
    assert ledger.calls == ["first", "second", "second"]


def test_retry_runs_the_calls_in_the_cause_chain_and_no_handled_one(mode, executions, ledger):
    @mode.checkpoint
    async def step(name):
        if ledger.note(name) == 1:
            raise ConnectionError(name)
        return name

    @mode.flow
    async def job():
        with pytest.raises(ConnectionError):
            await step("handled")
        try:
            return await step("fatal")
        except ConnectionError as error:
            raise RuntimeError("giving up") from error

    error = failure_of(job.run)
    failure = executions.get(error.exec_id).failure
    assert (failure.exception_type, failure.message) == ("RuntimeError", "giving up")
    assert "ConnectionError: fatal" in failure.traceback
    retried = executions.retry(error.exec_id)
    assert (retried.result, retried.failure) == ("fatal", None)
    assert ledger.calls == ["handled", "fatal", "fatal"]


def test_a_call_made_on_the_way_out_of_a_failure_is_no_divergence(mode, executions, ledger):
    @mode.checkpoint
    async def charge():
        if ledger.note("charge") == 1:
            raise ConnectionError

    @mode.checkpoint
    async def notify(text):
        ledger.note(text)

    @mode.flow
    async def job():
        try:
            await charge()
        except ConnectionError:
            await notify("failed")
            raise
        await notify("paid")
        wait()
        await notify("shipped")

    exec_id = executions.retry(failure_of(job.run).exec_id).exec_id
    answer(executions, exec_id, {"action": "retry"})  # for all that the runtime knows, notify() undid something
    assert answer(executions, exec_id, None).status == "completed"
    assert ledger.calls == ["charge", "failed", "charge", "paid", "shipped"]


def invalid():
    try:
        pydantic.TypeAdapter(int).validate_python("many")
    except pydantic.ValidationError as error:
        return error


@pytest.mark.parametrize(
    ("error", "view"),
    [
        (Declined(51, bank="ING"), lambda error: (error.args, error.code, error.bank)),
        (KeyError(("a", 1)), lambda error: error.args),
        (FileNotFoundError(2, "No such file", "a.txt"), lambda error: (error.errno, error.filename, str(error))),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), str),
        (ExceptionGroup("both", [ValueError(1), KeyError(2)]), repr),
        (invalid(), lambda error: [(problem["type"], problem["msg"]) for problem in error.errors()]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_handled_error_is_raised_again_without_running_the_call(mode, error, view, executions, ledger):
    seen = []

    @mode.checkpoint
    async def step():
        ledger.note("step")
        raise error

    @mode.flow
    async def job():
        try:
            await step()
        except Exception as caught:
            seen.append((type(caught), view(caught)))
        wait()

    answer(executions, job.run().exec_id, None)
    assert seen == [(type(error), view(error))] * 2
    assert ledger.calls == ["step"]


def test_a_call_that_times_out_is_in_doubt_and_keeps_its_key(mode, executions, ledger):
    @mode.checkpoint(timeout=0.1)
    async def step():
        await mode.pause(1 if ledger.note(idempotency_key()) == 1 else 0)
        return "done"

    error = failure_of(calling(mode, step).run)
    assert isinstance(error.__cause__, KitaruTimeoutError)
    assert "step() did not finish within its timeout of 0.1 s" in str(error)
    assert executions.get(error.exec_id).checkpoints[0].status == "in_doubt"
    assert executions.retry(error.exec_id).result == "done"
    assert list(ledger.counts.values()) == [2]


def test_retries_repeat_a_call_that_timed_out(mode, ledger):
    @mode.checkpoint(timeout=0.1, retries=tries(2))
    async def step():
        count = ledger.note("step")
        await mode.pause(1 if count == 1 else 0)
        return count

    assert calling(mode, step).run().get() == 2


def test_retries_never_repeat_an_ask_call_that_timed_out(mode, executions, ledger):
    @mode.checkpoint(timeout=0.05, retries=tries(3), on_interrupt="ask")
    async def pay():
        ledger.note("pay")
        await mode.pause(1)

    handle = calling(mode, pay, retries=tries(3)).run()
    assert answer(executions, handle.exec_id, {"action": "use", "result": "paid"}).result == "paid"
    assert ledger.calls == ["pay"]


def test_a_calls_own_timeout_error_is_a_plain_failure(mode, executions):
    @mode.checkpoint(timeout=5)
    async def step():
        raise TimeoutError("the server's")

    assert executions.get(failure_of(calling(mode, step).run).exec_id).checkpoints[0].status == "failed"


def test_a_timeout_ends_the_flow_although_a_nested_call_hangs(mode, ledger):
    release = threading.Event()

    @checkpoint
    def hang():
        release.wait(5)
        ledger.note("returned")

    @mode.checkpoint(timeout=0.1)
    async def outer():
        await asyncio.to_thread(hang) if mode.is_async else hang()

    async def run():
        with pytest.raises(Exception, match="timeout"):
            await calling(mode, outer).run_async()
        calls = ledger.calls
        release.set()
        return calls

    assert asyncio.run(run()) == []


def test_a_thread_left_behind_by_a_timeout_changes_no_record_and_starts_no_call(executions, ledger):
    release, left_behind = threading.Event(), []

    @checkpoint
    def inner(name):
        count = ledger.note(name)
        if (name, count) == ("first", 1):
            left_behind.append(threading.current_thread())
            release.wait(5)
        return count

    @checkpoint(timeout=0.2, retries=tries(2))
    def outer():
        return inner("first"), inner("second")

    @flow
    def job():
        result = outer()
        release.set()
        left_behind[0].join()
        return result

    handle = job.run()
    second = executions.get(handle.exec_id).checkpoints[2].checkpoint_id  # replacing it makes outer() run again
    assert handle.get() == job.replay(handle.exec_id, outputs={second: 1}).get() == (2, 1)
    assert ledger.calls == ["first", "first", "second"]


def test_an_unstorable_result_is_named_and_never_retried(mode, executions, ledger):
    @mode.checkpoint(retries=tries(3))
    async def connect():
        ledger.note("connect")
        return {"pool": [threading.Lock()]}

    error = failure_of(calling(mode, connect, retries=tries(3)).run)
    assert "connect()" in str(error)
    assert "pool" in str(error)
    assert executions.get(error.exec_id).checkpoints[0].status == "in_doubt"
    assert ledger.calls == ["connect"]


@pytest.mark.sqlite
@pytest.mark.parametrize("hides_causes", [False, True])
def test_a_batch_is_told_how_to_run_only_its_failed_calls(hides_causes, executions, ledger, caplog):
    @checkpoint
    async def summarise(document):
        if ledger.note(document) == 1 and document != "b":
            raise ConnectionError(f"429 for {document}")
        return document.upper()

    @flow
    async def batch():
        results = await asyncio.gather(*map(summarise, "abc"), return_exceptions=True)
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise RuntimeError("some failed") if hides_causes else ExceptionGroup("some failed", errors)
        return results

    error = failure_of(batch.run)
    assert ("first ConnectionError: 429 for a" in str(error)) is not hides_causes
    assert (f"executions replay {error.exec_id}" in caplog.text) is hides_causes
    assert (executions.replay if hides_causes else executions.retry)(error.exec_id).result == ["A", "B", "C"]
    assert ledger.counts == {"a": 2, "b": 1, "c": 2}

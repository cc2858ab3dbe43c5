import asyncio
import time

import pytest

from kitaru_adk import checkpoint, flow, idempotency_key, wait
from tests.runtime.steps import answer, failure_of, tries
from tests.support.processes import KILLED, die, in_child, wait_until

pytestmark = pytest.mark.both_stores


async def in_task_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


@pytest.fixture(params=[asyncio.gather, in_task_group], ids=["gather", "TaskGroup"])
def together(request):
    return request.param


@pytest.fixture
def flaky(ledger):
    @checkpoint
    async def flaky(name, seconds=0.0):
        is_first = ledger.note(name) == 1
        await asyncio.sleep(seconds)
        if is_first:
            raise ConnectionError(name)
        return name

    return flaky


@pytest.fixture
def slow(ledger):
    @checkpoint
    async def slow(name, seconds=0.05):
        ledger.note(name)
        await asyncio.sleep(seconds)
        return name

    return slow


async def approval(name="approve"):
    return wait(schema=bool, name=name)


@pytest.mark.parametrize("lag", [0, 0.001, 0.05])
def test_two_calls_that_fail_together_both_run_again_on_one_retry(together, flaky, lag, executions, ledger):
    @flow
    async def both():
        return await together(flaky("a"), flaky("b", lag))

    assert executions.retry(failure_of(both.run).exec_id).result == ["a", "b"]
    assert ledger.counts == {"a": 2, "b": 2}


def test_one_retry_is_enough_when_each_branch_wraps_its_error(flaky, executions):
    async def branch(name, seconds):
        try:
            return await flaky(name, seconds)
        except ConnectionError as error:
            raise RuntimeError("no luck") from error

    @flow
    async def both():
        return await asyncio.gather(branch("a", 0), branch("b", 0.03))

    assert executions.retry(failure_of(both.run).exec_id).result == ["a", "b"]


@pytest.mark.parametrize("lag", [0, 0.05])
def test_one_retry_is_enough_when_the_calls_fail_in_threads(lag, executions, ledger):
    @checkpoint
    def blocking(name, seconds):
        if ledger.note(name) == 1:
            wait_until(lambda: len(ledger.calls) == 2)
            time.sleep(seconds)
            raise ConnectionError(name)
        return name

    @flow
    async def both():
        return await asyncio.gather(asyncio.to_thread(blocking, "a", 0), asyncio.to_thread(blocking, "b", lag))

    assert executions.retry(failure_of(both.run).exec_id).result == ["a", "b"]


def test_one_retry_is_enough_when_the_calls_fail_inside_a_checkpoint(together, executions, ledger):
    @checkpoint
    async def flaky(name, seconds):
        if ledger.note(name) > 1:
            return name
        while len(ledger.calls) < 2:  # a TaskGroup would cancel one that has not begun, which would fail on the retry
            await asyncio.sleep(0.001)
        await asyncio.sleep(seconds)
        raise ConnectionError(name)

    @checkpoint
    async def outer():
        return await together(flaky("a", 0), flaky("b", 0.03))

    @flow
    async def both():
        return await outer()

    assert executions.retry(failure_of(both.run).exec_id).result == ["a", "b"]


def test_one_retry_is_enough_when_plain_code_fails_before_a_call(flaky, executions, ledger):
    async def plain():
        if ledger.note("plain") == 1:
            raise ValueError("bug")

    @flow
    async def both():
        return await asyncio.gather(flaky("a", 0.03), plain())

    assert executions.retry(failure_of(both.run).exec_id).result == ["a", None]


def test_errors_that_gather_returned_stay_handled_on_retry(flaky, executions, ledger):
    @flow
    async def tolerant():
        errors = await asyncio.gather(flaky("a"), flaky("b"), return_exceptions=True)
        return [repr(error) for error in errors], await flaky("c")

    result = executions.retry(failure_of(tolerant.run).exec_id).result
    assert result == (["ConnectionError('a')", "ConnectionError('b')"], "c")
    assert ledger.counts == {"a": 1, "b": 1, "c": 2}


@pytest.mark.parametrize("nested", [False, True])
def test_retries_do_not_repeat_a_sibling_that_was_still_running(nested, flaky, slow, ledger):
    async def two_steps():
        return await slow("b"), await slow("c", 0)

    async def body():
        return await asyncio.gather(flaky("a"), two_steps())

    async def around():
        return await checkpoint(retries=tries(2))(body)()

    both = flow(around) if nested else flow(retries=tries(2))(body)
    assert both.run().get() == ["a", ("b", "c")]
    assert ledger.counts == {"a": 2, "b": 1, "c": 1}


def test_branches_may_arrive_in_the_opposite_order_on_resume(together, slow, executions, ledger):
    delays = {"a": 0, "b": 0.04}

    async def branch(name):
        await asyncio.sleep(delays[name])
        return await slow(name, 0), await slow(f"{name}2", 0)

    @flow
    async def both():
        return await together(branch("a"), branch("b")), await approval()

    handle = both.run()
    delays.update(a=0.04, b=0)
    assert answer(executions, handle.exec_id, True).result == ([("a", "a2"), ("b", "b2")], True)
    assert set(ledger.counts.values()) == {1}


def test_recorded_calls_return_in_the_order_they_finished(slow, executions, ledger):
    @flow
    async def race():
        tasks = [asyncio.create_task(slow(name, seconds)) for name, seconds in [("a", 0.15), ("b", 0), ("c", 0.07)]]
        order = [await result for result in asyncio.as_completed(tasks)]
        return await slow("".join(order), 0), await approval()

    assert answer(executions, race.run().exec_id, True).result == ("bca", True)
    assert ledger.calls == ["a", "b", "c", "bca"]


def test_a_list_that_many_branches_append_to_is_the_same_on_resume(slow, executions):
    seen = []

    @flow
    async def many():
        order, limit = [], asyncio.Semaphore(8)

        async def branch(index):
            async with limit:
                for step in (index, -index):
                    order.append(await slow(step, step * 7 % 5 / 1000))

        await asyncio.gather(*map(branch, range(1, 30)))
        seen.append(order)
        await approval()

    answer(executions, many.run().exec_id, True)
    assert seen[0] == seen[1]


def test_equal_calls_on_two_branches_keep_their_own_results(executions, ledger):
    delays = [0, 0.04]

    @checkpoint
    async def ticket():
        return ledger.note("ticket")

    async def branch(index):
        await asyncio.sleep(delays[index])
        return await ticket()

    @flow
    async def both():
        return await asyncio.gather(branch(0), branch(1)), await approval()

    handle = both.run()
    delays.reverse()
    assert answer(executions, handle.exec_id, True).result == ([1, 2], True)


def test_many_gathered_calls_each_run_once_under_a_key_of_their_own(executions, ledger):
    @checkpoint
    def key():
        ledger.note("key")
        return idempotency_key()

    @flow
    async def many():
        return await asyncio.gather(*(asyncio.to_thread(key) for _ in range(30))), await approval()

    keys, _ = answer(executions, many.run().exec_id, True).result
    assert len(set(keys)) == ledger.counts["key"] == 30


@pytest.mark.parametrize("inside_sync_flow", [False, True])
def test_calls_in_flight_finish_and_are_recorded_before_parking(inside_sync_flow, together, slow, executions, ledger):
    async def two_steps():
        return await slow("first"), await slow("second", 0)

    async def body():
        return await together(two_steps(), approval())

    handle = (flow(name="body")(lambda: asyncio.run(body())) if inside_sync_flow else flow(body)).run()
    assert [call.status for call in executions.get(handle.exec_id).checkpoints] == ["completed"]
    assert answer(executions, handle.exec_id, True).result == [("first", "second"), True]
    assert ledger.counts == {"first": 1, "second": 1}


def test_a_call_in_a_thread_is_recorded_before_parking(together, executions, ledger):
    @checkpoint
    def blocking():
        ledger.note("blocking")
        time.sleep(0.05)

    async def ask_once_it_runs():
        await asyncio.to_thread(wait_until, lambda: ledger.calls)
        return await approval()

    @flow
    async def both():
        return await together(asyncio.to_thread(blocking), ask_once_it_runs())

    assert answer(executions, both.run().exec_id, True).result == [None, True]
    assert ledger.calls == ["blocking"]


def test_each_branch_opens_its_own_wait(slow, executions):
    async def branch(name, seconds):
        await slow(name, seconds)
        return await approval(name)

    @flow
    async def both():
        return await asyncio.gather(branch("legal", 0), branch("finance", 0.03))

    exec_id = both.run().exec_id
    assert [pending.name for pending in executions.pending_waits(exec_id)] == ["legal", "finance"]
    assert answer(executions, exec_id, True).pending_wait.name == "finance"
    assert answer(executions, exec_id, False).result == [True, False]


def test_cancelling_lets_the_calls_in_flight_finish(together, slow, executions, ledger):
    async def cancel_and_go_on():
        await asyncio.sleep(0.02)
        executions.cancel("job")
        await slow("never")

    @flow
    async def both():
        await together(slow("in flight", 0.1), cancel_and_go_on())

    assert both.with_options(exec_id="job").run().status == "cancelled"
    assert [call.status for call in executions.get("job").checkpoints] == ["completed"]
    assert ledger.calls == ["in flight"]


def test_two_calls_in_doubt_are_asked_about_together(together, executions, ledger):
    @checkpoint(on_interrupt="ask")
    async def pay(name):
        ledger.note(name)
        await asyncio.sleep(10) if len(ledger.calls) == 1 else die()

    @flow
    async def both():
        return await together(pay("a"), pay("b"))

    assert in_child(both.with_options(exec_id="job").run) == KILLED
    executions.resume("job")
    for pending in executions.pending_waits("job"):
        result = pending.metadata["arguments"]["name"].upper()
        executions.input("job", wait=pending.wait_id, value={"action": "use", "result": result})
    assert executions.resume("job").result == ["A", "B"]


async def test_flows_share_a_loop_without_sharing_records(slow, ledger):
    @flow
    async def one(name):
        return await slow(name, 0.01)

    handles = await asyncio.gather(*(one.run_async(f"n{index}") for index in range(20)))
    assert [handle.get() for handle in handles] == [f"n{index}" for index in range(20)]


async def test_a_cancelled_task_leaves_its_execution_to_be_continued(executions, ledger):
    @checkpoint
    async def step():
        await asyncio.sleep(10 if ledger.note("step") == 1 else 0)
        return "done"

    @flow
    async def job():
        return await step()

    task = asyncio.create_task(job.with_options(exec_id="job").run_async())
    await asyncio.to_thread(wait_until, lambda: ledger.calls)
    task.cancel()
    await asyncio.wait([task])
    assert executions.get("job").crashed
    assert (await job.with_options(exec_id="job").run_async()).get() == "done"


@pytest.mark.parametrize("loop_turns", range(6))
def test_a_call_that_fails_just_as_another_branch_parks_runs_once(together, loop_turns, executions, ledger):
    @flow
    async def order():
        is_failing = asyncio.Event()

        @checkpoint
        async def charge():
            ledger.note("charge")
            is_failing.set()
            raise ConnectionError("no reply")

        async def pay():
            try:
                await charge()
            except ConnectionError as error:
                is_failing.set()
                return str(error)

        async def ask():
            await is_failing.wait()
            for _ in range(loop_turns):
                await asyncio.sleep(0)
            return await approval()

        return await together(pay(), ask())

    assert answer(executions, order.run().exec_id, True).result == ["no reply", True]
    assert ledger.calls == ["charge"]

"""A call that the flow's own code cancels has an outcome. One that the runtime or the host cancels has none."""

import asyncio
import contextlib
import threading

import pytest

from kitaru_adk import KitaruDivergenceError, checkpoint, flow, wait
from tests.runtime.steps import answer, failure_of
from tests.support.processes import KILLED, die, in_child

pytestmark = pytest.mark.both_stores


@pytest.fixture
def pay(ledger):
    """The card hangs the first time, and only then."""

    @checkpoint
    async def pay(method):
        if ledger.note(method) == 1 and method == "card":
            await asyncio.sleep(60)
        return method

    return pay


async def begun(ledger):
    while "card" not in ledger.calls:
        await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def timeout_once_begun(ledger, seconds=600):
    """On the first attempt it runs out as soon as the card is tried. On a later one it would take ten minutes."""

    async def run_out():
        await begun(ledger)
        timeout.reschedule(0)

    async with asyncio.timeout(seconds) as timeout:
        watcher = None if ledger.calls else asyncio.create_task(run_out())
        yield watcher


@pytest.mark.parametrize("nested", [False, True])
def test_a_handled_timeout_comes_again_at_once_and_the_call_does_not_run(nested, pay, executions, ledger):
    async def choose():
        async with asyncio.timeout(900):  # this one did not run out, and must not
            try:
                async with timeout_once_begun(ledger):
                    return await pay("card")
            except TimeoutError:
                method = await pay("invoice")
            if ledger.note("chosen") == 1:
                die()
            return method

    @flow
    async def order():
        return await (checkpoint(choose) if nested else choose)()

    assert in_child(order.with_options(exec_id="job").run) == KILLED
    assert executions.resume("job").result == "invoice"
    assert ledger.counts == {"card": 1, "invoice": 1, "chosen": 2}


def test_wait_for_times_out_again_at_once(pay, executions, ledger):
    @flow
    async def order():
        try:
            method = await asyncio.wait_for(pay("card"), seconds)
        except TimeoutError:
            method = await pay("invoice")
        return method, wait()

    seconds = 0.1
    exec_id = order.run().exec_id
    calls, seconds = ledger.calls, 600
    card = executions.get(exec_id).checkpoints[0]
    assert (card.status, card.reason) == ("in_doubt", "cancelled by the flow")
    assert answer(executions, exec_id, 1).result == ("invoice", 1)
    assert ledger.calls == calls


@pytest.fixture
def race(pay, ledger):
    async def invoice():
        await begun(ledger)
        return await pay("invoice")

    @flow
    async def race(cancels):
        tasks = [asyncio.create_task(pay("card")), asyncio.create_task(invoice())]
        [winner], [loser] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if cancels or "approved" not in ledger.calls:
            loser.cancel()
        else:
            await loser
        return winner.result(), wait()  # it parks before the loser has heard of its cancellation

    return race


def test_the_loser_of_a_race_does_not_run_again(race, executions, ledger):
    assert answer(executions, race.run(cancels=True).exec_id, 1).result == ("invoice", 1)
    assert ledger.calls == ["card", "invoice"]


def test_a_call_that_nobody_cancels_again_is_a_divergence(race, executions, ledger, impatient):
    exec_id = race.run(cancels=False).exec_id
    ledger.note("approved")
    with pytest.raises(KitaruDivergenceError, match=r"cancelled checkpoint pay\(\) and went on"):
        answer(executions, exec_id, 1)
    assert ledger.counts["card"] == 1


def test_a_timeout_that_fails_the_flow_is_tried_again(pay, executions, ledger):
    @flow
    async def order():
        async with timeout_once_begun(ledger):
            return await pay("card")

    assert executions.retry(failure_of(order.run).exec_id).result == "card"


def test_a_handled_timeout_stays_when_something_else_fails_the_flow(pay, executions, ledger):
    @flow
    async def order():
        try:
            async with timeout_once_begun(ledger):
                method = await pay("card")
        except TimeoutError:
            method = await pay("invoice")
        return method, 1 / (ledger.note("bug") - 1)

    assert executions.retry(failure_of(order.run).exec_id).result == ("invoice", 1)
    assert ledger.counts["card"] == 1


def test_a_call_that_a_task_group_cancels_for_an_unhandled_error_is_tried_again(pay, executions, ledger):
    @checkpoint
    async def flaky():
        await begun(ledger)
        return 1 / (ledger.note("flaky") - 1)

    @flow
    async def order():
        async with asyncio.TaskGroup() as group:
            card = group.create_task(pay("card"))
            group.create_task(flaky())
        return card.result()

    assert executions.retry(failure_of(order.run).exec_id).result == "card"


async def test_a_cancellation_by_the_host_is_no_outcome_even_if_the_flow_cleans_up(pay, ledger):
    @flow
    async def order():
        try:
            return await pay("card")
        finally:
            await pay("cleanup")

    task = asyncio.create_task(order.with_options(exec_id="job").run_async())
    await begun(ledger)
    task.cancel()
    await asyncio.wait([task])
    assert (await order.with_options(exec_id="job").run_async()).get() == "card"


def test_a_call_in_a_thread_that_finished_after_its_timeout_times_out_again(pay, executions, ledger):
    timed_out = threading.Event()

    @checkpoint
    def card():
        ledger.note("card")
        timed_out.wait()
        return "card"

    @flow
    async def order():
        try:
            async with timeout_once_begun(ledger):
                method = await asyncio.to_thread(card)
        except TimeoutError:
            timed_out.set()
            await asyncio.sleep(0.05)
            method = await pay("invoice")
        return method, wait()

    assert answer(executions, order.run().exec_id, 1).result == ("invoice", 1)
    assert ledger.calls == ["card", "invoice"]


@pytest.mark.parametrize("how", ["wait", "shield"])
def test_a_timeout_that_leaves_the_call_running_comes_again(how, executions, ledger):
    @checkpoint
    async def card():
        while "invoice" not in ledger.calls:
            await asyncio.sleep(0.005)

    @checkpoint
    async def invoice():
        ledger.note("invoice")
        await asyncio.sleep(0.1)  # so that the card ends first

    async def is_in_time(tasks):
        if how == "wait":
            tasks.append(asyncio.create_task(card()))
            return bool((await asyncio.wait(tasks, timeout=0.1))[0])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                tasks.append(asyncio.create_task(card()))
                await asyncio.shield(tasks[0])
                return True
        return False

    @flow
    async def order():
        if not (in_time := await is_in_time(tasks := [])):
            await invoice()
        await tasks[0]
        return in_time, wait()

    assert answer(executions, order.run().exec_id, 1).result == (False, 1)


@pytest.mark.parametrize("in_group", [False, True])
def test_a_timeout_still_stops_its_call_while_another_branch_parks(in_group, pay, executions, ledger):
    async def choose():
        try:
            async with asyncio.timeout(600) as timeout:
                timeouts.append(timeout)
                return await pay("card")
        except TimeoutError:
            return await pay("invoice")

    async def approve():
        await begun(ledger)
        if len(timeouts) == 1:
            timeouts[0].reschedule(asyncio.get_running_loop().time() + 0.05)
        return wait()

    @flow
    async def order():
        if not in_group:
            return await asyncio.gather(choose(), approve())
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(choose()), group.create_task(approve())]
        return [task.result() for task in tasks]

    timeouts = []
    assert answer(executions, order.run().exec_id, 1).result == ["invoice", 1]
    assert ledger.calls == ["card", "invoice"]

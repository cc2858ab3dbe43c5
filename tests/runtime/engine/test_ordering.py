"""Outcomes reach the flow in the order in which they first did."""

import asyncio
import itertools
import sqlite3
import time

import pytest

from kitaru_adk import KitaruDivergenceError, checkpoint, flow, wait
from tests.runtime.steps import answer, failure_of
from tests.support.processes import KILLED, die, in_child


@pytest.fixture
def race(ledger):
    """A flow in which the vendors answer in the order given, and are asked after the `delays`."""

    def make(order, delays):
        @checkpoint
        async def quote(vendor):
            while len(ledger.calls) < order.index(vendor):
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.02)
            ledger.note(vendor)
            return vendor

        async def ask(vendor):
            await asyncio.sleep(delays[vendor])
            return await quote(vendor)

        @flow
        async def purchase():
            seen = [await done for done in asyncio.as_completed([asyncio.create_task(ask(v)) for v in delays])]
            wait()
            return "".join(seen)

        return purchase

    return make


@pytest.mark.costly
def test_a_branch_that_is_slow_on_resume_still_wins(race, executions):
    delays = {"a": 0, "b": 0}
    exec_id = race("ab", delays).run().exec_id
    delays["a"] = 1.2
    assert answer(executions, exec_id, None).result == "ab"


def test_the_order_is_not_taken_from_the_clock(race, executions, monkeypatch):
    now, jumps = time.time, itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() - next(jumps))
        exec_id = race("cab", dict.fromkeys("abc", 0)).run().exec_id
    assert answer(executions, exec_id, None).result == "cab"


def test_records_of_format_1_keep_the_order_of_their_times(race, executions, store):
    exec_id = race("cab", dict.fromkeys("abc", 0)).run().exec_id
    with sqlite3.connect(store) as db:
        db.execute("UPDATE checkpoints SET sequence = NULL")
    db.close()
    assert answer(executions, exec_id, None).result == "cab"


def test_a_branch_that_is_gone_is_a_divergence_that_names_its_call(race, executions, impatient):
    delays = {"a": 0, "b": 0}
    exec_id = race("ab", delays).run().exec_id
    del delays["a"]
    with pytest.raises(KitaruDivergenceError, match="function 'quote' ended before checkpoint quote"):
        answer(executions, exec_id, None)
    delays["a"] = 0
    assert executions.retry(exec_id).result == "ab"


def test_a_call_that_runs_again_does_not_overtake_a_recorded_one(executions, ledger):
    @checkpoint
    async def quote(vendor):
        if ledger.note(vendor) == 1 and vendor == "slow":
            await asyncio.sleep(60)
        return vendor

    @flow
    async def purchase():
        slow = asyncio.create_task(quote("slow"))
        await asyncio.sleep(0.1)
        await quote("fast")
        winner = "slow" if slow.done() else "fast"
        if ledger.note("saw") == 1:
            die()
        return winner, await slow

    assert in_child(purchase.with_options(exec_id="job").run) == KILLED
    assert executions.resume("job").result == ("fast", "slow")


def test_a_race_whose_runners_all_finished_has_one_winner_again(executions):
    @checkpoint
    async def quote(vendor):
        return vendor

    @flow
    async def purchase():
        tasks = [asyncio.create_task(quote(vendor)) for vendor in "abc"]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        seen.append([task.result() for task in done])
        await asyncio.gather(*tasks)
        wait()

    seen = []
    answer(executions, purchase.run().exec_id, None)
    assert seen == [["a"], ["a"]]


def test_a_call_that_the_code_has_gained_holds_up_no_later_attempt(executions, impatient):
    @checkpoint
    async def step(name):
        return name

    @checkpoint
    async def added(name):
        return name

    @flow
    async def job():
        new = await asyncio.gather(*map(added, gained))
        return new, await asyncio.gather(step("a"), step("b")), wait(), wait()

    gained = []
    exec_id = job.run().exec_id
    gained += "xy"
    answer(executions, exec_id, 1)
    assert answer(executions, exec_id, 2).result == (["x", "y"], ["a", "b"], 1, 2)


def test_a_call_that_only_a_failure_led_to_holds_up_no_later_attempt(executions, ledger, impatient):
    @checkpoint
    async def step(name):
        if ledger.note(name) == 1 and name == "flaky":
            raise ConnectionError
        return name

    @checkpoint
    async def complain():
        pass

    @flow
    async def job():
        outcomes = await asyncio.gather(step("flaky"), step("steady"), return_exceptions=True)
        if isinstance(outcomes[0], Exception):
            await complain()
            raise outcomes[0]
        return outcomes, wait()

    exec_id = executions.retry(failure_of(job.run).exec_id).exec_id
    assert answer(executions, exec_id, 1).result == (["flaky", "steady"], 1)


@pytest.mark.costly
def test_holding_a_result_back_does_not_make_it_time_out(executions, ledger):
    @checkpoint
    async def step(name):
        while name == "second" and not ledger.calls:
            await asyncio.sleep(0.005)
        return name

    async def first():
        await asyncio.sleep(seconds["delay"])
        await step("first")
        ledger.note("first")

    @flow
    async def job():
        _, second = await asyncio.gather(first(), asyncio.wait_for(step("second"), seconds["timeout"]))
        return second, wait()

    seconds = {"delay": 0, "timeout": 60}
    exec_id = job.run().exec_id
    seconds.update(delay=0.8, timeout=0.4)
    assert answer(executions, exec_id, 1).result == ("second", 1)


@pytest.mark.parametrize("overtaker", ["a sync call", "a cancellation"])
def test_a_race_whose_outcomes_were_overtaken_has_the_same_winners_again(overtaker, executions, ledger):
    seen, all_have_begun = [], asyncio.Barrier(4)

    @checkpoint
    async def quote(vendor):
        await all_have_begun.wait()
        return ledger.note(vendor)

    @checkpoint
    async def hang():
        await all_have_begun.wait()
        await asyncio.sleep(60)

    @checkpoint
    def audit():
        return "seen"

    async def overtake():
        hanging = asyncio.create_task(hang())
        while len(ledger.calls) < 3:
            await asyncio.sleep(0)
        if overtaker == "a sync call":
            audit()
        hanging.cancel()
        await asyncio.wait([hanging])

    @flow
    async def purchase():
        other = asyncio.create_task(overtake())
        quotes = [asyncio.create_task(quote(vendor), name=vendor) for vendor in "abc"]
        winners, _ = await asyncio.wait(quotes, return_when=asyncio.FIRST_COMPLETED)
        seen.append(sorted(winner.get_name() for winner in winners))
        await asyncio.gather(other, *quotes)
        wait()

    answer(executions, purchase.run().exec_id, None)
    assert seen[0] == seen[1]
    assert len(seen[0]) == 1

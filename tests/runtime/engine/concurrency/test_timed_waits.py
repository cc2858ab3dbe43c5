"""A timeout that leaves its call running comes again, although the call's result is by then on record."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, as_completed
from concurrent.futures import wait as wait_for_futures

import pytest

from kitaru_adk import KitaruDivergenceError, checkpoint, flow, wait
from tests.runtime.steps import answer, failure_of


class Vendors:
    """The slow one answers once the flow has given up. Only the first attempt's timeout could run out by the clock."""

    def __init__(self, ledger):
        self.given_up = threading.Event()
        self.ledger = ledger

        @checkpoint
        def quote(vendor):
            ledger.note(vendor)
            if vendor == "slow":
                self.given_up.wait(60)
            return vendor

        @checkpoint
        async def async_quote():
            ledger.note("slow")
            while not self.given_up.is_set():
                await asyncio.sleep(0.005)

        self.quote = quote
        self.async_quote = async_quote

    def timeout(self):
        """Call it just before the wait."""
        while "slow" not in self.ledger.calls:
            time.sleep(0.005)
        return 6000 if self.given_up.is_set() else 0.02


@pytest.fixture
def vendors(ledger):
    return Vendors(ledger)


def by_wait(future, vendors):
    return len(wait_for_futures([future], timeout=vendors.timeout()).done)


def by_as_completed(future, vendors):
    try:
        return len(list(as_completed([future], timeout=vendors.timeout())))
    except TimeoutError as error:
        return str(error)


def by_asking_twice(future, vendors):
    for _ in range(2):
        with contextlib.suppress(TimeoutError):
            return future.result(vendors.timeout())
    return "late"


@pytest.mark.both_stores
@pytest.mark.parametrize(
    ("how", "expected"), [(by_wait, 0), (by_as_completed, "1 (of 1) futures unfinished"), (by_asking_twice, "late")]
)
def test_a_wait_for_a_thread_times_out_again_at_once(how, expected, vendors, executions, ledger):
    seen = []

    @flow
    def buy():
        with ThreadPoolExecutor() as pool:
            future = pool.submit(vendors.quote, "slow")
            seen.append(how(future, vendors))
            vendors.given_up.set()
        return future.result(), wait()

    assert answer(executions, buy.run().exec_id, 1).result == ("slow", 1)
    assert seen == [expected, expected]
    assert ledger.calls == ["slow"]


STARTS = {
    "task": lambda vendors: asyncio.create_task(vendors.async_quote()),
    "gather": lambda vendors: asyncio.gather(vendors.async_quote()),
    "to_thread": lambda vendors: asyncio.create_task(asyncio.to_thread(vendors.quote, "slow")),
    "executor": lambda vendors: asyncio.get_running_loop().run_in_executor(None, vendors.quote, "slow"),
}


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("start", STARTS)
def test_asyncio_wait_times_out_again_at_once_and_keeps_what_was_in_time(start, is_async, vendors, executions, ledger):
    seen = []

    async def collect():
        quick = asyncio.create_task(asyncio.to_thread(vendors.quote, "quick"))
        slow = STARTS[start](vendors)
        await asyncio.wait([quick, slow], timeout=6000, return_when=FIRST_COMPLETED)
        done, _ = await asyncio.wait([quick, slow], timeout=await asyncio.to_thread(vendors.timeout))
        seen.append((quick in done, slow in done))
        vendors.given_up.set()
        await slow

    async def buy_async():
        await collect()
        return wait()

    def buy():
        asyncio.run(collect())
        return wait()

    assert answer(executions, flow(buy_async if is_async else buy).run().exec_id, 1).result == 1
    assert seen == [(True, False)] * 2
    assert sorted(ledger.calls) == ["quick", "slow"]


def test_another_tasks_timeout_does_not_end_a_wait_that_was_in_time(vendors, executions):
    async def watch(task):
        await asyncio.wait([task], timeout=await asyncio.to_thread(vendors.timeout))
        vendors.given_up.set()

    @flow
    async def buy():
        task = asyncio.create_task(vendors.async_quote())
        watcher = asyncio.create_task(watch(task))
        done, _ = await asyncio.wait([task], timeout=6000)
        await watcher
        return len(done), wait()

    assert answer(executions, buy.run().exec_id, 1).result == (1, 1)


def test_a_timeout_that_fails_the_flow_does_not_come_again(vendors, executions, ledger):
    @flow
    def buy():
        with ThreadPoolExecutor(1) as pool:
            futures = [pool.submit(vendors.quote, vendor) for vendor in ("slow", "queued")]
            try:
                return sorted(future.result() for future in as_completed(futures, timeout=vendors.timeout()))
            finally:
                vendors.given_up.set()

    assert executions.retry(failure_of(buy.run).exec_id).result == ["queued", "slow"]
    assert ledger.calls == ["slow", "queued"]


def test_a_handled_timeout_stays_when_something_else_fails_the_flow(vendors, executions, ledger):
    @checkpoint
    def order(quotes):
        if ledger.note("order") == 1:
            raise ConnectionError
        return quotes

    @flow
    def buy():
        with ThreadPoolExecutor() as pool:
            quotes = by_wait(pool.submit(vendors.quote, "slow"), vendors)
            vendors.given_up.set()
        return order(quotes)

    assert executions.retry(failure_of(buy.run).exec_id).result == 0


def test_a_timeout_that_the_code_has_lost_is_a_divergence(vendors, executions, impatient):
    @flow
    def buy():
        with ThreadPoolExecutor() as pool:
            future = pool.submit(vendors.quote, "slow")
            if not vendors.given_up.is_set():
                by_wait(future, vendors)
                vendors.given_up.set()
        return future.result(), wait()

    with pytest.raises(KitaruDivergenceError, match="has not timed out again"):
        answer(executions, buy.run().exec_id, 1)

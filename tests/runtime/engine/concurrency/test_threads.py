"""Work that a flow hands to a thread is recorded, and belongs to that flow."""

import asyncio
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from multiprocessing.pool import ThreadPool

import pytest

from kitaru_adk import KitaruContextError, checkpoint, current_execution_id, flow, wait
from tests.runtime.steps import answer
from tests.support.processes import wait_until


@pytest.fixture
def charge(ledger):
    @checkpoint
    def charge(number):
        ledger.note(str(number))
        return number

    return charge


def executor_map(function, items):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(function, items))


def run_in_executor(function, items):
    async def gathered():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(None, function, item) for item in items))

    return asyncio.run(gathered())


def own_threads(function, items):
    results = []
    threads = [threading.Thread(target=lambda item=item: results.append(function(item))) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(results)


def thread_pool(function, items):
    with ThreadPool(3) as pool:
        first = [pool.apply(function, items[:1]), *pool.map(function, items[1:3])]
        return [*first, *pool.imap(function, items[3:4]), *pool.starmap(function, zip(items[4:]))]


@pytest.mark.parametrize("spread", [executor_map, run_in_executor, own_threads, thread_pool])
def test_calls_in_threads_run_once(spread, charge, executions, ledger):
    job = flow(name="job")(lambda: (spread(charge, list(range(6))), wait()))
    assert answer(executions, job.run().exec_id, 1).result == (list(range(6)), 1)
    assert sorted(ledger.calls) == list("012345")


@pytest.mark.parametrize("make_pool", [ThreadPoolExecutor, ThreadPool])
def test_a_pool_that_outlives_a_flow_serves_each_caller_as_itself(make_pool, charge, executions):
    def whose(number):
        return charge(number), current_execution_id()

    @flow
    def job(number):
        pools.append(pools[0] if pools else make_pool(1))
        return list(pools[0].map(whose, [number]))

    pools = []
    results = [job.with_options(exec_id=name).run(number).get() for number, name in enumerate("ab")]
    with pools[0] as pool:
        assert [*results, list(pool.map(whose, [2]))] == [[(0, "a")], [(1, "b")], [(2, None)]]
    assert [len(executions.get(name).checkpoints) for name in "ab"] == [1, 1]


def test_threads_finish_in_their_recorded_order_also_in_a_smaller_pool(executions):
    @checkpoint
    def quote(number):
        wait_until(lambda: len(seen) == 3 - number)
        return number

    @flow
    def job():
        seen.clear()
        with ThreadPoolExecutor(workers) as pool:
            seen.extend(done.result() for done in as_completed([pool.submit(quote, number) for number in range(4)]))
        return seen, wait()

    seen, workers = [], 4
    exec_id = job.run().exec_id
    workers = 1
    assert answer(executions, exec_id, 1).result == ([3, 2, 1, 0], 1)


def test_a_pool_in_a_flow_raises_cancels_and_shuts_down_as_any_other():
    @flow
    def job():
        pool, release = ThreadPoolExecutor(1), threading.Event()
        assert isinstance(pool.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
        running, queued, dropped = pool.submit(release.wait), pool.submit(int), pool.submit(int)
        wait_until(running.running)
        assert (running.cancel(), queued.cancel()) == (False, True)
        pool.shutdown(wait=False, cancel_futures=True)
        release.set()
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(int)
        return running.result(), dropped.cancelled()

    assert job.run().get() == (True, True)


def test_a_thread_that_its_flow_left_behind_is_refused_with_the_fix(charge, ledger):
    requests, outcome = queue.Queue(), Future()

    def serve():
        try:
            outcome.set_result(charge(requests.get()))
        except Exception as error:
            outcome.set_exception(error)

    flow(name="job")(lambda: threading.Thread(target=serve).start()).run()
    requests.put(1)
    with pytest.raises(KitaruContextError, match="use a ThreadPoolExecutor"):
        outcome.result(30)
    assert ledger.calls == []

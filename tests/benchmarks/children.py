"""A parent that queues children and gathers their results, beside the same on DBOS's queue.

Each run has a process and a database of its own, and its worker is in that process.
"""

import asyncio
import secrets
import statistics
import time
from typing import NamedTuple

from kitaru_adk import configure, flow, gather
from kitaru_adk.store import open_store
from kitaru_adk.workers import polling
from kitaru_adk.workers.worker import Worker
from tests.benchmarks.figures import Figure, ms
from tests.support.postgres import Postgres
from tests.support.processes import Child

FEW, MANY = 1_000, 10_000
CONCURRENCY = 10


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of the process. A database server's are left out."""


@flow
def double(number):
    return 2 * number


@flow
def fan_out(count):
    return sum(gather(*[double.submit(number) for number in range(count)]))


def cost_of(run, count):
    assert run(2) == 2  # warms up
    began = time.perf_counter(), time.process_time()
    assert run(count) == count * (count - 1)
    return Cost(time.perf_counter() - began[0], time.process_time() - began[1])


def ours(url, count):
    configure(store=url or f"{secrets.token_hex(4)}.db", encryption_key="the key of the benchmark")

    async def served(count):
        with Worker(open_store(), [double._definition, fan_out._definition], CONCURRENCY) as worker:
            serving = asyncio.create_task(polling.serve(worker))
            result = await fan_out.submit(count).wait_async()
            worker.leaving.set()
            await serving
        return result

    return cost_of(lambda count: asyncio.run(served(count)), count)


def dbos(url, count):
    from dbos import DBOS

    @DBOS.workflow()
    def child(number):
        return 2 * number

    @DBOS.workflow()
    def parent(count):
        return sum(handle.get_result() for handle in [queue.enqueue(child, number) for number in range(count)])

    database = url or f"sqlite:///{secrets.token_hex(4)}.db"
    DBOS(config={"name": "bench", "system_database_url": database, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    queue = DBOS.register_queue("children", polling_interval_sec=polling.POLL_SECONDS)  # a limit would only slow it
    return cost_of(parent, count)


def apart(contender, url, count):
    return Child(contender, url, count).result(timeout=1200)


def beside_dbos(database, own, theirs):
    rates = f"{FEW / own.seconds:.0f} against {FEW / theirs.seconds:.0f}"
    cpu = f"CPU a child {ms(own.cpu_seconds / FEW)} against {ms(theirs.cpu_seconds / FEW)}"
    return Figure(
        f"Children a second on {database}, against DBOS's queue", theirs.seconds / own.seconds, f"{rates}; {cpu}"
    )


async def measure():
    few = await asyncio.to_thread(apart, ours, None, FEW)  # a fork must not inherit a running loop
    yield beside_dbos("SQLite", few, await asyncio.to_thread(apart, dbos, None, FEW))
    postgres = Postgres()
    try:
        postgres.stop("fast")
        postgres.start(fsync="on")
        own = await asyncio.to_thread(apart, ours, postgres.url(), FEW)
        yield beside_dbos("PostgreSQL", own, await asyncio.to_thread(apart, dbos, postgres.url().split("?")[0], FEW))
    finally:
        postgres.remove()
    # A run of a few seconds may meet only a fast or a slow spell of the machine, so there are several around the long.
    runs = [await asyncio.to_thread(apart, ours, None, count) for count in (FEW, FEW, MANY, FEW, FEW)]
    many = runs.pop(2)
    typical = map(statistics.median, zip(few, *runs, strict=True))
    for what, small, large in zip(("time", "CPU time"), typical, many, strict=True):
        yield Figure(f"Ten times the children: {what}", large / small, f"{ms(large)} against {ms(small)}")

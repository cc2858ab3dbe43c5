"""Backtests of unchanged code. `KITARU_ADK_BENCH_CASES=100` makes a quick run of it."""

import asyncio
import os
import resource
import subprocess
import sys
from pathlib import Path

from kitaru_adk import backtest, flow
from tests.benchmarks.agents import bare_turn, durable_turn, make_runner, new_id
from tests.benchmarks.figures import Figure, ms, timed

CASES = int(os.environ.get("KITARU_ADK_BENCH_CASES", 1000))
AT_ONCE = 8
MODEL_SECONDS = 0.3


@flow
async def conversation(session_id):
    await durable_turn(make_runner(calls=1), session_id)


async def several(count, work):
    """As many at once as a backtest runs."""
    waiting = iter(range(count))

    async def worker():
        for _ in waiting:
            await work()

    await asyncio.gather(*(worker() for _ in range(AT_ONCE)))


def try_unchanged(count, store=None):
    assert backtest(conversation, limit=count, concurrency=AT_ONCE, store=store).counts["same"] == count


def peak_megabytes(count):
    """Of a process that does nothing else."""
    command = [sys.executable, "-m", __name__, str(count), os.path.abspath("store.db")]
    return float(subprocess.run(command, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE).stdout)


async def measure():
    await several(10 * CASES, lambda: conversation.run_async(new_id()))
    ours = await timed(lambda: asyncio.to_thread(try_unchanged, CASES))
    for delay, model in ((MODEL_SECONDS, f"a {ms(MODEL_SECONDS)} model"), (0, "a model that answers at once")):
        bare = await timed(lambda d=delay: several(CASES, lambda: bare_turn(make_runner(calls=1, delay=d), new_id())))
        measure = f"A backtest of {CASES:,} unchanged cases, against running them on bare ADK with {model}"
        yield Figure(measure, ours / bare, f"{ms(ours)} against {ms(bare)}, {AT_ONCE} at a time", is_share=True)
    few, many = peak_megabytes(CASES), peak_megabytes(10 * CASES)
    measure = f"A backtest of {10 * CASES:,} cases, against {CASES:,}: peak memory"
    yield Figure(measure, many / few, f"{many:.0f} MB against {few:.0f} MB")


def own_peak_megabytes():
    """On Linux, `ru_maxrss` starts at that of the parent process."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    try_unchanged(int(sys.argv[1]), sys.argv[2])
    print(own_peak_megabytes())

"""Many executions in one event loop."""

import asyncio

from kitaru_adk import flow
from tests.benchmarks.agents import bare_turn, durable_turn, make_runner, new_id
from tests.benchmarks.figures import Figure, medians, ms

EXECUTIONS = 200
runner = make_runner(calls=3, delay=0.05)


@flow
async def one_turn():
    await durable_turn(runner, new_id())


async def measure():
    contenders = {
        "bare": lambda: asyncio.gather(*(bare_turn(runner, new_id()) for _ in range(EXECUTIONS))),
        "ours": lambda: asyncio.gather(*(one_turn.run_async() for _ in range(EXECUTIONS))),
    }
    times = await medians(contenders, rounds=3)
    yield Figure(
        f"{EXECUTIONS} executions at once, 50 ms model: throughput against bare ADK",
        times["bare"] / times["ours"],
        f"{ms(times['ours'])} against {ms(times['bare'])}",
        is_share=True,
    )

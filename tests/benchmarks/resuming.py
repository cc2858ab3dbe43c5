"""Resuming past finished turns, with in-memory sessions that have to be rebuilt, against running them."""

from kitaru_adk import flow, wait
from tests.benchmarks.agents import bare_turn, durable_turn, make_runner
from tests.benchmarks.figures import Figure, medians, ms

TURNS = 100


@flow
async def conversation():
    runner = make_runner(calls=1)
    for _ in range(TURNS):
        await durable_turn(runner, "s")
    wait(name="never answered")


async def bare_conversation():
    runner = make_runner(calls=1)
    for _ in range(TURNS):
        await bare_turn(runner, "s")


async def measure():
    parked = conversation.with_options(exec_id="parked")
    await parked.run_async()
    times = await medians({"bare": bare_conversation, "resume": parked.run_async}, rounds=3)
    yield Figure(
        f"Resuming past {TURNS} finished turns, against running them on bare ADK",
        times["resume"] / times["bare"],
        f"{ms(times['resume'])} against {ms(times['bare'])}",
        is_share=True,
    )

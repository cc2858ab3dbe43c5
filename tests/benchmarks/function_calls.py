"""How many of this library's Python functions run for each recorded call. No load on the machine moves it."""

import cProfile
import pstats
from pathlib import Path

import kitaru_adk
from kitaru_adk import flow
from tests.benchmarks.agents import durable_turn, make_runner, new_id
from tests.benchmarks.figures import Figure

TOOL_CALLS = 10
runners = {calls: make_runner(calls) for calls in (0, TOOL_CALLS)}


@flow
async def counted_turn(calls):
    await durable_turn(runners[calls], new_id())


async def function_calls(calls):
    await counted_turn.run_async(calls)  # to warm up
    with cProfile.Profile() as profile:
        await counted_turn.run_async(calls)
    package = Path(kitaru_adk.__file__).parent
    counts = pstats.Stats(profile).stats.items()
    return sum(count for (file, _, _), (_, count, *_) in counts if package in Path(file).parents)


async def measure():
    fixed = await function_calls(0)
    each = (await function_calls(TOOL_CALLS) - fixed) / (2 * TOOL_CALLS)  # each comes with a model call
    detail = f"{fixed:,} for a whole execution with one model call"
    yield Figure("Calls of our own functions for each further recorded call", each, detail, is_count=True)

"""Bytes stored, and what ten times the work costs."""

import contextlib
import gc
import os
import sqlite3
import statistics
import sys
import time
from unittest import mock

from kitaru_adk import flow
from tests.benchmarks.agents import bare_turn, durable_turn, make_runner, new_id
from tests.benchmarks.checkpoints import many_checkpoints, nothing
from tests.benchmarks.figures import Figure, medians, ms


def live_blocks():
    """Tracing bytes would slow ADK too much for 500 turns."""
    gc.collect()
    return sys.getallocatedblocks()


@flow
async def many_turns(turns, calls=0, size=16):
    runner, before = make_runner(calls, size), live_blocks()
    for _ in range(turns):
        await durable_turn(runner, "s")
    return live_blocks() - before


@flow
def many_steps(count):
    before = live_blocks()
    for number in range(count):
        nothing(number)
    return live_blocks() - before


def file_bytes(store):
    with contextlib.closing(sqlite3.connect(store)) as db:
        return db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


async def bytes_and_memory(measured, *arguments):
    """What one execution adds to a store that is already in use, and the blocks of memory held at its end."""
    store = f"{new_id()}.db"
    await many_checkpoints.with_options(store=store).run_async(1)
    before = file_bytes(store)
    handle = await measured.with_options(store=store).run_async(*arguments)
    return file_bytes(store) - before, handle.get()


@flow
async def seconds_added_to_each(turns):
    """Bare and durable turns alternate, on two sessions that grow alike."""
    runner, added = make_runner(0), []
    for _ in range(turns):
        began = time.perf_counter()
        await bare_turn(runner, "bare")
        between = time.perf_counter()
        await durable_turn(runner, "durable")
        added.append(time.perf_counter() - between - (between - began))
    return added


def tenfold(what, small, large, show):
    return Figure(f"Ten times the {what}", large / small, f"{show(large)} against {show(small)}")


def kb(count):
    return f"{count / 1000:,.0f} KB"


async def measure():
    await many_turns.run_async(2, 1)  # imports would count as memory
    stored, _ = await bytes_and_memory(many_turns, 1, 100, 10_000)
    yield Figure("Bytes stored for 100 results of 10 KB, against their size", stored / 1e6, kb(stored))
    # ADK's deep copy of the whole session at each turn would take minutes, and drown the difference.
    with mock.patch.dict(os.environ, ADK_ENABLE_IN_MEMORY_SESSION_SERVICE_LIGHT_COPY="1"):
        small, large = [await bytes_and_memory(many_turns, count) for count in (50, 500)]
        added = (await seconds_added_to_each.run_async(500)).get()
    yield tenfold("turns: bytes", small[0], large[0], kb)
    yield tenfold("turns: memory", small[1], large[1], "{:,} blocks".format)
    # By medians, because one garbage collection is as long as many turns' added time.
    yield tenfold("turns: added time", *[statistics.median(added[:count]) * count for count in (50, 500)], ms)
    counts = (1000, 10_000)
    small, large = [await bytes_and_memory(many_steps, count) for count in counts]
    yield tenfold("checkpoints: bytes", small[0], large[0], kb)
    yield tenfold("checkpoints: memory", small[1], large[1], "{:,} blocks".format)
    times = await medians({count: lambda count=count: many_checkpoints.run(count) for count in counts}, rounds=3)
    yield tenfold("checkpoints: time", *times.values(), ms)

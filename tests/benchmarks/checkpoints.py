"""An empty checkpoint against one raw synced commit."""

import contextlib
import sqlite3

from kitaru_adk import checkpoint, flow
from tests.benchmarks.figures import Figure, medians, ms

COUNT = 500


@checkpoint
def nothing(number):
    pass


@flow
def many_checkpoints(count):
    for number in range(count):
        nothing(number)


async def measure():
    with contextlib.closing(sqlite3.connect("raw.db", isolation_level=None)) as raw:
        raw.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (number)")

        def commit_many():
            for number in range(COUNT):
                raw.execute("INSERT INTO rows VALUES (?)", (number,))

        times = await medians({"raw": commit_many, "ours": lambda: many_checkpoints.run(COUNT)}, rounds=11)
    detail = f"{ms(times['ours'] / COUNT)} against {ms(times['raw'] / COUNT)}"
    yield Figure("An empty checkpoint, against one raw synced commit", times["ours"] / times["raw"], detail)

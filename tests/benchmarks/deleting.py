"""Deleting from a large store."""

import contextlib
import itertools
import sqlite3
from pathlib import Path
from unittest import mock

from kitaru_adk import KitaruClient, checkpoint, flow
from kitaru_adk.store.schema import CHECKPOINTS, EXECUTIONS, POSITIONS
from kitaru_adk.store.sqlite import database as sqlite
from tests.benchmarks.figures import Figure, medians, ms

SIZES = (1000, 100_000)
ROUNDS = 9
PRUNED = 50
DAY = 86400


@checkpoint
def step(number):
    return "a value that all share " * 100 if number == 0 else number


@flow
def report():
    for number in range(10):
        step(number)


def fill(store, size):
    """One real execution with ten checkpoints and a tag, and copies of it, each with a 2 kB result of its own.

    Each fifty are a day younger than the last.
    """
    report.with_options(store=store, tags=["nightly"]).run()
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {size})"
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        db.execute(f"{numbers} INSERT INTO blobs SELECT randomblob(32), i, CAST(hex(randomblob(1000)) AS BLOB) FROM n")
        changed = {
            "number": "i",
            "exec_id": "'copy-' || i",
            "ended_at": f"ended_at - ({size} - i) / {PRUNED} * {DAY}",
            "result": """(SELECT '["$ref","' || lower(hex(address)) || '"]' FROM blobs WHERE home = i)""",
        }
        copied = ", ".join(changed.get(name, name) for name in EXECUTIONS.columns)
        db.execute(f"{numbers} INSERT INTO executions SELECT {copied} FROM n CROSS JOIN executions WHERE number = 1")
        copied = ", ".join(f"id + (i - 1) * {POSITIONS}" if c == "id" else f'"{c}"' for c in CHECKPOINTS.table.columns)
        source = f"n CROSS JOIN checkpoints WHERE id < 2 * {POSITIONS}"
        db.execute(f"{numbers} INSERT INTO checkpoints SELECT {copied} FROM {source}")
        db.execute(f"{numbers} INSERT INTO tags SELECT 'nightly', i FROM n")
        db.execute(f"{numbers} INSERT INTO shares SELECT address, i FROM n CROSS JOIN blobs WHERE home = 1")


def deleting(store, size):
    numbers = itertools.count(size - 100)
    return lambda: KitaruClient(store).executions.delete(f"copy-{next(numbers)}")


def pruning(store, size):
    def prune():
        deleted = KitaruClient(store).executions.prune(older_than=f"{next(ages)}d").exec_ids
        assert PRUNED - 1 <= len(deleted) <= PRUNED

    ages = itertools.count(size // PRUNED - 1, -1)
    return prune


async def measure():
    stores = {size: Path(f"{size}.db") for size in SIZES}
    for size, store in stores.items():
        fill(store, size)
    # The small file would be rewritten after each deletion, and so flatter the large one.
    with mock.patch.object(sqlite, "_REWRITTEN_UP_TO_BYTES", 0):
        for name, work in {"Deleting one execution": deleting, f"Pruning {PRUNED}": pruning}.items():
            small, large = (await medians({size: work(stores[size], size) for size in SIZES}, ROUNDS)).values()
            yield Figure(f"{name} among 100,000, against 1,000", large / small, f"{ms(large)} against {ms(small)}")

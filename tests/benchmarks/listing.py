"""Reading from a large store, and starting the command line."""

import contextlib
import sqlite3
import subprocess
import sys

from kitaru_adk import KitaruClient, flow, wait
from kitaru_adk.store import open_store
from kitaru_adk.store.schema import CHECKPOINTS, EXECUTIONS, POSITIONS, WAITS
from tests.benchmarks.checkpoints import nothing
from tests.benchmarks.figures import Figure, medians, ms

SIZES = (1000, 100_000)
REPEATS = 50


@flow
def order(parks):
    nothing(0)
    if parks:
        wait(name="approval", expires_in=1e6)


def fill(store, size):
    """Two real executions, one completed and one waiting, and copies of them: one in ten waits."""
    for parks in (False, True):
        order.with_options(store=store).run(parks)
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n WHERE i < {size})"
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        copied = ", ".join({"number": "i", "exec_id": "'copy-' || i"}.get(c, c) for c in EXECUTIONS.columns)
        source = "n CROSS JOIN executions WHERE number = 1 + (i % 10 = 0)"
        db.execute(f"{numbers} INSERT INTO executions SELECT {copied} FROM {source}")
        for table in (CHECKPOINTS.table, WAITS.table):
            copied = ", ".join(f"i * {POSITIONS}" if c == "id" else f'"{c}"' for c in table.columns)
            source = f"n CROSS JOIN {table.name} WHERE id = (1 + (i % 10 = 0)) * {POSITIONS}"
            db.execute(f"{numbers} INSERT INTO {table.name} SELECT {copied} FROM {source}")


def repeated(read, store):
    return lambda: [read(store) for _ in range(REPEATS)]


READS = {
    "`list`": lambda store: KitaruClient(store).executions.list(limit=20),
    "`get`": lambda store: KitaruClient(store).executions.get("copy-500").checkpoints,
    "Finding due waits": lambda store: open_store(store).executions.continuable(),
}


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


async def measure():
    stores = [f"{size}.db" for size in SIZES]
    for store, size in zip(stores, SIZES, strict=True):
        fill(store, size)
    for name, read in READS.items():
        small, large = (await medians({store: repeated(read, store) for store in stores}, rounds=15)).values()
        detail = f"{ms(large / REPEATS)} against {ms(small / REPEATS)}"
        yield Figure(f"{name} at 100,000 executions, against 1,000", large / small, detail)
    contenders = {
        "ours": python("-m", "kitaru_adk", "executions", "list", "--store", stores[0]),
        "ADK": python("-c", "from google.adk.runners import Runner"),
    }
    ours, adk = (await medians(contenders, rounds=5)).values()
    measure = "`kitaru-adk executions list`, against importing ADK's Runner"
    yield Figure(measure, ours / adk, f"{ms(ours)} against {ms(adk)}", is_share=True)

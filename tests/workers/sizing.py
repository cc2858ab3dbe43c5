"""What one execution costs PostgreSQL, Temporal and a worker: `python -m tests.workers.sizing`, on Linux."""

import contextlib
import io
import os
import time
from pathlib import Path

import psycopg

import kitaru_adk
from tests.support.processes import in_child
from tests.workers import flows
from tests.workers.fleet import Fleet
from tests.workers.soak import servers
from tests.workers.temporal import histories

COUNT = 200
COUNTERS = """
    SELECT pg_current_xact_id()::text::bigint, pg_current_wal_lsn() - '0/0', sum(pg_total_relation_size(oid))
    FROM pg_class WHERE relkind = 'r' AND relnamespace = 'kitaru_adk'::regnamespace
"""


def cpu_ms(pid):
    """With that of its children, living or not."""
    try:
        ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except FileNotFoundError:
        return 0
    return 1000 * ticks / os.sysconf("SC_CLK_TCK") + sum(map(cpu_ms, children))


def run(address, name, flow, *args):
    def submit():
        kitaru_adk.configure(temporal=address)
        for number in range(COUNT):
            flow.with_options(exec_id=f"{name}-{number}").submit(f"{name}-{number}", *args)

    in_child(submit)
    executions = kitaru_adk.KitaruClient().executions
    while executions.list(status="queued", limit=1) or executions.list(status="running", limit=1):
        time.sleep(0.2)
    time.sleep(1)  # for the last workflows to end


def measure(postgres, temporal, worker):
    with psycopg.connect(postgres.url().partition("?")[0], autocommit=True) as db:
        backend = db.execute("SELECT pg_backend_pid()").fetchone()[0]
        postmaster = Path(f"/proc/{backend}/stat").read_text().rpartition(")")[2].split()[1]

        def counters():
            commits, log, stored = map(float, db.execute(COUNTERS).fetchone())
            pids = {"worker": worker.pid, "PostgreSQL": postmaster, "Temporal": temporal.pid}
            cpu = {f"{name} CPU ms": cpu_ms(pid) for name, pid in pids.items()}
            return {"commits": commits, "WAL kB": log / 1000, "stored kB": stored / 1000, **cpu}

        run(temporal.address, "warm", flows.order)
        for name, work in {"empty": (flows.steps, 0), "turn": (flows.order,)}.items():
            before = counters()
            run(temporal.address, name, *work)
            costs = {what: (value - before[what]) / COUNT for what, value in counters().items()}
            yield name, costs | {"history events": len(histories.events(temporal, f"{name}-0"))}


if __name__ == "__main__":
    with (
        servers() as (postgres, temporal),
        contextlib.redirect_stdout(io.StringIO()),
        Fleet("--temporal", temporal.address) as fleet,
    ):
        found = dict(measure(postgres, temporal, fleet.start()))
    print(f"{'':20}{'no calls':>10}{'a turn':>10}{'each call':>10}")
    for what, empty in found["empty"].items():
        turn = found["turn"][what]
        print(f"{what:20}{empty:10.1f}{turn:10.1f}{(turn - empty) / len(flows.ORDER_CALLS):10.1f}")

"""Which workers are alive, and what there is for them to do."""

import secrets
from collections.abc import Collection

from kitaru_adk.store import executions
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

_FORGOTTEN_AFTER_SECONDS = 3600.0


def store_id(db: Transaction) -> str:
    """The name by which workers tell this store from others. The first to ask makes it."""
    db.hold("store id")
    db.execute("INSERT INTO store_id SELECT ? WHERE NOT EXISTS (SELECT 1 FROM store_id)", (secrets.token_hex(6),))
    return str(db.execute("SELECT id FROM store_id").fetchone()[0])


def beat(database: Database, name: str, flows: Collection[str], seconds: float) -> None:
    """Say that this process serves these flows, for so many seconds more."""
    owner = database.owner
    upsert = (
        "INSERT INTO workers VALUES (?, ?, ?, ?) "
        "ON CONFLICT (flow, name) DO UPDATE SET alive_until = excluded.alive_until"
    )

    def beat(db: Transaction) -> None:
        for flow in sorted(flows):
            db.execute(upsert, (flow, name, owner, database.now() + seconds))

    database.write(beat, routine=True)


def leave(database: Database, name: str) -> None:
    """Remove a worker's rows, and those that killed workers left behind."""
    query = "DELETE FROM workers WHERE name = ? OR alive_until < ?"
    database.write(lambda db: db.execute(query, (name, database.now() - _FORGOTTEN_AFTER_SECONDS)), routine=True)


def serving(database: Database, flow: str) -> bool:
    """Whether a live worker has the flow of this name or alias."""
    query = "SELECT owner FROM workers WHERE flow = ? AND alive_until >= ?"
    rows = database.read(lambda db: db.execute(query, (flow, database.now())).fetchall())
    return any(not database.is_dead(owner) for (owner,) in rows)


def due(database: Database, flow: str, after: tuple[float, int], limit: int) -> list[ExecutionRecord]:
    """A flow's queued executions and those whose wait is over, in order of `(wake_at, number)`."""
    clause = "WHERE flow = ? AND (wake_at, number) > (?, ?) AND wake_at <= ? ORDER BY wake_at, number LIMIT ?"
    return database.read(lambda db: executions.select(db, clause, flow, *after, database.now(), limit))


def ownerless(database: Database, flows: Collection[str]) -> list[ExecutionRecord]:
    """These flows' executions whose owner has died, oldest first."""
    # The flow is left out of the query, whose plan could otherwise walk every execution that the flow ever had.
    running = database.read(
        lambda db: executions.select(db, "WHERE status = ? ORDER BY number", ExecutionStatus.RUNNING)
    )
    return [found for found in running if found.flow in flows and not executions.has_live_owner(database, found)]


def overdue(database: Database, flows: Collection[str]) -> list[ExecutionRecord]:
    """These flows' unfinished executions whose deadline has come."""
    clause = "WHERE deadline <= ? AND ended_at IS NULL"
    late = database.read(lambda db: executions.select(db, clause, database.now()))
    return [found for found in late if found.flow in flows]


def with_work(database: Database, flows: Collection[str]) -> set[str]:
    """Those of these flows that have an execution to continue."""
    crashed = {execution.flow for execution in ownerless(database, flows)}
    return crashed | {flow for flow in flows if due(database, flow, (-1.0, 0), 1)}

"""Finding executions and reading what they recorded."""

import time
from typing import Any

from kitaru_adk import settings
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.records import CheckpointRecord, EntryRecord, ExecutionRecord, ExecutionStatus, Lease, WaitRecord
from kitaru_adk.store.schema import CHECKPOINTS, ENTRIES, EXECUTIONS, POSITIONS, WAITS

_SELECT = f"SELECT {', '.join(EXECUTIONS.columns)} FROM executions"

_given_up: set[tuple[str, int, int, int]] = set()
"""The store, owner, number and epoch of each lease that this process let go of, and could not say so in the store."""


def select(db: Transaction, clause: str, *values: Any) -> list[ExecutionRecord]:
    rows = db.execute(f"{_SELECT} {clause}", values).fetchall()
    return [ExecutionRecord(**dict(zip(EXECUTIONS.columns, row, strict=True))) for row in rows]


def by_id(db: Transaction, exec_id: str) -> ExecutionRecord | None:
    return next(iter(select(db, "WHERE exec_id = ?", exec_id)), None)


def hold(db: Transaction, number: int) -> None:
    db.hold(f"execution {number}")


def has_live_owner(database: Database, execution: ExecutionRecord) -> bool:
    """Whether an attempt may be under way: its process is not known to be dead, and its lease has not run out."""
    if execution.owner is None or (database.location, execution.owner, execution.number, execution.epoch) in _given_up:
        return False
    is_reconnecting = database.now() <= database.up_since + settings.lease_seconds()
    return (is_reconnecting or lease_left(database, execution) >= 0) and not database.is_dead(execution.owner)


def lease_left(database: Database, execution: ExecutionRecord) -> float:
    """In seconds. On its owner's machine, neither a jump of the clock nor the machine's sleep counts."""
    owner, renewed_at, seconds = execution.owner, execution.renewed_at, execution.lease_seconds
    if owner is None or renewed_at is None or seconds is None or not database.is_here(owner):
        return (execution.lease_until or 0) - database.now()
    return seconds - abs(time.monotonic() - renewed_at)  # a renewal that lies ahead is from before a reboot


def give_up(database: Database, lease: Lease) -> None:
    """Let this process take the execution up again at once. Others wait for the lease to run out."""
    _given_up.add((database.location, database.owner, lease.number, lease.epoch))


class Executions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, exec_id: str) -> ExecutionRecord | None:
        return self._database.read(lambda db: by_id(db, exec_id))

    def with_prefix(self, prefix: str, limit: int) -> list[ExecutionRecord]:
        """Executions whose generated id, which is hexadecimal, starts so."""
        clause = "WHERE exec_id >= ? AND exec_id < ? AND NOT chosen LIMIT ?"
        return self._database.read(lambda db: select(db, clause, prefix, prefix + "g", limit))

    def flows(self, limit: int) -> list[str]:
        """The names of the flows that have executions, in order."""
        # One step through the index for each name. SELECT DISTINCT would read every execution on PostgreSQL.
        query = (
            "WITH RECURSIVE names(name) AS (SELECT min(flow) FROM executions UNION ALL "
            "SELECT (SELECT min(flow) FROM executions WHERE flow > name) FROM names WHERE name IS NOT NULL) "
            "SELECT name FROM names WHERE name IS NOT NULL LIMIT ?"
        )
        return [name for (name,) in self._database.read(lambda db: db.execute(query, (limit,)).fetchall())]

    def has_live_owner(self, execution: ExecutionRecord) -> bool:
        return has_live_owner(self._database, execution)

    def lease_left(self, execution: ExecutionRecord) -> float:
        return lease_left(self._database, execution)

    def can_continue(self, execution: ExecutionRecord) -> bool:
        """Whether its owner has died or its wait is over."""
        if execution.status == ExecutionStatus.RUNNING:
            return not self.has_live_owner(execution)
        return execution.wake_at is not None and execution.wake_at <= self._database.now()

    def continuable(self) -> list[ExecutionRecord]:
        """Every execution that `can_continue`, oldest first."""
        running = self._database.read(lambda db: select(db, "WHERE status = ?", ExecutionStatus.RUNNING))
        due = self._database.read(lambda db: select(db, "WHERE wake_at <= ?", self._database.now()))
        found = {execution.number: execution for execution in running + due if self.can_continue(execution)}
        return [found[number] for number in sorted(found)]

    def checkpoints(self, number: int) -> list[CheckpointRecord]:
        return self._database.read(lambda db: CHECKPOINTS.read(db, number))

    def waits(self, number: int) -> list[WaitRecord]:
        return self._database.read(lambda db: WAITS.read(db, number))

    def entries(self, number: int) -> list[EntryRecord]:
        return self._database.read(lambda db: ENTRIES.read(db, number))

    def entries_of(self, number: int, slot: str, kind: str) -> list[EntryRecord]:
        return self._database.read(lambda db: ENTRIES.read(db, number, "slot = ? AND kind = ?", slot, kind))

    def verdicts(self, exec_id: str) -> list[bytes]:
        """The lines of its evidence in which a policy judged a call or a result, oldest first."""
        query = "SELECT line FROM evidence WHERE run_id = ? AND kind IN ('decision', 'outcome') ORDER BY seq"
        return [bytes(line) for (line,) in self._database.read(lambda db: db.execute(query, (exec_id,)).fetchall())]

    def events(self, number: int, start: int) -> list[EntryRecord]:
        return self._database.read(lambda db: ENTRIES.read(db, number, "event_id IS NOT NULL", start=start))

    def position_of(self, number: int, event_id: str) -> int | None:
        entries = self._database.read(lambda db: ENTRIES.read(db, number, "event_id = ?", event_id))
        return entries[0].position if entries else None

    def cached(self, cache_key: str, *, since: float, outside: int) -> tuple[ExecutionRecord, CheckpointRecord] | None:
        """The newest result under this key in another execution."""
        query = (
            f"{CHECKPOINTS.select} WHERE cache_key = ? AND ended_at >= ? AND id / ? != ? "
            f"AND EXISTS (SELECT 1 FROM executions WHERE number = id / {POSITIONS}) "  # rows outlast a deletion
            "ORDER BY ended_at DESC LIMIT 1"
        )

        def find(db: Transaction) -> tuple[ExecutionRecord, CheckpointRecord] | None:
            for row in db.execute(query, (cache_key, since, POSITIONS, outside)).fetchall():
                for execution in select(db, "WHERE number = ?", row[0] // POSITIONS):
                    return execution, CHECKPOINTS.record(row)
            return None

        return self._database.read(find)

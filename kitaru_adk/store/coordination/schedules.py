"""Each scheduled flow's next tick. Starting a tick and moving past it are one transaction, so it starts once.

The code says what the schedule is, and a row follows the worker that started last. Workers that agree with the row
keep renewing `held_until`. Once none does, as after a rollback, a worker with other code puts its own schedule there.
"""

import dataclasses
from collections.abc import Collection

from kitaru_adk.store import attempts, blobs, executions
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.records import ExecutionRecord, ScheduleRecord
from kitaru_adk.store.schema import SCHEDULES

_COLUMNS = ", ".join(f'"{column}"' for column in SCHEDULES.columns)


def read(database: Database) -> dict[str, ScheduleRecord]:
    """By flow, in order. Those that have left the code are among them."""
    return database.read(lambda db: {found.flow: found for found in _select(db, "ORDER BY flow")})


def declare(database: Database, wanted: ScheduleRecord) -> ScheduleRecord:
    """Put a worker's schedule in force. If its times are unchanged, the tick that was next stays next."""

    def declare(db: Transaction) -> ScheduleRecord:
        row = dataclasses.replace(wanted)
        if (found := _held(db, wanted.flow)) is not None:
            row.last_at = found.last_at
            row.last_exec_id = found.last_exec_id
            row.skipped_at = found.skipped_at
            if (found.cron, found.timezone) == (wanted.cron, wanted.timezone):
                row.next_at = found.next_at
        db.execute("DELETE FROM schedules WHERE flow = ?", (row.flow,))
        db.execute(f"INSERT INTO schedules ({_COLUMNS}) VALUES ({marks(SCHEDULES.columns)})", dataclasses.astuple(row))
        return row

    return database.write(declare, routine=True)


def renew(database: Database, seen: ScheduleRecord, until: float) -> None:
    """Say that a live worker's code still agrees with this row."""

    def renew(db: Transaction) -> None:
        if (found := _held(db, seen.flow)) is not None and found.terms == seen.terms:
            db.execute("UPDATE schedules SET held_until = ? WHERE flow = ?", (until, seen.flow))

    database.write(renew, routine=True)


def unfinished_since(database: Database, flows: Collection[str]) -> float | None:
    """When the oldest of these flows' unfinished scheduled runs was queued. None if there is none."""
    unfinished = f"tick IS NOT NULL AND ended_at IS NULL AND flow IN ({marks(flows)})"
    query = f"SELECT min(started_at) FROM executions WHERE {unfinished}"
    since: float | None = database.read(lambda db: db.execute(query, list(flows)).fetchall())[0][0]
    return since


def start(
    database: Database, seen: ScheduleRecord, next_at: float | None, run: ExecutionRecord, values: dict[str, bytes]
) -> ExecutionRecord | None:
    """Queue a tick's run. None if another worker has seen to the tick, or its id is taken."""

    def start(db: Transaction) -> ExecutionRecord | None:
        if not _advance(db, seen, next_at):
            return None
        query = "UPDATE schedules SET last_at = ?, last_exec_id = ? WHERE flow = ?"
        db.execute(query, (run.tick, run.exec_id, seen.flow))
        if (number := attempts.insert(db, database, run, ())) is None:
            return None
        blobs.write(db, number, values)
        return executions.by_id(db, run.exec_id)

    started = database.write(start)
    database.flush()
    return started


def skip(database: Database, seen: ScheduleRecord, next_at: float | None, tick: float) -> bool:
    """Move past a tick without a run. False if another worker has seen to it."""

    def skip(db: Transaction) -> bool:
        if has_advanced := _advance(db, seen, next_at):
            db.execute("UPDATE schedules SET skipped_at = ? WHERE flow = ?", (tick, seen.flow))
        return has_advanced

    return database.write(skip, routine=True)


def _advance(db: Transaction, seen: ScheduleRecord, next_at: float | None) -> bool:
    found = _held(db, seen.flow)
    if found is None or (found.terms, found.next_at) != (seen.terms, seen.next_at):
        return False
    db.execute("UPDATE schedules SET next_at = ? WHERE flow = ?", (next_at, seen.flow))
    return True


def _held(db: Transaction, flow: str) -> ScheduleRecord | None:
    db.hold(f"schedule {flow}")
    return next(iter(_select(db, "WHERE flow = ?", flow)), None)


def _select(db: Transaction, clause: str, *values: str) -> list[ScheduleRecord]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM schedules {clause}", values).fetchall()
    return [ScheduleRecord(**dict(zip(SCHEDULES.columns, row, strict=True))) for row in rows]

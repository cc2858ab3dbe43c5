"""The executions that a server has started for a session, and the waits that stand for a session's requests."""

from collections.abc import Collection

from kitaru_adk.store import executions
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.records import ExecutionRecord, WaitRecord, searchable
from kitaru_adk.store.schema import POSITIONS, WAITS


def of_session(database: Database, session_key: str) -> list[ExecutionRecord]:
    """All of them, in order of arrival."""
    return database.read(lambda db: executions.select(db, "WHERE session_key = ? ORDER BY number", session_key))


def under_way(database: Database, session_key: str) -> list[ExecutionRecord]:
    """Those that run, have crashed or are due, and cancelled ones whose calls are still in flight. Oldest first."""
    clause = "WHERE session_key = ? AND (status = 'running' OR owner IS NOT NULL OR wake_at <= ?) ORDER BY number"
    found = database.read(lambda db: executions.select(db, clause, session_key, database.now()))
    return [each for each in found if each.ended_at is None or executions.has_live_owner(database, each)]


def cancelled_among(database: Database, numbers: Collection[int]) -> list[ExecutionRecord]:
    """Those of these executions that have been cancelled."""
    clause = f"WHERE number IN ({', '.join(map(str, numbers))}) AND ended_at IS NOT NULL"
    return [each for each in database.read(lambda db: executions.select(db, clause)) if each.status == "cancelled"]


def mark_unread(database: Database, exec_id: str, is_unread: bool) -> bool:
    """Say whether a turn is without a reader. False if that was already known."""
    query = "UPDATE executions SET is_unread = ? WHERE exec_id = ? AND is_unread != ? RETURNING number"
    values = (is_unread, exec_id, is_unread)
    return bool(database.write(lambda db: db.execute(query, values).fetchall(), routine=True))


def forget_session(database: Database, session_key: str) -> None:
    """The session was deleted. A new one under its id has none of its turns."""
    query = "UPDATE executions SET session_key = NULL WHERE session_key = ?"
    database.write(lambda db: db.execute(query, (session_key,)))


def waits_for(
    database: Database, session_id: str, requests: Collection[str]
) -> list[tuple[ExecutionRecord, WaitRecord]]:
    """The waits that stand for these requests, in the executions that have a turn in this session."""
    query = f"{WAITS.select} WHERE stands_for IN ({marks(list(requests))}) ORDER BY id"
    is_real = (
        "WHERE number = ? AND source_id IS NULL AND imported IS NULL AND EXISTS (SELECT 1 FROM checkpoints "
        f"WHERE id BETWEEN number * {POSITIONS} AND number * {POSITIONS} + {POSITIONS - 1} AND session_id = ?)"
    )

    def find(db: Transaction) -> list[tuple[ExecutionRecord, WaitRecord]]:
        return [
            (owner, WAITS.record(row))
            for row in db.execute(query, list(requests)).fetchall()
            for owner in executions.select(db, is_real, row[0] // POSITIONS, searchable(session_id))
        ]

    return database.read(find)

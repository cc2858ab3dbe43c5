"""What waits for a person, across all executions."""

from kitaru_adk.store import executions
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.messages import HAS_MESSAGE
from kitaru_adk.store.records import ExecutionRecord, WaitRecord
from kitaru_adk.store.schema import POSITIONS, WAITS

_OPEN = f"status = 'pending' AND NOT timer AND (expires_at IS NULL OR expires_at > ?) AND NOT {HAS_MESSAGE}"
# An approval that parks an execution of this store is found as that execution's wait.
_HELD = "status = 'pending' AND execution IS NULL AND expires_at > ?"


def open_waits(database: Database, *, skip: int, limit: int) -> list[tuple[ExecutionRecord, WaitRecord]]:
    """Those of the newest execution first."""
    query = f"{WAITS.select} WHERE {_OPEN} ORDER BY id DESC LIMIT ? OFFSET ?"

    def find(db: Transaction) -> list[tuple[ExecutionRecord, WaitRecord]]:
        if not (rows := db.execute(query, (database.now(), limit, skip)).fetchall()):
            return []
        numbers = [row[0] // POSITIONS for row in rows]
        found = executions.select(db, f"WHERE number IN ({marks(numbers)})", *numbers)
        owners = {execution.number: execution for execution in found}
        return [(owners[n], WAITS.record(row)) for n, row in zip(numbers, rows, strict=True) if n in owners]

    return database.read(find)


def held_approvals(database: Database, *, skip: int, limit: int) -> list[str]:
    """The ids of the pending approvals that are no wait in this store, newest first."""
    query = f"SELECT approval_id FROM approvals WHERE {_HELD} ORDER BY opened_at DESC LIMIT ? OFFSET ?"
    return [found for (found,) in database.read(lambda db: db.execute(query, (database.now(), limit, skip)).fetchall())]


def size(database: Database, *, at_most: int) -> int:
    """How many there are of both kinds."""
    both = f"SELECT 1 FROM waits WHERE {_OPEN} UNION ALL SELECT 1 FROM approvals WHERE {_HELD}"
    query, now = f"SELECT count(*) FROM ({both} LIMIT ?) AS found", database.now()
    return int(database.read(lambda db: db.execute(query, (now, now, at_most)).fetchone())[0])

"""The life of an approval's row, and the tallies that a policy's limits count.

An approval that parks an execution of the same store shares its id with that wait, and one answer settles both.
"""

import dataclasses
from typing import Any

from kitaru_adk.store import blobs
from kitaru_adk.store.database import Transaction, marks
from kitaru_adk.store.records import ApprovalRecord, Value, WaitStatus
from kitaru_adk.store.schema import APPROVALS

_COLUMNS = ", ".join(f'"{name}"' for name in APPROVALS.columns)


def _select(db: Transaction, clause: str, *values: Any) -> list[ApprovalRecord]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM approvals {clause}", values).fetchall()
    return [ApprovalRecord(**dict(zip(APPROVALS.columns, row, strict=True))) for row in rows]


def by_id(db: Transaction, approval_id: str) -> ApprovalRecord | None:
    return next(iter(_select(db, "WHERE approval_id = ?", approval_id)), None)


def of_call(db: Transaction, *call_keys: str) -> list[ApprovalRecord]:
    """Oldest first. A paused call may go on in another run, so the run's name would not keep two from spending one."""
    for key in sorted(call_keys):
        db.hold(f"call {key}")
    return _select(db, f"WHERE call_key IN ({marks(call_keys)}) ORDER BY opened_at", *call_keys)


def newest(db: Transaction, *, pending_at: float | None) -> list[ApprovalRecord]:
    where, values = ("", ()) if pending_at is None else ("WHERE status = 'pending' AND expires_at > ?", (pending_at,))
    return _select(db, f"{where} ORDER BY opened_at DESC", *values)


def holder(db: Transaction, approval: ApprovalRecord) -> int:
    """The execution that holds the approval's blobs: the one with which the approval would be deleted."""
    if approval.execution is not None:
        return approval.execution
    row = db.execute("SELECT number FROM executions WHERE exec_id = ?", (approval.run_id,)).fetchone()
    return blobs.NO_EXECUTION if row is None else int(row[0])


def put(db: Transaction, approval: ApprovalRecord) -> None:
    updates = ", ".join(f'"{name}" = excluded."{name}"' for name in APPROVALS.columns)
    db.execute(
        f"INSERT INTO approvals ({_COLUMNS}) VALUES ({marks(APPROVALS.columns)}) "
        f"ON CONFLICT (approval_id) DO UPDATE SET {updates}",
        dataclasses.astuple(approval),
    )


def settle(db: Transaction, approval_id: str, answer: Value, now: float) -> None:
    db.execute(
        "UPDATE approvals SET status = ?, answer = ?, settled_at = ? "
        "WHERE approval_id = ? AND status = 'pending' AND expires_at > ?",
        (WaitStatus.ANSWERED, answer, now, approval_id, now),
    )


def withdraw(db: Transaction, approval_id: str) -> None:
    query = "UPDATE approvals SET status = ? WHERE approval_id = ? AND status = 'pending'"
    db.execute(query, (WaitStatus.WITHDRAWN, approval_id))


def withdraw_all(db: Transaction, number: int) -> None:
    query = "UPDATE approvals SET status = ? WHERE execution = ? AND status = 'pending'"
    db.send(query, (WaitStatus.WITHDRAWN, number))


def tallied(db: Transaction, bucket: str, since: float, *, but_for: str) -> tuple[int, float]:
    """The number and the sum of a bucket's calls."""
    db.hold(f"bucket {bucket}")
    query = "SELECT count(*), sum(amount) FROM tallies WHERE bucket = ? AND counted_at > ? AND call_key != ?"
    count, total = db.execute(query, (bucket, since, but_for)).fetchone()
    return count, total or 0.0


def tally(db: Transaction, bucket: str, call_key: str, amount: float, now: float, window: float) -> None:
    db.execute("DELETE FROM tallies WHERE bucket = ? AND counted_at <= ?", (bucket, now - window))
    db.execute(
        "INSERT INTO tallies VALUES (?, ?, ?, ?) "
        "ON CONFLICT (call_key, bucket) DO UPDATE SET counted_at = excluded.counted_at",
        (call_key, bucket, now, amount),
    )


def untally(db: Transaction, call_key: str) -> None:
    db.execute("DELETE FROM tallies WHERE call_key = ?", (call_key,))

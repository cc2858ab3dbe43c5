"""The life of a wait's row: opened, then answered, expired or withdrawn."""

from kitaru_adk.errors import KitaruStateError
from kitaru_adk.store import blobs, executions
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.governance import approvals, evidence
from kitaru_adk.store.messages import HAS_MESSAGE, served_waits
from kitaru_adk.store.records import Ending, ExecutionStatus, Lease, WaitRecord, WaitStatus
from kitaru_adk.store.schema import WAITS, id_range
from kitaru_adk.values import Packed

_PENDING = "id BETWEEN ? AND ? AND status = 'pending'"


def expire(db: Transaction, number: int, now: float) -> None:
    query = f"UPDATE waits SET status = ?, settled_at = ? WHERE {_PENDING} AND expires_at <= ? AND NOT {HAS_MESSAGE}"
    db.execute(query, (WaitStatus.EXPIRED, now, *id_range(number), now))


def withdraw(db: Transaction, number: int) -> None:
    db.send(f"UPDATE waits SET status = ? WHERE {_PENDING}", (WaitStatus.WITHDRAWN, *id_range(number)))
    approvals.withdraw_all(db, number)


def leave(db: Transaction, lease: Lease, ending: Ending, now: float) -> float | None:
    """Withdraw the waits and the places that the code no longer asks for, and say when a parked execution wakes."""
    number = lease.number
    if ending.status.is_finished:
        db.send("DELETE FROM places WHERE execution = ?", (number,))
    if ending.status in (ExecutionStatus.COMPLETED, ExecutionStatus.CANCELLED):
        withdraw(db, number)
    if ending.status != ExecutionStatus.WAITING:
        return now if ending.status == ExecutionStatus.QUEUED else None
    wakes = [] if ending.recheck_in is None else [now + ending.recheck_in]
    db.execute("DELETE FROM places WHERE execution = ? AND (epoch != ? OR state = 'running')", (number, lease.epoch))
    (turn_at,) = db.execute("SELECT min(due_at) FROM places WHERE execution = ?", (number,)).fetchone()
    wakes += [] if turn_at is None else [turn_at]
    query = f"UPDATE waits SET announced = TRUE WHERE {_PENDING} AND NOT announced AND NOT {HAS_MESSAGE}"
    db.execute(query, id_range(number))
    served = served_waits(db, number)
    for wait in WAITS.read(db, number):
        if wait.wait_id not in ending.open_waits:
            if wait.status == WaitStatus.PENDING:
                wait.status = WaitStatus.WITHDRAWN
                WAITS.write(db, number, wait)
                approvals.withdraw(db, wait.wait_id)
        elif wait.status == WaitStatus.ANSWERED or wait.wait_id in served:  # while the attempt was running
            wakes.append(now)
        elif wait.expires_at is not None:
            wakes.append(wait.expires_at)
    return min(wakes, default=None)


def answer(database: Database, number: int, position: int, value: Packed) -> WaitRecord:
    """Settle a wait if it is still open. Returns the wait as it then stands, whoever settled it."""

    def settle(db: Transaction) -> WaitRecord:
        executions.hold(db, number)
        return _settle(db, number, position, value, database.now())

    wait = database.write(settle)
    database.flush()
    return wait


def answer_approval(database: Database, approval_id: str, value: Packed) -> None:
    """Settle an approval if it is still open, and with it the wait on which it has parked an execution."""

    def settle(db: Transaction) -> None:
        if (approval := approvals.by_id(db, approval_id)) is None:
            return
        if approval.execution is not None:
            executions.hold(db, approval.execution)
        evidence.hold(db, approval.run_id)
        now = database.now()
        if approval.execution is not None:
            for wait in WAITS.read(db, approval.execution, "wait_id = ?", approval_id):
                _settle(db, approval.execution, wait.position, value, now)
        blobs.write(db, approvals.holder(db, approval), value.blobs)
        approvals.settle(db, approval_id, value.text, now)

    database.write(settle)
    database.flush()


def _settle(db: Transaction, number: int, position: int, value: Packed, now: float) -> WaitRecord:
    expire(db, number, now)
    if (wait := next(iter(WAITS.read(db, number, start=position)), None)) is None:
        raise KitaruStateError("The execution has just been deleted, so its wait cannot be answered.")
    if wait.status == WaitStatus.PENDING:
        if wait.takes_messages and wait.wait_id in served_waits(db, number):
            raise KitaruStateError(
                f"A message for wait {wait.name!r} came first, so this answer was not recorded. Once the execution has "
                "gone on, see whether it still waits. To add a value behind that message, use `executions send`."
            )
        wait.status, wait.answer, wait.settled_at = WaitStatus.ANSWERED, value.text, now
        blobs.write(db, number, value.blobs)
        WAITS.write(db, number, wait)
        query = "UPDATE executions SET wake_at = ? WHERE number = ? AND status = ?"
        db.execute(query, (now, number, ExecutionStatus.WAITING))
        if (approval := approvals.by_id(db, wait.wait_id)) and approval.execution == number:
            approvals.settle(db, wait.wait_id, value.text, now)
    return wait

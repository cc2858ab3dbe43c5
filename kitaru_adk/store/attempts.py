"""The writes of an execution's owner. Each checks the owner's epoch in its own transaction."""

import dataclasses
import operator
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Final

from kitaru_adk.errors import KitaruBackendError, KitaruStateError
from kitaru_adk.store import blobs, children, executions, messages, waits
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.records import (
    Batch,
    CheckpointRecord,
    Ending,
    ExecutionRecord,
    ExecutionStatus,
    Lease,
    QueuedChild,
    Value,
)
from kitaru_adk.store.schema import CHECKPOINTS, ENTRIES, EXECUTIONS, MESSAGES, POSITIONS, WAITS

_LEASES_AT_ONCE: Final = 50
_LEASE: Final = "lease_until = ?, renewed_at = ?, lease_seconds = ?"
_COLUMNS: Final = [name for name in EXECUTIONS.columns if name != "number"]
_INSERT: Final = f"INSERT INTO executions (number, {', '.join(_COLUMNS)})"
_MARKS: Final = marks(_COLUMNS)
_values_of: Final = operator.attrgetter(*_COLUMNS)


class Superseded(Exception):
    """Another attempt has taken the execution over."""


class WasCancelled(Exception):
    """The execution was cancelled, so no further call may start."""


class Attempts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        execution: ExecutionRecord,
        values: dict[str, bytes],
        tags: Sequence[str],
        lease_seconds: float,
        parent: Lease | None = None,
    ) -> ExecutionRecord | None:
        """Add an execution, which this process owns unless it is queued. None if its id is taken."""
        owner = self._database.owner

        def create(db: Transaction) -> ExecutionRecord | None:
            if parent is not None:
                admit(db, parent)
            now = self._database.now()
            owned = dataclasses.replace(
                execution,
                epoch=1,
                owner=owner,
                lease_until=now + lease_seconds,
                renewed_at=time.monotonic(),
                lease_seconds=lease_seconds,
            )
            if execution.status == ExecutionStatus.QUEUED:
                owned = dataclasses.replace(execution, wake_at=execution.wake_at or now)
            if (number := insert(db, self._database, owned, tags)) is None:
                return None
            owned.number = number
            blobs.write(db, number, values)
            _inherit_from_source(db, owned)
            return owned

        return self._database.write(create)

    def claim(self, seen: ExecutionRecord, lease_seconds: float) -> ExecutionRecord | None:
        """Own an execution under a new epoch. None if it has a live owner, or has moved on since it was `seen`."""
        owner = self._database.owner

        def claim(db: Transaction) -> ExecutionRecord | None:
            executions.hold(db, seen.number)
            found = executions.by_id(db, seen.exec_id)
            if found is None or (found.number, found.epoch, found.status) != (seen.number, seen.epoch, seen.status):
                return None
            if executions.has_live_owner(self._database, found):
                return None
            now = self._database.now()
            db.execute(
                f"UPDATE executions SET status = ?, epoch = epoch + 1, owner = ?, {_LEASE}, wake_at = NULL, "
                "ended_at = NULL, failure = NULL, crashes = crashes + ? WHERE number = ?",
                (
                    ExecutionStatus.RUNNING,
                    owner,
                    *_lease(now, lease_seconds),
                    int(found.owner is not None),
                    found.number,
                ),
            )
            waits.expire(db, found.number, now)
            return executions.by_id(db, seen.exec_id)

        return self._database.write(claim)

    def renew(self, leases: Collection[Lease], lease_seconds: float) -> None:
        def renew(db: Transaction) -> None:
            renewal = _lease(self._database.now(), lease_seconds)
            ordered = sorted(leases, key=lambda lease: lease.number)
            for start in range(0, len(ordered), _LEASES_AT_ONCE):
                some = ordered[start : start + _LEASES_AT_ONCE]
                which = " OR ".join("(number = ? AND epoch = ?)" for _ in some)
                db.execute(
                    f"UPDATE executions SET {_LEASE} WHERE owner IS NOT NULL AND ({which})",
                    (*renewal, *(value for lease in some for value in (lease.number, lease.epoch))),
                )

        self._database.write(renew, routine=True)

    def write(self, lease: Lease, batch: Batch, starting: CheckpointRecord | None = None) -> str:
        """Write a batch, and the record of a call that is about to start. Gives the execution's status."""

        def write(db: Transaction) -> tuple[str, set[str]]:
            status = _fence(db, lease)
            if starting is not None and status == ExecutionStatus.CANCELLED:
                raise WasCancelled
            if batch.children:
                self._add_children(db, batch.children, status)
            return status, _write_batch(db, lease, batch, starting)

        status, held = self._database.write(write)
        lease.held.update(held)
        if starting is not None:
            lease.last_checkpoint = starting.position
        return status

    def _add_children(self, db: Transaction, new: Sequence[QueuedChild], parent_status: str) -> None:
        for child in new:
            now = self._database.now()
            row = dataclasses.replace(child.execution, wake_at=child.execution.wake_at or now)
            if parent_status == ExecutionStatus.CANCELLED:
                row.status, row.wake_at, row.ended_at = ExecutionStatus.CANCELLED, None, now
            if (number := insert(db, self._database, row, child.tags)) is not None:
                blobs.write(db, number, child.blobs)

    def hold(self, lease: Lease, address: str) -> bool:
        """Keep a blob that another execution wrote from being deleted. False if it is too late."""

        def hold(db: Transaction) -> bool:
            _fence(db, lease)
            return blobs.hold(db, lease.number, address)

        if address not in lease.held and self._database.write(hold, routine=True):
            lease.held.add(address)
        return address in lease.held

    def end(self, lease: Lease, batch: Batch, ending: Ending) -> ExecutionRecord:
        """Write the last batch and give the execution up. A cancellation that came first stands."""

        def end(db: Transaction) -> ExecutionRecord:
            children.hold_parent(db, lease.parent_id if ending.status.is_finished else None)
            status = _fence(db, lease)
            self._add_children(db, batch.children, status)
            _write_batch(db, lease, batch, texts=(ending.result, ending.failure))
            query = "UPDATE executions SET owner = NULL, lease_until = NULL, crashes = 0 WHERE number = ?"
            db.send(query, (lease.number,))
            if status == ExecutionStatus.CANCELLED:
                waits.withdraw(db, lease.number)
            else:
                now = self._database.now()
                wake_at = waits.leave(db, lease, ending, now)
                if ending.status == ExecutionStatus.WAITING and children.wait_for(db, lease.number, ending.children):
                    wake_at = now
                ended_at = now if ending.status.is_finished else None
                if ended_at is not None and lease.parent_id is not None:
                    children.note_end(db, lease.number, now)
                db.send(
                    "UPDATE executions SET status = ?, result = ?, failure = ?, ended_at = ?, wake_at = ? "
                    "WHERE number = ?",
                    (ending.status, ending.result, ending.failure, ended_at, wake_at, lease.number),
                )
            return _woken_by_deadline(db, executions.select(db, "WHERE number = ?", lease.number)[0])

        try:
            return self._database.write(end)
        except KitaruBackendError:  # such as a full disk
            executions.give_up(self._database, lease)
            raise

    def requeue(self, seen: ExecutionRecord) -> None:
        """Leave a failed execution for a worker to retry, unless it has moved on since it was `seen`."""

        def requeue(db: Transaction) -> None:
            executions.hold(db, seen.number)
            self._requeue(db, "number", seen.number, seen.epoch)

        self._database.write(requeue)
        self._database.flush()

    def retry_children(self, parent: Lease, epochs: Mapping[str, int]) -> list[ExecutionRecord]:
        """`requeue` the children with these ids that failed in these epochs, and give them."""

        def retry(db: Transaction) -> list[ExecutionRecord]:
            admit(db, parent)
            queued = [exec_id for exec_id, epoch in epochs.items() if self._requeue(db, "exec_id", exec_id, epoch)]
            return [child for exec_id in queued if (child := executions.by_id(db, exec_id))]

        return self._database.write(retry)

    def _requeue(self, db: Transaction, column: str, value: int | str, epoch: int) -> bool:
        query = (
            "UPDATE executions SET status = ?, wake_at = ?, ended_at = NULL "
            f"WHERE {column} = ? AND epoch = ? AND status = 'failed' AND imported IS NULL RETURNING 1"
        )
        return bool(db.execute(query, (ExecutionStatus.QUEUED, self._database.now(), value, epoch)).fetchall())

    def cancel(self, execution: ExecutionRecord) -> list[ExecutionRecord]:
        """Cancel an execution unless it has completed, and its unfinished descendants. Gives those, as they were.

        An owner keeps its epoch, to record the calls in flight.
        """

        def cancel_one(db: Transaction, each: ExecutionRecord) -> None:
            now = self._database.now()
            if db.execute(
                "UPDATE executions SET status = ?, ended_at = ?, wake_at = NULL "
                "WHERE number = ? AND status NOT IN ('completed', 'cancelled') RETURNING number",
                (ExecutionStatus.CANCELLED, now, each.number),
            ).fetchall():
                waits.withdraw(db, each.number)
                children.note_end(db, each.number, now)

        def cancel_if_childless(db: Transaction) -> bool:
            children.hold_parent(db, execution.parent_id)
            executions.hold(db, execution.number)
            if is_childless := not children.has_any(db, execution.exec_id):
                cancel_one(db, execution)
            return is_childless

        def cancel_family(db: Transaction) -> list[ExecutionRecord]:
            if not executions.select(db, "WHERE number = ? AND status != 'completed'", execution.number):
                return []
            below = [each for each in children.descendants(db, execution.exec_id) if each.ended_at is None]
            for each in (execution, *below):
                cancel_one(db, each)
            return below

        # Alone, since PostgreSQL cannot hold thousands of names, and no descendant may start a child meanwhile.
        below = [] if self._database.write(cancel_if_childless) else self._database.write_alone(cancel_family)
        self._database.flush()
        return below


def _woken_by_deadline(db: Transaction, execution: ExecutionRecord) -> ExecutionRecord:
    """A parked execution sleeps until its deadline at most."""
    deadline, is_parked = execution.deadline, execution.status == ExecutionStatus.WAITING
    if is_parked and deadline is not None and (execution.wake_at is None or deadline < execution.wake_at):
        execution.wake_at = deadline
        db.execute("UPDATE executions SET wake_at = ? WHERE number = ?", (deadline, execution.number))
    return execution


def _lease(now: float, seconds: float) -> tuple[float, float, float]:
    """The values for `_LEASE`."""
    return now + seconds, time.monotonic(), seconds


def insert(db: Transaction, database: Database, execution: ExecutionRecord, tags: Sequence[str]) -> int | None:
    """The number of the new row. None if its id is taken."""
    statement = f"{_INSERT} VALUES ({database.next_number}, {_MARKS}) ON CONFLICT (exec_id) DO NOTHING RETURNING number"
    for (number,) in db.execute(statement, _values_of(execution)).fetchall():
        for tag in set(tags):
            db.send("INSERT INTO tags VALUES (?, ?)", (tag, number))
        return int(number)
    return None


def admit(db: Transaction, lease: Lease) -> None:
    """Raise unless the lease's owner may begin something new."""
    if _fence(db, lease) == ExecutionStatus.CANCELLED:
        raise WasCancelled


def _inherit_from_source(db: Transaction, execution: ExecutionRecord) -> None:
    """Give a new replay its source's messages. Once the replay's row exists, its source cannot be deleted."""
    if (source_id := execution.source_id) is None or ExecutionStatus(execution.status).is_finished:
        return
    if (source := executions.by_id(db, source_id)) is None:
        raise KitaruStateError(
            f"Execution {source_id} has just been deleted, so it cannot be replayed. Nothing was run."
        )
    execution.message_count = messages.pass_on(db, source, execution)


def _fence(db: Transaction, lease: Lease) -> str:
    """The execution's status, if the lease is still the current one."""
    executions.hold(db, lease.number)
    query = (
        "SELECT status, EXISTS (SELECT 1 FROM checkpoints WHERE id = ?) FROM executions "
        "WHERE number = ? AND exec_id = ? AND epoch = ? AND owner IS NOT NULL"
    )
    last = lease.last_checkpoint
    row = db.execute(
        query, (lease.number * POSITIONS + (last or 0), lease.number, lease.exec_id, lease.epoch)
    ).fetchone()
    if row is None:
        raise Superseded
    if last is not None and not row[1]:
        raise KitaruBackendError(
            f"The store was replaced by an earlier copy while execution {lease.exec_id} ran, and has lost calls that "
            "it made. Put the newer store back: in this one, those calls would run again."
        )
    return str(row[0])


def _write_batch(
    db: Transaction,
    lease: Lease,
    batch: Batch,
    starting: CheckpointRecord | None = None,
    texts: Sequence[Value | None] = (),
) -> set[str]:
    """Gives the blobs that the execution has come to hold. `texts` are other values that this transaction writes."""
    checkpoints = batch.checkpoints if starting is None else batch.checkpoints | {starting.position: starting}
    texts = [*texts, batch.metadata]
    if batch.entries:
        texts += ENTRIES.write(db, lease.number, *batch.entries.values())
    if checkpoints:
        texts += CHECKPOINTS.write(db, lease.number, *checkpoints.values())
    if batch.waits:
        texts += WAITS.write(db, lease.number, *batch.waits.values())
    if batch.messages:
        texts += MESSAGES.write(db, lease.number, *batch.messages.values())
    if batch.ends_crashes:
        db.send("UPDATE executions SET crashes = 0 WHERE number = ?", (lease.number,))
    if batch.metadata is not None:
        db.send("UPDATE executions SET metadata = ? WHERE number = ?", (batch.metadata, lease.number))
    return blobs.write(db, lease.number, batch.blobs, texts, lease.held)

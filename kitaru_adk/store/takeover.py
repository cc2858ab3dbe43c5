"""Handing an unfinished execution's work to a replay of it."""

from collections.abc import Iterable

from kitaru_adk.store import attempts, children, executions, messages, waits
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord, ExecutionStatus, Lease
from kitaru_adk.store.schema import CHECKPOINTS


def take_over(database: Database, replay: Lease, seen: ExecutionRecord, calls: Iterable[CheckpointRecord]) -> bool:
    """End the source for good, in the replay's favour. False if it has moved since it was `seen` with these `calls`.

    The source is left cancelled, under a new epoch: no worker takes it up, and an owner that was only paused can
    write nothing more.
    """

    def take(db: Transaction) -> bool:
        children.hold_parent(db, seen.parent_id)
        executions.hold(db, seen.number)  # the older of the two first, as everywhere
        attempts.admit(db, replay)
        found = executions.by_id(db, seen.exec_id)
        if found is None or found.number != seen.number:
            return False
        if found.taken_over_by is not None:
            return found.taken_over_by == replay.exec_id
        if (found.epoch, found.status, found.owner) != (seen.epoch, seen.status, seen.owner):
            return False
        if executions.has_live_owner(database, found):
            return False
        # An owner whose lease has run out can still write, until someone takes a new epoch.
        if found.owner is not None and _progress(CHECKPOINTS.read(db, found.number)) != _progress(calls):
            return False
        db.execute(
            "UPDATE executions SET status = ?, taken_over_by = ?, epoch = epoch + 1, owner = NULL, lease_until = NULL, "
            "wake_at = NULL, ended_at = ? WHERE number = ?",
            (ExecutionStatus.CANCELLED, replay.exec_id, database.now(), found.number),
        )
        waits.withdraw(db, found.number)
        children.note_end(db, found.number, database.now())
        if found.message_count:
            messages.pass_on(db, found, executions.select(db, "WHERE number = ?", replay.number)[0])
        return True

    return database.write(take)


def _progress(calls: Iterable[CheckpointRecord]) -> dict[str, tuple[str, int]]:
    return {call.slot: (call.status, call.attempts) for call in calls}

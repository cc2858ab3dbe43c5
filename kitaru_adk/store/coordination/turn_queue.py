"""The turns that have a session or wait for it, in order of arrival.

A row counts only while the attempt that wrote it lives. One that outlasts its attempt marks a turn that did not
finish, and stays until the next turn on that session has seen to it.
"""

from typing import Final, NamedTuple

from kitaru_adk.store import executions
from kitaru_adk.store.attempts import WasCancelled, admit
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.records import ExecutionStatus, Lease

_NO_ATTEMPT: Final = 0
_ONE_ROW: Final = "session = ? AND number = ? AND execution = ? AND epoch = ?"


class QueuedTurn(NamedTuple):
    """One row: the turn's number in its queue, and where its records are."""

    number: int
    execution: int
    epoch: int
    slot: str


class PlaceInQueue(NamedTuple):
    """Whether no live turn is ahead. If none is, `unfinished` holds the rows that are, oldest first."""

    is_first: bool
    unfinished: list[QueuedTurn]


class TurnQueue:
    """The queues of all sessions. A session is named by a hash."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def join(self, session: str, lease: Lease, slot: str) -> QueuedTurn:
        """Take the last place."""

        def join(db: Transaction) -> QueuedTurn:
            admit(db, lease)
            db.hold(f"turn queue {session}")
            (last,) = db.execute("SELECT MAX(number) FROM turn_queue WHERE session = ?", (session,)).fetchone()
            turn = QueuedTurn((last or 0) + 1, lease.number, lease.epoch, slot)
            db.send(
                "INSERT INTO turn_queue (session, number, execution, epoch, slot) VALUES (?, ?, ?, ?, ?)",
                (session, *turn),
            )
            return turn

        return self._database.write(join, routine=True)

    def place(self, session: str, lease: Lease, turn: QueuedTurn) -> PlaceInQueue | None:
        """Where a turn stands, found by reading alone. None if it was taken for dead, and has no place any more."""
        query = (
            "SELECT number, execution, epoch, slot FROM turn_queue WHERE session = ? AND number <= ? "
            "ORDER BY number DESC"
        )

        def place(db: Transaction) -> PlaceInQueue | None:
            rows = [QueuedTurn(*row) for row in db.execute(query, (session, turn.number)).fetchall()]
            if turn not in rows[:1]:
                return None
            if not any(self._is_live(db, ahead) for ahead in rows[1:]):
                return PlaceInQueue(True, rows[:0:-1])
            if executions.select(db, "WHERE number = ? AND status = ?", lease.number, ExecutionStatus.CANCELLED):
                raise WasCancelled
            return PlaceInQueue(False, [])

        return self._database.read(place)

    def leave_unfinished(self, session: str, turn: QueuedTurn) -> None:
        """Give the session up, and keep the row as a mark."""
        query = f"UPDATE turn_queue SET epoch = {_NO_ATTEMPT} WHERE {_ONE_ROW}"
        self._database.write(lambda db: db.execute(query, (session, *turn[:3])), routine=True)

    def remove(self, session: str, turn: QueuedTurn) -> None:
        """Give the session up, or drop a mark."""
        query = f"DELETE FROM turn_queue WHERE {_ONE_ROW}"
        self._database.write(lambda db: db.execute(query, (session, *turn[:3])), routine=True)

    def _is_live(self, db: Transaction, turn: QueuedTurn) -> bool:
        owners = executions.select(db, "WHERE number = ? AND epoch = ?", turn.execution, turn.epoch)
        return bool(owners) and executions.has_live_owner(self._database, owners[0])

"""Executions that other executions started: finding them, and waking a parent when those that it waits for end.

A parked parent has a row in `awaited` for each unfinished child that it waits for. A child's end deletes its row,
and wakes the parent if that was the last. Both writes hold the parent, so no end is missed.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Final, TypeVar

from kitaru_adk.store import executions
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord, Influence
from kitaru_adk.store.schema import CHECKPOINTS, POSITIONS

T = TypeVar("T")

_AT_ONCE: Final = 500
_FAMILY: Final = (
    "WITH RECURSIVE family(number, exec_id) AS (SELECT number, exec_id FROM executions WHERE parent_id = ? {only} "
    "UNION ALL SELECT c.number, c.exec_id FROM executions c JOIN family ON parent_id = family.exec_id {only})"
)
_ITS_CHECKPOINTS: Final = f"id BETWEEN number * {POSITIONS} AND number * {POSITIONS} + {POSITIONS - 1}"


def by_ids(database: Database, exec_ids: Sequence[str]) -> dict[str, ExecutionRecord]:
    """Those of these executions that exist."""

    def read(db: Transaction) -> dict[str, ExecutionRecord]:
        pages = (executions.select(db, f"WHERE exec_id IN ({marks(some)})", *some) for some in _pages(exec_ids))
        return {execution.exec_id: execution for page in pages for execution in page}

    return database.read(read)


def descendants(db: Transaction, exec_id: str, only: str = "TRUE") -> list[ExecutionRecord]:
    """Children, their children and so on, oldest first. The walk stops at one for which the SQL `only` is false."""
    family = _FAMILY.format(only=f"AND {only}")
    return executions.select(db, f"WHERE number IN ({family} SELECT number FROM family) ORDER BY number", exec_id)


def has_any(db: Transaction, exec_id: str) -> bool:
    """Whether an execution has a child."""
    return bool(db.execute("SELECT 1 FROM executions WHERE parent_id = ? LIMIT 1", (exec_id,)).fetchall())


def unfinished_inline(database: Database, exec_id: str) -> list[ExecutionRecord]:
    """The unfinished descendants that were started with `run`, and so are not left to the workers."""
    return database.read(lambda db: descendants(db, exec_id, "inline AND ended_at IS NULL"))


def count_by_status(database: Database, exec_id: str) -> dict[str, int]:
    """How many children an execution has of each status."""
    query = "SELECT status, count(*) FROM executions WHERE parent_id = ? GROUP BY status ORDER BY status"
    return dict(database.read(lambda db: db.execute(query, (exec_id,)).fetchall()))


def metered_calls(database: Database, exec_id: str) -> list[list[CheckpointRecord]]:
    """For each descendant that has used tokens, its checkpoints."""
    used = f"SELECT number FROM family WHERE EXISTS (SELECT 1 FROM checkpoints WHERE {_ITS_CHECKPOINTS} AND usage > '')"

    def read(db: Transaction) -> list[list[CheckpointRecord]]:
        numbers = db.execute(f"{_FAMILY.format(only='')} {used} ORDER BY number", (exec_id,)).fetchall()
        return [CHECKPOINTS.read(db, number) for (number,) in numbers]

    return database.read(read)


def has_chance(database: Database, numbers: Sequence[int]) -> bool:
    """Whether a model has answered anew in any of these replays."""

    def read(db: Transaction, some: Sequence[int]) -> bool:
        query = f"SELECT 1 FROM executions JOIN checkpoints ON {_ITS_CHECKPOINTS} WHERE number IN ({marks(some)})"
        return db.execute(f"{query} AND influence = ? LIMIT 1", (*some, Influence.CHANCE)).fetchone() is not None

    return database.read(lambda db: any(read(db, some) for some in _pages(numbers)))


def hold_parent(db: Transaction, parent_id: str | None) -> None:
    """Before holding a child that may end in this transaction."""
    if parent_id is not None:
        for (number,) in db.execute("SELECT number FROM executions WHERE exec_id = ?", (parent_id,)).fetchall():
            executions.hold(db, number)


def wait_for(db: Transaction, parent: int, awaited: Collection[int]) -> bool:
    """Note the children that a parent parks for. True if there are some, and all have ended already."""
    db.execute("DELETE FROM awaited WHERE execution = ?", (parent,))
    unfinished = 0
    for some in _pages(sorted(awaited)):
        query = (
            "INSERT INTO awaited (child, execution) SELECT number, ? FROM executions "
            f"WHERE number IN ({marks(some)}) AND ended_at IS NULL ON CONFLICT DO NOTHING RETURNING 1"
        )
        unfinished += len(db.execute(query, (parent, *some)).fetchall())
    return bool(awaited) and not unfinished


def note_end(db: Transaction, child: int, now: float) -> None:
    """Wake the parent if this child was the last that it waited for. See `hold_parent`."""
    for (parent,) in db.execute("DELETE FROM awaited WHERE child = ? RETURNING execution", (child,)).fetchall():
        db.execute(
            "UPDATE executions SET wake_at = ? WHERE number = ? AND status = 'waiting' "
            "AND NOT EXISTS (SELECT 1 FROM awaited WHERE execution = ?)",
            (now, parent, parent),
        )


def _pages(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))

"""Executions that are deleted and whose checkpoints, entries, waits and blobs have yet to go.

Those may be too many for one transaction. And a running attempt may have found a cached result among them, which it
has yet to read and copy: then they stay until the attempts that were running at the deletion are over.
"""

import functools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Final

from kitaru_adk.store import blobs, schema
from kitaru_adk.store.cleanup import walk
from kitaru_adk.store.cleanup.janitor import Janitor, owned
from kitaru_adk.store.cleanup.sweep import Sweep
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.schema import POSITIONS, id_range

ROWS_AT_ONCE: Final = 4000

_EXECUTION_IN: Final = {table.name: f"id / {POSITIONS}" for table in walk.OWNED_TABLES} | dict.fromkeys(
    ("tags", "turn_queue", "approvals"), "execution"
)
_HOLDER_IN: Final = {"blobs": "home", "shares": "execution"}


def add(db: Transaction, numbers: Collection[int], readers: dict[int, int]) -> None:
    """`readers` gives, by number, the epoch of each attempt that may be reading their rows."""
    rows = [(number, json.dumps(list(readers.items()))) for number in numbers]
    schema.insert(db, "INSERT INTO tombstones (execution, readers)", rows, "ON CONFLICT DO NOTHING")


def standing(db: Transaction) -> dict[int, list[list[int]]]:
    """By the deleted execution's number, the number and epoch of each of its readers."""
    rows = db.execute("SELECT execution, readers FROM tombstones").fetchall()
    return {number: json.loads(readers) for number, readers in rows}


def clear(janitor: Janitor, sweep: Sweep) -> int:
    """Delete their rows and free their blobs. Says of how many executions those must stay for now."""
    database = janitor.database
    stones = database.read(standing)
    running = database.read(lambda db: owned(db, database)) if any(stones.values()) else {}
    due = [number for number, readers in stones.items() if all(running.get(n) != epoch for n, epoch in readers)]
    due.sort(reverse=True)  # or a session's history would be handed from each deleted turn to the next
    for start in range(0, len(due), walk.PAGE):
        janitor.progress("Deleting their checkpoints", start, len(due))
        numbers = due[start : start + walk.PAGE]
        _delete_rows(janitor, numbers)
        sweep.empty(numbers)
        while not janitor.write(functools.partial(_forget, numbers)):
            pass
    return len(stones) - len(due)


def _delete_rows(janitor: Janitor, numbers: list[int]) -> None:
    def delete_some(db: Transaction) -> list[tuple[str, int, int]]:
        """The ranges that may still hold rows."""
        room = ROWS_AT_ONCE
        for index, (table, first, last) in enumerate(ranges):
            some = f"SELECT id FROM {table} WHERE id BETWEEN ? AND ? ORDER BY id LIMIT ?"
            query = f"DELETE FROM {table} WHERE id IN ({some}) RETURNING id"
            room -= len(db.execute(query, (first, last, room)).fetchall())
            if not room:
                return ranges[index:]
        return []

    ranges = [(table.name, *ids) for table in walk.OWNED_TABLES for ids in id_ranges(numbers)]
    while ranges:
        ranges = janitor.write(delete_some)


def _forget(numbers: list[int], db: Transaction) -> bool:
    """Drop some of their shares, and with the last their tombstones. Says whether it is done."""
    some = f"SELECT address, execution FROM shares WHERE execution IN ({marks(numbers)}) LIMIT ?"
    query = f"DELETE FROM shares WHERE (address, execution) IN ({some}) RETURNING 1"
    if is_done := len(db.execute(query, (*numbers, ROWS_AT_ONCE)).fetchall()) < ROWS_AT_ONCE:
        db.execute(f"DELETE FROM tombstones WHERE execution IN ({marks(numbers)})", numbers)
    return is_done


def id_ranges(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """One for each run of consecutive executions."""
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    return ((id_range(first)[0], id_range(last)[1]) for first, last in zip(firsts, lasts, strict=True))


def lost(database: Database) -> list[int]:
    """The numbers that have rows or blobs, and neither an execution nor a tombstone. It reads the whole store."""
    numbers = {number for _, number, _ in strays(database, _EXECUTION_IN | _HOLDER_IN)}
    return sorted(number for number in numbers if number > blobs.NO_EXECUTION)


def strays(database: Database, places: dict[str, str] = _EXECUTION_IN) -> Iterator[tuple[str, int, int]]:
    """Rows with neither an execution nor a tombstone: their table, the number that they name, and how many."""

    def find(table: str) -> dict[int, int]:
        execution = places[table]
        named = f"SELECT {execution} AS named, count(*) AS n FROM {table} WHERE {execution} IS NOT NULL GROUP BY 1"
        query = f"SELECT * FROM ({named}) g WHERE NOT EXISTS (SELECT 1 FROM executions WHERE number = g.named)"
        return dict(database.read(lambda db: db.execute(query).fetchall()))

    for table in places:
        if suspects := find(table).keys() - database.read(standing):  # unless their tombstone has just been cleared
            yield from ((table, number, rows) for number, rows in sorted(find(table).items()) if number in suspects)

"""Executions that are deleted and whose checkpoints, entries and waits have yet to go.

Those may be too many for one transaction. And a running attempt may have found a cached result among them, which it
has yet to read and copy: then they stay until the attempts that were running at the deletion are over.
"""

import json
import math
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Final, NamedTuple

from kitaru_adk.store import tickets
from kitaru_adk.store.cleanup import walk
from kitaru_adk.store.cleanup.janitor import Janitor, owned
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.schema import POSITIONS, id_range

ROWS_AT_ONCE: Final = 4000

_PREFIX: Final = "deleted "
_EXECUTION_IN: Final = {table.name: f"id / {POSITIONS}" for table in walk.OWNED_TABLES} | dict.fromkeys(
    ("tags", "locks", "approvals"), "execution"
)


class Tombstone(NamedTuple):
    name: str
    numbers: list[int]
    readers: list[list[int]]
    """The number and epoch of each attempt that may be reading them."""


def add(db: Transaction, numbers: Collection[int], readers: dict[int, int]) -> None:
    if numbers:
        text = json.dumps([sorted(numbers), list(readers.items())])
        tickets.put(db, _PREFIX + secrets.token_hex(8), tickets.Ticket(text, math.inf))  # never abandoned


def standing(db: Transaction) -> list[Tombstone]:
    rows = db.execute("SELECT name, ticket FROM tickets WHERE name LIKE ?", (f"{_PREFIX}%",)).fetchall()
    return [Tombstone(name, *json.loads(text)) for name, text in rows]


def clear(janitor: Janitor) -> int:
    """Delete their rows, and say of how many executions those must stay for now."""
    database = janitor.database
    stones, running = database.read(standing), database.read(lambda db: owned(db, database))
    due = [stone for stone in stones if all(running.get(number) != epoch for number, epoch in stone.readers)]
    done, total = 0, sum(len(stone.numbers) for stone in due)
    for stone in sorted(due, key=lambda stone: stone.numbers):
        _clear(janitor, stone)
        done += len(stone.numbers)
        janitor.progress("Deleting their checkpoints", done, total)
    return sum(len(stone.numbers) for stone in stones) - total


def _clear(janitor: Janitor, stone: Tombstone) -> None:
    def delete_some(db: Transaction) -> list[tuple[str, int, int]]:
        """The ranges that may still hold rows."""
        room = ROWS_AT_ONCE
        for index, (table, first, last) in enumerate(ranges):
            some = f"SELECT id FROM {table} WHERE id BETWEEN ? AND ? ORDER BY id LIMIT ?"
            query = f"DELETE FROM {table} WHERE id IN ({some}) RETURNING id"
            room -= len(db.execute(query, (first, last, room)).fetchall())
            if not room:
                return ranges[index:]
        db.execute("DELETE FROM tickets WHERE name = ?", (stone.name,))
        return []

    ranges = [(table.name, *ids) for table in walk.OWNED_TABLES for ids in id_ranges(stone.numbers)]
    while ranges:
        ranges = janitor.write(delete_some)


def id_ranges(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """One for each run of consecutive executions."""
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    return ((id_range(first)[0], id_range(last)[1]) for first, last in zip(firsts, lasts, strict=True))


def strays(database: Database) -> Iterator[tuple[str, int, int]]:
    """Rows with neither an execution nor a tombstone: their table, the number that they name, and how many."""

    def find(table: str) -> dict[int, int]:
        execution = _EXECUTION_IN[table]
        named = f"SELECT {execution} AS named, count(*) AS n FROM {table} WHERE {execution} IS NOT NULL GROUP BY 1"
        query = f"SELECT * FROM ({named}) g WHERE NOT EXISTS (SELECT 1 FROM executions WHERE number = g.named)"
        return dict(database.read(lambda db: db.execute(query).fetchall()))

    for table in _EXECUTION_IN:
        if found := find(table):
            buried = {number for stone in database.read(standing) for number in stone.numbers}
            if suspects := found.keys() - buried:  # unless their tombstone has just been cleared
                yield from ((table, number, rows) for number, rows in sorted(find(table).items()) if number in suspects)

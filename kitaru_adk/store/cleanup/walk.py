"""Going through a whole store a page at a time, so that it takes little memory and holds no lock."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, TypeAlias

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import blobs, reachable
from kitaru_adk.store.database import Database
from kitaru_adk.store.schema import APPROVALS, CHECKPOINTS, ENTRIES, EXECUTIONS, MESSAGES, WAITS, Table, all_text

Progress: TypeAlias = Callable[[str, int, int | None], None]
"""Is told the stage of the work, how much of it is done, and how much there is if that is known."""

OWNED_TABLES: Final = (CHECKPOINTS.table, ENTRIES.table, WAITS.table, MESSAGES.table)
TABLES_WITH_VALUES: Final = (EXECUTIONS, *OWNED_TABLES, APPROVALS)
PAGE: Final = 500


def silently(stage: str, done: int, total: int | None) -> None:
    """The `Progress` that nobody watches."""


def count(database: Database, *tables: str) -> int:
    def rows(table: str) -> int:
        return int(database.read(lambda db: db.execute(f"SELECT count(*) FROM {table}").fetchall())[0][0])

    return sum(map(rows, tables))


def pages(database: Database, table: str, key: str, columns: str) -> Iterator[list[Any]]:
    """Rows of the key and these columns, in the key's order."""

    def page(last: Any) -> list[Any]:
        where, values = ("", ()) if last is None else (f"WHERE {key} > ?", (last,))
        query = f"SELECT {key}, {columns} FROM {table} {where} ORDER BY {key} LIMIT {PAGE}"
        return database.read(lambda db: db.execute(query, values).fetchall())

    after = None
    while rows := page(after):
        yield rows
        if len(rows) < PAGE:  # or it could chase a busy store's new rows for ever
            return
        after = rows[-1][0]


def texts(database: Database, table: Table) -> Iterator[list[tuple[Any, str]]]:
    """Pages of each row's key and all its text."""
    return pages(database, table.name, table.primary_key[0], all_text(table))


def named_in(data: bytes) -> list[bytes]:
    return [bytes.fromhex(address) for address in reachable.addresses_in(data)]


@contextlib.contextmanager
def scratch() -> Iterator[sqlite3.Connection]:
    """A private database that spills to an unnamed temporary file, for what would not fit in memory."""
    try:
        with contextlib.closing(sqlite3.connect("")) as db:
            db.execute("PRAGMA journal_mode = OFF")
            db.execute("PRAGMA cache_size = -32000")
            yield db
    except sqlite3.Error as error:
        raise KitaruBackendError(
            f"A temporary file cannot be written ({error}). Free some space or set $TMPDIR, then try again."
        ) from error


class Addresses:
    """A set of any size."""

    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        self._db, self._name = db, name
        db.execute(f"CREATE TABLE {name} (address BLOB PRIMARY KEY) WITHOUT ROWID")

    def add(self, addresses: Iterable[bytes]) -> list[bytes]:
        """Those that were new."""
        query = f"INSERT OR IGNORE INTO {self._name} VALUES (?)"
        return [address for address in set(addresses) if self._db.execute(query, (address,)).rowcount]

    def __contains__(self, address: bytes) -> bool:
        return bool(self._db.execute(f"SELECT 1 FROM {self._name} WHERE address = ?", (address,)).fetchall())


def follow(database: Database, named: Sequence[bytes], seen: Addresses) -> Iterator[tuple[bytes, bytes | None]]:
    """These blobs and all that they name, but for those already `seen`, which it adds to. A missing one has no data."""
    waiting = seen.add(named)
    while waiting:
        some, waiting = waiting, []
        for address, data in blobs.read_many(database, some):
            waiting += seen.add(named_in(data or b""))
            yield address, data

"""Bringing a store, be it empty or of an older format, up to what `schema` describes.

Tables, columns and indexes follow from the descriptions. Only what becomes of existing rows is written out, in
`DATA_STEPS`. All of it happens in the one transaction that records the new version.
"""

import collections
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, Final, Protocol

from kitaru_adk.store import blobs, keys, reachable, schema, search
from kitaru_adk.store.database import Transaction, marks
from kitaru_adk.store.schema import APPROVALS, CHECKPOINTS, ENTRIES, EXECUTIONS, NO_HOME, POSITIONS, WAITS, Table

_ROWS_AT_ONCE: Final = 500
_BLOBS_AT_ONCE: Final = 32


class Catalog(Protocol):
    """A dialect's way to see and change which tables, columns and indexes there are."""

    def columns(self, table: Table) -> Collection[str]:
        """The names of the columns that the table has now: none if it does not exist."""

    def indexes(self) -> Collection[str]:
        """The names of the store's indexes."""

    def create_table(self, table: Table) -> None:
        """Create the table as it is described."""

    def add_column(self, table: Table, name: str) -> None:
        """Add one of the table's described columns. Existing rows get its default, or NULL."""


def migrate(db: Transaction, catalog: Catalog, version: int) -> None:
    """Bring up a store of this format, which is 0 if it is empty. The caller records the new one, and commits."""
    for table in schema.TABLES:
        if present := catalog.columns(table):
            for name in table.columns:
                if name not in present:
                    catalog.add_column(table, name)
        else:
            catalog.create_table(table)
    indexes = catalog.indexes()
    for statement in schema.INDEXES:
        if statement.partition(" INDEX ")[2].split()[0] not in indexes:
            db.execute(statement)
    for reached, steps in DATA_STEPS.items():
        if 0 < version < reached:
            for step in steps:
                step(db)


def _split_tickets(db: Transaction) -> None:
    """Format 1 also kept tombstones, a counter, the store's id and duties in `tickets`."""
    for name, text, opened_at in db.execute("SELECT name, ticket, opened_at FROM tickets").fetchall():
        if name.startswith("deleted "):
            numbers, readers = json.loads(text)
            rows = [(number, json.dumps(readers)) for number in numbers]
            schema.insert(db, "INSERT INTO tombstones (execution, readers)", rows, "ON CONFLICT DO NOTHING")
        elif name == "highest execution":
            db.execute("INSERT INTO highest_deleted VALUES (?)", (int(text),))
        elif name == "temporal store id":
            db.execute("INSERT INTO store_id VALUES (?)", (text,))
        elif name == "cleanup" or name.endswith(" sender"):
            query = "INSERT INTO duties (name, holder, owner, signed_at) VALUES (?, ?, ?, ?)"
            db.execute(query, (name, text, int(text.split()[0]), opened_at))
        else:
            continue
        db.execute("DELETE FROM tickets WHERE name = ?", (name,))


def _drop_locks(db: Transaction) -> None:
    """Format 1 had a lock on each session where there is now a queue. No lock outlives its attempt."""
    db.execute("DROP TABLE locks")


def _find_homes(db: Transaction) -> None:
    """Format 1 did not say who holds a blob. It had pins, under keys that sort after every hash."""
    db.execute("DELETE FROM blobs WHERE address > ?", (b"\xff" * 32,))
    of_run = "(SELECT number FROM executions WHERE exec_id = run_id)"
    holders = [
        (EXECUTIONS, "number"),
        *((owned.table, f"id / {POSITIONS}") for owned in (CHECKPOINTS, ENTRIES, WAITS)),
        (APPROVALS, f"coalesce(execution, {of_run}, {blobs.NO_EXECUTION})"),
    ]
    for table, holder in holders:
        for page in _rows_with(db, table, '["$ref"', '["$link"', column=holder):
            named = collections.defaultdict[int, set[str]](set)
            for _, number, text in page:
                named[number] |= reachable.addresses_in(text.encode())
            for number, addresses in named.items():
                _adopt(db, number, addresses)


def _adopt(db: Transaction, holder: int, named: set[str]) -> None:
    """Become the home of those that have none, and then of those that they name. Share the rest."""
    waiting = list(named)
    foreign = set(named)
    while waiting:
        some = [bytes.fromhex(address) for address in waiting[-_BLOBS_AT_ONCE:]]
        del waiting[-_BLOBS_AT_ONCE:]
        # The "+ 0" keeps the search off the index of homes, in which all blobs still have the same one.
        query = f"UPDATE blobs SET home = ? WHERE address IN ({marks(some)}) AND home + 0 = ? RETURNING address, data"
        for address, data in db.execute(query, (holder, *some, NO_HOME)).fetchall():
            foreign.remove(address.hex())
            children = reachable.addresses_in(data if isinstance(data, bytes) else b"") - named
            named |= children
            foreign |= children
            waiting += children
    blobs.share(db, [(bytes.fromhex(address), holder) for address in foreign])


def _note_use_of_a_key(db: Transaction) -> None:
    """Format 1 did not say whether its key had sealed or signed anything."""
    sealed = '["$sealed"'
    tables = (EXECUTIONS, CHECKPOINTS.table, ENTRIES.table, WAITS.table, APPROVALS)
    if (
        any(db.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchone() for name in ("evidence", "outbox", "tickets"))
        or any(page for table in tables for page in _rows_with(db, table, sealed))
        or any(sealed.encode() in data for data in _all_blobs(db))
    ):
        keys.record(db, keys.UNKNOWN)


def _all_blobs(db: Transaction) -> Iterator[bytes]:
    last = b""
    query = "SELECT address, data FROM blobs WHERE address > ? ORDER BY address LIMIT ?"
    while page := db.execute(query, (last, _BLOBS_AT_ONCE)).fetchall():
        yield from (data for _, data in page if isinstance(data, bytes))
        last = page[-1][0]


def _rows_with(db: Transaction, table: Table, *words: str, column: str = "0") -> Iterator[list[Any]]:
    """Pages of the key, a column and all the text of each row that holds one of these words."""
    key = table.primary_key[0]
    text = schema.all_text(table)
    where = " OR ".join(f"{text} LIKE ?" for _ in words)
    query = f"SELECT {key}, {column}, {text} FROM {table.name} WHERE {key} > ? AND ({where}) ORDER BY {key} LIMIT ?"
    last = table.columns[key]()
    while page := db.execute(query, (last, *(f"%{word}%" for word in words), _ROWS_AT_ONCE)).fetchall():
        yield page
        last = page[-1][0]


DATA_STEPS: Final[dict[int, list[Callable[[Transaction], None]]]] = {
    2: [search.name_sessions, _split_tickets, _drop_locks, _find_homes, _note_use_of_a_key],
}
"""By the format that they lead to. They run in order, once every described table, column and index exists."""

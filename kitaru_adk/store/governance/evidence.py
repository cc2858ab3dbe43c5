"""The rows of each run's signed records, and of its vault."""

import secrets
from collections.abc import Iterator
from typing import Final, NamedTuple

from kitaru_adk.store.database import Database, Transaction, marks

# SQLite leaves stale copies of a row behind as it balances its pages, but never moves what overflows a page.
# A seed of this size has its tail in one place, so wiping that place destroys the key.
_SEED_BYTES: Final = 4096
_PAGE_ROWS: Final = 500


class Head(NamedTuple):
    seq: int
    is_closed: bool
    line: bytes


def hold(db: Transaction, run_id: str) -> None:
    """A run's name covers its records, its vault and its approvals."""
    db.hold(f"run {run_id}")


def head(db: Transaction, run_id: str) -> Head | None:
    hold(db, run_id)
    query = "SELECT seq, is_closed, line FROM evidence WHERE run_id = ? ORDER BY seq DESC LIMIT 1"
    row = db.execute(query, (run_id,)).fetchone()
    return Head(row[0], bool(row[1]), row[2]) if row else None


def add(db: Transaction, run_id: str, kind: str, new: Head, once: bytes | None) -> bool:
    """False if a record with this `once` is already there."""
    rows = db.execute(
        "INSERT INTO evidence (run_id, seq, kind, once, is_closed, line) VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (once) WHERE once IS NOT NULL DO NOTHING RETURNING number",
        (run_id, new.seq, kind, once, int(new.is_closed), new.line),
    ).fetchall()
    return bool(rows)


def lines(database: Database, run_id: str, last: int) -> Iterator[bytes]:
    """The run's records up to that one, read a page at a time."""
    query = "SELECT line FROM evidence WHERE run_id = ? AND seq BETWEEN ? AND ? ORDER BY seq"

    def page(first: int) -> list[tuple[bytes]]:
        bounds = (run_id, first, min(first + _PAGE_ROWS - 1, last))
        return database.read(lambda db: db.execute(query, bounds).fetchall())

    return (line for first in range(1, last + 1, _PAGE_ROWS) for (line,) in page(first))


def latest_run(db: Transaction, *, ignoring: tuple[str, ...]) -> str | None:
    """The run with the newest record that is of none of these kinds."""
    query = f"SELECT run_id FROM evidence WHERE kind NOT IN ({marks(ignoring)}) ORDER BY number DESC"
    row = db.execute(f"{query} LIMIT 1", ignoring).fetchone()
    return str(row[0]) if row else None


def seed(db: Transaction, run_id: str) -> bytes | None:
    row = db.execute("SELECT seed FROM vault_seeds WHERE run_id = ?", (run_id,)).fetchone()
    return bytes(row[0]) if row else None


def new_seed(db: Transaction, run_id: str) -> bytes:
    made = secrets.token_bytes(_SEED_BYTES)
    db.execute("INSERT INTO vault_seeds (run_id, seed) VALUES (?, ?)", (run_id, made))
    return made


def keep(db: Transaction, run_id: str, seq: int, data: bytes) -> None:
    db.execute("INSERT INTO vault_contents (run_id, seq, sealed) VALUES (?, ?, ?)", (run_id, seq, data))


def kept(db: Transaction, run_id: str, seq: int) -> tuple[bytes, bytes] | None:
    """The run's seed and one record's sealed contents."""
    query = "SELECT seed, sealed FROM vault_seeds JOIN vault_contents USING (run_id) WHERE run_id = ? AND seq = ?"
    row = db.execute(query, (run_id, seq)).fetchone()
    return (row[0], row[1]) if row else None


def erase_vault(db: Transaction, run_id: str) -> int:
    """Drop a run's key and contents, and say of how many records. After the commit, call `Database.purge`."""
    hold(db, run_id)
    db.execute("DELETE FROM vault_seeds WHERE run_id = ?", (run_id,))
    return len(db.execute("DELETE FROM vault_contents WHERE run_id = ? RETURNING seq", (run_id,)).fetchall())

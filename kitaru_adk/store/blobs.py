"""Content-addressed storage for the large parts of values."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Final

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import pins, schema
from kitaru_adk.store.database import Database, Transaction, marks

_READ_AT_ONCE: Final = 250
_SMALL_BYTES: Final = 2**16


def write(db: Transaction, blobs: dict[str, bytes], *, pinned_by: int | None = None) -> None:
    """Name them in a row in this transaction, unless they are `pinned_by` an execution that the writer owns."""
    rows = [(bytes.fromhex(address), blobs[address]) for address in sorted(blobs)]  # or two writers could deadlock
    if rows and pinned_by is not None:
        rows.append(pins.row(pinned_by, [address for address, _ in rows]))
    elif rows:
        pins.add_if_sweeping(db, [address for address, _ in rows])
    schema.insert(db, "INSERT INTO blobs", rows, "ON CONFLICT DO NOTHING")


def read(database: Database, address: str) -> bytes:
    query = "SELECT data FROM blobs WHERE address = ?"
    row = database.read(lambda db: db.execute(query, (bytes.fromhex(address),)).fetchone())
    if row is None:
        raise KitaruBackendError(
            f"Either the execution has been deleted since it was read, or the store {database.location} is corrupt: "
            f"the value {address[:12]} is missing. If `kitaru-adk store check` finds a fault, restore a backup."
        )
    if hashlib.sha256(row[0]).hexdigest() != address:
        raise KitaruBackendError(
            f"The store {database.location} is corrupt: the value {address[:12]} is damaged. "
            "Restore the store from a backup."
        )
    return bytes(row[0])


def read_many(database: Database, addresses: Sequence[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
    """Each with its data, unverified, or with None if it is missing. Large ones are held one at a time."""

    def select(what: str, some: Sequence[bytes]) -> dict[bytes, bytes | None]:
        query = f"SELECT address, {what} FROM blobs WHERE address IN ({marks(some)})"
        return dict(database.read(lambda db: db.execute(query, some).fetchall()))

    for start in range(0, len(addresses), _READ_AT_ONCE):
        some = addresses[start : start + _READ_AT_ONCE]
        small = select(f"CASE WHEN length(data) <= {_SMALL_BYTES} THEN data END", some)
        for address in some:
            is_large = address in small and small[address] is None
            data = (select("data", [address]) if is_large else small).get(address)
            yield address, data if data is None or isinstance(data, bytes) else b""  # SQLite lets any type in


def remove(db: Transaction, addresses: Sequence[bytes]) -> None:
    if addresses:
        db.execute(f"DELETE FROM blobs WHERE address IN ({marks(addresses)})", addresses)

"""Content-addressed storage for the large parts of values."""

import hashlib

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store.database import Database, Transaction


def write(db: Transaction, blobs: dict[str, bytes]) -> None:
    for address, data in sorted(blobs.items()):  # in one order, or two writers could deadlock
        db.execute("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", (bytes.fromhex(address), data))


def read(database: Database, address: str) -> bytes:
    query = "SELECT data FROM blobs WHERE address = ?"
    row = database.read(lambda db: db.execute(query, (bytes.fromhex(address),)).fetchone())
    if row is None or hashlib.sha256(row[0]).hexdigest() != address:
        raise KitaruBackendError(
            f"The store {database.location} is corrupt: the value {address[:12]} is "
            f"{'missing' if row is None else 'damaged'}. Restore the store from a backup."
        )
    return bytes(row[0])

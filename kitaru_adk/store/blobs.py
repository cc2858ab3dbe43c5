"""Content-addressed storage for the large parts of values."""

import hashlib

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import schema
from kitaru_adk.store.database import Database, Transaction


def write(db: Transaction, blobs: dict[str, bytes]) -> None:
    rows = [(bytes.fromhex(address), blobs[address]) for address in sorted(blobs)]  # or two writers could deadlock
    schema.insert(db, "INSERT INTO blobs", rows, "ON CONFLICT DO NOTHING")


def read(database: Database, address: str) -> bytes:
    query = "SELECT data FROM blobs WHERE address = ?"
    row = database.read(lambda db: db.execute(query, (bytes.fromhex(address),)).fetchone())
    if row is None or hashlib.sha256(row[0]).hexdigest() != address:
        raise KitaruBackendError(
            f"The store {database.location} is corrupt: the value {address[:12]} is "
            f"{'missing' if row is None else 'damaged'}. Restore the store from a backup."
        )
    return bytes(row[0])

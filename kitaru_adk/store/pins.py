"""Pins: what a sweep must spare although it has seen no row that names it.

An attempt writes a blob once and may name it in any later row, and a sweep reads the rows while others are written.
So each write of blobs leaves a pin that lists them. A pin is itself a row of `blobs`, under a key that sorts after
every hash: it rides in the statement that writes the blobs, and costs a call no round trip.
"""

import os
from collections.abc import Iterable
from typing import Final

from kitaru_adk.store.database import Transaction

LAST_ADDRESS: Final = b"\xff" * 32
CLEANUP_TICKET: Final = "cleanup"
"""While this ticket exists a sweep may be under way, and only its holder drops pins."""

_IN_CLEANUP: Final = f"EXISTS (SELECT 1 FROM tickets WHERE name = '{CLEANUP_TICKET}')"
_NOBODY: Final = 0


def row(number: int, addresses: Iterable[bytes]) -> tuple[bytes, bytes]:
    """A pin that lasts as long as this execution has an owner."""
    return _prefix(number) + os.urandom(8), b"".join(addresses)


def add_if_sweeping(db: Transaction, addresses: Iterable[bytes]) -> None:
    """For blobs that this very transaction names in a row, which any later sweep will see."""
    db.execute(f"INSERT INTO blobs SELECT ?, ? WHERE {_IN_CLEANUP}", row(_NOBODY, addresses))


def release(db: Transaction, number: int) -> None:
    query = f"DELETE FROM blobs WHERE address > ? AND address < ? AND NOT {_IN_CLEANUP}"
    db.execute(query, (_prefix(number), _prefix(number + 1)))


def keys(db: Transaction) -> list[bytes]:
    return [key for (key,) in db.execute("SELECT address FROM blobs WHERE address > ?", (LAST_ADDRESS,)).fetchall()]


def execution_of(key: bytes) -> int:
    return int.from_bytes(key[32:40])


def addresses_in(pin: bytes) -> list[bytes]:
    return [pin[start : start + 32] for start in range(0, len(pin), 32)]


def _prefix(number: int) -> bytes:
    return LAST_ADDRESS + number.to_bytes(8)

"""Content-addressed storage for the large parts of values, and which executions hold each.

A blob's `home` is the execution that first wrote it. Another execution that names it, in a row or in a blob of its own,
has a row in `shares`. Most blobs have none, so this costs a call next to nothing, and a deletion finds all that it may
free without reading any other execution. Whoever writes a row that names a blob must therefore call `write` with it.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Final

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import reachable, schema
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.records import Value

NO_EXECUTION: Final = 0
"""Holds the blobs of the approvals that were asked outside any flow."""

_READ_AT_ONCE: Final = 250
_SMALL_BYTES: Final = 2**16
_SHARE: Final = "INSERT INTO shares (address, execution) SELECT column1, column2 FROM ("
_IF_FOREIGN: Final = (
    ") AS needed WHERE (SELECT home FROM blobs WHERE address = column1) != column2 "
    "AND coalesce((SELECT home FROM blobs WHERE address = column3), column2) = column2 ON CONFLICT DO NOTHING"
)
"""For rows of an address, its holder, and the blob that names it, if any.

Of the blobs that have another home it shares only the outermost, such as the last link of a long history.
"""


def write(
    db: Transaction,
    holder: int,
    blobs: Mapping[str, bytes],
    texts: Iterable[Value | None] = (),
    held: Set[str] = frozenset(),
) -> set[str]:
    """Have an execution hold these blobs, and those that its rows' `texts` name, for as long as it exists.

    Gives the addresses that it has come to hold, which a later call may skip as already `held`.
    """
    named = reachable.addresses_in(" ".join(filter(None, texts)).encode())
    if not blobs and named <= held:
        return set()
    rows, needed, outermost = [], [], set(blobs)
    for name in sorted(blobs):  # or two writers could deadlock
        rows.append((address := bytes.fromhex(name), holder, blobs[name]))
        inner = reachable.addresses_in(blobs[name])
        outermost -= inner
        for each in inner - held:
            needed.append((bytes.fromhex(each), holder, address))
    for each in (named | outermost) - held:
        needed.append((bytes.fromhex(each), holder, b""))
    schema.insert(db, "INSERT INTO blobs (address, home, data)", rows, "ON CONFLICT DO NOTHING")
    schema.insert(db, _SHARE, needed, _IF_FOREIGN)
    return named.union(blobs)


def hold(db: Transaction, holder: int, address: str) -> bool:
    """Have an execution hold a stored blob, and so all that it names. False if the store does not have it."""
    if found := db.execute("SELECT 1 FROM blobs WHERE address = ?", (bytes.fromhex(address),)).fetchall():
        share(db, [(bytes.fromhex(address), holder)])
    return bool(found)


def share(db: Transaction, shares: Iterable[tuple[bytes, int]]) -> None:
    """Note that each address is needed by the execution of that number."""
    schema.insert(db, "INSERT INTO shares (address, execution)", sorted(shares), "ON CONFLICT DO NOTHING")


def at_home(db: Transaction, homes: Collection[int]) -> set[bytes]:
    """The addresses of these executions' own blobs."""
    rows = db.execute(f"SELECT address FROM blobs WHERE home IN ({marks(homes)})", list(homes)).fetchall()
    return {address for (address,) in rows}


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

"""Freeing blobs, beside running flows. It reads only the blobs that it is to free: see `blobs` for who holds which.

Each blob goes to another execution that shares it, if there is one, and is otherwise deleted. One that names others
goes before them. So however it is interrupted, no blob is left that names a missing one.
"""

import collections
import functools
import graphlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from kitaru_adk.store import blobs
from kitaru_adk.store.cleanup import walk
from kitaru_adk.store.cleanup.janitor import Janitor
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.schema import APPROVALS, EXECUTIONS, Table, all_text, id_range

BYTES_AT_ONCE: Final = 8 * 2**20


class Sweep:
    """Frees blobs for the janitor on duty, and counts them."""

    def __init__(self, janitor: Janitor) -> None:
        self._janitor = janitor
        self._database = janitor.database
        self.freed_values = 0
        self.freed_bytes = 0

    def empty(self, homes: Sequence[int]) -> None:
        """Free or hand over every blob of these executions, whose rows are gone."""
        self._release(homes, self._database.read(lambda db: blobs.at_home(db, homes)), lambda db: True)

    def trim_all(self) -> None:
        """Free what the remaining executions stored and no longer name, such as overwritten metadata. It reads all."""
        self._trim(blobs.NO_EXECUTION)
        done, total = 0, walk.count(self._database, EXECUTIONS.name)
        for page in walk.pages(self._database, EXECUTIONS.name, "number", "1"):
            for number, _ in page:
                self._trim(number)
                self._janitor.keep_duty()
            done += len(page)
            self._janitor.progress("Searching the whole store", done, total)

    def _trim(self, number: int) -> None:
        def is_unchanged(db: Transaction) -> bool:
            return _needed_by(db, self._database, number) == needed

        def correct_shares(db: Transaction) -> None:
            if is_unchanged(db):
                db.execute("DELETE FROM shares WHERE execution = ?", (number,))
                blobs.share(db, [(address, number) for address in foreign])

        if (needed := self._database.read(lambda db: _needed_by(db, self._database, number))) is None:
            return
        own = self._database.read(lambda db: blobs.at_home(db, [number]))
        foreign = needed - own
        if self._release([number], own - needed, is_unchanged):
            query = "SELECT address FROM shares WHERE execution = ?"
            shared = {address for (address,) in self._database.read(lambda db: db.execute(query, (number,)).fetchall())}
            if shared - needed:
                self._janitor.write(correct_shares)

    def _release(self, homes: Sequence[int], addresses: set[bytes], may_go_on: Callable[[Transaction], bool]) -> bool:
        """Take these blobs from their homes. False if a write found that it may not go on."""
        sizes, children = self._read(addresses)

        def release(batch: list[bytes], db: Transaction) -> list[bytes] | None:
            return _release_some(db, homes, batch, children) if may_go_on(db) else None

        parents_first = reversed(list(graphlib.TopologicalSorter(children).static_order()))
        done = 0
        for batch in _batches((address for address in parents_first if address in sizes), sizes):
            self._janitor.progress("Freeing unused values", done, len(sizes))
            if (freed := self._janitor.write(functools.partial(release, batch))) is None:
                return False
            self.freed_values += len(freed)
            self.freed_bytes += sum(sizes[address] for address in freed)
            done += len(batch)
        return True

    def _read(self, addresses: set[bytes]) -> tuple[dict[bytes, int], dict[bytes, list[bytes]]]:
        """Each blob's size, and those that it names. A damaged one could name itself, so it is not believed."""
        sizes, children = dict[bytes, int](), dict[bytes, list[bytes]]()
        for address, data in blobs.read_many(self._database, sorted(addresses)):
            if data is not None:
                if len(sizes) % walk.PAGE == 0:
                    self._janitor.progress("Finding the values in use", len(sizes), len(addresses))
                self._janitor.keep_duty()
                sizes[address] = len(data)
                children[address] = walk.named_in(data) if hashlib.sha256(data).digest() == address else []
        return sizes, children


def _batches(addresses: Iterable[bytes], sizes: dict[bytes, int]) -> Iterator[list[bytes]]:
    batch, size = list[bytes](), 0
    for address in addresses:
        batch.append(address)
        size += sizes[address]
        if len(batch) == walk.PAGE or size >= BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _release_some(
    db: Transaction, homes: Sequence[int], batch: list[bytes], children: dict[bytes, list[bytes]]
) -> list[bytes]:
    """Those that it deleted. The heir to any other is the newest execution that shares it, as the last to be pruned."""
    newest = (
        f"SELECT execution FROM shares WHERE address = blobs.address AND execution NOT IN ({marks(homes)}) "
        "ORDER BY execution DESC LIMIT 1"
    )
    rows = db.execute(f"SELECT address, ({newest}) FROM blobs WHERE address IN ({marks(batch)})", [*homes, *batch])
    sharers = collections.defaultdict(set, {address: {heir} for address, heir in rows.fetchall() if heir is not None})
    inherited = collections.defaultdict[int | None, list[bytes]](list)
    for address in batch:
        heir = max(sharers[address], default=None)
        inherited[heir].append(address)
        if heir is not None:
            sharers[address].remove(heir)
            for child in children[address]:
                sharers[child].add(heir)
    blobs.share(db, [(address, number) for address, numbers in sharers.items() for number in numbers])
    for heir, some in inherited.items():
        if heir is None:
            db.execute(f"DELETE FROM blobs WHERE address IN ({marks(some)})", some)
        else:
            db.execute(f"UPDATE blobs SET home = ? WHERE address IN ({marks(some)})", [heir, *some])
            db.execute(f"DELETE FROM shares WHERE execution = ? AND address IN ({marks(some)})", [heir, *some])
    return inherited[None]


def _needed_by(db: Transaction, database: Database, number: int) -> set[bytes] | None:
    """What its rows name, and in turn its own blobs. None while it has an owner, who may name any of them again."""

    def named(table: Table, where: str, *values: int | str) -> set[bytes]:
        rows = db.execute(f"SELECT {all_text(table)} FROM {table.name} WHERE {where}", values).fetchall()
        return {address for (text,) in rows for address in walk.named_in(text.encode())}

    if number == blobs.NO_EXECUTION:
        needed = named(APPROVALS, "execution IS NULL")
    elif row := db.execute("SELECT exec_id FROM executions WHERE number = ? AND owner IS NULL", (number,)).fetchone():
        needed = named(EXECUTIONS, "number = ?", number)
        needed |= named(APPROVALS, "execution = ? OR run_id = ?", number, row[0])
        for table in walk.OWNED_TABLES:
            needed |= named(table, "id BETWEEN ? AND ?", *id_range(number))
    else:
        return None
    own = blobs.at_home(db, [number])
    unread = needed & own
    while unread:
        found = {child for _, data in blobs.read_many(database, list(unread)) for child in walk.named_in(data or b"")}
        unread = (found & own) - needed
        needed |= found
    return needed

"""Freeing the blobs that nothing needs, beside running flows.

It marks what the rows name, holding no lock. A row that is written meanwhile can name only blobs that are pinned, or
that it copies from another row: its replay's source or a cached result. Such rows stay, since only the janitor
deletes any. So the marks and the pins cover all that is needed, and each deleting write first reads the new pins.
"""

import functools
import sqlite3
import time
from collections.abc import Iterator
from typing import Final, NamedTuple

from kitaru_adk.store import blobs, pins
from kitaru_adk.store.cleanup import walk
from kitaru_adk.store.cleanup.janitor import Janitor, owned
from kitaru_adk.store.database import Transaction

BYTES_AT_ONCE: Final = 8 * 2**20
_CATCH_UP_SECONDS: Final = 1.0


class Freed(NamedTuple):
    values: int
    size: int


def sweep(janitor: Janitor) -> Freed:
    with walk.scratch() as scratch:
        return _Sweep(janitor, scratch).run()


class _Sweep:
    def __init__(self, janitor: Janitor, scratch: sqlite3.Connection) -> None:
        self._janitor, self._database = janitor, janitor.database
        self._marked, self._pinned = walk.Addresses(scratch, "marked"), walk.Addresses(scratch, "pinned")
        self._noted: set[bytes] = set()
        """The pins of running attempts that have been read."""

    def run(self) -> Freed:
        self._drop_stale_pins()
        self._database.read(self._note_pins)  # so that the first write has few to read
        self._mark()
        freed = [self._free(batch) for batch in self._unmarked()]
        self._janitor.write(self._catch_up)
        return Freed(sum(each.values for each in freed), sum(each.size for each in freed))

    def _drop_stale_pins(self) -> None:
        """Those of attempts that ended before the marking begins, which will see all their rows."""
        for page in walk.pages(self._database, "blobs", "address", "1", after=pins.LAST_ADDRESS):
            self._janitor.write(functools.partial(self._drop_ended, keys=[key for key, _ in page]))

    def _mark(self) -> None:
        done, total = 0, walk.count(self._database, *(table.name for table in walk.TABLES_WITH_VALUES))
        for table in walk.TABLES_WITH_VALUES:
            for page in walk.texts(self._database, table):
                named = walk.named_in(" ".join(text for _, text in page).encode())
                for _ in walk.follow(self._database, named, self._marked):
                    self._keep_up()
                self._keep_up()
                done += len(page)
                self._janitor.progress("Finding the values in use", done, total)

    def _unmarked(self) -> Iterator[dict[bytes, int]]:
        """In batches, each with their sizes."""
        batch, size, done, total = dict[bytes, int](), 0, 0, walk.count(self._database, "blobs")
        for page in walk.blob_sizes(self._database):
            for address in page:
                if address not in self._marked:
                    batch[address], size = page[address], size + page[address]
                    if len(batch) == walk.PAGE or size >= BYTES_AT_ONCE:
                        yield batch
                        batch, size = {}, 0
            self._keep_up()
            done += len(page)
            self._janitor.progress("Freeing unused values", done, total)
        if batch:
            yield batch

    def _free(self, batch: dict[bytes, int]) -> Freed:
        def free(db: Transaction) -> Freed:
            self._catch_up(db)
            unused = [address for address in batch if address not in self._pinned]
            blobs.remove(db, unused)
            return Freed(len(unused), sum(batch[address] for address in unused))

        return self._janitor.write(free)

    def _keep_up(self) -> None:
        """Or the pins that pile up during a long read would make one long write."""
        if time.monotonic() - self._janitor.wrote_at > _CATCH_UP_SECONDS:
            self._janitor.write(self._catch_up)

    def _catch_up(self, db: Transaction) -> None:
        self._drop_ended(db, self._note_pins(db))

    def _note_pins(self, db: Transaction) -> list[bytes]:
        keys = pins.keys(db)
        for _, pin in blobs.read_many(self._database, [key for key in keys if key not in self._noted]):
            self._pinned.add(pins.addresses_in(pin or b""))
        self._noted = set(keys)
        return keys

    def _drop_ended(self, db: Transaction, keys: list[bytes]) -> None:
        running = owned(db, self._database) if keys else {}
        ended = [key for key in keys if pins.execution_of(key) not in running]
        for start in range(0, len(ended), walk.PAGE):
            blobs.remove(db, ended[start : start + walk.PAGE])

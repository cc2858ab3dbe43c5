"""A backtest's own store. It holds copies of its sources' rows, and reads their blobs where they are."""

import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from kitaru_adk import values
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.settings import StoreLocation, store_location
from kitaru_adk.store import Store, messages, open_existing_store, transfer
from kitaru_adk.store.database import T, Transaction, this_thread
from kitaru_adk.store.keys import Keys
from kitaru_adk.store.records import ExecutionRecord
from kitaru_adk.store.sqlite.database import SqliteDatabase


class ScratchStore(Store):
    """No worker, inbox or timer knows of it. Nothing that is done through it writes to `source`."""

    def __init__(self, path: Path, source: Store | None) -> None:
        super().__init__(_UnsyncedDatabase(path))
        self.source = source
        self._own_keys = Keys(self.database)
        self.sealer = values.Sealer(self._key)

    def blob(self, address: str) -> bytes:
        try:
            return super().blob(address)
        except KitaruBackendError:
            if self.source is None:
                raise
        was_hurried, this_thread.must_not_wait = this_thread.must_not_wait, False
        try:  # a PostgreSQL source is always `Busy` to a thread in a hurry, and this store has no other thread for it
            return self.source.blob(address)
        finally:
            this_thread.must_not_wait = was_hurried

    def read_source(self, execution: ExecutionRecord) -> transfer.Contents:
        """An execution's rows, as no one's to go on with. Unlike `transfer.read`, it takes no lock for writing."""
        assert self.source is not None
        rows, number = self.source.executions, execution.number
        inert = dataclasses.replace(execution, owner=None, wake_at=None)
        sent = messages.of(self.source.database, number) if execution.message_count else []
        return transfer.Contents(inert, rows.checkpoints(number), rows.entries(number), rows.waits(number), {}, sent)

    def stands_for(self, other: Store) -> bool:
        return other is self or other is self.source

    def _key(self, to_seal: bool) -> bytes:
        """The source's, which its secrets need. It has none if it has never sealed one."""
        if self.source is not None:
            try:
                return self.source.database.stored_key(False)
            except KitaruBackendError:
                pass
        return self._own_keys.stored(to_seal)


def open_source(location: StoreLocation | None) -> Store:
    """The store that a backtest reads. SQLite opens none in a read-only folder, unless a writer has left its log."""
    path = Path(os.path.realpath(os.path.expanduser(store_location(location))))
    if os.path.isfile(path) and not os.path.exists(f"{path}-wal"):
        may_write = os.access(path.parent, os.W_OK, effective_ids=True) and os.access(path, os.W_OK, effective_ids=True)
        if not may_write:
            return Store(_FrozenDatabase(path))
    return open_existing_store(location)


class _FrozenDatabase(SqliteDatabase):
    """It is read without locks, so it must not change meanwhile."""

    _is_immutable = True

    def __init__(self, path: Path) -> None:
        self._modified = path.stat().st_mtime_ns
        super().__init__(path, create=False)

    def read(self, operation: Callable[[Transaction], T]) -> T:
        result = super().read(operation)
        if (found := self._found()) is None or found.st_mtime_ns != self._modified:
            raise self._error("it changed while it was being read without the right to lock it. Backtest a copy")
        return result


class _UnsyncedDatabase(SqliteDatabase):
    """Its commits outlast the process. None waits for the disk, since no effect depends on one."""

    def flush(self) -> None:
        self.flushed = self.commits
        super().flush()  # which still folds the log in when that is due

    def start_flush(self) -> None:
        self.flush()

    def flush_soon(self) -> Future[None]:
        self.flush()
        done = Future[None]()
        done.set_result(None)
        return done

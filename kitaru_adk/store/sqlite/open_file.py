"""A connection to a store's file, and protection from what else may happen to that file meanwhile."""

import contextlib
import fcntl
import functools
import os
import sqlite3
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

from kitaru_adk.store.sqlite import byte_locks
from kitaru_adk.store.sqlite.creation import Connection

# The offsets are those of https://sqlite.org/walformat.html and https://sqlite.org/fileformat2.html.
_SHARED_BYTES: Final = (2**30 + 2, 510)
_INDEX_IN_USE_BYTE: Final = (128, 1)
_HEADER_BYTES: Final = 100
_INDEX_HEADER_BYTES: Final = 136
_SALT: Final = slice(32, 40)
_BACKFILLED: Final = slice(96, 100)
_BACKFILL_ATTEMPTED: Final = slice(128, 132)


class _Look(NamedTuple):
    modified: int
    contents: tuple[int, bytes]
    """The file's size and header."""
    checkpoints: bytes | None
    """What changes with each checkpoint of the log. None while one is under way."""


class OpenFile:
    """Owns a connection, which is closed with it."""

    def __init__(self, path: str, *, immutable: bool = False) -> None:
        self._unlocks: list[Callable[[], object]] = []
        self._closes: list[Callable[[], object]] = []
        self._path = path
        self._descriptors: tuple[int, int] | None = None
        self._seen: _Look | None = None
        self.connection = sqlite3.connect(
            f"{Path(path).as_uri()}?immutable=1" if immutable else path,
            uri=immutable,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            factory=Connection,
        )
        self._closes.append(self.connection.close)

    def guard(self) -> None:
        """Double SQLite's locks with ones that outlast a backup. Call it once the store is in WAL mode.

        Without them, the next process to close the store would take itself for the last, and remove the log.
        """
        self.connection.execute("PRAGMA user_version")  # opens the log, and takes SQLite's own locks
        if byte_locks.ARE_SAFE_FROM_COPYING:
            with contextlib.suppress(OSError):  # a store that may only be read can lack the log's index
                index = self._locked(f"{self._path}-shm", *_INDEX_IN_USE_BYTE)
                self._descriptors = self._locked(self._path, *_SHARED_BYTES), index

    def was_overwritten(self, found: os.stat_result) -> bool:
        """Whether the file has changed, and not by a checkpoint, which is the only way in which SQLite writes to it."""
        seen = self._seen
        if self._descriptors is None or (seen is not None and seen.modified == found.st_mtime_ns):
            return False
        file, index = self._descriptors
        before = _checkpoints(index)
        found = os.fstat(file)
        contents = found.st_size, os.pread(file, _HEADER_BYTES, 0)
        now = _Look(found.st_mtime_ns, contents, before if before == _checkpoints(index) else None)
        if seen and now.checkpoints and seen.checkpoints == now.checkpoints and seen.contents != now.contents:
            return True
        self._seen = now
        return False

    def close(self) -> None:
        """The last connection tidies the log away, for which our own locks must go first, and SQLite's last."""
        steps = [*self._unlocks, *self._closes]
        self._unlocks.clear()
        self._closes.clear()
        for step in steps:
            step()

    __del__ = close  # it uses no global, since it may run as the interpreter exits

    def _locked(self, path: str, start: int, length: int) -> int:
        assert sys.platform == "linux"
        descriptor = os.open(path, os.O_RDONLY)
        self._closes.append(functools.partial(os.close, descriptor))
        byte_locks.set_lock(descriptor, fcntl.F_RDLCK, start, length)
        unlock = byte_locks.request(fcntl.F_UNLCK, start, length)
        self._unlocks.append(functools.partial(fcntl.fcntl, descriptor, fcntl.F_OFD_SETLK, unlock))
        return descriptor


def _checkpoints(index: int) -> bytes | None:
    header = os.pread(index, _INDEX_HEADER_BYTES, 0)
    return header[_SALT] + header[_BACKFILLED] if header[_BACKFILLED] == header[_BACKFILL_ATTEMPTED] else None

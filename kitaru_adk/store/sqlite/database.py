"""The SQLite dialect.

SQLite commits to its write-ahead log without syncing, and never waits or checkpoints by itself. This module does
those three things, so that an event loop can commit in microseconds and leave all that is slow to another thread.
"""

import contextlib
import errno
import os
import random
import secrets
import sqlite3
import stat
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Final

from kitaru_adk import probes
from kitaru_adk.disk import sync_file
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import schema
from kitaru_adk.store.database import (
    LOCK_TIMEOUT_SECONDS,
    Busy,
    T,
    Transaction,
    no_store,
    this_thread,
    unstorable_name,
)
from kitaru_adk.store.sqlite import creation
from kitaru_adk.store.sqlite.creation import Connection
from kitaru_adk.store.sqlite.flusher import Flusher
from kitaru_adk.store.sqlite.open_file import OpenFile
from kitaru_adk.store.sqlite.presence import Presence
from kitaru_adk.store.sqlite.write_ahead_log import WriteAheadLog

_OLDEST_SQLITE: Final = (3, 35)  # the first with RETURNING
_COMMITS_PER_CHECKPOINT: Final = 500
_REWRITTEN_UP_TO_BYTES: Final = 64 * 2**20
_ADVICE: Final = {
    sqlite3.SQLITE_FULL: "its disk is full. Free some space, then run the same command again",
    sqlite3.SQLITE_READONLY: "it is read-only. Give this user write access to the file and its folder",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Check that it is a file and that this user may write to its folder",
    sqlite3.SQLITE_NOTADB: "it is corrupt, or not a SQLite database. Check the path, or restore it from a backup",
    sqlite3.SQLITE_CORRUPT: "it is corrupt. Restore it from a backup",
    sqlite3.SQLITE_IOERR: "a read or write failed. Check that its disk is sound and not full, then try again",
}


class SqliteDatabase:
    up_since = 0.0
    _is_immutable = False
    threads: ThreadPoolExecutor | None = None
    # Left to itself, SQLite gives the number of the newest row out again once that is deleted.
    next_number = (
        "1 + max(coalesce((SELECT max(number) FROM executions), 0), "
        "coalesce((SELECT max(execution) FROM highest_deleted), 0))"
    )

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.location = str(path)
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise self._error(
                f"this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or newer. "
                "Use a newer build of Python, or a PostgreSQL store"
            )
        if not create and _is_absent(path):
            raise no_store(self.location)
        self.commits = self.flushed = self._checkpointed = 0
        self.riders: set[Callable[[Transaction], None]] = set()
        self._file: OpenFile | None = None
        self._is_prepared = False
        self._was_overwritten = False
        self._log = WriteAheadLog(self.location)
        self._start_in_process()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Exclusive, because closing a descriptor of a file that SQLite has open would drop SQLite's locks.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            found = path.stat()
        except OSError as error:
            raise self._error(
                f"it cannot be created ({error.strerror}). Choose a folder that you may write to"
            ) from None
        if not stat.S_ISREG(found.st_mode):
            what = "a directory" if stat.S_ISDIR(found.st_mode) else "not an ordinary file"
            raise self._error(f"it is {what}. Give the path of the store's file, such as .kitaru/store.db")
        if found.st_size == 0:
            with contextlib.suppress(PermissionError):  # someone else made it, and chose who may read it
                path.chmod(found.st_mode & 0o600)
        self._inode = found.st_ino
        if not create and self.read(lambda db: db.execute("SELECT 1 FROM sqlite_master").fetchall()) == []:
            raise no_store(self.location)
        self._patiently(self._prepare)
        _open_databases.add(self)

    def _prepare(self, connection: Connection) -> None:
        creation.prepare(connection, self.location)
        assert self._file is not None
        self._file.guard()
        self._is_prepared = True

    def _start_in_process(self) -> None:
        self._lock = threading.RLock()
        self._flusher = Flusher()
        self._presence = Presence(f"{self.location}-owners")

    @property
    def owner(self) -> int:
        try:
            return self._presence.announce()
        except OSError as error:
            raise self._error(f"{_ADVICE[sqlite3.SQLITE_READONLY]} ({error.strerror})") from None

    def is_dead(self, owner: int) -> bool:
        return self._presence.is_gone(owner)

    def is_here(self, owner: int) -> bool:
        return True

    def needs_reopening(self) -> bool:
        return self._log.failure is not None or self._was_overwritten or self._found() is None

    def _found(self) -> os.stat_result | None:
        """None unless the file at the store's path is still the one that was opened."""
        try:
            found = os.stat(self.location)
        except OSError:
            return None
        return found if found.st_ino == self._inode else None

    def _refuse_if_replaced(self) -> None:
        """SQLite would go on writing to a file that nobody can open again."""
        found = self._found()
        if found is not None and self._file is not None and self._file.was_overwritten(found):
            self._was_overwritten = True
        if found is None or self._was_overwritten:
            raise self._error(
                "it was deleted, moved or replaced while this process had it open, so nothing more can be recorded. "
                "Put it back with its -wal file to go on, and stop its flows before you replace it"
            )

    def now(self) -> float:
        return time.time()

    def read(self, operation: Callable[[Transaction], T]) -> T:
        return self._patiently(operation)

    def write(self, operation: Callable[[Transaction], T], *, routine: bool = False) -> T:
        result: T = self._patiently(self._commit, operation, routine)
        return result

    def write_alone(self, operation: Callable[[Transaction], T]) -> T:
        result = self.write(operation)
        self.flush()
        with contextlib.suppress(Busy):  # such writes are large, and 500 of them would make a log of gigabytes
            self._once(self._checkpoint, ())
        return result

    def _commit(self, connection: Connection, operation: Callable[[Transaction], T], routine: bool) -> T:
        self._refuse_if_replaced()
        connection.execute("BEGIN IMMEDIATE")
        schema.refuse_if_newer(connection.execute("PRAGMA user_version").fetchone()[0], self.location)
        result = operation(connection)
        riders = tuple(self.riders)
        for rider in riders:
            rider(connection)
        if not routine:
            probes.reach("before commit")
        connection.execute("COMMIT")
        self.commits += 1
        self.riders.difference_update(riders)
        if not routine:
            probes.reach("after commit")
        return result

    def _patiently(self, operation: Callable[..., T], *arguments: object) -> T:
        deadline = None
        while True:
            try:
                return self._once(operation, arguments)
            except Busy:
                if this_thread.must_not_wait:
                    raise
            deadline = deadline or time.monotonic() + LOCK_TIMEOUT_SECONDS
            if time.monotonic() > deadline:
                raise self.locked_error()
            time.sleep(_jitter.uniform(0.0005, 0.004))

    def _once(self, operation: Callable[..., T], arguments: tuple[object, ...]) -> T:
        if not self._lock.acquire(blocking=not this_thread.must_not_wait):
            raise Busy
        try:
            connection = self._file.connection if self._file else self._connect()
            is_nested = connection.in_transaction  # a write may load a value, which reads its blobs
            try:
                return operation(connection, *arguments)
            finally:
                if connection.in_transaction and not is_nested:
                    connection.rollback()
        except UnicodeEncodeError as error:
            raise unstorable_name(self.location, error) from None
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
                raise Busy from None
            raise self._error(_ADVICE.get(code, f"SQLite reports: {error}")) from error
        finally:
            self._lock.release()

    def _connect(self) -> Connection:
        self._refuse_if_replaced()
        file = OpenFile(self.location, immutable=self._is_immutable)
        connection = file.connection
        for pragma in (
            "synchronous = NORMAL",
            "fullfsync = ON",
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {2**24}",
        ):
            connection.execute(f"PRAGMA {pragma}")
        # Always, or the earlier versions of a row would outlast its deletion. Many builds have it on anyway.
        connection.execute("PRAGMA secure_delete = ON").fetchall()
        if self._is_prepared:
            file.guard()
        self._file = file
        self._log = WriteAheadLog(self.location, self._log.failure)  # with no connection open, it may have been removed
        return connection

    def flush(self) -> None:
        commits = self.commits
        if commits > self.flushed:
            try:
                self._log.flush()
            except OSError as error:
                raise self._error(f"{_ADVICE[sqlite3.SQLITE_IOERR]} ({error.strerror})") from error
            self.flushed = max(self.flushed, commits)
        if commits - self._checkpointed >= _COMMITS_PER_CHECKPOINT:
            self._checkpointed = commits
            with contextlib.suppress(Busy, KitaruBackendError):  # the log still holds everything
                self._once(self._checkpoint, ())

    def flush_soon(self) -> Future[None]:
        return self._flusher.request(self.flush)

    def start_flush(self) -> None:
        self._flusher.start(self.flush)

    def let_flush_end(self) -> None:
        self._flusher.let_end()

    def _checkpoint(self, connection: Connection) -> None:
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        # The next write restarts the log and syncs its header. Let that be this one, not one on an event loop.
        connection.execute(f"PRAGMA application_id = {creation.APPLICATION_ID}")

    def purge(self) -> None:
        def empty_the_log(db: Transaction) -> None:
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
                raise Busy

        self.flush()
        self.read(empty_the_log)

    def vacuum(self) -> None:
        def rewrite_if_small(db: Transaction) -> None:
            """Only this drops the stray copies that SQLite leaves as it balances pages. It holds the write lock."""
            sizes = "pragma_page_count, pragma_freelist_count, pragma_page_size"
            used = db.execute(f"SELECT (page_count - freelist_count) * page_size FROM {sizes}").fetchall()[0][0]
            if used <= _REWRITTEN_UP_TO_BYTES:
                db.execute("VACUUM")

        self.read(rewrite_if_small)
        self.purge()

    def integrity_problems(self) -> list[str] | None:
        found = self.read(lambda db: db.execute("PRAGMA integrity_check").fetchall())
        return [problem for (problem,) in found if problem != "ok"]

    def stored_key(self, create: bool) -> bytes:
        path = Path(f"{self.location}.key")
        try:
            if create and not path.exists():
                _create_key_file(path)
            if key := path.read_bytes().strip():
                return key
            raise OSError(errno.ENODATA, "it is empty")
        except OSError as error:
            raise self._error(
                f"its key file {path.name} cannot be used ({error.strerror}). "
                "Put it back, or supply the key with configure(encryption_key=...) or $KITARU_ADK_KEY"
            ) from None

    def locked_error(self) -> KitaruBackendError:
        return self._error(
            f"it has been locked for {LOCK_TIMEOUT_SECONDS:g} s. End the process that holds a transaction on it, "
            "then run the same command again"
        )

    def _error(self, cause: str) -> KitaruBackendError:
        return KitaruBackendError(f"The store {self.location} cannot be used: {cause}.")

    def _pause_for_fork(self) -> None:
        # A SQLite connection must not cross a fork. Each side opens a new one when it next needs it.
        self._lock.acquire()
        if self._file is not None:
            self._file.close()
            self._file = None

    def _leave_to_parent(self) -> None:
        self._presence.leave_to_parent()
        self._start_in_process()


def _is_absent(path: Path) -> bool:
    try:
        found = path.stat()
    except OSError as error:  # any other trouble is explained as the store is opened
        return isinstance(error, FileNotFoundError)
    return stat.S_ISREG(found.st_mode) and found.st_size == 0


def _create_key_file(path: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:  # mode 0600
        draft.write(secrets.token_hex(32).encode())
        draft.flush()
        sync_file(draft.fileno())
        with contextlib.suppress(FileExistsError):  # another process was first
            os.link(draft.name, path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        sync_file(folder)
    finally:
        os.close(folder)


_jitter = random.SystemRandom()  # not the global generator, which the user's program may have seeded
_open_databases: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.paused = list(_open_databases)
    for database in _forking.paused:
        database._pause_for_fork()


def _after_fork_in_parent() -> None:
    while _forking.paused:
        _forking.paused.pop()._lock.release()


def _after_fork_in_child() -> None:
    while _forking.paused:
        _forking.paused.pop()._leave_to_parent()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)

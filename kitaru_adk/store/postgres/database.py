"""The PostgreSQL dialect.

A commit is on disk when it returns, so there is nothing to sync. Every operation waits for the network, so an event
loop hands it to a thread. One that loses its connection is tried again, once it is known not to have been committed.
"""

import contextlib
import functools
import logging
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Final

import psycopg
import tenacity
from psycopg_pool import ConnectionPool, PoolTimeout

from kitaru_adk import probes
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import liveness, schema
from kitaru_adk.store.database import (
    LOCK_TIMEOUT_SECONDS,
    Busy,
    MissingKey,
    T,
    Transaction,
    no_store,
    this_thread,
    unstorable_name,
)
from kitaru_adk.store.postgres import connections, creation
from kitaru_adk.store.postgres.address import Address
from kitaru_adk.store.postgres.connections import STATE, Connection, Statements, Writing

OUTAGE_SECONDS: Final = 60.0
"""How long an operation waits for a server that has gone away."""
POOL_SIZE: Final = 8

_POOL_NAME: Final = "kitaru-adk-store"
_COMPLAINT_SECONDS: Final = 30.0
_CLOCK_SECONDS: Final = 5.0
_CONNECTION_WAIT_SECONDS: Final = 2.0
_FORGET_OLD_RECEIPTS: Final = "DELETE FROM receipts WHERE written_at < now() - interval '1 day'"
_TABLES: Final = "SELECT 1 FROM pg_tables WHERE schemaname = %s"
_GIVING_WAY_SECONDS: Final = 0.25
_ADVICE: Final = {
    "53100": "its disk is full. Free some space, then run the same command again",
    "25006": "it is read-only. Connect to the primary server",
    "42501": "this role may not use it. Grant the role CREATE on the database, or all rights on the schema",
    "XX001": "it is corrupt. Restore it from a backup",
}


class _OccasionalComplaints(logging.Filter):
    """The pool logs each try to connect, which is several lines a second in an outage."""

    _logged_at = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or not isinstance(record.args, tuple) or _POOL_NAME not in record.args:
            return True
        if is_due := time.monotonic() - self._logged_at > _COMPLAINT_SECONDS:
            self._logged_at = time.monotonic()
        return is_due


logging.getLogger("psycopg.pool").addFilter(_OccasionalComplaints())


class _Pool(ConnectionPool[Connection]):
    def __del__(self) -> None:
        """The library's own waits for the pool's threads, which no longer run once the interpreter is exiting."""

    def close_soon(self) -> None:
        """For a finalizer, which may be running on one of the very threads that `close` waits for."""
        if not self.closed:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=self.close, name="kitaru-adk-store-closing", daemon=True).start()


class PostgresDatabase:
    next_number = "DEFAULT"

    def __init__(self, address: Address, *, create: bool = True) -> None:
        self._address, self.location = address, address.shown
        self.commits = self.flushed = 0
        self.riders: set[Callable[[Transaction], None]] = set()
        self.up_since = self._clock_offset = self._clock_read_at = 0.0
        self._start_in_process()
        # Not from the pool, which would retry a wrong password until its timeout and keep the reason to itself.
        try:
            with Connection.connect(**address.parameters, autocommit=True) as connection:
                connections.configure(address.schema, connection)
                if not create and not connection.execute(_TABLES, (address.schema,)).fetchall():
                    raise no_store(self.location)
                creation.prepare(Statements(connection), address.schema, self.location)
                with contextlib.suppress(psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.InsufficientPrivilege):
                    if create:
                        connection.execute(_FORGET_OLD_RECEIPTS)
                self._note_state(*connection.execute(STATE).fetchall()[0])
        except psycopg.Error as error:
            raise self._error(error) from None
        _open_databases.add(self)

    def _start_in_process(self) -> None:
        self._counting, self._writing = threading.Lock(), threading.local()
        self.threads: ThreadPoolExecutor | None = ThreadPoolExecutor(POOL_SIZE, "kitaru-adk-store")
        self._pool = _Pool(
            name=_POOL_NAME,
            connection_class=Connection,
            kwargs={**self._address.parameters, "autocommit": True},
            configure=functools.partial(connections.configure, self._address.schema),
            min_size=0,
            max_size=POOL_SIZE,
            num_workers=1,
            open=False,
            reconnect_timeout=1.0,  # its own backoff would go on sleeping long after the server is back
        )
        self._closing = weakref.finalize(self, self._pool.close_soon)
        self._closing.atexit = False  # other exit handlers still use the store, such as the one that sends audits

    @property
    def owner(self) -> int:
        return liveness.own_token()

    def is_dead(self, owner: int) -> bool:
        return liveness.is_gone(owner)

    def is_here(self, owner: int) -> bool:
        return liveness.is_here(owner)

    def needs_reopening(self) -> bool:
        return False

    def now(self) -> float:
        """The server's clock, as of its last reading and the time that has passed here since."""
        if writing := getattr(self._writing, "db", None):
            writing.take_locks()
        return time.monotonic() + self._clock_offset

    def _note_state(self, version: int, now: float, started_at: float) -> None:
        schema.refuse_if_newer(version, self.location)
        self._clock_read_at = time.monotonic()
        self._clock_offset, self.up_since = now - self._clock_read_at, started_at

    def read(self, operation: Callable[[Transaction], T]) -> T:
        def read(connection: Connection) -> T:
            if time.monotonic() - self._clock_read_at > _CLOCK_SECONDS:  # an idle worker only reads
                self._note_state(*connection.execute(STATE).fetchall()[0])
            return operation(Statements(connection))

        if writing := getattr(self._writing, "db", None):  # a second connection could be the pool's last
            return operation(writing)
        return self._patiently(read)

    def write(self, operation: Callable[[Transaction], T], *, routine: bool = False) -> T:
        return self._write(operation, routine=routine, alone=False)

    def write_alone(self, operation: Callable[[Transaction], T]) -> T:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            try:
                return self._write(operation, routine=False, alone=True)
            except KitaruBackendError as error:
                if not isinstance(error.__context__, psycopg.errors.LockNotAvailable) or time.monotonic() > deadline:
                    raise
                time.sleep(_GIVING_WAY_SECONDS)

    def _write(self, operation: Callable[[Transaction], T], *, routine: bool, alone: bool) -> T:
        receipt, sent = secrets.randbits(62), list[tuple[int, T]]()

        def commit(connection: Connection) -> T:
            if sent and connections.was_committed(connection, sent[-1][0], receipt):
                return sent[-1][1]
            sent.clear()
            db = self._writing.db = Writing(connection, self._address.schema, receipt, self._note_state, alone=alone)
            try:
                result = operation(db)
                riders = tuple(self.riders)
                for rider in riders:
                    rider(db)
                db.take_locks()
            finally:
                self._writing.db = None
            if not routine:
                probes.reach("before commit")
            sent.append((connection.writer, result))
            db.commit()
            self.riders.difference_update(riders)
            return result

        result = self._patiently(commit)
        with self._counting:
            self.commits = self.flushed = self.commits + 1
        if not routine:
            probes.reach("after commit")
        return result

    def _patiently(self, operation: Callable[[Connection], T]) -> T:
        if this_thread.must_not_wait:
            raise Busy
        try:
            return self._retried(operation)
        except UnicodeEncodeError as error:
            raise unstorable_name(self.location, error) from None
        except psycopg.errors.ProgramLimitExceeded as error:
            raise self._too_long(error) from None
        except psycopg.errors.LockNotAvailable:
            raise self.locked_error() from None
        except psycopg.Error as error:
            raise self._error(error) from None

    def _retried(self, operation: Callable[[Connection], T]) -> T:
        try:
            return self._once(operation)  # setting tenacity up costs as much as a statement, so it waits for a failure
        except psycopg.Error as error:
            if not _is_passing(error):
                raise
        result: T = _RETRYING.copy()(self._once, operation)
        return result

    def _once(self, operation: Callable[[Connection], T]) -> T:
        if self._pool.closed:
            self._pool.open()
        try:
            with self._pool.connection(timeout=_CONNECTION_WAIT_SECONDS) as connection:  # it rolls back after an error
                return operation(connection)
        except psycopg.OperationalError as error:
            if _is_passing(error) and not isinstance(error, PoolTimeout | psycopg.errors.DeadlockDetected):
                self._clock_read_at = 0.0
                self._pool.check()  # after a restart its other connections are dead too
            raise

    def flush(self) -> None:
        pass

    def start_flush(self) -> None:
        pass

    def let_flush_end(self) -> None:
        pass

    def flush_soon(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def purge(self) -> None:
        self.read(lambda db: db.execute("VACUUM vault_seeds, vault_contents"))

    def vacuum(self) -> None:
        self.read(lambda db: db.execute(f"VACUUM {', '.join(table.name for table in schema.TABLES)}"))

    def integrity_problems(self) -> list[str] | None:
        return None

    def stored_key(self, create: bool) -> bytes:
        raise MissingKey(
            f"The store {self.location} needs a key to seal secrets and sign evidence, and PostgreSQL keeps none. "
            "Give every process the same one, with configure(encryption_key=...) or $KITARU_ADK_KEY."
        )

    def locked_error(self) -> KitaruBackendError:
        return KitaruBackendError(
            f"The store {self.location} cannot be used: it has been locked for {LOCK_TIMEOUT_SECONDS:g} s. "
            "End the session that holds a lock on it, then run the same command again."
        )

    def _too_long(self, error: psycopg.Error) -> KitaruBackendError:
        if error.diag.source_file not in ("nbtutils.c", "indextuple.c"):  # its text is in the server's language
            return self._error(error)
        what = "a tag" if error.diag.table_name == "tags" else "a tag, name or id"
        return KitaruBackendError(
            f"The store {self.location} cannot take {what} that is too long for PostgreSQL's index. "
            "Keep it under 2,600 bytes, and put long text into log(). Nothing was written."
        )

    def _error(self, error: psycopg.Error) -> KitaruBackendError:
        said = self._address.without_password(" ".join(str(error).split()))
        cause = _ADVICE.get(error.sqlstate or "", f"PostgreSQL reports: {said}")
        if isinstance(error, PoolTimeout):
            cause = (
                f"no connection could be had for {OUTAGE_SECONDS:g} s. Check that its server is up and admits this "
                "role, then run the same command again"
            )
        return KitaruBackendError(f"The store {self.location} cannot be used: {cause.rstrip('.')}.")

    def _leave_to_parent(self) -> None:
        """Closing an inherited connection would end it for the parent too."""
        self._closing.detach()
        _inherited.append(self._pool)
        self._start_in_process()


def _is_passing(error: BaseException) -> bool:
    """A lost connection, a server that is stopping, starting or full of connections, or a deadlock."""
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "40", "57P", "25P03", "53300"))


_RETRYING: Final = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_is_passing),
    wait=tenacity.wait_exponential(multiplier=0.02, max=1.0),
    stop=lambda state: (state.seconds_since_start or 0) > OUTAGE_SECONDS,
    reraise=True,
)
_open_databases: weakref.WeakSet[PostgresDatabase] = weakref.WeakSet()
_inherited: list[object] = []


def _after_fork_in_child() -> None:
    for database in _open_databases:
        database._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork_in_child)

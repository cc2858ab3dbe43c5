"""The PostgreSQL dialect.

A commit is on disk when it returns, so there is nothing to sync. Every operation waits for the network, so an event
loop hands it to a thread. One that loses its connection is tried again, once it is known not to have been committed.
"""

import functools
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final

import psycopg
import tenacity
from psycopg_pool import ConnectionPool, PoolTimeout

from kitaru_adk import probes
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import postgres_schema, processes, schema
from kitaru_adk.store.database import LOCK_TIMEOUT_SECONDS, Busy, Cursor, T, Transaction, this_thread
from kitaru_adk.store.postgres_address import Address

OUTAGE_SECONDS: Final = 60.0
"""How long an operation waits for a server that has gone away."""
POOL_SIZE: Final = 8

_SESSION: Final = {
    "lock_timeout": f"{LOCK_TIMEOUT_SECONDS:g}s",
    "idle_in_transaction_session_timeout": "5s",  # or a paused owner would keep its successor from the execution's lock
    "default_transaction_isolation": "read committed",  # each statement after a lock must see what its holder wrote
}
_CLOCK: Final = "date_part('epoch', clock_timestamp()), date_part('epoch', pg_postmaster_start_time())"
_FORGET_OLD_RECEIPTS: Final = "DELETE FROM receipts WHERE written_at < now() - interval '1 day'"
_ADVICE: Final = {
    "53100": "its disk is full. Free some space, then run the same command again",
    "25006": "it is read-only. Connect to the primary server",
    "42501": "this role may not use it. Grant the role CREATE on the database, or all rights on the schema",
    "XX001": "it is corrupt. Restore it from a backup",
}


class _Connection(psycopg.Connection[Any]):
    writer: int
    """Its row in the table `receipts`."""


class _Statements:
    def __init__(self, connection: _Connection, schema_name: str) -> None:
        self._connection, self._schema = connection, schema_name

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        return self._connection.execute(_translated(sql), parameters, binary=True)

    def hold(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (f"{self._schema} {name}",))


class PostgresDatabase:
    def __init__(self, address: Address) -> None:
        self._address, self.location = address, address.shown
        self.commits = self.synced = 0
        self.up_since = self._clock_offset = 0.0
        self._start_in_process()
        # Not from the pool, which would retry a wrong password until its timeout and keep the reason to itself.
        try:
            with _Connection.connect(**address.parameters, autocommit=True) as connection:
                _configure(address.schema, connection)
                postgres_schema.prepare(_Statements(connection, address.schema), address.schema, self.location)
                connection.execute(_FORGET_OLD_RECEIPTS)
                self._set_clock(*connection.execute(f"SELECT {_CLOCK}").fetchall()[0])
        except psycopg.Error as error:
            raise self._error(error) from None
        _open_databases.add(self)

    def _start_in_process(self) -> None:
        self._counting, self._writing = threading.Lock(), threading.local()
        self.threads: ThreadPoolExecutor | None = ThreadPoolExecutor(POOL_SIZE, "kitaru-adk-store")
        self._pool = ConnectionPool(
            connection_class=_Connection,
            kwargs={**self._address.parameters, "autocommit": True},
            configure=functools.partial(_configure, self._address.schema),
            min_size=0,
            max_size=POOL_SIZE,
            num_workers=1,
            open=False,
            reconnect_timeout=1.0,  # its own backoff would go on sleeping long after the server is back
        )
        self._closing = weakref.finalize(self, self._pool.close, 1.0)

    @property
    def owner(self) -> int:
        return processes.own_token()

    def is_dead(self, owner: int) -> bool:
        return processes.is_gone(owner)

    def needs_reopening(self) -> bool:
        return False

    def now(self) -> float:
        """The server's clock, as of the last write and the time that has passed here since."""
        return time.monotonic() + self._clock_offset

    def _set_clock(self, now: float, started_at: float) -> None:
        self._clock_offset, self.up_since = now - time.monotonic(), started_at

    def read(self, operation: Callable[[Transaction], T]) -> T:
        if writing := getattr(self._writing, "db", None):  # a second connection could be the pool's last
            return operation(writing)
        return self._patiently(lambda connection: operation(_Statements(connection, self._address.schema)))

    def write(self, operation: Callable[[Transaction], T], *, routine: bool = False, alone: bool = False) -> T:
        receipt, sent = secrets.randbits(62), list[tuple[int, T]]()

        def commit(connection: _Connection) -> T:
            db = _Statements(connection, self._address.schema)
            if sent and _was_committed(db, sent[-1][0], receipt):
                return sent[-1][1]
            sent.clear()
            connection.execute("BEGIN")
            self._enter(db, connection.writer, receipt, alone=alone)
            self._writing.db = db
            try:
                result = operation(db)
            finally:
                self._writing.db = None
            if not routine:
                probes.reach("before commit")
            sent.append((connection.writer, result))
            connection.execute("COMMIT")
            return result

        result = self._patiently(commit)
        with self._counting:
            self.commits = self.synced = self.commits + 1
        if not routine:
            probes.reach("after commit")
        return result

    def _enter(self, db: Transaction, writer: int, receipt: int, *, alone: bool) -> None:
        """In one round trip: wait for whoever must write alone, leave a receipt, and read the clock and the format."""
        version, *clock = db.execute(
            f"INSERT INTO receipts SELECT ?, ?, now() FROM pg_advisory_xact_lock{'' if alone else '_shared'}"
            "(hashtextextended(?, 0)) "
            "ON CONFLICT (writer) DO UPDATE SET receipt = excluded.receipt, written_at = now() "
            f"RETURNING (SELECT version FROM format), {_CLOCK}",
            (writer, receipt, self._address.schema),
        ).fetchone()
        schema.refuse_if_newer(version, self.location)
        self._set_clock(*clock)

    def _patiently(self, operation: Callable[[_Connection], T]) -> T:
        if this_thread.must_not_wait:
            raise Busy
        try:
            result: T = _RETRYING.copy()(self._once, operation)
            return result
        except psycopg.errors.LockNotAvailable:
            raise self.locked_error() from None
        except psycopg.Error as error:
            raise self._error(error) from None

    def _once(self, operation: Callable[[_Connection], T]) -> T:
        if self._pool.closed:
            self._pool.open()
        try:
            with self._pool.connection(timeout=2.0) as connection:  # it rolls back after an error
                return operation(connection)
        except psycopg.OperationalError as error:
            if _is_passing(error) and not isinstance(error, PoolTimeout | psycopg.errors.DeadlockDetected):
                self._pool.check()  # after a restart its other connections are dead too
            raise

    def sync(self) -> None:
        pass

    def start_sync(self) -> None:
        pass

    def sync_soon(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def stored_key(self, create: bool) -> bytes:
        raise KitaruBackendError(
            f"The store {self.location} needs a key to seal secrets and sign evidence, and PostgreSQL keeps none. "
            "Give every process the same one, with configure(encryption_key=...) or $KITARU_ADK_KEY."
        )

    def locked_error(self) -> KitaruBackendError:
        return KitaruBackendError(
            f"The store {self.location} cannot be used: it has been locked for {LOCK_TIMEOUT_SECONDS:g} s. "
            "End the session that holds a lock on it, then run the same command again."
        )

    def _error(self, error: psycopg.Error) -> KitaruBackendError:
        said = self._address.without_password(" ".join(str(error).split()))
        cause = _ADVICE.get(error.sqlstate or "", f"PostgreSQL reports: {said}")
        if isinstance(error, PoolTimeout):
            cause = f"its server has not answered for {OUTAGE_SECONDS:g} s. Start it, then run the same command again"
        return KitaruBackendError(f"The store {self.location} cannot be used: {cause.rstrip('.')}.")

    def _leave_to_parent(self) -> None:
        """Closing an inherited connection would end it for the parent too."""
        self._closing.detach()
        _inherited.append(self._pool)
        self._start_in_process()


def _configure(schema_name: str, connection: _Connection) -> None:
    connection.writer = secrets.randbits(62)
    settings = _SESSION | {"search_path": schema_name}
    calls = ", ".join("set_config(%s, %s, false)" for _ in settings)
    # The server may be set to acknowledge commits before they are on disk.
    durable = "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)"
    connection.execute(f"SELECT {calls}, {durable}", [word for setting in settings.items() for word in setting])


def _was_committed(db: Transaction, writer: int, receipt: int) -> bool:
    """Touching the lost connection's row waits for its transaction, which the server may still be committing."""
    query = (
        "INSERT INTO receipts VALUES (?, 0, now()) ON CONFLICT (writer) DO UPDATE SET written_at = now() "
        "RETURNING receipt"
    )
    return bool(db.execute(query, (writer,)).fetchone()[0] == receipt)


def _is_passing(error: BaseException) -> bool:
    """A lost connection, a server that is stopping, starting or full of connections, or a deadlock."""
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "40", "57P", "25P03", "53300"))


@functools.lru_cache(maxsize=512)
def _translated(sql: str) -> bytes:
    return sql.replace("%", "%%").replace("?", "%s").encode()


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

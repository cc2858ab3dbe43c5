"""One connection to PostgreSQL: its settings, and the store's statements as it runs them."""

import functools
import hashlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Final

from kitaru_adk.store.database import LOCK_TIMEOUT_SECONDS, Cursor
from kitaru_adk.store.postgres.pipeline import PipelinedConnection, Statement

IDLE_SECONDS: Final = 5.0
"""When the server ends a transaction whose process is silent, or a paused owner would lock its successor out."""
STATE: Final = (
    "SELECT version, date_part('epoch', clock_timestamp()), date_part('epoch', pg_postmaster_start_time()) FROM format"
)

_BRIEFLY: Final = "SET LOCAL lock_timeout = '500ms'"
"""Every new writer queues behind one who waits to write alone, who must therefore not wait long for a slow one."""
_RECEIPT: Final = (
    "INSERT INTO receipts SELECT ?, ?, now() FROM {lock}(?) "
    "ON CONFLICT (writer) DO UPDATE SET receipt = excluded.receipt, written_at = now()"
)
_BESIDE_OTHERS: Final = _RECEIPT.format(lock="pg_advisory_xact_lock_shared")
_ALONE: Final = _RECEIPT.format(lock="pg_advisory_xact_lock")


class Connection(PipelinedConnection):
    writer: int
    """Its row in the table `receipts`."""


def configure(schema_name: str, connection: Connection) -> None:
    connection.prepare_threshold = None  # it prepares statements itself, and psycopg would drop them with its own
    connection.writer = secrets.randbits(62)
    settings = {
        "search_path": schema_name,
        "lock_timeout": f"{LOCK_TIMEOUT_SECONDS:g}s",
        "idle_in_transaction_session_timeout": f"{IDLE_SECONDS:g}s",
        "default_transaction_isolation": "read committed",  # a statement after a lock must see what its holder wrote
    }
    calls = ", ".join("set_config(%s, %s, false)" for _ in settings)
    # The server may be set to acknowledge commits before they are on disk.
    durable = "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)"
    connection.execute(f"SELECT {calls}, {durable}", [word for setting in settings.items() for word in setting])


@functools.lru_cache(maxsize=1024)
def lock_key(*names: str) -> int:
    return int.from_bytes(hashlib.sha256(ascii(names).encode()).digest()[:8]) >> 1


class Statements:
    """Outside a transaction."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        return self._connection.run([(sql, parameters)])[0]

    send = execute

    def hold(self, name: str) -> None:
        """A read has no commit to hold it until."""


class Writing(Statements):
    """A transaction. It goes to the server only for an answer, so most are two round trips: to read, and to commit."""

    def __init__(
        self, connection: Connection, schema_name: str, receipt: int, note_state: Callable[..., None], *, alone: bool
    ) -> None:
        super().__init__(connection)
        self._schema, self._note_state = schema_name, note_state
        self._held: set[str] = set()
        values = (connection.writer, receipt, lock_key(schema_name))  # a migration takes that lock alone too
        self._unsent: list[Statement] = [("BEGIN", ())]
        self._unsent += [(_BRIEFLY, ()), (_ALONE, values)] if alone else [(_BESIDE_OTHERS, values)]
        self._has_new_locks = True

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        return self._run((sql, parameters))

    def send(self, sql: str, parameters: Sequence[Any] = (), /) -> Any:
        self._unsent.append((sql, parameters))

    def hold(self, name: str) -> None:
        if name not in self._held:
            self._held.add(name)
            self._unsent.append(("SELECT pg_advisory_xact_lock(?)", (lock_key(self._schema, name),)))
            self._has_new_locks = True

    def take_locks(self) -> None:
        """Wait for the names that it has asked to hold, and read the format and the clock."""
        if self._has_new_locks:
            self._run()

    def commit(self) -> None:
        """Call `take_locks` first: `was_committed` counts on the receipt being there before a commit is on its way."""
        self._run(("COMMIT", ()))

    def _run(self, *last: Statement) -> Cursor:
        """Each statement sees what was committed before it, so the state is read after the locks."""
        unsent, reads_state = self._unsent, self._has_new_locks
        self._unsent, self._has_new_locks = [], False
        if reads_state:
            unsent.append((STATE, ()))
        results = self._connection.run([*unsent, *last])
        if reads_state:
            self._note_state(*results[len(unsent) - 1].fetchone())
        return results[-1]


def was_committed(connection: Connection, writer: int, receipt: int) -> bool:
    """Touching the lost connection's row waits for its transaction, which the server may still be committing."""
    query = (
        "INSERT INTO receipts VALUES (%s, 0, now()) ON CONFLICT (writer) DO UPDATE SET written_at = now() "
        "RETURNING receipt"
    )
    return bool(connection.execute(query, (writer,)).fetchall()[0][0] == receipt)

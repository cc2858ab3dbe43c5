"""One connection to PostgreSQL: its settings, and the store's statements as it runs them."""

import functools
import hashlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Final

import psycopg

from kitaru_adk.store.database import LOCK_TIMEOUT_SECONDS, Cursor

IDLE_SECONDS: Final = 5.0
"""When the server ends a transaction whose process is silent, or a paused owner would lock its successor out."""
STATE: Final = (
    "SELECT version, date_part('epoch', clock_timestamp()), date_part('epoch', pg_postmaster_start_time()) FROM format"
)

_ESCAPED: Final = "\x01"
_BRIEFLY: Final = "SET LOCAL lock_timeout = '500ms'"
"""Every new writer queues behind one who waits to write alone, who must therefore not wait long for a slow one."""


class Connection(psycopg.Connection[Any]):
    writer: int
    """Its row in the table `receipts`."""


def configure(schema_name: str, connection: Connection) -> None:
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


def lock_key(*names: str) -> int:
    return int.from_bytes(hashlib.sha256(ascii(names).encode()).digest()[:8]) >> 1


class Statements:
    """Outside a transaction."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        sent = [_escaped(value) if isinstance(value, str) else value for value in parameters]
        return self._connection.cursor(binary=True, row_factory=lambda _: _row).execute(_translated(sql), sent)

    def hold(self, name: str) -> None:
        """A read has no commit to hold it until."""


class Writing(Statements):
    """A transaction. It begins when it must, so that its receipt and its first locks share one round trip."""

    def __init__(
        self, connection: Connection, schema_name: str, receipt: int, note_state: Callable[..., None], *, alone: bool
    ) -> None:
        super().__init__(connection)
        self._schema, self._note_state = schema_name, note_state
        self._held: set[str] = set()
        key = lock_key(schema_name)  # a migration takes it alone too
        self._unsent = [
            "BEGIN",
            f"{_BRIEFLY}; SELECT pg_advisory_xact_lock({key})"
            if alone
            else f"SELECT pg_advisory_xact_lock_shared({key})",
            f"INSERT INTO receipts VALUES ({connection.writer}, {receipt}, now()) "
            "ON CONFLICT (writer) DO UPDATE SET receipt = excluded.receipt, written_at = now()",
        ]

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        self.catch_up()
        return super().execute(sql, parameters)

    def hold(self, name: str) -> None:
        if name not in self._held:
            self._held.add(name)
            self._unsent.append(f"SELECT pg_advisory_xact_lock({lock_key(self._schema, name)})")

    def catch_up(self) -> None:
        """Take the locks, then read the format and the clock. Each statement sees what was committed before it."""
        if self._unsent:
            statements, self._unsent = [*self._unsent, STATE], []
            cursor = self._connection.execute("; ".join(statements).encode(), prepare=False)
            while cursor.nextset():
                pass
            self._note_state(*cursor.fetchall()[0])


def was_committed(connection: Connection, writer: int, receipt: int) -> bool:
    """Touching the lost connection's row waits for its transaction, which the server may still be committing."""
    query = (
        "INSERT INTO receipts VALUES (%s, 0, now()) ON CONFLICT (writer) DO UPDATE SET written_at = now() "
        "RETURNING receipt"
    )
    return bool(connection.execute(query, (writer,)).fetchall()[0][0] == receipt)


@functools.lru_cache(maxsize=512)
def _translated(sql: str) -> bytes:
    return sql.replace("%", "%%").replace("?", "%s").encode()


def _escaped(text: str) -> str:
    """PostgreSQL's text cannot hold a NUL, and a name that a model made up can."""
    if "\0" in text or text.startswith(_ESCAPED):
        return _ESCAPED + text.encode().hex()
    return text


def _row(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        bytes.fromhex(value[1:]).decode() if isinstance(value, str) and value.startswith(_ESCAPED) else value
        for value in values
    )

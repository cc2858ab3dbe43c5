"""The tables, described once for every dialect, and the format's version.

A checkpoint, entry, wait or message has one integer `id`: its execution's number in the high half and its position
in the low half. An execution's rows are thus adjacent and in order, and the busiest tables need no second index.
"""

import dataclasses
import functools
import itertools
import operator
import typing
from collections.abc import Sequence
from typing import Any, Final, Generic, TypeVar

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store.database import Transaction, marks
from kitaru_adk.store.records import (
    ApprovalRecord,
    CheckpointRecord,
    EntryRecord,
    ExecutionRecord,
    MessageRecord,
    ScheduleRecord,
    Value,
    WaitRecord,
)

FORMAT: Final = 2
"""Raise it in each release that changes the tables: `migration` then adds to older stores what they lack."""

POSITIONS: Final = 2**32
NO_HOME: Final = -1
"""The home of the blobs that nothing named when their store was migrated. The next deletion frees them."""
_ROWS_AT_ONCE: Final = 8

Row = TypeVar("Row", CheckpointRecord, EntryRecord, WaitRecord, MessageRecord)


def refuse_if_newer(version: int, location: str) -> None:
    """Each write asks again, since a newer release may migrate the store while this process has it open."""
    if version > FORMAT:
        raise KitaruBackendError(
            f"The store {location} has format {version}, from a newer release; this one reads up to format "
            f"{FORMAT}. Upgrade kitaru-adk. The store was not changed."
        )


@dataclasses.dataclass(frozen=True)
class Table:
    """A table's description. A migrated store has its new columns last, so an INSERT should name those it fills."""

    name: str
    columns: dict[str, type]
    primary_key: tuple[str, ...]
    defaults: dict[str, int | float | str] = dataclasses.field(default_factory=dict)
    """The columns that are `NOT NULL`, each with its default."""


def columns_of(record: type) -> dict[str, type]:
    """Each field's type, without its `| None`."""
    return {name: (*typing.get_args(hint), hint)[0] for name, hint in typing.get_type_hints(record).items()}


def value_fields(record: type) -> list[str]:
    """The fields that are typed `Value`, and so may name blobs and hold secrets."""
    return [field.name for field in dataclasses.fields(record) if field.type in (Value, Value | None)]


def all_text(table: Table) -> str:
    """SQL for all the text of a row, so that no column that names a blob can be overlooked."""
    cells = (f"coalesce(\"{name}\", '')" for name, kind in table.columns.items() if kind is str)
    return " || ".join(["' '", *cells])


def _defaults_of(record: type) -> dict[str, Any]:
    nullable = _NULLABLE_SINCE_FORMAT_1.get(record, ())
    fields = (field for field in dataclasses.fields(record) if field.name not in nullable)
    return {field.name: field.default for field in fields if field.default not in (None, dataclasses.MISSING)}


_NULLABLE_SINCE_FORMAT_1: Final[dict[type, tuple[str, ...]]] = {
    ExecutionRecord: ("number", "epoch", "crashes"),
    CheckpointRecord: ("key", "status", "rerun", "asks", "attempts", "reused"),
    WaitRecord: ("status", "timer", "secret", "carried", "announced"),
    ApprovalRecord: ("status", "uses"),
}
"""Fields with a default whose columns have none. SQLite could give them one only by copying the whole table."""


class OwnedRows(Generic[Row]):
    """A table whose rows belong to an execution."""

    def __init__(self, name: str, record: type[Row]) -> None:
        self._record: type[Row] = record
        columns = columns_of(record)
        del columns["position"]
        self.table = Table(name, {"id": int, **columns}, ("id",), _defaults_of(record))
        self._names = list(columns)
        self._values = operator.attrgetter(*columns)
        self._value_fields = value_fields(record)
        listed = ", ".join(f'"{column}"' for column in self.table.columns)
        updates = ", ".join(f'"{column}" = excluded."{column}"' for column in columns)
        self.select = f"SELECT {listed} FROM {name}"
        self._insert = f"INSERT INTO {name} ({listed})"
        self._on_conflict = f"ON CONFLICT (id) DO UPDATE SET {updates}"

    def record(self, row: Sequence[Any]) -> Row:
        return self._record(position=row[0] % POSITIONS, **dict(zip(self._names, row[1:], strict=True)))

    def read(self, db: Transaction, number: int, where: str = "", *values: Any, start: int = 0) -> list[Row]:
        first, last = id_range(number)
        query = f"{self.select} WHERE id BETWEEN ? AND ? {where and 'AND ' + where} ORDER BY id"
        return [self.record(row) for row in db.execute(query, (first + start, last, *values)).fetchall()]

    def write(self, db: Transaction, number: int, *records: Row) -> list[Value | None]:
        """Gives the encoded values in these rows."""
        rows: list[tuple[Any, ...]] = []
        texts: list[Value | None] = []
        record: Any
        for record in records:
            rows.append((number * POSITIONS + record.position, *self._values(record)))
            texts += map(getattr, itertools.repeat(record), self._value_fields)
        insert(db, self._insert, rows, self._on_conflict)
        return texts


def insert(db: Transaction, before: str, rows: Sequence[Sequence[Any]], after: str) -> None:
    """Send an INSERT whose `VALUES` stand between these two texts, with several rows to a statement."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        db.send(_insertion(before, len(some[0]), len(some), after), list(itertools.chain(*some)))


@functools.cache
def _insertion(before: str, columns: int, rows: int, after: str) -> str:
    row = f"({marks(range(columns))})"
    return f"{before} VALUES {', '.join([row] * rows)} {after}"


def id_range(number: int) -> tuple[int, int]:
    return number * POSITIONS, (number + 1) * POSITIONS - 1


EXECUTIONS: Final = Table("executions", columns_of(ExecutionRecord), ("number",), _defaults_of(ExecutionRecord))
CHECKPOINTS: Final = OwnedRows("checkpoints", CheckpointRecord)
ENTRIES: Final = OwnedRows("entries", EntryRecord)
WAITS: Final = OwnedRows("waits", WaitRecord)
MESSAGES: Final = OwnedRows("messages", MessageRecord)
SCHEDULES: Final = Table("schedules", columns_of(ScheduleRecord), ("flow",), _defaults_of(ScheduleRecord))
APPROVALS: Final = Table("approvals", columns_of(ApprovalRecord), ("approval_id",), _defaults_of(ApprovalRecord))

TABLES: Final = [
    EXECUTIONS,
    CHECKPOINTS.table,
    ENTRIES.table,
    WAITS.table,
    MESSAGES.table,
    SCHEDULES,
    Table("tags", {"tag": str, "execution": int}, ("tag", "execution")),
    Table("awaited", {"child": int, "execution": int}, ("child",)),
    Table("blobs", {"address": bytes, "home": int, "data": bytes}, ("address",), {"home": NO_HOME}),
    Table("shares", {"address": bytes, "execution": int}, ("address", "execution")),
    Table("tombstones", {"execution": int, "readers": str}, ("execution",)),
    Table("highest_deleted", {"execution": int}, ("execution",)),
    Table("duties", {"name": str, "holder": str, "owner": int, "signed_at": float}, ("name",)),
    Table("store_id", {"id": str}, ("id",)),
    Table("used_keys", {"fingerprint": str}, ("fingerprint",)),
    Table(
        "turn_queue",
        {"session": str, "number": int, "execution": int, "epoch": int, "slot": str},
        ("session", "number"),
    ),
    APPROVALS,
    Table("tallies", {"call_key": str, "bucket": str, "counted_at": float, "amount": float}, ("call_key", "bucket")),
    Table(
        "places",
        {
            "execution": int,
            "slot": str,
            "epoch": int,
            "name": str,
            "state": str,
            "number": int,
            "tokens": float,
            "due_at": float,
            "called_at": float,
        },
        ("execution", "slot"),
    ),
    Table("outbox", {"number": int, "channel": str, "due_at": float, "tries": int, "message": str}, ("number",)),
    Table("tickets", {"name": str, "ticket": str, "opened_at": float}, ("name",)),
    Table(
        "evidence",
        {"number": int, "run_id": str, "seq": int, "kind": str, "once": bytes, "is_closed": int, "line": bytes},
        ("number",),
    ),
    Table("vault_seeds", {"run_id": str, "seed": bytes}, ("run_id",)),
    Table("vault_contents", {"run_id": str, "seq": int, "sealed": bytes}, ("run_id", "seq")),
    Table("run_owners", {"run_id": str, "owner": str}, ("run_id",)),
    Table("replies", {"request": str, "reply": str, "sent_at": float}, ("request",)),
    Table("workers", {"flow": str, "name": str, "owner": int, "alive_until": float}, ("flow", "name")),
]

INDEXES: Final = [
    "CREATE UNIQUE INDEX executions_by_id ON executions (exec_id)",
    "CREATE INDEX executions_by_flow ON executions (flow, number)",
    "CREATE INDEX executions_by_start ON executions (started_at, number)",
    "CREATE INDEX executions_by_flow_and_start ON executions (flow, started_at, number)",
    "CREATE INDEX turns_by_user ON checkpoints (user_id, id) WHERE user_id IS NOT NULL",
    "CREATE INDEX turns_by_session ON checkpoints (session_id, id) WHERE session_id IS NOT NULL",
    "CREATE INDEX turns_by_both ON checkpoints (user_id, session_id, id) WHERE session_id IS NOT NULL",
    "CREATE INDEX executions_by_status ON executions (status, number)",
    "CREATE INDEX executions_by_wake ON executions (wake_at) WHERE wake_at IS NOT NULL",
    "CREATE INDEX executions_due ON executions (flow, wake_at, number) WHERE wake_at IS NOT NULL",
    "CREATE INDEX executions_by_end ON executions (ended_at) WHERE ended_at IS NOT NULL",
    "CREATE INDEX executions_by_source ON executions (source_id) WHERE source_id IS NOT NULL",
    "CREATE INDEX executions_by_session ON executions (session_key, number) WHERE session_key IS NOT NULL",
    "CREATE INDEX waits_by_request ON waits (stands_for) WHERE stands_for IS NOT NULL",
    "CREATE INDEX executions_by_deadline ON executions (deadline) WHERE deadline IS NOT NULL AND ended_at IS NULL",
    "CREATE INDEX unfinished_ticks ON executions (flow, started_at) WHERE tick IS NOT NULL AND ended_at IS NULL",
    "CREATE INDEX messages_kept ON messages (id) WHERE status = 'kept'",
    'CREATE INDEX messages_by_key ON messages ("key", id) WHERE "key" IS NOT NULL',
    "CREATE INDEX executions_by_parent ON executions (parent_id, number) WHERE parent_id IS NOT NULL",
    "CREATE INDEX executions_inline ON executions (parent_id) WHERE inline AND ended_at IS NULL",
    "CREATE INDEX awaited_by_execution ON awaited (execution)",
    "CREATE INDEX tags_by_execution ON tags (execution)",
    "CREATE INDEX blobs_by_home ON blobs (home)",
    "CREATE INDEX shares_by_execution ON shares (execution)",
    "CREATE INDEX approvals_by_run ON approvals (run_id)",
    "CREATE INDEX approvals_by_execution ON approvals (execution)",
    "CREATE INDEX checkpoints_by_cache_key ON checkpoints (cache_key, ended_at) WHERE cache_key IS NOT NULL",
    "CREATE INDEX waits_open ON waits (id) WHERE status = 'pending' AND NOT timer",
    "CREATE INDEX turn_queue_by_execution ON turn_queue (execution)",
    "CREATE INDEX approvals_by_call ON approvals (call_key)",
    "CREATE INDEX approvals_pending ON approvals (execution) WHERE status = 'pending'",
    "CREATE INDEX tallies_by_bucket ON tallies (bucket, counted_at)",
    "CREATE INDEX places_by_arrival ON places (name, number)",
    "CREATE INDEX places_by_state ON places (name, state, number)",
    "CREATE INDEX outbox_by_channel ON outbox (channel, due_at)",
    "CREATE UNIQUE INDEX evidence_by_run ON evidence (run_id, seq)",
    "CREATE UNIQUE INDEX evidence_once ON evidence (once) WHERE once IS NOT NULL",
    "CREATE INDEX replies_by_time ON replies (sent_at)",
]

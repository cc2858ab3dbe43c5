"""Finding executions by what people know of them, and the turns of a session.

Each query is led by an index that also gives its order, so that a page costs the same in any size of store.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import orjson

from kitaru_adk import values
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import executions
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord, ExecutionStatus, Value, searchable
from kitaru_adk.store.schema import CHECKPOINTS, POSITIONS, id_range

_LAST_LETTER: Final = "\U0010ffff"
_ENTRIES_AT_ONCE: Final = 500
_FIRST_FEW: Final = 8
_LAST_TURNS: Final = 4

Condition = tuple[Any, ...]
"""SQL, and the values for its marks."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """What the executions in a list must match. None matches all."""

    flow: str | None = None
    status: str | None = None
    tags: Sequence[str] = ()
    since: float | None = None
    until: float | None = None
    """With `since`, it bounds the time at which they started. `until` itself is left out."""
    user_id: str | None = None
    session_id: str | None = None
    parent: str | None = None
    id_prefix: str | None = None
    crashed_is_failed: bool = False
    """A running execution whose owner has died matches the status `failed`, and not `running`."""


@dataclass(frozen=True)
class _Lead:
    """The index that a query walks down."""

    order: tuple[str, ...]
    place: Callable[[ExecutionRecord], tuple[Any, ...]]
    """An execution's values for those columns."""
    join: str = ""
    conditions: Sequence[Condition] = ()
    helpers: Sequence[str] = ()
    """The columns that have an index in the same order."""

    def column(self, name: str) -> str:
        """Any other column is put in an expression, or the planner would take its index and sort all matches."""
        return (
            name if name in (*self.order, *self.helpers) else f"{name} + 0" if name == "started_at" else f"{name} || ''"
        )


def newest(
    database: Database, wanted: Filter, *, after: ExecutionRecord | None = None, limit: int | None = None
) -> list[ExecutionRecord]:
    """A page of the matching executions, newest first. Those found by `id_prefix` come by their ids, from the last."""
    lead = _lead(wanted)
    conditions = [*lead.conditions, *_conditions(wanted, lead)]
    if after is not None:
        conditions.append((f"({', '.join(lead.order)}) < ({', '.join('?' for _ in lead.order)})", *lead.place(after)))

    def page(*more: Condition) -> list[ExecutionRecord]:
        where, given = _all_of([*conditions, *more])
        clause = f"{lead.join} WHERE {where} ORDER BY {', '.join(f'{name} DESC' for name in lead.order)} LIMIT ?"
        return database.read(lambda db: executions.select(db, clause, *given, limit or POSITIONS))

    if wanted.status is None:
        return page()
    has_status = (f"{lead.column('status')} = ?", wanted.status)
    if not (wanted.crashed_is_failed and wanted.status in (ExecutionStatus.RUNNING, ExecutionStatus.FAILED)):
        return page(has_status)
    if not (numbers := ", ".join(map(str, crashed(database)))):
        return page(has_status)
    if wanted.status == ExecutionStatus.RUNNING:
        return page(has_status, (f"number NOT IN ({numbers})",))
    both = page(has_status) + page((f"number IN ({numbers}) AND status = 'running'",))
    return sorted(both, key=lead.place, reverse=True)[:limit]


def crashed(database: Database) -> list[int]:
    """The numbers of the running executions that no live process has."""
    running = database.read(lambda db: executions.select(db, "WHERE status = ?", ExecutionStatus.RUNNING))
    return [execution.number for execution in running if not executions.has_live_owner(database, execution)]


def _lead(wanted: Filter) -> _Lead:
    if wanted.id_prefix is not None:
        return _Lead(("exec_id",), lambda found: (found.exec_id,))
    if wanted.parent is not None and not _of_turn("t", wanted):
        return _Lead(("number",), lambda found: (found.number,), helpers=("parent_id",))
    if _of_turn("t", wanted):
        where, given = _all_of(_of_turn("t", wanted))
        earlier, again = _all_of(_of_turn("e", wanted))
        is_first = f"NOT EXISTS (SELECT 1 FROM checkpoints e WHERE {earlier} AND e.id BETWEEN number * ? AND t.id - 1)"
        join = f"JOIN (SELECT id, user_id, session_id FROM checkpoints) t ON number = t.id / {POSITIONS}"
        conditions = [(where, *given), (is_first, *again, POSITIONS)]
        return _Lead(("t.id",), lambda found: (found.number * POSITIONS,), join, conditions)
    if wanted.tags:
        join = "JOIN tags ON execution = number"
        return _Lead(("execution",), lambda found: (found.number,), join, [("tag = ?", wanted.tags[0])])
    if wanted.since is not None or wanted.until is not None:
        return _Lead(("started_at", "number"), lambda found: (found.started_at, found.number), helpers=("flow",))
    is_status_rare = wanted.status not in (None, ExecutionStatus.COMPLETED)
    rarer = "status" if is_status_rare or wanted.flow is None else "flow"
    return _Lead(("number",), lambda found: (found.number,), helpers=(rarer,))


def _conditions(wanted: Filter, lead: _Lead) -> list[Condition]:
    simple = [("flow", "=", wanted.flow), ("started_at", ">=", wanted.since), ("started_at", "<", wanted.until)]
    simple.append(("parent_id", "=", wanted.parent))
    conditions: list[Condition] = [
        (f"{lead.column(name)} {sign} ?", value) for name, sign, value in simple if value is not None
    ]
    conditions += [("EXISTS (SELECT 1 FROM tags g WHERE g.tag = ? AND g.execution = number)", t) for t in wanted.tags]
    if wanted.id_prefix is not None:
        conditions.append(("exec_id >= ? AND exec_id <= ?", wanted.id_prefix, wanted.id_prefix + _LAST_LETTER))
        if _of_turn("c", wanted):
            where, given = _all_of(_of_turn("c", wanted))
            is_its = f"c.id BETWEEN number * {POSITIONS} AND number * {POSITIONS} + {POSITIONS - 1}"
            conditions.append((f"EXISTS (SELECT 1 FROM checkpoints c WHERE {where} AND {is_its})", *given))
    return conditions


def _of_turn(table: str, wanted: Filter) -> list[Condition]:
    ids = {"user_id": wanted.user_id, "session_id": wanted.session_id}
    return [(f"{table}.{name} = ?", searchable(value)) for name, value in ids.items() if value is not None]


def _all_of(conditions: Sequence[Condition]) -> tuple[str, list[Any]]:
    given = [value for _, *some in conditions for value in some]
    return " AND ".join(sql for sql, *_ in conditions) or "TRUE", given


def turns_of_session(
    database: Database, app_name: str, user_id: str, session_id: str, *, before: int | None, limit: int
) -> list[tuple[int, ExecutionRecord, CheckpointRecord]]:
    """The session's turns in all executions but replays, newest first, each with the number that `before` takes."""
    is_real = f"EXISTS (SELECT 1 FROM executions WHERE number = id / {POSITIONS} AND source_id IS NULL)"
    query = (
        f"{CHECKPOINTS.select} WHERE app_name = ? AND user_id = ? AND session_id = ? AND id < ? AND {is_real} "
        "ORDER BY id DESC LIMIT ?"
    )
    given = (*map(searchable, (app_name, user_id, session_id)), before or 2**63 - 1, limit)

    def find(db: Transaction) -> list[tuple[int, ExecutionRecord, CheckpointRecord]]:
        owners = functools.cache(lambda number: executions.select(db, "WHERE number = ?", number))
        rows = db.execute(query, given).fetchall()
        return [(row[0], owner, CHECKPOINTS.record(row)) for row in rows for owner in owners(row[0] // POSITIONS)]

    return database.read(find)


def first_turns(database: Database, listed: Sequence[ExecutionRecord]) -> dict[str, tuple[str, str, str]]:
    """By execution id, the app, user and session of its first turn, if that is among its first few calls."""
    ids = {execution.number: execution.exec_id for execution in listed}
    near = " OR ".join(f"id BETWEEN {number * POSITIONS} AND {number * POSITIONS + _FIRST_FEW}" for number in ids)
    query = f"SELECT id, app_name, user_id, session_id FROM checkpoints WHERE {near or 'FALSE'}"
    rows = sorted(database.read(lambda db: db.execute(query).fetchall()), key=lambda row: -row[0])
    return {ids[row[0] // POSITIONS]: (row[1], row[2], row[3]) for row in rows if row[3] is not None}


def numbered(database: Database, numbers: Sequence[int]) -> list[ExecutionRecord]:
    """The executions with these numbers, newest first."""
    clause = f"WHERE number IN ({', '.join(map(str, numbers)) or 'NULL'}) ORDER BY number DESC"
    return database.read(lambda db: executions.select(db, clause))


def metered(database: Database, number: int) -> list[CheckpointRecord]:
    """An execution's checkpoints without their values, which is enough to count their tokens."""
    names = ("slot", "parent", "kind", "reused", "started_at", "usage")
    query = f"SELECT {', '.join(names)} FROM checkpoints WHERE id BETWEEN ? AND ?"
    blank: dict[str, Any] = {"position": 0, "name": "", "signature": "", "branch": "", "task": ""}
    rows = database.read(lambda db: db.execute(query, id_range(number)).fetchall())
    return [CheckpointRecord(**blank, **dict(zip(names, row, strict=True))) for row in rows]


@dataclass(frozen=True, slots=True)
class Run:
    """The little that an overview needs of each execution."""

    number: int
    status: str
    started_at: float
    ended_at: float | None


def runs(database: Database, flow: str, since: float) -> list[Run]:
    """Every execution of the flow that has started since then, oldest first."""
    columns = ", ".join(field.name for field in dataclasses.fields(Run))
    query = f"SELECT {columns} FROM executions WHERE flow = ? AND started_at >= ? ORDER BY started_at"
    return [Run(*row) for row in database.read(lambda db: db.execute(query, (flow, since)).fetchall())]


def children_of_runs(database: Database, flow: str, since: float) -> list[tuple[str, str, int]]:
    """How many children those `runs` have started, for each flow and status."""
    parents = "SELECT exec_id FROM executions WHERE flow = ? AND started_at >= ?"
    query = f"SELECT flow, status, count(*) FROM executions WHERE parent_id IN ({parents}) GROUP BY flow, status"
    return sorted(map(tuple, database.read(lambda db: db.execute(query, (flow, since)).fetchall())))


def name_sessions(db: Transaction, ids: tuple[int, int] = (0, 2**63 - 1)) -> None:
    """Make turns of format 1 findable. They name their session only in the entry that holds its start."""
    query = "SELECT id, slot, data FROM entries WHERE id BETWEEN ? AND ? AND kind = 'start' ORDER BY id LIMIT ?"
    first, last = ids
    while starts := db.execute(query, (first, last, _ENTRIES_AT_ONCE)).fetchall():
        for entry_id, slot, data in starts:
            if names := _session_in(db, data):
                base = entry_id - entry_id % POSITIONS
                db.execute(
                    "UPDATE checkpoints SET app_name = ?, user_id = ?, session_id = ? "
                    "WHERE id BETWEEN ? AND ? AND slot = ? AND session_id IS NULL",
                    (*names, base, base + POSITIONS - 1, slot),
                )
        first = starts[-1][0] + 1


def _session_in(db: Transaction, start: Value) -> list[str] | None:
    """The app, the user and the session. None for a damaged entry, which must not keep the store from opening."""

    def blob(address: str) -> bytes:
        row = db.execute("SELECT data FROM blobs WHERE address = ?", (bytes.fromhex(address),)).fetchone()
        return bytes(row[0])

    try:
        fields = values.members(start, blob)
    except KitaruBackendError:
        return None
    names = [orjson.loads(fields.get(name, b"null")) for name in ("app", "user", "session_id")]
    return list(map(searchable, names)) if all(isinstance(name, str) for name in names) else None


def last_entry_on_session(db: Transaction, place: tuple[str, str, str], kind: str) -> Value | None:
    """The data of the newest entry of this kind under a session's last few turns, other than replays and imports."""
    turns = db.execute(
        f"SELECT id / {POSITIONS}, slot FROM checkpoints WHERE app_name = ? AND user_id = ? AND session_id = ? "
        f"ORDER BY id DESC LIMIT {_LAST_TURNS}",
        list(map(searchable, place)),
    ).fetchall()
    query = (
        "SELECT data FROM entries WHERE id BETWEEN ? AND ? AND slot = ? AND kind = ? AND EXISTS "
        "(SELECT 1 FROM executions WHERE number = ? AND source_id IS NULL AND imported IS NULL) "
        "ORDER BY id DESC LIMIT 1"
    )
    found = (db.execute(query, (*id_range(number), slot, kind, number)).fetchall() for number, slot in turns)
    return next((rows[0][0] for rows in found if rows), None)

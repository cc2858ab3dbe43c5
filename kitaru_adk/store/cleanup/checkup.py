"""Looking for faults in a store without changing it.

Flows may run and executions may be deleted meanwhile, so what looks lost is looked at again before it is reported.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from kitaru_adk import values
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import blobs
from kitaru_adk.store.cleanup import tombstones, walk
from kitaru_adk.store.cleanup.janitor import owned
from kitaru_adk.store.database import Database
from kitaru_adk.store.records import (
    ApprovalRecord,
    CheckpointRecord,
    CheckpointStatus,
    EntryRecord,
    ExecutionRecord,
    ExecutionStatus,
    MessageRecord,
    MessageStatus,
    WaitRecord,
    WaitStatus,
)
from kitaru_adk.store.schema import APPROVALS, EXECUTIONS, POSITIONS, Table, value_fields

VALUE_COLUMNS: Final = {
    "executions": value_fields(ExecutionRecord),
    "checkpoints": value_fields(CheckpointRecord),
    "entries": value_fields(EntryRecord),
    "waits": value_fields(WaitRecord),
    "messages": value_fields(MessageRecord),
    "approvals": value_fields(ApprovalRecord),
}
_STATUSES: Final[dict[str, set[str]]] = {
    "executions": set(ExecutionStatus),
    "checkpoints": set(CheckpointStatus),
    "waits": set(WaitStatus),
    "messages": set(MessageStatus),
    "approvals": set(WaitStatus),
}


@dataclass(frozen=True)
class Fault:
    kind: Literal["integrity", "missing_value", "damaged_value", "undecodable_row", "stray_rows"]
    message: str
    exec_ids: list[str] = field(default_factory=list)


@dataclass
class Findings:
    store: str
    integrity: Literal["ok", "failed", "unavailable"] = "unavailable"
    executions: int = 0
    rows: int = 0
    values: int = 0
    unused_values: int = 0
    unused_bytes: int = 0
    half_deleted: int = 0
    """Executions that are deleted, and whose rows the next prune clears."""
    faults: list[Fault] = field(default_factory=list)


def check(database: Database, progress: walk.Progress = walk.silently) -> Findings:
    with walk.scratch() as scratch:
        return _Checkup(database, scratch, progress).run()


class _Checkup:
    def __init__(self, database: Database, scratch: sqlite3.Connection, progress: walk.Progress) -> None:
        self._database, self._scratch, self._progress = database, scratch, progress
        self._found = Findings(database.location)
        self._sealer = values.Sealer(database.stored_key)
        self._used = walk.Addresses(scratch, "used")
        self._suspects: set[bytes] = set()

    def run(self) -> Findings:
        found = self._found
        self._progress("Checking the database", 0, None)
        try:
            self._check_integrity()
            self._check_rows()
            self._check_unused()
            found.faults += self._bad_values()
            for table, number, rows in tombstones.strays(self._database):
                message = f"{rows} of the {table} belong to execution number {number}, which is not there"
                found.faults.append(Fault("stray_rows", message))
            found.half_deleted = len(self._database.read(tombstones.standing))
        except KitaruBackendError:
            if found.integrity != "failed":  # otherwise it is known why the rest cannot be read
                raise
        return found

    def _check_integrity(self) -> None:
        if (problems := self._database.integrity_problems()) is not None:
            self._found.integrity = "failed" if problems else "ok"
            self._found.faults += [Fault("integrity", problem) for problem in problems]

    def _check_rows(self) -> None:
        found, database = self._found, self._database
        total = walk.count(database, *VALUE_COLUMNS)
        for table in walk.TABLES_WITH_VALUES:
            columns = (*VALUE_COLUMNS[table.name], *(["status"] if table.name in _STATUSES else []))
            for page in walk.pages(database, table.name, table.primary_key[0], ", ".join(f'"{c}"' for c in columns)):
                for key, *cells in page:
                    for column, cell in zip(columns, cells, strict=True):
                        if not self._is_readable(table, column, cell):
                            message = f"{table.name}.{column} cannot be decoded in the row with key {key}"
                            found.faults.append(Fault("undecodable_row", message, self._ids(table.name, [key])))
                named = walk.named_in(" ".join(cell for row in page for cell in row if type(cell) is str).encode())
                reached = walk.follow(database, named, self._used)
                self._suspects.update(address for address, data in reached if not _is_sound(address, data))
                found.rows += len(page)
                found.executions += len(page) if table is EXECUTIONS else 0
                self._progress("Checking rows and values", found.rows, total)

    def _is_readable(self, table: Table, column: str, cell: Any) -> bool:
        if column == "status":
            return cell in _STATUSES[table.name]
        try:
            # This view looks for no class and opens no secret. Blobs are checked by their hashes instead.
            values.decode("null" if cell is None else cell, lambda _: b"{}", self._sealer, values.View.JSON)
        except KitaruBackendError:
            return False
        return True

    def _check_unused(self) -> None:
        """A damaged one matters too: an equal value that is stored later would not be written again."""
        found, database = self._found, self._database
        running = database.read(lambda db: owned(db, database))  # they may yet name what they have written
        total = walk.count(database, "blobs")
        for rows in walk.pages(database, "blobs", "address", "coalesce(length(data), 0), home"):
            page = {address: size for address, size, _ in rows}
            unused = [address for address, _, home in rows if home not in running and address not in self._used]
            for address, data in blobs.read_many(database, unused):
                if data is not None and not _is_sound(address, data):
                    self._suspects.add(address)
            found.values += len(page)
            found.unused_values += len(unused)
            found.unused_bytes += sum(page[address] for address in unused)
            self._progress("Counting unused values", found.values, total)

    def _bad_values(self) -> Iterator[Fault]:
        if self._suspects:
            self._note_who_names_what()
        for address, data in blobs.read_many(self._database, sorted(self._suspects)):
            if not _is_sound(address, data):
                ids = sorted(
                    {name for table in VALUE_COLUMNS for name in self._ids(table, self._users(address, table))}
                )
                if data is not None:
                    yield Fault("damaged_value", f"the value {address.hex()[:12]} is damaged", ids)
                elif ids:
                    yield Fault("missing_value", f"the value {address.hex()[:12]} is missing", ids)

    def _note_who_names_what(self) -> None:
        """A second walk, so that a sound store does not pay for it."""
        self._scratch.execute("CREATE TABLE names (address, place, namer, PRIMARY KEY (address, place, namer))")
        note, seen, done = "INSERT OR IGNORE INTO names VALUES (?, ?, ?)", walk.Addresses(self._scratch, "seen"), 0
        for table in walk.TABLES_WITH_VALUES:
            for page in walk.texts(self._database, table):
                names = [(address, table.name, key) for key, text in page for address in walk.named_in(text.encode())]
                self._scratch.executemany(note, names)
                for parent, data in walk.follow(self._database, [address for address, _, _ in names], seen):
                    self._scratch.executemany(note, [(child, "blobs", parent) for child in walk.named_in(data or b"")])
                done += len(page)
                self._progress("Finding the affected executions", done, self._found.rows)

    def _users(self, address: bytes, table: str) -> list[Any]:
        """The keys of the table's rows that need this blob."""
        above = "SELECT ? UNION SELECT namer FROM names JOIN above USING (address) WHERE place = 'blobs'"
        query = f"WITH RECURSIVE above(address) AS ({above}) SELECT namer FROM names JOIN above USING (address)"
        return [key for (key,) in self._scratch.execute(f"{query} WHERE place = ?", (address, table))]

    def _ids(self, table: str, keys: list[Any]) -> list[str]:
        """The ids of the executions, or for approvals the runs, that these rows belong to and that still exist."""
        query = "SELECT exec_id FROM executions WHERE number = ?"
        if table == APPROVALS.name:
            query = "SELECT run_id FROM approvals WHERE approval_id = ?"
        elif table != EXECUTIONS.name:
            keys = list({key // POSITIONS for key in keys})
        return self._database.read(
            lambda db: [name for key in keys for (name,) in db.execute(query, (key,)).fetchall()]
        )


def _is_sound(address: bytes, data: bytes | None) -> bool:
    return data is not None and hashlib.sha256(data).digest() == address

"""Reading all the rows of one execution at one moment, and adding all the rows of another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kitaru_adk.store import attempts, blobs, executions, search
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.records import CheckpointRecord, EntryRecord, ExecutionRecord, MessageRecord, WaitRecord
from kitaru_adk.store.schema import CHECKPOINTS, ENTRIES, MESSAGES, WAITS, id_range


@dataclass
class Contents:
    execution: ExecutionRecord
    checkpoints: list[CheckpointRecord]
    entries: list[EntryRecord]
    waits: list[WaitRecord]
    blobs: dict[str, bytes] = field(default_factory=dict)
    messages: list[MessageRecord] = field(default_factory=list)


def read(database: Database, exec_id: str) -> Contents | None:
    """The rows, without their blobs, which never change."""

    def rows(db: Transaction, execution: ExecutionRecord) -> Contents:
        number = execution.number
        return Contents(
            execution,
            CHECKPOINTS.read(db, number),
            ENTRIES.read(db, number),
            WAITS.read(db, number),
            messages=MESSAGES.read(db, number),
        )

    def holding_off_writers(db: Transaction, number: int) -> Contents | None:
        executions.hold(db, number)
        execution = executions.by_id(db, exec_id)
        return None if execution is None else rows(db, execution)

    if (seen := database.read(lambda db: executions.by_id(db, exec_id))) is None:
        return None
    if seen.owner is None:  # then a reader needs no right to write: whoever takes it on changes its row
        contents = database.read(lambda db: rows(db, seen))
        if database.read(lambda db: executions.by_id(db, exec_id)) == seen:
            return contents
    return database.write(lambda db: holding_off_writers(db, seen.number), routine=True)


class _Taken(Exception):
    """Rolls back the executions that were added before the one that it holds."""


def add(database: Database, family: Sequence[tuple[Contents, list[str]]]) -> Contents | None:
    """Add all these executions, each with its tags. If the id of one is taken, that one is given and none is added."""

    def add(db: Transaction) -> None:
        for contents, tags in family:
            if (number := attempts.insert(db, database, contents.execution, tags)) is None:
                raise _Taken(contents)
            blobs.write(db, number, contents.blobs)
            CHECKPOINTS.write(db, number, *contents.checkpoints)
            ENTRIES.write(db, number, *contents.entries)
            WAITS.write(db, number, *contents.waits)
            MESSAGES.write(db, number, *contents.messages)
            search.name_sessions(db, id_range(number))

    try:
        database.write(add)
    except _Taken as taken:
        refused: Contents = taken.args[0]
        return refused
    database.flush()
    return None

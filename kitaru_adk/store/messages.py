"""Values that were sent to an execution, and are kept until its waits take them.

A sender only adds rows. The execution's owner takes a message, in the commit that records the answer of the wait. So
that nothing else settles that wait meanwhile, one that `HAS_MESSAGE` neither expires nor takes a person's answer.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Final

from kitaru_adk.store import blobs, executions
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus, MessageRecord, MessageStatus, WaitRecord
from kitaru_adk.store.schema import MESSAGES, POSITIONS, WAITS
from kitaru_adk.values import Packed

HAS_MESSAGE: Final = (
    "(takes_messages AND EXISTS (SELECT 1 FROM messages m WHERE m.status = 'kept' AND m.name = waits.name "
    f"AND m.id BETWEEN waits.id / {POSITIONS} * {POSITIONS} AND waits.id / {POSITIONS} * {POSITIONS} + {POSITIONS - 1} "
    "AND (waits.expires_at IS NULL OR m.sent_at <= waits.expires_at)))"
)
"""SQL for a row of `waits`: a message that came in time is there for it to take."""


def send(
    database: Database, seen: ExecutionRecord, name: str, key: str | None, value: Packed, unfit: Mapping[str, Packed]
) -> MessageRecord | None:
    """Keep a value, and wake the execution if it waits for one. None if the execution has finished or is gone.

    Gives the earlier message, if one has this name and key. `unfit` says, by wait id, why a wait would refuse it.
    """

    def send(db: Transaction) -> MessageRecord | None:
        executions.hold(db, seen.number)
        execution = executions.by_id(db, seen.exec_id)
        if execution is None or execution.number != seen.number:
            return None
        number, now = execution.number, database.now()
        if earlier := _with_key(db, number, name, key):
            return earlier
        if ExecutionStatus(execution.status).is_finished:
            return None
        message = MessageRecord(position=execution.message_count, name=name, key=key, sent_at=now, value=value.text)
        asking = WAITS.read(db, number, "status = 'pending' AND NOT timer AND name = ?", name)
        blobs.write(db, number, value.blobs)
        if (wait := _only_taker(db, number, asking, now)) and (reason := unfit.get(wait.wait_id)):
            message = message.set_aside(wait.wait_id, reason.text)
            blobs.write(db, number, reason.blobs)
        elif asking:
            query = "UPDATE executions SET wake_at = ? WHERE number = ? AND status = 'waiting'"
            db.execute(query, (min(now, execution.wake_at or now), number))
        _append(db, number, [message])
        return message

    message = database.write(send)
    database.flush()
    return message


def of(database: Database, number: int) -> list[MessageRecord]:
    """An execution's messages, in the order in which they came."""
    return database.read(lambda db: MESSAGES.read(db, number))


def accept_at(database: Database, number: int, wait: WaitRecord) -> None:
    """Let a wait that format 1 opened take messages. The rest of its row is left, since it may just be answered."""
    query = "UPDATE waits SET takes_messages = TRUE WHERE id = ?"

    def accept(db: Transaction) -> None:
        executions.hold(db, number)
        db.execute(query, (number * POSITIONS + wait.position,))

    database.write(accept)


def unserved_waits(database: Database, number: int) -> list[WaitRecord]:
    """The pending waits that have no message to take."""
    return database.read(lambda db: WAITS.read(db, number, f"status = 'pending' AND NOT {HAS_MESSAGE}"))


def served_waits(db: Transaction, number: int) -> set[str]:
    """The ids of the pending waits that have a message to take."""
    return {wait.wait_id for wait in WAITS.read(db, number, f"status = 'pending' AND {HAS_MESSAGE}")}


def pass_on(db: Transaction, source: ExecutionRecord, replay: ExecutionRecord) -> int:
    """Give a replay the messages of its source that it has not been given yet. Returns how many it then has."""
    if not source.message_count:
        return replay.message_count
    own = MESSAGES.read(db, replay.number)
    keys = {(message.name, message.key) for message in own if message.key is not None}
    start = max((message.origin + 1 for message in own if message.origin is not None), default=0)
    copies: list[MessageRecord] = []
    for message in MESSAGES.read(db, source.number, start=start):
        if (message.name, message.key) not in keys:
            copy = dataclasses.replace(message, position=len(own) + len(copies), origin=message.position, wait_id=None)
            if copy.status == MessageStatus.TAKEN:
                copy.status = MessageStatus.KEPT
            copies.append(copy)
    blobs.write(db, replay.number, {}, _append(db, replay.number, copies))
    return len(own) + len(copies)


def _append(db: Transaction, number: int, added: Sequence[MessageRecord]) -> list[str | None]:
    """Gives the encoded values in the rows."""
    db.execute("UPDATE executions SET message_count = message_count + ? WHERE number = ?", (len(added), number))
    return MESSAGES.write(db, number, *added)


def _with_key(db: Transaction, number: int, name: str, key: str | None) -> MessageRecord | None:
    return None if key is None else next(iter(MESSAGES.read(db, number, '"key" = ? AND name = ?', key, name)), None)


def _only_taker(db: Transaction, number: int, asking: list[WaitRecord], now: float) -> WaitRecord | None:
    """The wait that is sure to be offered the next message of its name."""
    takers = [wait for wait in asking if wait.takes_messages]
    if len(takers) != 1 or (takers[0].expires_at or now) < now or served_waits(db, number):
        return None
    return takers[0]

"""The messages that were sent to an execution: those that no wait has taken, and the one that answers a wait."""

from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk.store import Store, messages
from kitaru_adk.store.records import ExecutionRecord, MessageRecord, MessageStatus, WaitRecord, WaitStatus
from kitaru_adk.values import View

_MOST_LISTED: Final = 10


@dataclass(frozen=True, kw_only=True)
class Message:
    position: int
    name: str
    key: str | None
    status: str
    sent_at: float
    value: Any
    """As JSON, with its secrets hidden."""
    rejection: str | None


@dataclass(frozen=True)
class Untaken:
    listed: list[Message]
    earlier: int
    """How many more there are."""


def untaken(store: Store, execution: ExecutionRecord) -> Untaken | None:
    """The latest of those that are kept or set aside. None if there is none."""
    found = [record for record in _all(store, execution) if record.status != MessageStatus.TAKEN]
    listed = [_read(store, record) for record in found[-_MOST_LISTED:]]
    return Untaken(listed, len(found) - len(listed)) if found else None


def at(store: Store, execution: ExecutionRecord, position: int) -> Message | None:
    return next((_read(store, record) for record in _all(store, execution) if record.position == position), None)


def answering(store: Store, execution: ExecutionRecord, wait: WaitRecord) -> Message | None:
    """The message that a wait took, or that it is to be offered when its flow goes on."""
    if not (wait.takes_messages and execution.message_count):
        return None
    named = [record for record in _all(store, execution) if record.name == wait.name]
    if wait.status != WaitStatus.PENDING:
        found = [record for record in named if (record.status, record.wait_id) == (MessageStatus.TAKEN, wait.wait_id)]
    elif wait.wait_id in store.database.read(lambda db: messages.served_waits(db, execution.number)):
        found = [record for record in named if record.status == MessageStatus.KEPT]
    else:
        found = []
    return _read(store, found[0]) if found else None


def _all(store: Store, execution: ExecutionRecord) -> list[MessageRecord]:
    return messages.of(store.database, execution.number) if execution.message_count else []


def _read(store: Store, record: MessageRecord) -> Message:
    return Message(
        position=record.position,
        name=record.name,
        key=record.key,
        status=record.status,
        sent_at=record.sent_at,
        value=store.load(record.value, View.JSON)["value"],
        rejection=store.load(record.rejection, View.JSON),
    )

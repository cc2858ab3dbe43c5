"""Executions, checkpoints and waits as users see them. What is large loads only when it is asked for."""

import functools
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Final, Literal, cast

from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime.engine.questions import choices_in
from kitaru_adk.runtime.engine.waits import read_question
from kitaru_adk.runtime.execution.usage import Meter, Usage
from kitaru_adk.settings import checked_name
from kitaru_adk.store import Store, messages, search
from kitaru_adk.store.records import (
    CheckpointRecord,
    CheckpointStatus,
    ExecutionRecord,
    ExecutionStatus,
    MessageRecord,
    Value,
)
from kitaru_adk.values import View

_LAST_MOMENT: Final = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


@dataclass(frozen=True)
class FailureInfo:
    """The error that failed an execution or a checkpoint, as text."""

    message: str
    exception_type: str
    traceback: str


@dataclass(frozen=True)
class PendingWait:
    """A question that an execution waits on. Answer it with `KitaruClient().executions.input`."""

    exec_id: str
    wait_id: str
    name: str
    question: str | None
    schema: dict[str, Any] | None
    """The JSON Schema that an answer must fit."""
    metadata: dict[str, Any]
    entered_waiting_at: datetime
    expires_at: datetime | None
    secret: bool = False
    """The answer is stored sealed."""
    rejection: str | None = None
    """Why the flow's own validators refused the last answer."""


@dataclass(frozen=True)
class Message:
    """A value that was sent to an execution with `KitaruClient().executions.send`."""

    exec_id: str
    name: str
    value: Any
    """Its secrets are hidden."""
    key: str | None
    status: Literal["kept", "taken", "set_aside"]
    sent_at: datetime
    wait_id: str | None
    """The wait that took it, or set it aside."""
    rejection: str | None
    """Why it was set aside."""


@dataclass(frozen=True)
class Checkpoint:
    """One recorded call of an execution: a `@checkpoint` function, a turn, a model call or a tool call.

    One of the kind "flow" starts a child, or reads how children stand.

    `parent_id` is the `checkpoint_id` of the call that it ran inside.
    """

    __unkeyed_fields__ = frozenset({"paused"})  # the keys of format 1 lack it

    checkpoint_id: str
    name: str
    kind: Literal["function", "turn", "model", "tool", "flow"]
    status: CheckpointStatus
    reused: bool
    """Its result came from another execution or from a person, so it never ran in this one."""
    reason: str | None
    attempts: int
    started_at: datetime
    ended_at: datetime | None
    parent_id: str | None
    failure: FailureInfo | None
    usage: Usage | None
    """Of a model call, or of those that are nested in this one."""
    metadata: dict[str, Any]
    paused: bool = False
    """It has no result because its execution is parked inside it or just before it, and not through a crash."""


@dataclass(frozen=True)
class Execution:
    """One run of a flow, as it stood when it was read. Its result, checkpoints and waits are loaded on first use."""

    exec_id: str
    flow_name: str
    status: ExecutionStatus
    started_at: datetime
    ended_at: datetime | None
    original_exec_id: str | None
    tags: list[str]
    wake_at: datetime | None
    """When a waiting execution can go on without a further answer."""
    crashed: bool
    """It is `running`, and no live process has it."""
    imported: bool
    """It came from an export, and cannot be resumed or retried."""
    taken_over_by: str | None
    """The replay that has gone on with its work. It is then `cancelled`."""
    deadline: datetime | None
    """When it is cancelled, unless it has finished."""
    missed_deadline: bool
    """It is `cancelled`, and was not done by its deadline."""
    parent_exec_id: str | None
    """The execution that started it as a child."""
    _store: Store = field(repr=False, compare=False)
    _record: ExecutionRecord = field(repr=False, compare=False)

    @functools.cached_property
    def result(self) -> Any:
        """What the flow returned. An object whose class is not loaded is given as its fields; secrets are hidden."""
        return self._store.load(self._record.result, View.LENIENT)

    @functools.cached_property
    def result_json(self) -> Any:
        """The result as JSON would hold it."""
        return self._store.load(self._record.result, View.JSON)

    @functools.cached_property
    def failure(self) -> FailureInfo | None:
        """The error that ended the execution, or None."""
        # One that is queued for a retry still has its last failure in its row.
        return None if self.status is ExecutionStatus.QUEUED else _failure(self._store, self._record.failure)

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The values that `log()` attached to the execution, outside any checkpoint."""
        return self._store.load(self._record.metadata, View.LENIENT) or {}

    @functools.cached_property
    def pending_wait(self) -> PendingWait | None:
        """The oldest of the pending waits."""
        return next(iter(pending_waits(self._store, self._record)), None)

    @functools.cached_property
    def messages(self) -> list[Message]:
        """The messages that were sent to it, in order, whatever became of them."""
        records = messages.of(self._store.database, self._record.number) if self._record.message_count else []
        return [message_view(self._store, self._record, record) for record in records]

    @functools.cached_property
    def checkpoints(self) -> list[Checkpoint]:
        """All its checkpoints, nested ones too, in the order in which they started."""
        return list(map(self._calls.view, self._calls.records))

    @functools.cached_property
    def children(self) -> "list[Execution]":
        """The executions that it started, oldest first."""
        found = search.newest(self._store.database, search.Filter(parent=self.exec_id))
        return [execution_view(self._store, child) for child in reversed(found)]

    @property
    def usage(self) -> Usage:
        """The tokens and the cost of all its model calls and its descendants', reused or not."""
        return self._meter.total()

    @property
    def spent_usage(self) -> Usage:
        """The part of `usage` that this execution paid for."""
        return self._meter.total(reused=False)

    @property
    def reused_usage(self) -> Usage:
        """The part of `usage` that came from the source of a replay, or from the cache."""
        return self._meter.total(reused=True)

    @functools.cached_property
    def _meter(self) -> Meter:
        return Meter.of_family(self._store, self.exec_id, self._calls.records)

    @functools.cached_property
    def _calls(self) -> "Calls":
        return Calls(self._store, self._record)


class Calls:
    """An execution's checkpoint records, and what it takes to show any one of them."""

    def __init__(self, store: Store, execution: ExecutionRecord, records: list[CheckpointRecord] | None = None) -> None:
        self._store = store
        self.is_live = store.executions.has_live_owner(execution)
        self.records = store.executions.checkpoints(execution.number) if records is None else records
        self.meter = Meter(store, self.records)
        self._is_parked = execution.status in (ExecutionStatus.WAITING, ExecutionStatus.QUEUED)
        self._holders = {record.parent for record in self.records}

    def is_paused(self, record: CheckpointRecord) -> bool:
        """See `Checkpoint.paused`."""
        if self._is_parked and record.kind == "flow" and record.failure is not None and record.rerun:
            return True  # a retry waits here for the children that had failed it
        if not self._is_parked or record.status not in (CheckpointStatus.RUNNING, CheckpointStatus.IN_DOUBT):
            return False
        holds_calls = record.kind == "turn" or record.slot in self._holders
        return not record.attempts or (holds_calls and record.status == CheckpointStatus.RUNNING)

    def view(self, record: CheckpointRecord) -> Checkpoint:
        """The record as users see it."""
        return Checkpoint(
            checkpoint_id=record.slot,
            name=record.name,
            kind=cast(Any, record.kind),
            status=status_of(record, self.is_live),
            reused=bool(record.reused),
            reason=record.reason,
            attempts=record.attempts,
            started_at=moment(record.started_at),
            ended_at=_moment_if_any(record.ended_at),
            parent_id=record.parent,
            failure=_failure(self._store, record.failure),
            usage=self.meter.of(record),
            metadata=self._store.load(record.metadata, View.LENIENT) or {},
            paused=self.is_paused(record),
        )


def execution_view(store: Store, record: ExecutionRecord) -> Execution:
    return Execution(
        exec_id=record.exec_id,
        flow_name=record.flow,
        status=ExecutionStatus(record.status),
        started_at=moment(record.started_at),
        ended_at=_moment_if_any(record.ended_at),
        original_exec_id=record.source_id,
        tags=store.load(record.tags),
        wake_at=_moment_if_any(record.wake_at),
        crashed=record.status == ExecutionStatus.RUNNING and not store.executions.has_live_owner(record),
        imported=record.imported is not None,
        taken_over_by=record.taken_over_by,
        deadline=_moment_if_any(record.deadline),
        missed_deadline=record.missed_deadline,
        parent_exec_id=record.parent_id,
        _store=store,
        _record=record,
    )


def message_view(store: Store, execution: ExecutionRecord, message: MessageRecord) -> Message:
    return Message(
        exec_id=execution.exec_id,
        name=message.name,
        value=store.load(message.value, View.LENIENT)["value"],
        key=message.key,
        status=cast(Any, str(message.status)),
        sent_at=moment(message.sent_at),
        wait_id=message.wait_id,
        rejection=store.load(message.rejection, View.JSON),
    )


def pending_waits(store: Store, record: ExecutionRecord) -> list[PendingWait]:
    now, pending = store.database.now(), []
    for wait in messages.unserved_waits(store.database, record.number):
        if not wait.timer and (wait.expires_at is None or wait.expires_at > now):
            content = read_question(store, wait, View.LENIENT)
            pending.append(
                PendingWait(
                    exec_id=record.exec_id,
                    wait_id=wait.wait_id,
                    name=wait.name,
                    question=content["question"],
                    schema=content["schema"],
                    metadata=content["metadata"] or {},
                    entered_waiting_at=moment(wait.opened_at),
                    expires_at=_moment_if_any(wait.expires_at),
                    secret=bool(wait.secret),
                    rejection=(store.load(wait.answer, View.JSON) or {}).get("rejection"),
                )
            )
    return pending


def choices_of(wait: PendingWait) -> dict[str, str]:
    """For a question about a call, the words for each action that it can be answered with. Empty for other waits."""
    return choices_in(wait.schema)


def status_of(record: CheckpointRecord, is_live: bool) -> CheckpointStatus:
    status = CheckpointStatus(record.status)
    if status is CheckpointStatus.COMPLETED and record.is_denied:
        return CheckpointStatus.DENIED
    return CheckpointStatus.IN_DOUBT if status is CheckpointStatus.RUNNING and not is_live else status


def _failure(store: Store, stored: Value | None) -> FailureInfo | None:
    failure = store.load(stored, View.JSON)
    return FailureInfo(failure["message"], failure["type"], failure["traceback"]) if failure else None


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(min(timestamp, _LAST_MOMENT), UTC)


def _moment_if_any(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else moment(timestamp)


def find_execution(store: Store, exec_id: str) -> ExecutionRecord:
    """A unique prefix will do for a generated id. Not for a chosen one: "order-1" must never mean "order-17"."""
    if found := store.executions.get(checked_name(exec_id, "An execution's id")):
        return found
    matches = store.executions.with_prefix(exec_id, limit=5)
    if len(matches) > 1:
        listed = ", ".join(match.exec_id for match in matches)
        raise KitaruUsageError(f"Several execution ids start with {exec_id!r}: {listed}. Give more of the id.")
    if not matches:
        raise KitaruStateError(
            f"There is no execution {exec_id!r} in the store {store.database.location}. "
            "Check the id and the store with `kitaru-adk executions list`."
        )
    return matches[0]


def require_execution(store: Store, exec_id: str) -> ExecutionRecord:
    """For an id that was an execution's. Once "17" is deleted, it must not come to mean "17c0ffee..."."""
    if found := store.executions.get(exec_id):
        return found
    raise KitaruStateError(f"Execution {exec_id} has been deleted from the store {store.database.location}.")

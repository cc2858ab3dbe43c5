"""The rows of the store. A field typed `Value` holds encoded JSON, for `Store.load`.

Each field is a column, and a field of exports unless `client/exports/archive.py` leaves it out. A new one needs a
default, which the rows of older stores and exports get.
"""

import enum
import json
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Final, TypeAlias

from kitaru_adk.values import hash_of

Value: TypeAlias = Annotated[str, "encoded"]

_LONGEST_SEARCHABLE: Final = 200


def searchable(name: str) -> str:
    """A user's id for something, as any database can index it. One that is too long or not printable is hashed."""
    return name if len(name) <= _LONGEST_SEARCHABLE and name.isprintable() else f"sha256:{hash_of(name)}"


class ExecutionStatus(enum.StrEnum):
    """How far an execution has come. Each member equals its string, such as `"waiting"`."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_finished(self) -> bool:
        """Whether the execution has completed, failed or been cancelled."""
        return self in (self.COMPLETED, self.FAILED, self.CANCELLED)


class CheckpointStatus(enum.StrEnum):
    """How far a checkpoint has come. Each member equals its string, such as `"completed"`."""

    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    IN_DOUBT = "in_doubt"
    """It started, and whether it took effect is unknown."""
    UNTRACKED = "untracked"
    """It finished, but what it did cannot be applied again, so each attempt runs it."""
    WOULD_RUN = "would_run"
    """A dry run stopped here."""
    DENIED = "denied"
    """A gate refused it, and its result is the refusal. It is stored as `COMPLETED`: see `is_denied`."""


class Influence(enum.StrEnum):
    CHANGE = "change"
    """The user bumped its version, so what differs after it is their own change."""
    CHANCE = "chance"
    """A model has answered anew, so what differs after it may differ by chance."""


class WaitStatus(enum.StrEnum):
    PENDING = "pending"
    ANSWERED = "answered"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"


class MessageStatus(enum.StrEnum):
    KEPT = "kept"
    TAKEN = "taken"
    SET_ASIDE = "set_aside"


@dataclass(slots=True, kw_only=True)
class ExecutionRecord:
    number: int = 0
    exec_id: str
    chosen: bool
    flow: str
    status: str
    epoch: int = 0
    owner: int | None = None
    lease_until: float | None = None
    renewed_at: float | None = None
    """By the owner's `time.monotonic()`, which only its machine can read and which never jumps."""
    lease_seconds: float | None = None
    crashes: int = 0
    """How many owners in a row have died without finishing a call."""
    wake_at: float | None = None
    """When a queued or waiting execution can go on: now if it has an answer, else when its first wait expires."""
    started_at: float
    ended_at: float | None = None
    source_id: str | None = None
    parent_id: str | None = None
    """The execution that started it, while that exists."""
    inline: bool = False
    """It is a child that its parent runs itself, and does not leave to the workers."""
    taken_over_by: str | None = None
    """The replay that has its unfinished work now. It is then cancelled."""
    imported: str | None = None
    """The digest of the export that it came from. Such an execution never goes on."""
    session_key: str | None = None
    """For a served turn: a hash of its app, user and session."""
    is_unread: bool = False
    """It is a served turn whose client has left."""
    deadline: float | None = None
    tick: float | None = None
    """Set if a schedule started it."""
    message_count: int = 0
    tags: Value
    reference: Value
    """Where the flow is defined."""
    options: Value
    inputs: Value
    metadata: Value | None = None
    failure: Value | None = None
    result: Value | None = None

    @property
    def missed_deadline(self) -> bool:
        """Whether it was cancelled once its deadline had come."""
        is_cancelled = self.status == ExecutionStatus.CANCELLED and self.taken_over_by is None
        return is_cancelled and self.deadline is not None and (self.ended_at or 0) >= self.deadline

    def call_key(self, slot: str) -> str:
        """Names one of its calls to the world. The start time tells it from a deleted execution of the same id."""
        return hash_of(self.exec_id, repr(self.started_at), slot)[:32]


@dataclass(slots=True, kw_only=True)
class CheckpointRecord:
    position: int
    """Its place in the order in which the execution's calls first started."""
    slot: str
    parent: str | None
    kind: str
    name: str
    signature: str
    """A hash of what the slot takes from the call itself: kind, name and arguments."""
    branch: str
    task: str
    key: str = ""
    status: str = CheckpointStatus.RUNNING
    rerun: bool = False
    """Its error was not handled, so the next attempt runs it again."""
    asks: bool = False
    read_only: bool = False
    """It changes nothing outside the execution."""
    attempts: int = 0
    idempotency_key: str | None = None
    """Set only where a replay inherits one. Otherwise it is derived from the slot."""
    reused: bool = False
    origin: str | None = None
    """The slot, in the source of a replay, of the call that this one stands for."""
    influence: str | None = None
    """In a replay, what its running means for the inputs of later calls: an `Influence`."""
    reason: str | None = None
    cache_key: str | None = None
    app_name: str | None = None
    user_id: str | None = None
    session_id: str | None = None
    """With the two before it, the session that a turn was asked to run in. They are `searchable`."""
    started_at: float
    ended_at: float | None = None
    sequence: int | None = None
    """Its outcome's place among those of its scope, in commit order. 0 if it has none, and None in format 1."""
    cancellation: str | None = None
    """Set if its caller cancelled it and went on: see `cancellation_terms`."""
    outlasted: str | None = None
    """Set if a wait for it timed out and did not cancel it: see `timeouts_outlasted`."""
    usage: Value | None = None
    metadata: Value | None = None
    inputs: Value | None = None
    effects: Value | None = None
    failure: Value | None = None
    result: Value | None = None

    @property
    def is_denied(self) -> bool:
        """Whether its effects say that a policy refused the call, or that a person rejected it."""
        if not (text := self.effects):
            return False
        marks = [mark for mark in ("refused", "rejected") if f'"{mark}":true' in text]  # most need no parsing
        return any(json.loads(text).get(mark) is True for mark in marks)

    def name_session(self, app_name: str, user_id: str, session_id: str) -> None:
        """Let a turn be found by its session."""
        self.app_name, self.user_id, self.session_id = map(searchable, (app_name, user_id, session_id))

    @property
    def has_outcome(self) -> bool:
        """Whether a later attempt is given its result or its error, so that it does not run again."""
        return self.status == CheckpointStatus.COMPLETED or (self.failure is not None and not self.rerun)

    @property
    def cancellation_terms(self) -> dict[str, Any]:
        """The seconds "after" which it was cancelled, and the depths of the "timeouts" around it that had run out.

        "went_on" says that it was shielded from them.
        """
        terms: dict[str, Any] = json.loads(self.cancellation or '{"after": 0, "timeouts": []}')
        return terms

    @property
    def timeouts_outlasted(self) -> dict[str, int]:
        """By the name of a task or thread, how often its timed wait ran out before the call had returned."""
        counts: dict[str, int] = json.loads(self.outlasted) if self.outlasted else {}
        return counts

    def start(self) -> None:
        """Another try begins, so the outcome of the last one is forgotten."""
        self.status = CheckpointStatus.RUNNING
        self.rerun = False
        self.attempts += 1
        self.failure = self.result = self.effects = self.ended_at = None


@dataclass(slots=True, kw_only=True)
class EntryRecord:
    """Something that a checkpoint wrote down while it ran, such as an event of a turn."""

    position: int
    slot: str
    kind: str
    event_id: str | None = None
    """Set for the events that readers of the execution are given."""
    data: Value


@dataclass(slots=True, kw_only=True)
class WaitRecord:
    position: int
    wait_id: str
    name: str
    key: str
    task: str
    status: str = WaitStatus.PENDING
    timer: bool = False
    secret: bool = False
    carried: bool = False
    """The answer was given in the source of this replay."""
    announced: bool = False
    """An attempt has parked on it, so `on_wait` has had its turn."""
    takes_messages: bool = False
    """It is a `wait()` of the flow's own."""
    stands_for: str | None = None
    """A key for the request in a session that it asks, and which a message to that session can answer too."""
    opened_at: float
    expires_at: float | None = None
    settled_at: float | None = None
    question: Value
    """The question's text, schema and metadata."""
    answer: Value | None = None
    """The value, who gave it, and their comment."""


@dataclass(slots=True, kw_only=True)
class MessageRecord:
    position: int
    name: str
    key: str | None = None
    status: str = MessageStatus.KEPT
    wait_id: str | None = None
    """The wait that took it, or set it aside."""
    origin: int | None = None
    """In a replay, the position of the source's message of which it is a copy."""
    sent_at: float
    value: Value
    """In the form of a wait's answer."""
    rejection: Value | None = None

    def set_aside(self, wait_id: str, rejection: Value) -> "MessageRecord":
        """The message once this wait has refused it."""
        return replace(self, status=MessageStatus.SET_ASIDE, wait_id=wait_id, rejection=rejection)


@dataclass(slots=True, kw_only=True)
class ScheduleRecord:
    flow: str
    cron: str | None = None
    """None once the schedule has left the code."""
    timezone: str = "UTC"
    overlap: str = "skip"
    catch_up: bool = False
    held_until: float
    next_at: float | None = None
    last_at: float | None = None
    last_exec_id: str | None = None
    skipped_at: float | None = None

    @property
    def terms(self) -> tuple[str | None, str, str, bool]:
        """What the code says."""
        return self.cron, self.timezone, self.overlap, bool(self.catch_up)


@dataclass(slots=True, kw_only=True)
class ApprovalRecord:
    approval_id: str
    run_id: str
    execution: int | None
    """The execution that it parks, if that is in this store."""
    call_key: str
    arguments: str
    """A fingerprint of the call's name and arguments."""
    terms: str
    """A fingerprint of all else that it is bound to: the policy, who asked, and a confirmation's payload."""
    status: str = WaitStatus.PENDING
    uses: int = 0
    opened_at: float
    expires_at: float
    settled_at: float | None = None
    request: Value
    answer: Value | None = None


@dataclass(slots=True, unsafe_hash=True)
class Lease:
    """The right of one attempt to write to one execution."""

    number: int
    exec_id: str
    epoch: int
    parent_id: str | None = field(default=None, compare=False)
    held: set[str] = field(default_factory=set, compare=False, repr=False)
    """The blobs that the attempt's commits have already made the execution hold."""
    last_checkpoint: int | None = field(default=None, compare=False)
    """The position of the last call whose start the attempt has committed."""


@dataclass(frozen=True, slots=True)
class QueuedChild:
    """A child that its parent's next commit is to queue."""

    execution: ExecutionRecord
    blobs: dict[str, bytes]
    tags: tuple[str, ...]


@dataclass(slots=True)
class Batch:
    """What an attempt has yet to write. Rows are keyed by position, so writing one twice is harmless."""

    blobs: dict[str, bytes] = field(default_factory=dict)
    checkpoints: dict[int, CheckpointRecord] = field(default_factory=dict)
    entries: dict[int, EntryRecord] = field(default_factory=dict)
    waits: dict[int, WaitRecord] = field(default_factory=dict)
    metadata: Value | None = None
    ends_crashes: bool = False
    """The execution has shown that it does not kill its owners, as by finishing a call."""
    children: list[QueuedChild] = field(default_factory=list)
    messages: dict[int, MessageRecord] = field(default_factory=dict)

    def under(self, later: "Batch") -> "Batch":
        return Batch(
            self.blobs | later.blobs,
            self.checkpoints | later.checkpoints,
            self.entries | later.entries,
            self.waits | later.waits,
            later.metadata or self.metadata,
            later.ends_crashes or self.ends_crashes,
            self.children + later.children,
            self.messages | later.messages,
        )


@dataclass(frozen=True, slots=True)
class Ending:
    """How an attempt leaves its execution. `running` with no owner is an execution that anyone may continue."""

    status: ExecutionStatus
    result: Value | None = None
    failure: Value | None = None
    open_waits: frozenset[str] = frozenset()
    recheck_in: float | None = None
    """The seconds after which it should look for an answer that cannot wake it."""
    children: frozenset[int] = frozenset()
    """The numbers of the children that it waits for. The last to end wakes it."""

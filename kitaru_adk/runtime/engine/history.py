"""What one execution has recorded, held in memory, and matching calls with those records."""

import collections
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from kitaru_adk.store import Store, messages
from kitaru_adk.store.records import (
    CheckpointRecord,
    CheckpointStatus,
    EntryRecord,
    ExecutionRecord,
    MessageRecord,
    WaitRecord,
)
from kitaru_adk.values import hash_of


class History:
    def __init__(self, execution: ExecutionRecord) -> None:
        self.execution = execution
        self.checkpoints: dict[str, CheckpointRecord] = {}
        """By slot, in the order in which they started."""
        self.children: dict[str | None, list[CheckpointRecord]] = collections.defaultdict(list)
        self.entries: dict[str, list[EntryRecord]] = collections.defaultdict(list)
        self.waits: list[WaitRecord] = []
        self.messages: list[MessageRecord] = []
        self.next_checkpoint = self.next_entry = 0

    @classmethod
    def read(cls, store: Store, execution: ExecutionRecord) -> "History":
        history = cls(execution)
        for checkpoint in store.executions.checkpoints(execution.number):
            history.add(checkpoint)
        for entry in store.executions.entries(execution.number):
            history.add_entry(entry)
        if execution.message_count:  # before the waits: once a wait has a message, no answer can settle it
            history.messages = messages.of(store.database, execution.number)
        history.waits = store.executions.waits(execution.number)
        return history

    def add(self, checkpoint: CheckpointRecord) -> None:
        if checkpoint.slot not in self.checkpoints:
            self.checkpoints[checkpoint.slot] = checkpoint
            self.children[checkpoint.parent].append(checkpoint)
            self.next_checkpoint = max(self.next_checkpoint, checkpoint.position + 1)

    def add_entry(self, entry: EntryRecord) -> None:
        self.entries[entry.slot].append(entry)
        self.next_entry = entry.position + 1

    def descendants(self, slot: str) -> Iterator[CheckpointRecord]:
        for child in self.children.get(slot, ()):
            yield child
            if child.slot in self.children:
                yield from self.descendants(child.slot)

    def ancestors(self, checkpoint: CheckpointRecord) -> Iterator[CheckpointRecord]:
        while checkpoint.parent is not None:
            checkpoint = self.checkpoints[checkpoint.parent]
            yield checkpoint

    def idempotency_key(self, checkpoint: CheckpointRecord) -> str:
        return checkpoint.idempotency_key or self.execution.call_key(checkpoint.slot)


def _may_have_acted(record: CheckpointRecord) -> bool:
    if record.status in (CheckpointStatus.RUNNING, CheckpointStatus.IN_DOUBT):
        return record.attempts > 0
    return record.status in (CheckpointStatus.COMPLETED, CheckpointStatus.UNTRACKED)


@dataclass(slots=True)
class _EqualCalls:
    unclaimed: collections.deque[CheckpointRecord] = field(default_factory=collections.deque)
    slots: set[str] = field(default_factory=set)
    claimants: set[str] = field(default_factory=set)


class Claims:
    """The records directly under one scope. Each answers one call."""

    def __init__(self, parent: str | None, history: History) -> None:
        self._parent = parent
        self._history = history
        self._lock = threading.Lock()
        self._groups: dict[tuple[str, str], _EqualCalls] = collections.defaultdict(_EqualCalls)
        self._unclaimed: dict[tuple[str, str], dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        self.has_records = bool(history.children.get(parent))
        for record in history.children.get(parent, ()):
            group = self._groups[record.branch, record.signature]
            group.unclaimed.append(record)
            group.slots.add(record.slot)
            self._unclaimed[record.task, record.name][record.slot] = record

    def contested(self, branch: str, signature: str, task: str) -> bool:
        """Whether a task that has had its own records would now take one that another task may still come for."""
        with self._lock:
            group = self._groups[branch, signature]
            return task in group.claimants and bool(group.unclaimed) and all(r.task != task for r in group.unclaimed)

    def claim(self, branch: str, signature: str, task: str) -> CheckpointRecord | None:
        """The task's own next record of an equal call; else any task's, since a pool may share out work anew."""
        with self._lock:
            group = self._groups[branch, signature]
            if not group.unclaimed:
                return None
            index = next((index for index, record in enumerate(group.unclaimed) if record.task == task), 0)
            record = group.unclaimed[index]
            del group.unclaimed[index]
            if record.task == task:
                group.claimants.add(task)
            self._unclaimed[record.task, record.name].pop(record.slot, None)
            return record

    def passed_over(self, name: str, task: str, *, is_container: bool) -> CheckpointRecord | None:
        """An unclaimed call of this name, made by this task, that has had or may have had an effect."""
        with self._lock:
            for record in self._unclaimed.get((task, name), {}).values():
                if record.status == CheckpointStatus.COMPLETED or (_may_have_acted(record) and not is_container):
                    return record
                if any(map(_may_have_acted, self._history.descendants(record.slot))):
                    return record
            return None

    def new_slot(self, branch: str, signature: str) -> str:
        with self._lock:
            slots = self._groups[branch, signature].slots
            occurrence = len(slots)
            while (slot := hash_of(self._parent, branch, signature, occurrence)[:16]) in slots:
                occurrence += 1  # an earlier occurrence was never started
            slots.add(slot)
            return slot

"""What one execution has recorded, held in memory."""

import collections
from collections.abc import Iterator

from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, EntryRecord, ExecutionRecord, WaitRecord


class Recording:
    def __init__(self, execution: ExecutionRecord) -> None:
        self.execution = execution
        self.checkpoints: dict[str, CheckpointRecord] = {}
        """By slot, in the order in which they started."""
        self.children: dict[str | None, list[CheckpointRecord]] = collections.defaultdict(list)
        self.entries: dict[str, list[EntryRecord]] = collections.defaultdict(list)
        self.waits: list[WaitRecord] = []
        self.next_checkpoint = self.next_entry = 0

    @classmethod
    def read(cls, store: Store, execution: ExecutionRecord) -> "Recording":
        recording = cls(execution)
        for checkpoint in store.executions.checkpoints(execution.number):
            recording.add(checkpoint)
        for entry in store.executions.entries(execution.number):
            recording.add_entry(entry)
        recording.waits = store.executions.waits(execution.number)
        return recording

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
            yield from self.descendants(child.slot)

    def ancestors(self, checkpoint: CheckpointRecord) -> Iterator[CheckpointRecord]:
        while checkpoint.parent is not None:
            checkpoint = self.checkpoints[checkpoint.parent]
            yield checkpoint

    def idempotency_key(self, checkpoint: CheckpointRecord) -> str:
        return checkpoint.idempotency_key or self.execution.call_key(checkpoint.slot)

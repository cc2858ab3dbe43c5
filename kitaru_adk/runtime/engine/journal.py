"""An attempt's one way to the store."""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kitaru_adk import values
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.lifecycle import Lifecycle
from kitaru_adk.runtime.interruptions import Cancelled, Parked
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store import Store
from kitaru_adk.store.database import Busy, this_thread
from kitaru_adk.store.records import (
    Batch,
    CheckpointRecord,
    CheckpointStatus,
    Ending,
    EntryRecord,
    ExecutionRecord,
    ExecutionStatus,
    Lease,
    MessageRecord,
    QueuedChild,
    Value,
    WaitRecord,
)
from kitaru_adk.values import Packed, View, hash_of

T = TypeVar("T")


class Journal:
    """Buffers an attempt's writes and commits them in order, under its lease.

    Each commit is one transaction that checks the epoch, so an attempt that has been replaced writes nothing. What is
    put here is in the `History` at once, in the store after `commit`, and safe from a power cut after `flush`.
    """

    def __init__(self, store: Store, history: History, lifecycle: Lifecycle) -> None:
        execution = history.execution
        self.lease = Lease(execution.number, execution.exec_id, execution.epoch, execution.parent_id)
        self.store = store
        self.sealer = store.sealer
        self.guarded = lifecycle.guarded
        self._history = history
        self._lifecycle = lifecycle
        self._unflushed = 0
        self._commits_seen = 0
        self._has_started_flush = False
        self._syncs_often = False
        """As for a persistent session, before each event. A flush that began earlier would only be one more."""
        self._batch = Batch()
        self._stored: set[str] = set()
        """The blobs that it need not write again: the execution holds them."""
        self._has_crashed = execution.crashes > 0
        self._lock, self._writing = threading.RLock(), threading.Lock()

    def keep(self, packed: Packed) -> Value:
        """The text to put in a row. Its blobs go out with the next commit."""
        if packed.blobs:
            self.keep_blobs(packed.blobs)
        return packed.text

    def keep_blobs(self, blobs: dict[str, bytes]) -> None:
        with self._lock:
            for name, data in blobs.items():
                if name not in self._stored:
                    self._batch.blobs[name] = data

    def pack(self, envelope: Any, what: str = "A record") -> Value:
        return self.keep(values.pack(envelope, self.store.sealer, what, envelope=True))

    def next_position(self) -> int:
        with self._lock:
            self._history.next_checkpoint += 1
            return self._history.next_checkpoint - 1

    def put(self, checkpoint: CheckpointRecord) -> None:
        with self._lock:
            self._history.add(checkpoint)
            self._batch.checkpoints[checkpoint.position] = checkpoint

    def entries(self, slot: str) -> Sequence[EntryRecord]:
        """What has been appended under this checkpoint, in any attempt."""
        return self._history.entries.get(slot, ())

    def add_entry(self, slot: str, kind: str, data: Value, event_id: str | None = None) -> EntryRecord:
        with self._lock:
            entry = EntryRecord(position=self._history.next_entry, slot=slot, kind=kind, event_id=event_id, data=data)
            self._history.add_entry(entry)
            self._batch.entries[entry.position] = entry
            return entry

    def put_entry(self, entry: EntryRecord) -> None:
        with self._lock:
            self._batch.entries[entry.position] = entry

    def put_wait(self, wait: WaitRecord) -> None:
        with self._lock:
            self._batch.waits[wait.position] = wait

    def put_message(self, message: MessageRecord, taker: WaitRecord | None = None) -> None:
        """A message and the wait that takes it go out in one commit."""
        with self._lock:
            self._batch.messages[message.position] = message
            if taker is not None:
                self.put_wait(taker)

    def put_child(self, child: QueuedChild) -> None:
        with self._lock:
            self._batch.children.append(child)

    def put_metadata(self, metadata: Value) -> None:
        with self._lock:
            self._batch.metadata = metadata

    def put_copy(self, source: History, original: CheckpointRecord, copy: CheckpointRecord) -> None:
        """Put a reused checkpoint, with the nested checkpoints and the entries of its original."""
        slots = {original.slot: copy.slot}
        nested = sorted(source.descendants(original.slot), key=lambda checkpoint: checkpoint.position)
        with self._lock:
            self.put(copy)
            for checkpoint in nested:
                assert checkpoint.parent is not None
                slot = checkpoint.slot if copy.slot == original.slot else hash_of(copy.slot, checkpoint.slot)[:16]
                slots[checkpoint.slot] = slot
                self.put(
                    dataclasses.replace(
                        checkpoint,
                        position=self.next_position(),
                        slot=slot,
                        parent=slots[checkpoint.parent],
                        idempotency_key=source.idempotency_key(checkpoint),
                        origin=checkpoint.slot if copy.origin else None,
                        reused=True,
                        reason=f"part of {copy.name}",
                        attempts=0,
                        influence=None,
                        cache_key=None,
                        started_at=copy.started_at,
                        ended_at=copy.started_at,
                    )
                )
            entries = [entry for slot in slots for entry in source.entries.get(slot, ())]
            for entry in sorted(entries, key=lambda entry: entry.position):
                self.add_entry(slots[entry.slot], entry.kind, entry.data, entry.event_id)

    async def ask_store(self, io: IOMode, operation: Callable[..., T], *arguments: Any) -> T:
        """Run an operation on the store without blocking an event loop. Its troubles stop the attempt."""
        try:
            return await io.run(self.store.database, operation, *arguments)
        except Exception as error:
            self._lifecycle.stop_for(error)
            raise

    async def load(self, io: IOMode, value: Value | None, view: View = View.EXACT) -> Any:
        return None if value is None else await self.ask_store(io, self.store.load, value, view)

    async def commit(
        self,
        io: IOMode,
        starting: CheckpointRecord | None = None,
        *,
        ending: CheckpointRecord | None = None,
        durable: bool = True,
    ) -> None:
        """Commit what the journal holds. What is `durable` will be on disk by the next `flush`."""
        if self._lifecycle.closed:
            raise Parked
        database = self.store.database
        if await self.ask_store(io, self._write, self._commit, starting, ending):
            raise self._lifecycle.interrupt(Cancelled())
        # Executions that commit in turns share their syncs, and keep the loop busy meanwhile.
        is_alone, self._commits_seen = database.commits == self._commits_seen + 1, database.commits
        if durable:
            self._unflushed = database.commits
            self._has_started_flush = is_alone and not (io.blocking or self._syncs_often)
            if self._has_started_flush:
                database.start_flush()  # the disk works while ADK prepares the next call

    async def check_in(self, io: IOMode) -> None:
        """Commit, and stop the attempt if the execution has been cancelled, as the start of a call would."""
        await self.commit(io, durable=False)
        execution = await self.ask_store(io, self.store.executions.get, self.lease.exec_id)
        if execution is not None and execution.status == ExecutionStatus.CANCELLED:
            raise self._lifecycle.interrupt(Cancelled())

    async def forget_crashes(self, io: IOMode) -> None:
        """The execution only waits for another, so it is not what has killed its owners."""
        with self._lock:
            has_crashed, self._has_crashed = self._has_crashed, False
            self._batch.ends_crashes |= has_crashed
        if has_crashed:
            await self.commit(io, durable=False)

    async def sync(self, io: IOMode) -> None:
        """`commit` and `flush` at once."""
        await self.commit(io, durable=False)
        self._unflushed = self.store.database.commits
        self._has_started_flush, self._syncs_often = False, True
        await self.flush(io)

    async def flush(self, io: IOMode) -> None:
        database = self.store.database
        if database.flushed < self._unflushed and self._has_started_flush:
            database.let_flush_end()
        if database.flushed < self._unflushed:
            with self.guarded():
                await io.flush(database, self._unflushed)

    def flush_before_acting(self) -> None:
        """A killed owner may have left commits unsynced. Sync before acting on them."""
        self._unflushed = self.store.database.commits

    def _commit(self, batch: Batch, starting: CheckpointRecord | None, ending: CheckpointRecord | None) -> bool:
        """True if the batch has children, and the execution was cancelled before they were queued."""
        if ending is not None:
            ending.ended_at = time.time()  # at each try, because other calls may end while the store is busy
            batch.checkpoints[ending.position] = ending
            if self._has_crashed and ending.status == CheckpointStatus.COMPLETED:  # others may run at each attempt
                batch.ends_crashes, self._has_crashed = True, False
        status = self.store.attempts.write(self.lease, batch, starting)
        with self._lock:
            for record in filter(None, (starting, ending)):
                self._history.add(record)
        return bool(batch.children) and status == ExecutionStatus.CANCELLED

    def end(self, ending: Ending) -> ExecutionRecord:
        return self._write(functools.partial(self.store.attempts.end, self.lease), ending)

    def _write(self, write: Callable[..., T], *arguments: Any) -> T:
        """One batch at a time and in order. The next is gathered meanwhile, so a slow store holds up no event loop."""
        is_slow, must_not_wait = self.store.database.threads is not None, this_thread.must_not_wait
        if (is_slow and must_not_wait) or not self._writing.acquire(blocking=not must_not_wait):
            raise Busy
        with self._lock:
            batch, self._batch = self._batch, Batch()
            if is_slow:  # a call may end meanwhile, and its row would name blobs that are only in the next batch
                batch.checkpoints = {at: dataclasses.replace(record) for at, record in batch.checkpoints.items()}
        try:
            written = write(batch, *arguments)
            self._stored.update(batch.blobs)
            return written
        except BaseException:
            with self._lock:
                self._batch = batch.under(self._batch)
            raise
        finally:
            self._writing.release()

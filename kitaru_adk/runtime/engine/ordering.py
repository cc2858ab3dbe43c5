"""Returning the results of concurrent function calls in the order in which they first came.

Code can see that order, through `as_completed` or a list that its branches append to, and may pass it on.
"""

import asyncio
import bisect
import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Final

from kitaru_adk.runtime.engine.failure_tracking import CLEANUP
from kitaru_adk.store.records import CheckpointRecord

logger = logging.getLogger("kitaru_adk")

_PATIENCE_SECONDS: Final = 1.0


class FinishOrder:
    """The finished function calls directly under one scope that have not yet been returned again."""

    def __init__(self, records: Iterable[CheckpointRecord]) -> None:
        self._due = sorted(
            (record.ended_at, record.slot, record.task)
            for record in records
            if record.kind == "function" and record.ended_at and not record.rerun and not record.task.endswith(CLEANUP)
        )
        self._returned: dict[str, Future[None]] = {}
        self._last_progress = 0.0
        self._lock = threading.Lock()

    async def await_turn(self, record: CheckpointRecord) -> None:
        began = time.monotonic()
        while earlier := self._predecessor(record):
            patience = max(began, self._last_progress) + _PATIENCE_SECONDS - time.monotonic()
            if patience > 0:
                await asyncio.wait([asyncio.wrap_future(earlier)], timeout=patience)
            else:
                logger.warning(
                    "A call that finished before %s() has not been made again, so recorded results now return in the "
                    "order in which they are asked for.",
                    record.name,
                )
                self._drop()

    def note_returned(self, record: CheckpointRecord) -> None:
        with self._lock:
            index = self._index(record)
            if index < len(self._due) and self._due[index][1] == record.slot:
                del self._due[index]
            self._last_progress = time.monotonic()
            if returned := self._returned.pop(record.slot, None):
                returned.set_result(None)

    def _predecessor(self, record: CheckpointRecord) -> Future[None] | None:
        """The return of the last call still due before this one, unless its own task has passed that call over."""
        with self._lock:
            if index := self._index(record):
                _, slot, task = self._due[index - 1]
                if task != record.task:
                    return self._returned.setdefault(slot, Future())
            return None

    def _index(self, record: CheckpointRecord) -> int:
        return bisect.bisect_left(self._due, (record.ended_at or 0.0, record.slot))

    def _drop(self) -> None:
        with self._lock:
            self._due.clear()
            while self._returned:
                self._returned.popitem()[1].set_result(None)

"""An execution's checkpoints as the rows of a tree, a page at a time."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from kitaru_adk.dashboard.paging import Page, page_of
from kitaru_adk.dashboard.verdicts import Verdicts
from kitaru_adk.runtime import Calls, Usage, status_of
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, ExecutionRecord, ExecutionStatus

STATES: Final = ("ran", "reused", "failed", "in_doubt", "running", "paused", "untracked", "would_run")
_NARROWEST_BAR: Final = 1.5


@dataclass(frozen=True)
class Row:
    record: CheckpointRecord
    depth: int
    state: str
    remark: str | None
    tokens: int
    bar: tuple[float, float]
    """Its start and its width, in per cent."""


class Timeline:
    """It reads every checkpoint's row, and decodes only those of the page."""

    def __init__(self, store: Store, execution: ExecutionRecord) -> None:
        self._store, self._execution = store, execution
        self.is_live = store.executions.has_live_owner(execution)
        self.records = {record.slot: record for record in store.executions.checkpoints(execution.number)}
        self._children: dict[str | None, list[CheckpointRecord]] = collections.defaultdict(list)
        for record in self.records.values():
            self._children[record.parent if record.parent in self.records else None].append(record)
        self.states = {slot: self._state(record) for slot, record in self.records.items()}
        self.counts = collections.Counter(self.states.values())
        self.calls = Calls(store, execution, list(self.records.values()))
        self.usage = self.calls.meter.total()
        self.verdicts = Verdicts(store, execution)

    def page(self, number: int | None, *, only: str | None, showing: str | None) -> Page[Row]:
        """The page of this number, else the one that holds the slot `showing`. `only` is a state."""
        listed = [(record, depth) for record, depth in self._walk() if only in (None, self.states[record.slot])]
        index = next((index for index, (record, _) in enumerate(listed) if record.slot == showing), 0)
        shown = page_of(listed, number, holding=index)
        bars = self._bars([record for record, _ in shown.rows])
        rows = [
            Row(
                record=record,
                depth=0 if only else depth,
                state=self.states[record.slot],
                remark=self.verdicts.remark_on(record),
                tokens=(self.calls.meter.of(record) or Usage()).total_tokens,
                bar=bars[record.slot],
            )
            for record, depth in shown.rows
        ]
        return Page(rows, shown.number, shown.count)

    def _walk(self) -> Iterator[tuple[CheckpointRecord, int]]:
        waiting = [(record, 0) for record in reversed(self._children[None])]
        while waiting:
            record, depth = waiting.pop()
            yield record, depth
            waiting += ((child, depth + 1) for child in reversed(self._children.get(record.slot, ())))

    def _state(self, record: CheckpointRecord) -> str:
        is_parked = self._execution.status in (ExecutionStatus.WAITING, ExecutionStatus.QUEUED)
        if record.status == CheckpointStatus.RUNNING and is_parked and self._holds_calls(record):
            return "paused"  # a call inside it has parked the execution
        status = status_of(record, self.is_live)
        return ("reused" if record.reused else "ran") if status is CheckpointStatus.COMPLETED else str(status)

    def _holds_calls(self, record: CheckpointRecord) -> bool:
        return record.slot in self._children

    def _bars(self, records: list[CheckpointRecord]) -> dict[str, tuple[float, float]]:
        """On an axis without the time in which no call ran: a day's wait would shrink every call to nothing."""
        latest = max((record.ended_at or record.started_at for record in records), default=0.0)
        spans = {}
        for record in records:
            goes_on = self.states[record.slot] == "running" or self._holds_calls(record)
            spans[record.slot] = record.started_at, record.ended_at or (latest if goes_on else record.started_at)
        changes = collections.Counter[float]()
        for record in records:
            (start, end), weight = spans[record.slot], int(not self._holds_calls(record))
            changes[start] += weight
            changes[end] -= weight
        moments = sorted(changes)
        places, busy, running = dict.fromkeys(moments, 0.0), 0.0, 0
        for moment, later in itertools.pairwise(moments):
            running += changes[moment]
            places[later] = busy = busy + (later - moment if running > 0 else 0)
        scale = (100 - _NARROWEST_BAR) / (busy or 1)
        return {
            slot: (places[start] * scale, max(places[end] - places[start], 0) * scale + _NARROWEST_BAR)
            for slot, (start, end) in spans.items()
        }

"""An execution's checkpoints as the rows of a tree, a page at a time."""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from kitaru_adk.client import conversations
from kitaru_adk.dashboard import excerpts
from kitaru_adk.dashboard.paging import Page, page_of
from kitaru_adk.dashboard.verdicts import Verdicts
from kitaru_adk.runtime import Calls, Usage, status_of
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, ExecutionRecord, ExecutionStatus, Value
from kitaru_adk.values import View, members

STATES: Final = ("ran", "reused", "failed", "denied", "in_doubt", "running", "paused", "untracked", "would_run")
_NARROWEST_BAR: Final = 1.5


@dataclass(frozen=True)
class Row:
    record: CheckpointRecord
    depth: int
    state: str
    preview: str
    remark: str | None
    spent_tokens: int
    reused_tokens: int
    bar: tuple[float, float]
    """Its start and its width, in per cent."""


class Timeline:
    """It reads every checkpoint's row, and decodes only those of the page."""

    def __init__(self, store: Store, execution: ExecutionRecord) -> None:
        self._store, self._execution = store, execution
        self.calls = Calls(store, execution)
        self.is_live = self.calls.is_live
        self.records = {record.slot: record for record in self.calls.records}
        self._children: dict[str | None, list[CheckpointRecord]] = collections.defaultdict(list)
        for record in self.records.values():
            self._children[record.parent if record.parent in self.records else None].append(record)
        self.states = {slot: self._state(record) for slot, record in self.records.items()}
        self.counts = collections.Counter(self.states.values())
        self.verdicts = Verdicts(store, execution)
        self.waits = store.executions.waits(execution.number)
        self._pauses = sorted((wait.opened_at, wait.settled_at) for wait in self.waits if wait.settled_at)

    @functools.cached_property
    def cause(self) -> CheckpointRecord | None:
        """The innermost call whose error failed the execution. None if the flow's own code raised."""
        if self._execution.status != ExecutionStatus.FAILED:
            return None
        unhandled = [record for record in self.records.values() if record.failure and record.rerun]
        holders = {record.parent for record in unhandled}
        innermost = [record for record in unhandled if record.slot not in holders]
        message = functools.partial(_message, self._store)
        alike = (record for record in innermost if message(record.failure) == message(self._execution.failure))
        return next(itertools.chain(alike, innermost), None)

    @property
    def focus(self) -> CheckpointRecord | None:
        """The call that a reader has most likely come for: the one that failed it, or the last that is unfinished."""
        unfinished = (slot for slot in reversed(self.states) if self.states[slot] in ("running", "in_doubt", "paused"))
        return self.cause or self.records.get(next(unfinished, ""))

    @property
    def sessions(self) -> list[CheckpointRecord]:
        """A turn for each session that the execution has spoken in."""
        turns = (record for record in self.records.values() if record.session_id is not None)
        return list({(turn.app_name, turn.user_id, turn.session_id): turn for turn in turns}.values())

    def preview(self, record: CheckpointRecord) -> str:
        """A model call's agent, a turn's message, or any other call's arguments."""
        if record.kind == "model":
            return excerpts.line(record.branch.rpartition("|")[2])
        kind = "gather" if record.kind == "flow" and record.read_only else record.kind
        return _preview(self._store, kind, record.inputs) if record.inputs else ""

    def has_pauses(self, record: CheckpointRecord) -> bool:
        """Whether it stood still between its start and its end, for another try or for an answer."""
        first = bisect.bisect_left(self._pauses, (record.started_at,))
        was_parked = any(settled_at <= (record.ended_at or 0) for _, settled_at in self._pauses[first : first + 1])
        return record.attempts > 1 or was_parked

    def page(self, number: int | None, *, only: str | None, containing: str, showing: str | None) -> Page[Row]:
        """The page of this number, else the one that holds the slot `showing`. `only` is a state."""
        listed = [(record, depth) for record, depth in self._walk() if only in (None, self.states[record.slot])]
        if wanted := containing.strip().casefold():
            listed = [(record, depth) for record, depth in listed if wanted in self._words(record).casefold()]
        index = next((index for index, (record, _) in enumerate(listed) if record.slot == showing), 0)
        shown = page_of(listed, number, holding=index)
        bars = self._bars([record for record, _ in shown.rows])
        rows = [
            Row(
                record=record,
                depth=0 if only or wanted else depth,
                state=self.states[record.slot],
                preview=self.preview(record),
                remark=self.verdicts.remark_on(record),
                spent_tokens=(self.calls.meter.of(record, reused=False) or Usage()).total_tokens,
                reused_tokens=(self.calls.meter.of(record, reused=True) or Usage()).total_tokens,
                bar=bars[record.slot],
            )
            for record, depth in shown.rows
        ]
        return Page(rows, shown.number, shown.count)

    def _words(self, record: CheckpointRecord) -> str:
        return (
            f"{record.slot} {record.kind} {record.name} {self.preview(record)} {_message(self._store, record.failure)}"
        )

    def _walk(self) -> Iterator[tuple[CheckpointRecord, int]]:
        waiting = [(record, 0) for record in reversed(self._children[None])]
        while waiting:
            record, depth = waiting.pop()
            yield record, depth
            waiting += ((child, depth + 1) for child in reversed(self._children.get(record.slot, ())))

    def _state(self, record: CheckpointRecord) -> str:
        if self.calls.is_paused(record):
            return "paused"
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
            start, end = spans[record.slot]
            weight = int(not (self._holds_calls(record) or self.has_pauses(record)))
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


def _message(store: Store, failure: Value | None) -> str:
    return "{type}: {message}".format_map(store.load(failure, View.JSON)) if failure else ""


@functools.lru_cache(maxsize=20_000)  # a page is fetched again each second, and arguments can be large
def _preview(store: Store, kind: str, inputs: Value) -> str:
    stored = members(inputs, store.blob).get("arguments")
    arguments = store.load(stored.decode(), View.JSON) if stored else {}
    if kind == "gather":  # it names the children by the slots of their starts, which would pass for their ids
        count = len(arguments.get("children", ()))
        return f"{count:,} children" if count > 1 else ""
    if kind != "turn":
        return excerpts.arguments_line(arguments)
    said = conversations.of_content(arguments.get("message"))
    others = (_in_words(part) for part in said.parts if part.kind in ("result", "attachment"))
    return excerpts.line(said.text or next(others, ""))


def _in_words(part: conversations.Part) -> str:
    if part.kind == "attachment":
        return "an attachment"
    is_confirmed = part.value.get("confirmed") if part.is_handoff and isinstance(part.value, dict) else None
    return "an approval" if is_confirmed is True else "a denial" if is_confirmed is False else "an answer"

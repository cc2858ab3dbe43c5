"""Two executions side by side: their checkpoints in rows, where they part, and what each spent."""

import collections
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from kitaru_adk.client.comparison.alignment import aligned
from kitaru_adk.client.comparison.changes import Change, Reader, between
from kitaru_adk.client.comparison.spending import Spending, spending
from kitaru_adk.runtime import Calls, Checkpoint, Execution, History, execution_view, moment
from kitaru_adk.settings import UNSET
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord, Value, WaitRecord, WaitStatus

_MOST_NAMED: Final = 5
_SAID: Final = ("content", "output", "error_code")
"""The fields of a model's response or of an event that are compared. Token counts and ids would always differ."""


class Match(enum.StrEnum):
    """How the two sides of a row compare."""

    SAME = "same"
    CHANGED = "changed"
    ONLY_IN_A = "only_in_a"
    ONLY_IN_B = "only_in_b"


@dataclass(frozen=True)
class Row:
    """A checkpoint of execution A beside its counterpart in B. One side may be missing."""

    match: Match
    depth: int
    """How many checkpoints it is nested in."""
    a: Checkpoint | None
    b: Checkpoint | None
    summary: str | None
    """For a changed row, such as "instruction, result changed"."""
    _changes: Callable[[], list[Change]] = field(default=list, repr=False, compare=False)

    @property
    def checkpoint(self) -> Checkpoint:
        """B's, or A's if B has none."""
        found = self.b or self.a
        assert found is not None
        return found

    @functools.cached_property
    def changes(self) -> list[Change]:
        """With old and new values. For a model call this loads both conversations, so ask only for rows on show."""
        return self._changes()


@dataclass(frozen=True)
class Parting:
    """The first difference between two executions."""

    place: Literal["inputs", "checkpoint", "wait", "outcome"]
    row: Row | None
    """Set if the place is a checkpoint."""
    changes: list[Change]
    """Empty for a checkpoint that only one side has."""


@dataclass(frozen=True)
class Comparison:
    """What `executions.diff` found: where two executions, A and B, differ, and what each reused and spent."""

    a: Execution
    b: Execution
    inputs: list[Change]
    """Of the flows: their names and arguments."""
    rows: list[Row]
    """In A's order, each followed by those nested in it."""
    answers: list[Change]
    """To waits of the same name."""
    outcome: list[Change]
    """Of the flows: status, result and error."""
    parting: Parting | None
    """The first point at which they differ, if there is one."""
    spending_a: Spending
    spending_b: Spending


def compare(store: Store, a: ExecutionRecord, b: ExecutionRecord) -> Comparison:
    return _Comparer(store, History.read(store, a), History.read(store, b)).comparison()


class _Comparer:
    def __init__(self, store: Store, a: History, b: History) -> None:
        self._store, self._reader, self._a, self._b = store, Reader(store), a, b
        self._calls = [Calls(store, side.execution, list(side.checkpoints.values())) for side in (a, b)]

    def comparison(self) -> Comparison:
        store, reader, a, b = self._store, self._reader, self._a.execution, self._b.execution
        pairs = list(aligned(self._a, self._b))
        rows = [self._row(depth, *pair) for depth, pair in pairs]
        inputs = between("flow", a.flow, b.flow) + reader.by_name("flow argument", a.inputs, b.inputs)
        answers = list(self._answers())
        outcome = between("status", str(a.status), str(b.status)) + self._errors(a.failure, b.failure)
        outcome += reader.compare("result", a.result, b.result)

        first = _first_to_differ(rows, [bool(old and new and old.key == new.key) for _, (old, new) in pairs])
        parting = None
        if inputs:
            parting = Parting("inputs", None, inputs)
        elif answers and (first is None or _is_asked_before(answers[0][0], first)):
            parting = Parting("wait", None, answers[0][1])
        elif first is not None:
            parting = Parting("checkpoint", first, first.changes)
        elif outcome:
            parting = Parting("outcome", None, outcome)
        return Comparison(
            a=execution_view(store, a),
            b=execution_view(store, b),
            inputs=inputs,
            rows=rows,
            answers=[change for _, changes in answers for change in changes],
            outcome=outcome,
            parting=parting,
            spending_a=spending(store, a.exec_id, self._calls[0]),
            spending_b=spending(store, b.exec_id, self._calls[1]),
        )

    def _row(self, depth: int, old: CheckpointRecord | None, new: CheckpointRecord | None) -> Row:
        a = None if old is None else self._calls[0].view(old)
        b = None if new is None else self._calls[1].view(new)
        if old is None or new is None:
            return Row(Match.ONLY_IN_B if old is None else Match.ONLY_IN_A, depth, a, b, None)
        names = list(dict.fromkeys(change.what for change in self._changes(old, new, opens_history=False)))
        if not names:
            return Row(Match.SAME, depth, a, b, None)
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        changes = functools.partial(self._changes, old, new, opens_history=True)
        return Row(Match.CHANGED, depth, a, b, f"{', '.join(names[:_MOST_NAMED])}{more} changed", changes)

    def _changes(self, old: CheckpointRecord, new: CheckpointRecord, *, opens_history: bool) -> list[Change]:
        reader, changes = self._reader, []
        if old.key != new.key:
            changes = reader.inputs(old.inputs, new.inputs, opens_history=opens_history)
            changes = changes or between("name", old.name, new.name)
            changes = changes or between("the type of an input", f"sha256:{old.key}", f"sha256:{new.key}")
        changes += between("status", str(old.status), str(new.status)) + self._errors(old.failure, new.failure)
        if old.result and new.result and old.result != new.result and not self._are_told_by_calls(old, new):
            changes += between("result", self._result(self._a, old), self._result(self._b, new))
        if old.kind == "tool" and old.effects != new.effects and old.status == new.status:
            written = (reader.fields(record.effects).get("state") for record in (old, new))
            changes += reader.by_name("written state key", *written)
        return changes

    def _are_told_by_calls(self, old: CheckpointRecord, new: CheckpointRecord) -> bool:
        """Whether these are turns whose calls have rows of their own."""
        inside = (side.children.get(turn.slot, ()) for side, turn in ((self._a, old), (self._b, new)))
        return old.kind == "turn" and all(any(call.kind != "function" for call in calls) for calls in inside)

    def _result(self, side: History, record: CheckpointRecord) -> Any:
        if record.kind == "turn":
            entries = (entry for entry in side.entries.get(record.slot, ()) if entry.event_id)
            return [_said(self._reader.load(entry.data)["event"]) for entry in entries]
        result = self._reader.load(record.result)
        return list(map(_said, result)) if record.kind == "model" else result

    def _errors(self, old: Value | None, new: Value | None) -> list[Change]:
        def text(stored: Value | None) -> Any:
            return UNSET if stored is None else "{type}: {message}".format_map(self._reader.load(stored))

        return [] if old == new else between("error", text(old), text(new))

    def _answers(self) -> Iterator[tuple[WaitRecord, list[Change]]]:
        """Each wait of A that B has settled otherwise."""
        theirs: dict[str, collections.deque[WaitRecord]] = collections.defaultdict(collections.deque)
        for wait in filter(_is_asked, self._b.waits):
            theirs[wait.name].append(wait)
        for wait in filter(_is_asked, self._a.waits):
            if theirs[wait.name]:
                old, new = self._answer(wait), self._answer(theirs[wait.name].popleft())
                if changes := between(f"answer to {wait.name!r}", old, new):
                    yield wait, changes

    def _answer(self, wait: WaitRecord) -> Any:
        return self._reader.load(wait.answer)["value"] if wait.status == WaitStatus.ANSWERED else UNSET


def _first_to_differ(rows: list[Row], equal_inputs: list[bool]) -> Row | None:
    """A call that only ended differently comes after the calls inside it, which may be why."""
    found = None
    for row, began_alike in zip(rows, equal_inputs, strict=True):
        if found is not None and row.depth <= found.depth:
            break
        if row.match is not Match.SAME:
            found = row
            if not began_alike:
                break
    return found


def _is_asked(wait: WaitRecord) -> bool:
    return not wait.timer and wait.status != WaitStatus.WITHDRAWN


def _is_asked_before(wait: WaitRecord, row: Row) -> bool:
    return row.a is None or moment(wait.opened_at) <= row.a.started_at


def _said(fields: dict[str, Any]) -> dict[str, Any]:
    said = {name: fields[name] for name in _SAID if name in fields}
    return said | ({"state": delta} if (delta := fields.get("actions", {}).get("state_delta")) else {})

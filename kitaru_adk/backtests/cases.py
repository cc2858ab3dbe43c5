"""A case of a backtest, and how its two sides are compared."""

import collections
import enum
import itertools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeAlias

from kitaru_adk.backtests.runs import Line, Run, ToolCall
from kitaru_adk.runtime import Note, Usage

ChangeKind: TypeAlias = Literal[
    "failed",
    "unconfirmed",
    "added",
    "stopped",
    "removed",
    "arguments",
    "order",
    "checkpoint",
    "result",
    "reply",
    "not_run",
]

_CODE: Final = "executable code"
_CONFIRMATION_REQUEST: Final = "adk_request_confirmation"  # importing ADK's name would slow every command


class Outcome(enum.StrEnum):
    """How a case ended, from the best to the worst. Each member equals its string, such as `"same"`."""

    SAME = "same"
    NEW_WORDING = "new_wording"
    NEW_CALLS = "new_calls"
    STOPPED = "stopped"
    FAILED = "failed"


def severity(outcome: Outcome) -> int:
    """Higher for a worse one."""
    return list(Outcome).index(outcome)


@dataclass(frozen=True)
class Change:
    """One way in which a case differs from its recording."""

    kind: ChangeKind
    name: str = ""
    """Of the tool, the checkpoint, the question or the error's class."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    """One recorded execution, and what today's code made of it. With `repeats`, it shows the worst of its runs."""

    exec_id: str
    outcome: Outcome
    reason: str | None = None
    """Why it stopped or failed."""
    stopped_at: ToolCall | None = None
    """The call that had no record, or whose confirmation had no answer."""
    was_run: bool = True
    """False if `max_cost_usd` stopped it."""
    changes: list[Change] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    """Of each of its runs."""
    control: list[Outcome] = field(default_factory=list)
    """For each time that its recorded requests were sent again, how the answers compared with the recorded ones."""
    scores: dict[str, float | bool] = field(default_factory=dict)
    """With `repeats`, the mean of its runs."""
    score_errors: dict[str, str] = field(default_factory=dict)
    _before: bytes
    _after: bytes
    _costs: tuple[tuple[Usage, float], tuple[Usage, float]]
    """Each side's tokens and seconds, so that totals need not open the sides."""

    @property
    def before(self) -> Run:
        """What the recorded execution did."""
        return Run._thawed(self._before)

    @property
    def after(self) -> Run:
        """What today's code did."""
        return Run._thawed(self._after)

    def __repr__(self) -> str:
        return f"Case({self.exec_id!r}, {self.outcome.value}{f': {self.reason}' if self.reason else ''})"


def make_case(exec_id: str, outcome: Outcome, before: Run, after: Run, **fields: Any) -> Case:
    """The case of one run."""
    return Case(
        exec_id=exec_id,
        outcome=outcome,
        outcomes=[outcome],
        _before=before._frozen(),
        _after=after._frozen(),
        _costs=((before.usage, before.model_seconds), (after.usage, after.model_seconds)),
        **fields,
    )


class Comparer:
    """Says how two runs differ. `ignored` arguments are written "reason", or "refund.reason" for one tool's."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = frozenset(ignored)

    def compare(self, before: Run, after: Run) -> tuple[Outcome, list[Change]]:
        """For a run that came as far as its source."""
        if changes := list(self._call_changes(before, after)):
            return Outcome.NEW_CALLS, changes
        changes = [Change("checkpoint", name) for name in self._other_arguments(before.checkpoints, after.checkpoints)]
        if _said(before) != _said(after):
            changes.append(Change("reply"))
        elif _text([before.result, before.error]) != _text([after.result, after.error]):
            changes.append(Change("result"))
        return Outcome.NEW_WORDING if changes else Outcome.SAME, changes

    def so_far(self, before: Run, after: Run) -> list[Change]:
        """For a run that ended early, of which it is not known what it would still have called."""
        more = _counts(after) - _counts(before)
        unknown = collections.Counter(map(self._key, _calls(after))) - collections.Counter(
            map(self._key, _calls(before))
        )
        others = dict.fromkeys(name for name, _ in unknown if name not in more)
        return [Change("added", name) for name in more] + [Change("arguments", name) for name in others]

    def _call_changes(self, before: Run, after: Run) -> Iterator[Change]:
        old, new = _counts(before), _counts(after)
        changes = [Change("added", name) for name in new - old] + [Change("removed", name) for name in old - new]
        others = self._other_arguments(_calls(before), _calls(after))
        changes += [Change("arguments", name) for name in others if old[name] == new[name]]
        changes += [Change("unconfirmed", name) for name in no_longer_confirmed(before, after)]
        yield from changes
        if not changes and self._order(before) != self._order(after):
            yield Change("order")

    def _other_arguments(self, old: list[ToolCall], new: list[ToolCall]) -> list[str]:
        before, now = (collections.Counter(map(self._key, calls)) for calls in (old, new))
        return list(dict.fromkeys(name for name, _ in (now - before) + (before - now)))

    def _key(self, call: ToolCall) -> tuple[str, str]:
        ignored = self._ignored
        kept = {k: v for k, v in call.arguments.items() if k not in ignored and f"{call.name}.{k}" not in ignored}
        return call.name, _text(kept)

    def _order(self, run: Run) -> list[Any]:
        """Each turn's calls, agent by agent. Agents that run side by side, and calls made together, have no order."""

        def of_turn(turn: list[Line]) -> list[Any]:
            by_agent: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
            for (author, _), together in itertools.groupby(filter(_is_call, turn), lambda ln: (ln.author, ln.event)):
                by_agent[author] += sorted(self._key(_as_call(line)) for line in together)
            return sorted(by_agent.values())

        return [list(filter(None, map(of_turn, run.turns))), sorted(filter(None, map(of_turn, run.inner_turns)))]


def has_new_calls(case: Case) -> bool:
    """Also true of a case that stopped or failed, if it had left the recorded calls by then."""
    kinds = {change.kind for change in case.changes}
    return Outcome.NEW_CALLS in case.outcomes or not kinds.isdisjoint(("added", "arguments", "unconfirmed"))


def awaiting_confirmation(before: Run, after: Run, wait: str) -> ToolCall | None:
    """The call that a wait of this name asks about, preferring one that the source never asked about."""
    recorded = _to_confirm(before.turns)
    asked = [call for call in _to_confirm(after.turns[-1:]) if wait == f"confirm_{call.name}"]
    return min(asked, key=lambda call: call in recorded, default=None)


def _to_confirm(turns: list[list[Line]]) -> list[ToolCall]:
    requests = (line for turn in turns for line in turn if line.kind == "call" and line.name == _CONFIRMATION_REQUEST)
    calls = (line.value.get("originalFunctionCall") or {} for line in requests)
    return [ToolCall(call.get("name", ""), call.get("args") or {}) for call in calls]


def no_longer_confirmed(before: Run, after: Run) -> list[str]:
    """The tools that ask for fewer confirmations, and have more calls that ask for none."""
    old, new = (collections.Counter(call.name for call in _to_confirm(run.turns)) for run in (before, after))
    unasked = (_counts(after) - new) - (_counts(before) - old)
    return [name for name in old - new if name in unasked]


def _is_call(line: Line) -> bool:
    return (line.kind == "call" and not line.is_handoff) or (line.kind == "other" and line.name == _CODE)


def _as_call(line: Line) -> ToolCall:
    return ToolCall(line.name, line.value)


def _calls(run: Run) -> list[ToolCall]:
    return [_as_call(line) for turn in (*run.turns, *run.inner_turns) for line in turn if _is_call(line)]


def _counts(run: Run) -> collections.Counter[str]:
    return collections.Counter(call.name for call in (*_calls(run), *run.checkpoints))


def _said(run: Run) -> list[Any]:
    """Each agent's texts, outputs and errors, turn by turn."""

    def of_turn(turn: list[Line]) -> list[list[str]]:
        by_agent = collections.defaultdict(list)
        for line in turn:
            if line.author != "user" and line.kind in ("text", "error", "attachment", "other") and not _is_call(line):
                by_agent[line.author].append(_text(line.value))
        return sorted(by_agent.values())

    return [list(map(of_turn, run.turns)), sorted(map(of_turn, run.inner_turns))]


def _text(value: Any) -> str:
    return json.dumps(_with_whole_numbers(value), sort_keys=True)


def _with_whole_numbers(value: Any) -> Any:
    """One provider sends 40 where another sends 40.0."""
    if isinstance(value, dict):
        return {name: _with_whole_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value

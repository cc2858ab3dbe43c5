"""What a backtest found, as figures, as text and as JSON."""

import collections
import dataclasses
import functools
import json
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, get_args

from kitaru_adk import hints
from kitaru_adk.backtests import intervals, page, wording
from kitaru_adk.backtests.cases import Case, Change, ChangeKind, Outcome, has_new_calls, severity
from kitaru_adk.backtests.intervals import Estimate
from kitaru_adk.backtests.runs import Run
from kitaru_adk.client import files
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import Usage

_HEADLINES: Final[dict[ChangeKind, str]] = {
    "failed": "{cases} failed with `{name}`",
    "unconfirmed": "`{name}` no longer asks for confirmation in {cases}",
    "added": "`{name}` is now called in {number} more {noun}",
    "stopped": "{cases} stopped at `{name}`, for which the recording has no answer",
    "removed": "`{name}` is now called less often in {cases}",
    "arguments": "`{name}` has other arguments in {cases}",
    "order": "The same calls come in another order in {cases}",
    "checkpoint": "Checkpoint `{name}` has other arguments in {cases}",
    "result": "The result differs in {cases}",
    "reply": "A reply is worded differently in {cases}",
    "not_run": "{cases} could not be run within max_cost_usd",
}
_CASES_SHOWN: Final = 10
_GROUPS_SHOWN: Final = 20


@dataclass(frozen=True)
class ChangeGroup:
    """The cases that have one change in common."""

    change: Change
    cases: list[Case] = field(repr=False)

    def __str__(self) -> str:
        number, noun = f"{len(self.cases):,}", "case" if len(self.cases) == 1 else "cases"
        return _HEADLINES[self.change.kind].format(
            name=self.change.name, number=number, noun=noun, cases=f"{number} {noun}"
        )


@dataclass(frozen=True)
class Totals:
    """What one side of the compared cases takes. A reused call counts as it did when it was made."""

    usage: Usage
    median_seconds: float
    """How long a case waits for its models."""
    slowest_seconds: float
    """The same, at the 95th percentile."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What `backtest` found. `print` it, `save` it, or `check` it in a test."""

    flow: str
    cases: list[Case]
    spent: Usage
    """What this backtest itself paid for, with its control and its judges."""
    seconds: float
    repeats: int
    has_control: bool
    scorers: list[str]

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """How many cases have each outcome. They add up to all."""
        found = collections.Counter(case.outcome for case in self.cases)
        return {outcome.value: found[outcome] for outcome in Outcome}

    @property
    def not_run(self) -> list[Case]:
        """The cases that `max_cost_usd` stopped. They count as `stopped`, and are in no share, score or total."""
        return [case for case in self.cases if not case.was_run]

    @functools.cached_property
    def shares(self) -> dict[str, Estimate]:
        """The share of runs with each outcome."""
        return _shares([case.outcomes for case in self.cases if case.was_run], list(Outcome))

    @functools.cached_property
    def control(self) -> dict[str, Estimate]:
        """`shares`, for the old agent against its own recordings. Empty if no recorded request was sent again."""
        return _shares([case.control for case in self.cases if case.control], list(Outcome)[:3])

    @functools.cached_property
    def beyond_noise(self) -> Estimate | None:
        """How much more often today's code leaves the recorded tool calls than the old agent does. Needs `control`."""
        both = [case for case in self.cases if case.control and case.was_run]
        ours, theirs = ([_departing(getattr(case, name)) for case in both] for name in ("outcomes", "control"))
        return intervals.difference(ours, theirs) if both else None

    @functools.cached_property
    def scores(self) -> dict[str, Estimate]:
        """Each scorer's mean, over the cases that it gave a score."""
        found = {}
        for name in self.scorers:
            if given := [case.scores[name] for case in self.cases if name in case.scores]:
                is_share = all(0 <= each <= 1 for each in given) and any(isinstance(each, bool) for each in given)
                found[name] = (intervals.share if is_share else intervals.mean)(given)
        return found

    @functools.cached_property
    def changes(self) -> list[ChangeGroup]:
        """The worst kind first, and then the most common."""
        grouped = collections.defaultdict(list)
        for case in self.worst_first():
            for change in case.changes:
                grouped[change].append(case)
        ranks = get_args(ChangeKind)
        ordered = sorted(grouped, key=lambda change: (ranks.index(change.kind), -len(grouped[change]), change.name))
        return [ChangeGroup(change, grouped[change]) for change in ordered]

    @functools.cached_property
    def compared(self) -> list[Case]:
        """The cases that neither stopped nor failed. A part of a conversation would only look cheaper."""
        return [case for case in self.cases if case.outcome not in (Outcome.STOPPED, Outcome.FAILED)]

    @functools.cached_property
    def before(self) -> Totals:
        """Tokens, dollars and latency as they were recorded."""
        return _totals([case._costs[0] for case in self.compared])

    @functools.cached_property
    def after(self) -> Totals:
        """Tokens, dollars and latency with today's code."""
        return _totals([case._costs[1] for case in self.compared])

    def worst_first(self) -> list[Case]:
        """The cases, from those that failed to those that are the same. Those that were not run come last."""
        return sorted(self.cases, key=lambda case: (not case.was_run, -severity(case.outcome)))

    def problems(
        self, fail_on: Iterable[str] = ("new_calls", "stopped", "failed"), min_score: Mapping[str, float] | None = None
    ) -> list[str]:
        """What `check` would fail for, one sentence each."""
        outcomes, least = checked_criteria(fail_on, min_score, self.scorers)
        found = []
        for outcome in outcomes:
            if ids := [case.exec_id for case in self.cases if _counts_as(case, outcome)]:
                more = f" and {len(ids) - 5:,} more" if len(ids) > 5 else ""
                found.append(f"{len(ids):,} of {len(self.cases):,} cases: {outcome} ({', '.join(ids[:5])}{more}).")
        for name, bound in least.items():
            if errors := self._errors_of(name):
                found.append(f"The scorer {name} failed on {len(errors):,} cases, first with {errors[0]}.")
            elif name not in self.scores:
                found.append(f"The scorer {name} gave no case a score.")
            elif self.scores[name].value < bound:
                found.append(f"The score {name} is {self.scores[name]}, which is below {bound:g}.")
        if (outcomes or least) and (skipped := self.not_run):
            found.append(f"{len(skipped):,} cases were not run: {skipped[0].reason}.")
        return found

    def check(
        self, fail_on: Iterable[str] = ("new_calls", "stopped", "failed"), min_score: Mapping[str, float] | None = None
    ) -> None:
        """Raise `AssertionError` for a case with one of these outcomes or that was not run, or too low a score."""
        __tracebackhide__ = True
        if problems := self.problems(fail_on, min_score):
            raise AssertionError(hints.printable("\n".join([*problems, "", str(self)])))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as one self-contained page if the path ends in `.html`, or as JSON if it ends in `.json`."""
        is_page = is_page_path(path)
        pieces = page.render(self) if is_page else json.JSONEncoder(indent=2).iterencode(self.to_json())
        with files.replacing(Path(path)) as file:
            for piece in pieces:
                file.write(piece.encode(errors="backslashreplace"))

    def to_json(self) -> dict[str, Any]:
        """All of it, as plain dicts and lists."""

        def each(estimates: dict[str, Estimate]) -> dict[str, Any]:
            return {name: dataclasses.asdict(estimate) for name, estimate in estimates.items()}

        return {
            "flow": self.flow,
            "counts": self.counts,
            "not_run": len(self.not_run),
            "repeats": self.repeats,
            "shares": each(self.shares),
            "control": each(self.control),
            "beyond_noise": self.beyond_noise and dataclasses.asdict(self.beyond_noise),
            "scores": each(self.scores),
            "changes": [
                vars(group.change) | {"text": str(group), "exec_ids": [case.exec_id for case in group.cases]}
                for group in self.changes
            ],
            "before": dataclasses.asdict(self.before),
            "after": dataclasses.asdict(self.after),
            "spent": dataclasses.asdict(self.spent),
            "seconds": self.seconds,
            "cases": list(map(_case_json, self.cases)),
        }

    def __repr__(self) -> str:
        return f"Report({self.flow!r}, {self.counts})"

    def __str__(self) -> str:
        return "\n".join(hints.printable(line).replace("\n", "\\n") for line in self._lines())

    def _lines(self) -> Iterator[str]:
        times = f", {self.repeats} times each" if self.repeats > 1 else ""
        yield f"Backtest of {self.flow}: {len(self.cases):,} {'case' if len(self.cases) == 1 else 'cases'}{times}"
        rows = [["Outcome", "Cases", "Share of runs (95% interval)", "The old agent again" if self.control else ""]]
        for name, count in self.counts.items():
            rows.append([name, f"{count:,}", str(self.shares.get(name, "")), str(self.control.get(name, ""))])
        yield from _table(rows)
        if self.has_control:
            yield from ("", wording.noise_in_words(self.beyond_noise))
        yield from _table([["Changes"], *([f"  {group}"] for group in self.changes[:_GROUPS_SHOWN])])
        worst = [case for case in self.worst_first()[:_CASES_SHOWN] if case.outcome is not Outcome.SAME]
        yield from _table(
            [["Worst cases", "", ""], *([f"  {c.exec_id}", c.outcome, wording.gist(c)[:100]] for c in worst)]
        )
        rows = [["Score", "Mean (95% interval)", "Cases", ""]]
        for name in self.scorers:
            score, errors = self.scores.get(name), self._errors_of(name)
            trouble = f"failed on {len(errors):,}, first with {errors[0][:100]}" if errors else ""
            rows.append([name, str(score or "none"), f"{score.cases if score else 0:,}", trouble])
        yield from _table(rows)
        if self.compared:
            rows = [[name, form(before), form(after)] for name, before, after, form in self._measures()]
            noun = "case" if len(self.compared) == 1 else "cases"
            yield from _table([[f"Over {len(self.compared):,} {noun}", "Before", "After"], *rows])
        cost = wording.cost(self.spent.cost_usd)
        yield from (
            "",
            f"The backtest took {self.seconds:.1f} s, and spent {self.spent.total_tokens:,} tokens ({cost}).",
        )

    def _errors_of(self, scorer: str) -> list[str]:
        return [case.score_errors[scorer] for case in self.cases if scorer in case.score_errors]

    def _measures(self) -> list[tuple[str, Any, Any, Callable[[Any], str]]]:
        """Each with its name, its value before and after, and how to write those."""
        before, after = self.before, self.after
        return [
            ("Tokens", before.usage.total_tokens, after.usage.total_tokens, "{:,}".format),
            ("Cost", before.usage.cost_usd, after.usage.cost_usd, wording.cost),
            ("Model time, median", before.median_seconds, after.median_seconds, wording.seconds),
            ("Model time, 95th percentile", before.slowest_seconds, after.slowest_seconds, wording.seconds),
        ]


def checked_criteria(
    fail_on: Iterable[str], min_score: Mapping[str, float] | None, scorers: Iterable[str]
) -> tuple[list[Outcome], Mapping[str, float]]:
    """The arguments of `Report.check`, which a command looks at before it spends anything."""
    words = fail_on.split(",") if isinstance(fail_on, str) else fail_on
    names = [name for word in words if (name := str(word).strip())]
    if unknown := [name for name in names if name not in tuple(Outcome)]:
        raise KitaruUsageError(f"There is no outcome {unknown[0]!r} to fail on. Use some of {', '.join(Outcome)}.")
    least, known = {} if min_score is None else min_score, list(scorers)
    if not isinstance(least, Mapping) or not all(isinstance(x, int | float) and x == x for x in least.values()):
        raise KitaruUsageError(f"min_score must map the names of scorers to numbers; got {min_score!r}.")
    if unknown := [name for name in least if name not in known]:
        raise KitaruUsageError(f"There is no scorer {unknown[0]!r}. The scorers are: {', '.join(known) or 'none'}.")
    return list(map(Outcome, dict.fromkeys(names))), least


def is_page_path(path: str | os.PathLike[str]) -> bool:
    """False for JSON."""
    if (suffix := Path(path).suffix.lower()) not in (".html", ".htm", ".json"):
        raise KitaruUsageError(f"A report cannot be saved as {path}. Give a name that ends in .html or .json.")
    return suffix != ".json"


def _counts_as(case: Case, outcome: Outcome) -> bool:
    """A new call usually stops its case, and must not pass a check for `new_calls` because of that."""
    return has_new_calls(case) if outcome is Outcome.NEW_CALLS else outcome in case.outcomes


def _shares(runs: list[list[Outcome]], outcomes: list[Outcome]) -> dict[str, Estimate]:
    if not runs:
        return {}
    return {name.value: intervals.share([each.count(name) / len(each) for each in runs]) for name in outcomes}


def _departing(outcomes: list[Outcome]) -> float:
    return statistics.fmean(severity(outcome) >= severity(Outcome.NEW_CALLS) for outcome in outcomes)


def _totals(costs: list[tuple[Usage, float]]) -> Totals:
    seconds = sorted(each for _, each in costs) or [0.0]
    slowest = seconds[min(int(len(seconds) * 0.95), len(seconds) - 1)]
    return Totals(Usage.total(usage for usage, _ in costs), statistics.median(seconds), slowest)


def _case_json(case: Case) -> dict[str, Any]:
    def side(run: Run) -> dict[str, Any]:
        return dataclasses.asdict(run) | {"replies": run.replies, "tool_calls": list(map(vars, run.tool_calls))}

    public = {name: value for name, value in dataclasses.asdict(case).items() if not name.startswith("_")}
    return public | {"before": side(case.before), "after": side(case.after)}


def _table(rows: list[list[str]]) -> Iterator[str]:
    """After a blank line. Nothing, if it has only its heading."""
    if len(rows) > 1:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield ""
        for row in rows:
            yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()

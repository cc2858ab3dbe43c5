"""`crash_test`: kill a flow at each crash point, continue it afresh, and compare with an uninterrupted run."""

import collections
import contextlib
import itertools
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Final

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_seconds
from kitaru_adk.testing import ledger, outcomes
from kitaru_adk.testing.process import Actors, Ending, Process, Scenario

_DIFFERENCES_SHOWN: Final = 5
_POINTS_TO_RECOVER: Final = 4
"""A continued run passes about this many points before it is back where it was killed."""


@dataclass(frozen=True)
class CrashReport:
    """What a crash test that passed has tried."""

    outcome: Any = field(repr=False)
    """What the uninterrupted run returned, and so every other."""
    calls: dict[str, int]
    """How often each call ran in the uninterrupted run."""
    points: dict[str, int]
    """How many trials had their one kill at each kind of point: "before commit", "start of tool 'refund'"..."""
    repeated_trials: int
    kills: int
    """In all trials together."""

    @property
    def crash_points(self) -> int:
        """How many crash points were tried: all of them, unless `sample` was given."""
        return sum(self.points.values())


def crash_test(
    scenario: Scenario,
    *,
    sample: int | None = None,
    repeated: int = 0,
    seed: int = 0,
    timeout: float = 60,
    folder: str | os.PathLike[str] | None = None,
    meanwhile: Scenario | None = None,
) -> CrashReport:
    """Show that a flow survives `kill -9` anywhere, or raise an `AssertionError` that says where it does not.

    `scenario(folder)`, sync or async, builds all that it needs, runs a flow under a chosen `exec_id`, answers its
    waits, and returns an outcome: plain data, such as the result and a `comparable_session`. It runs in a forked
    process whose working directory is that folder, with a store of its own, and is called again after each kill.

    There is one trial for each crash point: just before and just after each commit, at the start of each call, and
    after each `note_call`. Each must give the outcome of an uninterrupted run and make the same real calls, repeating
    only those that were in doubt. `sample` tries only that many points, spread over the whole run. `repeated` adds
    trials with two to four kills in a row. Both are drawn from `seed`.

    `meanwhile(folder)`, sync or async, is a second actor, such as a user who sends another message. It is called after
    each kill, before the scenario goes on, and is itself neither killed nor counted. It may return a function, which
    is called when the scenario has ended, to assert that what the second actor was told still holds.

    `timeout` is the seconds that one process may take. Under `folder`, if given, a failed trial's files are kept.
    """
    if not callable(scenario):
        raise KitaruUsageError(f"crash_test() needs a function of a folder; got {scenario!r}. Pass it uncalled.")
    if not (meanwhile is None or callable(meanwhile)):
        raise KitaruUsageError(f"meanwhile must be a function of a folder; got {meanwhile!r}. Pass it uncalled.")
    if sample is not None and (type(sample) is not int or sample < 1):
        raise KitaruUsageError(f"sample must be a count of crash points, one or more, or None for all; got {sample!r}.")
    if type(repeated) is not int or repeated < 0:
        raise KitaruUsageError(f"repeated must be a count of trials, zero or more; got {repeated!r}.")
    checked_seconds(timeout or 0, "timeout")
    with _workspace(folder) as root:
        reference = _Trial(root / "uninterrupted", [])
        _TrialRunner(scenario, timeout, keeps_files=folder is not None).run([reference])
        count = len(reference.ending.points)
        if "after commit" not in reference.ending.points:
            raise KitaruUsageError("The scenario committed nothing, so there is nothing to test. Have it run a flow.")
        assert reference.ending.preload is not None
        reference.ending.preload.apply()
        control = _Trial(root / "uninterrupted-again", [])
        chance = random.Random(seed)
        several = [_Trial(root / f"repeated-{number}", _draw_kills(chance, count)) for number in range(repeated)]
        single = [_Trial(root / f"point-{point}", [point]) for point in _draw_points(chance, count, sample or count)]
        _TrialRunner(scenario, timeout, folder is not None, reference, meanwhile).run([control, *single, *several])
    return CrashReport(
        outcome=reference.ending.outcome,
        calls=dict(ledger.counts(reference.calls)),
        points=dict(collections.Counter(points[-1] for trial in single for points in trial.deaths)),
        repeated_trials=repeated,
        kills=sum(len(trial.deaths) for trial in single + several),
    )


@contextlib.contextmanager
def _workspace(folder: str | os.PathLike[str] | None) -> Iterator[Path]:
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="crash-test-", dir=folder)).resolve()
    try:
        yield root
    finally:
        if folder is None or not any(root.iterdir()):
            shutil.rmtree(root, ignore_errors=True)


def _draw_points(chance: random.Random, points: int, wanted: int) -> list[int]:
    """One from each of `wanted` equal stretches, so that no part of the run is left out."""
    wanted = min(wanted, points)
    ends = [points * stretch // wanted for stretch in range(wanted + 1)]
    return [chance.randint(before + 1, last) for before, last in itertools.pairwise(ends)]


def _draw_kills(chance: random.Random, points: int) -> list[int]:
    kills = []
    for _ in range(chance.randint(2, 4)):
        kills.append(chance.randint(1, points))
        points -= max(0, kills[-1] - _POINTS_TO_RECOVER)
    return kills


@dataclass(eq=False)
class _Trial:
    folder: Path
    kills: list[int]
    """For each process in turn, the number of the point at which it dies. The one after them is left alone."""
    deaths: list[list[str]] = field(default_factory=list)
    """For each process that was killed, the points that it had reached."""
    ending: Ending = field(default_factory=Ending)
    calls: list[ledger.Entry] = field(default_factory=list)

    @property
    def call_ledger(self) -> ledger.Ledger:
        return ledger.Ledger(self.folder / "ledger.jsonl")

    def history(self) -> str:
        return f"After a kill at {', then at '.join(map(_describe_last, self.deaths))}"


def _describe_last(points: list[str]) -> str:
    starts = [point for point in points if point.startswith("start of")]
    context = f", following the {starts[-1]}" if starts and points[-1].endswith("commit") else ""
    return f"crash point {len(points)} ({points[-1]}{context})"


@dataclass
class _TrialRunner:
    """Runs trials side by side, from one thread: forking beside other threads is not safe."""

    scenario: Scenario
    timeout: float
    keeps_files: bool
    reference: _Trial | None = None
    meanwhile: Scenario | None = None

    def run(self, trials: list[_Trial]) -> None:
        queue, running, failures = collections.deque(trials), dict[Process, _Trial](), dict[_Trial, str]()
        try:
            while running or (queue and not failures):
                while queue and not failures and len(running) < _cores():
                    trial = queue.popleft()
                    running[self._start(trial)] = trial
                for process in _ended(list(running)):
                    trial = running.pop(process)
                    trial.ending = process.collect()
                    if trial.ending.killed:
                        trial.deaths.append(trial.ending.points)
                        running[self._start(trial)] = trial
                    elif failure := self._judge(trial):
                        failures[trial] = failure
                    else:
                        shutil.rmtree(trial.folder, ignore_errors=True)
        finally:
            for process in running:
                process.stop()
        if failures:
            raise AssertionError(failures[min(failures, key=trials.index)])

    def _start(self, trial: _Trial) -> Process:
        trial.folder.mkdir(exist_ok=True)
        kill_at = next(iter(trial.kills[len(trial.deaths) :]), None)
        actors = Actors(self.scenario, self.meanwhile if trial.deaths else None)
        return Process(actors, trial.folder, trial.call_ledger, kill_at, self.timeout, is_first=not self.reference)

    def _judge(self, trial: _Trial) -> str | None:
        trial.calls = trial.call_ledger.entries()
        found = [trial.ending.failure] if trial.ending.failure else []
        if self.reference and not found:
            in_outcome = outcomes.differences(self.reference.ending.outcome, trial.ending.outcome)
            found += itertools.islice(in_outcome, _DIFFERENCES_SHOWN)
            found += ledger.differences(self.reference.calls, trial.calls)
        if not found:
            return None
        heading = "The uninterrupted run failed"
        if trial.deaths:
            heading = f"{trial.history()}, the run differs from the uninterrupted one"
        elif self.reference:
            heading = "Two uninterrupted runs differ, so the scenario is not deterministic"
        files = [f"Its files are in {trial.folder}."] if self.keeps_files else []
        return "\n".join([f"{heading}:", *(f"- {difference}" for difference in found), *files])


def _ended(processes: list[Process]) -> list[Process]:
    """Block until some of the processes have ended or are overdue."""
    first_deadline = min(process.deadline for process in processes)
    ready = wait([process.fileno() for process in processes], max(0, first_deadline - time.monotonic()))
    return [process for process in processes if process.fileno() in ready or process.deadline <= time.monotonic()]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

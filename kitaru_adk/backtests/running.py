"""`backtest`."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry
from google.adk.runners import Runner

from kitaru_adk import values
from kitaru_adk.backtests import control as controls
from kitaru_adk.backtests import sandbox, scoring
from kitaru_adk.backtests.cases import (
    Case,
    Change,
    Comparer,
    Outcome,
    awaiting_confirmation,
    make_case,
    no_longer_confirmed,
    severity,
)
from kitaru_adk.backtests.report import Report
from kitaru_adk.backtests.runs import Run, RunReader
from kitaru_adk.backtests.selection import Choice, Moment, Selection, ids_and_paths, subjects_of
from kitaru_adk.client import exports, progress
from kitaru_adk.errors import KitaruContextError, KitaruUsageError
from kitaru_adk.runtime import Flow, Host, Trial, Usage, current_scope, dollars, find_execution, on_new_loop, priced
from kitaru_adk.settings import StoreLocation, checked_names
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord
from kitaru_adk.store.scratch import ScratchStore, open_source

logger = logging.getLogger("kitaru_adk")


def backtest(
    target: Flow[..., Any] | Runner | str | os.PathLike[str],
    /,
    *,
    since: Moment = None,
    until: Moment = None,
    tags: Iterable[str] | None = None,
    executions: Iterable[Any] | None = None,
    limit: int | None = None,
    sample: float | None = None,
    model: str | BaseLlm | None = None,
    stubs: Mapping[str, Callable[..., Any]] | None = None,
    live: Iterable[str] = (),
    ignore_args: Iterable[str] = (),
    scorers: Iterable[Any] | Mapping[str, Any] = (),
    repeats: int = 1,
    control: bool = False,
    max_cost_usd: float | None = None,
    concurrency: int = 8,
    store: StoreLocation | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> Report:
    """Try today's code on recorded executions. Only models run, and only where their requests have changed.

    Args:
        target: A flow, a `Runner` with the `Durable` plugin, or an agent folder.
        since: With `until`, when the executions started: an age such as "7d", or a date and time.
        tags: Only the executions that have all of these.
        executions: Ids or export files, in place of `since`, `until` and `tags`.
        limit: Only this many of the newest.
        sample: A number of them, or a share such as 0.1. The same ones are drawn each time.
        model: What every agent calls in place of its own model.
        stubs: By name, a function that gives the result of a call of which the source has no unused one.
        live: The tools and checkpoints that really run where they have no exact record.
        ignore_args: Arguments that are not compared, such as "reason" or "refund.reason".
        scorers: Functions from a `Case` to a number or a bool, and ADK's `Evaluator`s. A dict names them.
        repeats: How often each case runs.
        control: Also send the recorded requests again, to see how much the old agent differs from itself.
        max_cost_usd: No model call starts once this much has been spent.
        concurrency: How many cases run at once.
        store: Where the executions are. It is only read.
        workdir: Where the backtest keeps its progress. By default in the temporary folder.
    """
    if current_scope() is not None:
        raise KitaruContextError("backtest() was called inside a flow. Call it from a script or a test.")
    terms = _Terms(
        model=model,
        stubs={} if stubs is None else stubs,
        live=checked_names(live, "live"),
        ignore_args=checked_names(ignore_args, "ignore_args"),
        scorers=scoring.named_scorers(scorers),
        repeats=repeats,
        control=control,
        max_cost_usd=max_cost_usd,
        concurrency=concurrency,
    )
    named = ids_and_paths(executions)
    selection = Selection(
        since=since, until=until, tags=checked_names(tags, "tags"), limit=limit, sample=sample, named=named
    )
    subjects, own_store = subjects_of(target)
    source = open_source(store or own_store) if selection.needs_store else None
    chosen = selection.choose(source, subjects)
    flow = subjects[0].definition.name
    identity = values.hash_of(source.database.location if source else None, flow, selection.identity())[:16]
    began = time.monotonic()
    # The flow of `kitaru-adk run` changes the working directory, and its cases overlap.
    with sandbox.workplace(identity, workdir) as place, contextlib.chdir(os.getcwd()), progress.bar() as show:
        running = _Backtest(ScratchStore(place.path / "store.db", source), terms)
        cases = on_new_loop(running.all_of(chosen, lambda done: show("Backtesting", done, len(chosen))))
        place.is_kept = running.budget.has_refused
    for option, name in running.unmet():
        logger.warning("%s names %r, which no call in these cases has. Check its spelling.", option, name)
    if running.control_errors:
        logger.warning(
            "The control failed %d times, first with %s", len(running.control_errors), running.control_errors[0]
        )
    return Report(
        flow=flow,
        cases=cases,
        spent=running.budget.spent,
        seconds=time.monotonic() - began,
        repeats=repeats,
        has_control=control,
        scorers=list(terms.scorers),
    )


@dataclass(frozen=True, kw_only=True)
class _Terms:
    """The arguments of `backtest` that say how each case runs."""

    model: str | BaseLlm | None
    stubs: Mapping[str, Callable[..., Any]]
    live: tuple[str, ...]
    ignore_args: tuple[str, ...]
    scorers: dict[str, scoring.Scorer]
    repeats: int
    control: bool
    max_cost_usd: float | None
    concurrency: int

    def __post_init__(self) -> None:
        for name in ("repeats", "concurrency"):
            if type(count := getattr(self, name)) is not int or count < 1:
                raise KitaruUsageError(f"{name} must be 1 or more; got {count!r}.")
        if not isinstance(self.control, bool):
            raise KitaruUsageError(f"control must be True or False; got {self.control!r}.")
        cost = self.max_cost_usd
        if cost is not None and not (type(cost) in (int, float) and math.isfinite(cost) and cost >= 0):
            raise KitaruUsageError(f"max_cost_usd must be a number of dollars, zero or more; got {cost!r}.")
        if not isinstance(self.stubs, Mapping) or not all(map(callable, self.stubs.values())):
            raise KitaruUsageError(f"stubs must map the names of tools to functions; got {self.stubs!r}.")
        if both := sorted(set(self.stubs) & set(self.live)):
            raise KitaruUsageError(f"{both[0]!r} is in both stubs and live. Leave it out of one.")
        if not isinstance(self.model, str | BaseLlm | None):
            raise KitaruUsageError(f"model must be a model's name or a BaseLlm; got {self.model!r}.")
        if isinstance(self.model, str):
            try:
                LLMRegistry.resolve(self.model)
            except (ValueError, ImportError) as error:
                raise KitaruUsageError(f"ADK cannot call the model {self.model!r}: {error}") from None


@dataclass
class _Budget:
    """What this backtest has spent, which leaves out what an interrupted one had."""

    store: Store
    limit: float | None
    spent: Usage = field(default_factory=lambda: Usage(cost_usd=0.0))
    has_refused: bool = False
    _unpriced: str | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def may_spend(self) -> bool:
        """No limit can be kept once a model has no price."""
        if self.limit is None or (self._unpriced is None and (self.spent.cost_usd or 0.0) < self.limit):
            return True
        self.has_refused = True
        return False

    def note_paid(self, record: CheckpointRecord) -> None:
        count = self.store.load(record.usage)
        usage = priced(count) if count else Usage()
        with self._lock:
            self.spent = Usage.total([self.spent, usage])
            if usage.cost_usd is None and record.failure is None and record.result and not record.is_denied:
                self._unpriced = record.name

    @property
    def refusal(self) -> str:
        if self._unpriced is not None:
            return f"max_cost_usd cannot be kept, since {self._unpriced!r} has no price. Give a cost_calculator"
        return f"max_cost_usd ({dollars(self.limit or 0.0)}) was spent"


class _Backtest:
    """Runs the cases of one backtest in its store."""

    def __init__(self, store: ScratchStore, terms: _Terms) -> None:
        self._store = store
        self._terms = terms
        self._comparer = Comparer(terms.ignore_args)
        self._called: set[str] = set()
        self._arguments: set[str] = set()
        """Those of all calls so far, in both of the ways in which `ignore_args` may name one."""
        self._leaving = threading.Event()
        self._models: dict[str, object] = {}
        self._rate_limits: dict[str, Any] = {}
        self.budget = _Budget(store, terms.max_cost_usd)
        self.control_errors: list[str] = []

    async def all_of(self, chosen: list[Choice], show: Callable[[int], None]) -> list[Case]:
        waiting, cases = iter(chosen), dict[str, Case]()

        async def work() -> None:
            for choice in waiting:
                cases[choice.exec_id] = await self._case(choice)
                show(len(cases))

        show(0)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(self._terms.concurrency, len(chosen))):
                    group.create_task(work())
        finally:
            self._leaving.set()  # after Ctrl-C, a sync flow's thread starts no further call
        return [cases[choice.exec_id] for choice in chosen]

    def unmet(self) -> list[tuple[str, str]]:
        """Each option with a name in it that has had no effect, since no case has such a call."""
        terms, called = self._terms, self._called
        options = (("stubs", terms.stubs, called), ("live", terms.live, called))
        named = (*options, ("ignore_args", terms.ignore_args, self._arguments))
        return [(option, name) for option, names, met in named for name in names if name not in met]

    def _note_calls(self, *runs: Run) -> None:
        for call in (call for run in runs for call in (*run.tool_calls, *run.checkpoints)):
            self._called.add(call.name)
            self._arguments.update(call.arguments, (f"{call.name}.{name}" for name in call.arguments))

    async def _case(self, choice: Choice) -> Case:
        """Whatever goes wrong here fails this case alone."""
        store, before = self._store, Run()
        try:
            if choice.export is not None:
                source = sandbox.copy_in(store, exports.read(choice.export))
            else:
                assert store.source is not None
                source = sandbox.copy_in(store, find_execution(store.source, choice.exec_id))
            reader = RunReader(store)
            before = reader.read(source)
            numbers = range(self._terms.repeats)
            runs = [await self._run(choice, source, reader, before, number) for number in numbers]
            control = [await self._control(source, number) for number in numbers if self._terms.control]
        except Exception as error:
            reason, change = _described(error), Change("failed", type(error).__name__)
            return make_case(choice.exec_id, Outcome.FAILED, before, Run(error=reason), reason=reason, changes=[change])
        return dataclasses.replace(_merged(runs), control=list(filter(None, control)))

    async def _run(self, choice: Choice, source: ExecutionRecord, reader: RunReader, before: Run, number: int) -> Case:
        terms, subject = self._terms, choice.subject
        trial = self._trial(f"{choice.exec_id} {number}", stubs=terms.stubs, model=terms.model)
        replay = sandbox.replay(
            self._store,
            subject.definition,
            source,
            self._host(trial),
            live=terms.live,
            flow_overrides=subject.flow_overrides,
        )
        replayed = await subject.definition.run_async(replay)
        after = dataclasses.replace(reader.read(replayed.outcome.execution), model_seconds=trial.model_seconds)
        self._called.update(trial.called)
        self._note_calls(before, after)
        case = self._judged(choice.exec_id, before, after, trial, replayed, reader)
        if case.was_run and terms.scorers:
            judge = self._trial(f"{choice.exec_id} {number} scores")
            await sandbox.metered(self._store, self._host(judge), lambda: scoring.score(case, terms.scorers))
            for name in terms.scorers.keys() - case.scores.keys() if judge.ran_out else ():
                case.score_errors.setdefault(name, self.budget.refusal)
        return case

    def _judged(
        self, exec_id: str, before: Run, after: Run, trial: Trial, replayed: sandbox.Replayed, reader: RunReader
    ) -> Case:
        comparer, fields = self._comparer, dict[str, Any]()
        has_stopped = replayed.outcome.execution.status not in ("completed", "failed")
        if trial.ran_out:
            outcome, changes = Outcome.STOPPED, [Change("not_run")]
            fields = {"reason": self.budget.refusal, "was_run": False}
        elif trial.reached_end:
            outcome, changes = Outcome.SAME, []
        elif has_stopped and not replayed.is_still_waiting:
            outcome, changes = Outcome.STOPPED, comparer.so_far(before, after)
            call = replayed.would_run and reader.call(replayed.would_run)
            name = call.name if call else next((wait.name for wait in replayed.asked), "")
            if call and name in no_longer_confirmed(before, after):  # the source's was denied, so it has no result
                changes.append(Change("unconfirmed", name))
            changes.append(Change("stopped", name))
            fields = {"reason": replayed.stop, "stopped_at": call or awaiting_confirmation(before, after, name)}
        elif after.error is not None and after.error != before.error:
            outcome, changes = Outcome.FAILED, [Change("failed", after.error.partition(":")[0])]
            changes += comparer.so_far(before, after)
            fields = {"reason": after.error}
        else:
            outcome, changes = comparer.compare(before, after)
        return make_case(exec_id, outcome, before, after, changes=changes, notes=trial.notes, **fields)

    async def _control(self, source: ExecutionRecord, number: int) -> Outcome | None:
        found: list[Outcome | None] = []

        async def resend() -> None:
            found.append(await controls.resend(self._store, source, self._models, self._comparer))

        host = self._host(self._trial(f"{source.exec_id} {number} control"))
        if (error := await sandbox.metered(self._store, host, resend)) is not None:
            self.control_errors.append(_described(error))
        return found[0] if found else None

    def _trial(self, label: str, **terms: Any) -> Trial:
        return Trial(label=label, budget=self.budget, models=self._models, rate_limits=self._rate_limits, **terms)

    def _host(self, trial: Trial) -> Host:
        return Host("test", leaving=self._leaving, trial=trial)


def _merged(runs: list[Case]) -> Case:
    """The worst run, with the outcomes of all and their mean scores."""
    finished = [run for run in runs if run.was_run]
    if len(runs) == 1 or len(finished) < len(runs):
        return next((run for run in runs if not run.was_run), runs[0])
    scores: dict[str, float | bool] = {}
    for name in dict.fromkeys(name for run in runs for name in run.scores):
        given = [run.scores[name] for run in runs if name in run.scores]
        scores[name] = given[0] if len(set(given)) == 1 else statistics.fmean(given)
    return dataclasses.replace(
        max(runs, key=lambda run: severity(run.outcome)),
        outcomes=[run.outcome for run in runs],
        scores=scores,
        score_errors={name: error for run in runs for name, error in run.score_errors.items()},
    )


def _described(error: BaseException) -> str:
    return values.hide_secrets(f"{type(error).__name__}: {error}")

"""Which code a backtest tries, and on which executions."""

import dataclasses
import heapq
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Final, TypeAlias

from google.adk.runners import Runner

from kitaru_adk import values
from kitaru_adk.adk import agent_folder, patches
from kitaru_adk.adk.served import folders
from kitaru_adk.adk.served.plugin import served_runner
from kitaru_adk.client import exports
from kitaru_adk.client.periods import period
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import Definition, Flow, find_execution
from kitaru_adk.settings import StoreLocation
from kitaru_adk.store import Store, search
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

Moment: TypeAlias = str | datetime | timedelta | None

_PAGE: Final = 500


@dataclass(frozen=True)
class Subject:
    """A flow of today's code."""

    definition: Definition
    tags: tuple[str, ...] = ()
    """What tells its executions from the others of that flow."""
    flow_overrides: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Choice:
    """An execution that is to be a case."""

    exec_id: str
    subject: Subject
    export: Path | None = None


def subjects_of(target: object) -> tuple[list[Subject], StoreLocation | None]:
    """The flows of a `Flow`, a served `Runner` or an agent folder, and the store that it names itself."""
    if isinstance(target, Flow):
        return [Subject(target._definition)], target._options.store
    if isinstance(target, Runner) and patches.serving_plugin(target):
        served = served_runner(target)
        return [Subject(served.flow)], served.store
    if isinstance(target, str | os.PathLike) and (folder := Path(target).expanduser().resolve()).is_dir():
        agent_folder.check(folder)
        of_run = Subject(agent_folder.agent_folder._definition, (folder.name,), {"folder": str(folder)})
        return [*map(Subject, folders.flows_of_folder(folder)), of_run], None
    if isinstance(target, str | os.PathLike):
        problem = f"{os.fspath(target)!r} is not a folder"
    else:
        problem = f"got a value of type {type(target).__name__}"
    raise KitaruUsageError(
        f"backtest() takes a @flow function, a Runner with the Durable plugin, or an agent folder; {problem}. "
        "Pass the one that recorded the executions."
    )


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of a flow's executions are wanted."""

    since: Moment = None
    until: Moment = None
    tags: tuple[str, ...] = ()
    limit: int | None = None
    sample: float | None = None
    named: list[str | Path] = field(default_factory=list)
    """Ids, and the paths of exports."""

    def __post_init__(self) -> None:
        limit, sample = self.limit, self.sample
        if limit is not None and (type(limit) is not int or limit < 1):
            raise KitaruUsageError(f"limit must be 1 or more; got {limit!r}.")
        is_count, is_share = type(sample) is int and sample >= 1, type(sample) is float and 0 < sample <= 1
        if not (sample is None or is_count or is_share):
            raise KitaruUsageError(f"sample must be a number of cases, or a share such as 0.1; got {sample!r}.")
        if self.named and (self.since is not None or self.until is not None or self.tags):
            raise KitaruUsageError("executions names the cases, so since, until and tags cannot choose them too.")

    @property
    def needs_store(self) -> bool:
        """Whether anything but exports is wanted."""
        return not self.named or not all(isinstance(item, Path) for item in self.named)

    def choose(self, store: Store | None, subjects: list[Subject]) -> list[Choice]:
        """Newest first, or in the order in which they were named."""
        if self.named:
            chosen = list({each.exec_id: each for each in (_named(store, subjects, n) for n in self.named)}.values())
        else:
            assert store is not None
            found = (
                self._of_subject(store, subject, name) for subject in subjects for name in subject.definition.names
            )
            chosen = [choice for _, choice in heapq.merge(*found, key=lambda pair: -pair[0])]
        if not chosen:
            assert store is not None
            others = ", ".join(store.executions.flows(10)) or "none"
            raise KitaruStateError(
                f"The store {store.database.location} has no execution of flow {subjects[0].definition.name!r} that "
                f"matches, so there is nothing to try. Widen since, or check the store. Its flows are: {others}."
            )
        return self._sampled(chosen[: self.limit])

    def recorded(self, store: Store, flow: str, tags: tuple[str, ...] = ()) -> Iterator[ExecutionRecord]:
        """Newest first. A replay is an experiment unless it took its source over, and one under way is no record."""
        since, until = period(self.since, self.until, store.database.now())
        wanted = search.Filter(flow=flow, tags=(*self.tags, *tags), since=since, until=until)
        page: list[ExecutionRecord] = []
        while page := search.newest(store.database, wanted, after=page[-1] if page else None, limit=_PAGE):
            for execution in page:
                source = store.executions.get(execution.source_id) if execution.source_id else None
                is_real = execution.source_id is None or (source and source.taken_over_by == execution.exec_id)
                is_under_way = execution.status == ExecutionStatus.QUEUED or store.executions.has_live_owner(execution)
                if is_real and not is_under_way and execution.taken_over_by is None:
                    yield execution

    def _of_subject(self, store: Store, subject: Subject, flow: str) -> Iterator[tuple[float, Choice]]:
        for count, execution in enumerate(self.recorded(store, flow, subject.tags), 1):
            yield execution.started_at, Choice(execution.exec_id, subject)
            if count == self.limit:
                return

    def _sampled(self, chosen: list[Choice]) -> list[Choice]:
        """By the hashes of their ids, so that the next backtest is of the same sample."""
        if self.sample is None:
            return chosen
        count = self.sample if isinstance(self.sample, int) else math.ceil(self.sample * len(chosen))
        drawn = set(heapq.nsmallest(count, (choice.exec_id for choice in chosen), key=values.hash_of))
        return [choice for choice in chosen if choice.exec_id in drawn]

    def identity(self) -> str:
        """Equal for the same request, also a little later."""
        return repr(dataclasses.astuple(self))


def ids_and_paths(executions: Iterable[Any] | None) -> list[str | Path]:
    """Each is an id, something with an `exec_id`, or an export's path."""
    if executions is None:
        return []
    listed = list(executions) if isinstance(executions, Iterable) and not isinstance(executions, str) else [executions]
    given = [getattr(item, "exec_id", item) for item in listed]
    if not given or not all(isinstance(item, str | os.PathLike) for item in given):
        raise KitaruUsageError(f"executions must list one or more ids or export files; got {executions!r}.")
    is_id = [isinstance(item, str) and not os.path.isfile(item) and not item.endswith(".gz") for item in given]
    return [item if plain else Path(item).resolve() for item, plain in zip(given, is_id, strict=True)]


def _named(store: Store | None, subjects: list[Subject], item: str | Path) -> Choice:
    if isinstance(item, Path):
        execution = exports.read(item).contents.execution
    else:
        assert store is not None
        execution = find_execution(store, item)
    for subject in subjects:
        if execution.flow in subject.definition.names:
            return Choice(execution.exec_id, subject, item if isinstance(item, Path) else None)
    raise KitaruUsageError(
        f"Execution {execution.exec_id} ran flow {execution.flow!r}, not {subjects[0].definition.name!r}. "
        f"If the flow was renamed, add @flow(aliases=[{execution.flow!r}])."
    )

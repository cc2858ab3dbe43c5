"""How one flow has fared over a period: its executions by status, their latency, their tokens and their failures.

It reads only the executions of that period, so a long history costs it nothing.
"""

import collections
import math
import random
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Final

from kitaru_adk.runtime import Meter, Usage
from kitaru_adk.store import Store, search
from kitaru_adk.store.records import ExecutionStatus
from kitaru_adk.store.search import Run
from kitaru_adk.values import View

PERIODS: Final = {
    "1h": (timedelta(minutes=2), 30),
    "24h": (timedelta(hours=1), 24),
    "7d": (timedelta(hours=6), 28),
    "30d": (timedelta(days=1), 30),
}
"""The width and the number of a chart's bars. The last bar is the one that holds the present."""

_STATES: Final = ("completed", "waiting", "running", "queued", "cancelled", "crashed", "failed")
_MOST_METERED: Final = 2000
_MOST_FAILURES_READ: Final = 1000
_FAILURES_SHOWN: Final = 8
_PARTICULARS: Final = re.compile(r"\b[0-9a-f]{8,}\b|\d+")


@dataclass
class Bucket:
    """The executions that started in one stretch of time."""

    start: datetime
    end: datetime
    runs: list[Run] = field(default_factory=list)
    states: collections.Counter[str] = field(default_factory=collections.Counter)
    tokens: float = 0
    cost: float = 0
    unpriced: float = 0
    """How many executions have tokens without a price."""


@dataclass(frozen=True)
class Bar:
    bucket: Bucket
    segments: list[tuple[str, float, float, float]]
    """Each with its series, its value, and its bottom and height in per cent."""


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    top: float
    series: list[str]


@dataclass
class Failure:
    """Executions that failed alike, but for the numbers and ids in their messages."""

    exception_type: str
    message: str
    exec_id: str
    started_at: float
    """Of the latest, whose message and id these are."""
    count: int = 0


@dataclass(frozen=True, kw_only=True)
class Overview:
    states: collections.Counter[str]
    latency: dict[str, float]
    """The median and the 95th percentile of the completed executions, in seconds."""
    tokens: int
    cost: float
    unpriced: int
    is_sampled: bool
    """There are too many executions to read the tokens of all, so tokens and cost are estimates."""
    charts: dict[str, Chart]
    failures: list[Failure]
    failures_read: int
    children: dict[str, collections.Counter[str]]
    """By flow and state, the children that these executions started."""


def of_flow(store: Store, flow: str, period: str) -> Overview:
    buckets = _buckets(store.database.now(), *PERIODS[period])
    since = buckets[0].start.timestamp()
    runs, crashed = search.runs(store.database, flow, since), set(search.crashed(store.database))
    later = iter(buckets)
    bucket = next(later)
    for run in runs:
        while run.started_at >= bucket.end.timestamp() and bucket is not buckets[-1]:
            bucket = next(later)
        bucket.runs.append(run)
        bucket.states["crashed" if run.number in crashed else run.status] += 1
    for bucket in buckets:
        _meter(store, bucket, min(_MOST_METERED / (len(runs) or 1), 1))
    failed = [run.number for run in runs if run.status == ExecutionStatus.FAILED][-_MOST_FAILURES_READ:]
    return Overview(
        states=sum((bucket.states for bucket in buckets), collections.Counter()),
        latency=_latency(runs),
        tokens=round(sum(bucket.tokens for bucket in buckets)),
        cost=sum(bucket.cost for bucket in buckets),
        unpriced=round(sum(bucket.unpriced for bucket in buckets)),
        is_sampled=len(runs) > _MOST_METERED,
        charts={
            "executions": _chart(buckets, lambda bucket: {state: bucket.states[state] for state in _STATES}),
            "latency": _chart(buckets, lambda bucket: _latency(bucket.runs), is_stacked=False),
            "tokens": _chart(buckets, lambda bucket: {"tokens": round(bucket.tokens)}),
            "cost": _chart(buckets, lambda bucket: {"cost": bucket.cost}),
        },
        failures=_failures(store, failed),
        failures_read=len(failed),
        children=_children(store, flow, since, crashed),
    )


def _children(store: Store, flow: str, since: float, crashed: set[int]) -> dict[str, collections.Counter[str]]:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for child_flow, status, count in search.children_of_runs(store.database, flow, since):
        counts[child_flow][status] = count
    for child in search.numbered(store.database, list(crashed)) if counts else ():
        parent = store.executions.get(child.parent_id) if child.parent_id else None
        if parent is not None and parent.flow == flow and parent.started_at >= since:
            counts[child.flow].update(running=-1, crashed=1)
    return {child_flow: +states for child_flow, states in counts.items()}


def _buckets(now: float, width: timedelta, count: int) -> list[Bucket]:
    """They begin at round local times."""
    present = datetime.fromtimestamp(now).astimezone()
    last = present - (present - present.replace(hour=0, minute=0, second=0, microsecond=0)) % width
    return [Bucket(last - width * back, last - width * (back - 1)) for back in reversed(range(count))]


def _meter(store: Store, bucket: Bucket, share: float) -> None:
    """What its executions spent, from this share of them. Reused calls cost nothing."""
    sample = random.Random(0).sample(bucket.runs, math.ceil(len(bucket.runs) * share))
    for run in sample:
        spent: Usage = Meter(store, search.metered(store.database, run.number)).total(reused=False)
        weight = len(bucket.runs) / len(sample)
        bucket.tokens += spent.total_tokens * weight
        bucket.cost += (spent.cost_usd or 0) * weight
        bucket.unpriced += weight if spent.total_tokens and spent.cost_usd is None else 0


def _latency(runs: Sequence[Run]) -> dict[str, float]:
    completed = (run for run in runs if run.status == ExecutionStatus.COMPLETED)
    lengths = sorted(max((run.ended_at or 0) - run.started_at, 0) for run in completed)
    return {"p95": lengths[math.ceil(len(lengths) * 0.95) - 1], "median": statistics.median(lengths)} if lengths else {}


def _chart(buckets: list[Bucket], read: Callable[[Bucket], dict[str, float]], *, is_stacked: bool = True) -> Chart:
    columns = [{series: value for series, value in read(bucket).items() if value} for bucket in buckets]
    top = max(sum(column.values()) if is_stacked else max(column.values(), default=0) for column in columns)
    bars = []
    for bucket, column in zip(buckets, columns, strict=True):
        segments, bottom = [], 0.0
        for series, value in column.items():
            segments.append((series, value, bottom, height := 100 * value / top))
            bottom += height if is_stacked else 0
        bars.append(Bar(bucket, segments))
    return Chart(bars, top, list(dict.fromkeys(series for column in columns for series in column)))


def _failures(store: Store, numbers: list[int]) -> list[Failure]:
    kinds: dict[tuple[str, str], Failure] = {}
    for execution in search.numbered(store.database, numbers):
        if error := store.load(execution.failure, View.JSON):
            message = error["message"].partition("\n")[0][:200]
            latest = Failure(error["type"], message, execution.exec_id, execution.started_at)
            kinds.setdefault((error["type"], _PARTICULARS.sub("", message)), latest).count += 1
    return sorted(kinds.values(), key=lambda failure: -failure.count)[:_FAILURES_SHOWN]

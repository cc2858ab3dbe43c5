"""Timing contenders side by side, and what a benchmark reports."""

import gc
import inspect
import statistics
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    measure: str
    value: float
    """A ratio within this run, unless it `is_count`."""
    detail: str
    is_share: bool = False
    is_count: bool = False
    times: dict[str, float] | None = None
    """For the chart: each contender's seconds."""

    @property
    def shown(self):
        if self.is_count:
            return f"{self.value:.0f}"
        return f"{self.value:.0%}" if self.is_share else f"{self.value:.2f}x"


async def timed(work):
    gc.collect()  # or one contender would pay for another's garbage
    began = time.perf_counter()
    if inspect.isawaitable(result := work()):
        await result
    return time.perf_counter() - began


async def medians(contenders, rounds):
    """Each contender's median seconds. They take turns, in a rotating order, after one round of warming up."""
    times = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(await timed(contenders[name]))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def ms(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"

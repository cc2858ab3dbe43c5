"""Means with their 95% confidence intervals. Each value is one case's, so repeats never count as more cases."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

_Z: Final = statistics.NormalDist().inv_cdf(0.975)
_STUDENT: Final = (12.706, 4.303, 3.182, 2.776)
"""The 97.5% points of Student's t for the fewest degrees of freedom, where its expansion is too far off."""


@dataclass(frozen=True)
class Estimate:
    """A mean over cases, with the bounds of its 95% confidence interval."""

    value: float
    low: float | None
    high: float | None
    """Both are None for one case's number, of which no spread is known."""
    cases: int
    is_share: bool

    def __str__(self) -> str:
        form = ".0%" if self.is_share else ".3g"
        bounds = "" if self.low is None else f" ({self.low:{form}} to {self.high:{form}})"
        return f"{self.value:{form}}{bounds}"


def share(parts: Sequence[float]) -> Estimate:
    """Wilson's interval, which stays honest at 0% and 100%. Each part is between 0 and 1."""
    count, mean = len(parts), statistics.fmean(parts)
    centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(mean * (1 - mean) / count + (_Z / (2 * count)) ** 2) / (1 + _Z**2 / count)
    return Estimate(mean, min(max(centre - reach, 0.0), mean), max(min(centre + reach, 1.0), mean), count, True)


def difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """One share less another, by Newcombe's combination of their Wilson intervals."""
    a, b = share(first), share(second)
    assert a.low is not None and a.high is not None and b.low is not None and b.high is not None
    value = a.value - b.value
    low = value - math.hypot(a.value - a.low, b.high - b.value)
    high = value + math.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, low, high, min(a.cases, b.cases), True)


def mean(numbers: Sequence[float]) -> Estimate:
    """Student's interval."""
    count, value = len(numbers), statistics.fmean(numbers)
    if count == 1:
        return Estimate(value, None, None, 1, False)
    reach = _student(count - 1) * statistics.stdev(numbers) / math.sqrt(count)
    return Estimate(value, value - reach, value + reach, count, False)


def _student(freedom: int) -> float:
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))

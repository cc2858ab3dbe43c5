"""Ages as people type them."""

import re
from datetime import timedelta
from typing import Final

from kitaru_adk.errors import KitaruUsageError

_UNITS: Final = {
    1: "s sec secs second seconds",
    60: "min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    7 * 86400: "w wk wks week weeks",
    365 * 86400: "y yr yrs year years",
}
_SECONDS: Final = {word: seconds for seconds, words in _UNITS.items() for word in words.split()}
_PART: Final = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]+)?)\s*([a-z]+)")
_EXAMPLES: Final = "Write it like 30d, 12h, 2w or 90min."


def seconds(age: str | timedelta, what: str) -> float:
    if isinstance(age, timedelta):
        if age < timedelta(0):
            raise KitaruUsageError(f"{what} cannot be negative; got {age!r}.")
        return age.total_seconds()
    if not isinstance(age, str):
        raise KitaruUsageError(f"{what} must be a timedelta or text such as '30d'; got {age!r}.")
    text = age.strip().lower()
    parts = _PART.findall(text)
    units = {unit for _, unit in parts}
    if text.startswith("-"):
        problem = "is negative"
    elif re.fullmatch(r"[0-9.]+", text):
        problem = "has no unit"
    elif "m" in units:  # whoever means months would lose nearly everything
        problem = "could mean minutes or months"
    elif not parts or _PART.sub("", text) or not units <= _SECONDS.keys():
        problem = "is not an age"
    else:
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise KitaruUsageError(f"{what} {age[:40]!r} {problem}. {_EXAMPLES}")

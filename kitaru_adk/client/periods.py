"""Reading `since` and `until`."""

import re
from datetime import date, datetime, timedelta

from kitaru_adk.client.retention import age_in_seconds
from kitaru_adk.errors import KitaruUsageError


def period(since: object, until: object, now: float) -> tuple[float | None, float | None]:
    """Both as timestamps. Each is None, an age such as "7d", or a date and time, which without a zone is local."""
    start, end = _timestamp(since, "since", now), _timestamp(until, "until", now)
    if start is not None and end is not None and start > end:
        raise KitaruUsageError(f"since ({since}) is later than until ({until}), so nothing could match. Swap them.")
    return start, end


def _timestamp(given: object, what: str, now: float) -> float | None:
    if given is None:
        return None
    if isinstance(given, timedelta) or (isinstance(given, str) and not re.search(r"\d[-/:]\d", given)):
        return now - age_in_seconds(given, what)
    if not isinstance(given, str | date):
        raise KitaruUsageError(f"{what} must be a datetime, a timedelta or text such as '7d'; got {given!r}.")
    try:
        return (given if isinstance(given, datetime) else datetime.fromisoformat(str(given).strip())).timestamp()
    except (ValueError, OverflowError):
        raise KitaruUsageError(
            f"{what} {str(given)[:40]!r} is not a date. Write it like 2026-03-31 or 2026-03-31T14:30, or as an age: 7d."
        ) from None

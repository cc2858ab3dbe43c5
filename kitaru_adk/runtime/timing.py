"""When a flow starts and by when it must end: `Schedule`, and the values of `start_at` and `deadline`."""

import zoneinfo
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Final, Literal, TypeAlias

from cronsim import CronSim, CronSimError

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_seconds

When: TypeAlias = datetime | timedelta | float
"""A date and time, which without a zone is local, or a delay: a `timedelta` or seconds."""

_LOOKS_LIKE_A_TIMESTAMP: Final = 1e9
_FIELDS: Final = 5


@dataclass(frozen=True)
class Schedule:
    """When workers start a flow: `@flow(schedule=Schedule("0 3 * * *"))`. The flow is given the tick's `datetime`.

    `cron` has five fields, or six with the seconds first, and is read in `timezone`. While an earlier run is
    unfinished, `overlap="skip"` drops a tick and `"allow"` starts it. `catch_up` runs the ticks that no worker saw.
    `deadline`, a `timedelta` or seconds, cancels a run that is not done that long after it was queued.
    """

    cron: str
    _: KW_ONLY
    timezone: str = "UTC"
    overlap: Literal["skip", "allow"] = "skip"
    catch_up: bool = False
    deadline: timedelta | float | None = None

    def __post_init__(self) -> None:
        if self.overlap not in ("skip", "allow"):
            raise KitaruUsageError(f"Schedule: overlap must be 'skip' or 'allow'; got {self.overlap!r}.")
        if not isinstance(self.catch_up, bool):
            raise KitaruUsageError(f"Schedule: catch_up must be True or False; got {self.catch_up!r}.")
        self._check_deadline()
        _zone(self.timezone)
        try:
            problem = None if next(self.ticks(datetime.now(UTC)), None) else "no date matches it"
        except CronSimError as error:
            problem = str(error).lower()
        except (AttributeError, TypeError):
            problem = "it is not a string"
        if problem is not None:
            raise KitaruUsageError(
                f"Schedule: {self.cron!r} is not a cron expression ({problem}). Write the minute, hour, day of the "
                "month, month and day of the week, as in '0 3 * * *' for three every night."
            )

    def _check_deadline(self) -> None:
        seconds = self.deadline.total_seconds() if isinstance(self.deadline, timedelta) else self.deadline
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds < _LOOKS_LIKE_A_TIMESTAMP):
            raise KitaruUsageError(
                "Schedule: deadline must be how long each run may take, above zero and under 30 years: "
                f"a timedelta or a number of seconds; got {self.deadline!r}."
            )

    def ticks(self, after: datetime) -> Iterator[datetime]:
        """The times later than `after` at which the flow is due, in order and in the schedule's zone."""
        zone = _zone(self.timezone)
        last = after.timestamp()
        start = datetime.fromtimestamp(last - 60, zone)
        seconds = sorted(CronSim(self.cron, start).seconds)
        # Only with five fields does cronsim keep a time of day to once a day when the clocks change.
        for minute in CronSim(" ".join(self.cron.split()[-_FIELDS:]), start):
            for second in seconds:
                # From within an hour that comes twice, cronsim gives times in the first of the two.
                if (tick := minute.timestamp() + second) > last:
                    last = tick
                    yield datetime.fromtimestamp(tick, zone)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError, TypeError):
        raise KitaruUsageError(
            f"Schedule: there is no time zone {name!r}. Give a name such as 'UTC' or 'Europe/Berlin'. "
            "If this machine lacks the zone database, install the package tzdata."
        ) from None


def check_times(start_at: When | None, deadline: When | None) -> None:
    """Refuse what cannot be a start and a deadline."""
    for name, given in (("start_at", start_at), ("deadline", deadline)):
        if isinstance(given, bool) or not isinstance(given, datetime | timedelta | int | float | None):
            raise KitaruUsageError(f"{name} must be a datetime, a timedelta or a number of seconds; got {given!r}.")
        if isinstance(given, int | float):
            if given >= _LOOKS_LIKE_A_TIMESTAMP:
                raise KitaruUsageError(f"{name}={given!r} is over 30 years of seconds. For a date, give a datetime.")
            checked_seconds(given, name, zero=True)
        try:
            timestamp(given, 0.0)
        except (ValueError, OverflowError, OSError):
            raise KitaruUsageError(f"{name}={given!r} is out of range. Give a nearer date, or a time zone.") from None
    if (
        isinstance(start_at, datetime)
        and isinstance(deadline, datetime)
        and deadline.timestamp() <= start_at.timestamp()
    ):
        raise KitaruUsageError(f"The deadline ({deadline}) is not after start_at ({start_at}), so nothing could run.")


def timestamp(when: When | None, since: float) -> float | None:
    """The moment that is meant, with a delay counted from `since`."""
    if isinstance(when, datetime):
        return when.timestamp()
    if isinstance(when, timedelta):
        return since + when.total_seconds()
    return None if when is None else since + when

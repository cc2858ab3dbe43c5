"""A worker's clock: it queues its flows' ticks, and cancels their executions that have missed a deadline.

Every worker has one, and none leads: the store lets one of them have each tick.
"""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Final

from kitaru_adk import settings
from kitaru_adk.errors import KitaruError
from kitaru_adk.runtime import Definition, Schedule, cancel_if_overdue, moment, scheduled_execution, wake
from kitaru_adk.store import Store
from kitaru_adk.store.coordination import schedules, workers
from kitaru_adk.store.records import ScheduleRecord

logger = logging.getLogger("kitaru_adk.worker")

GRACE_SECONDS: Final = 60.0
"""How late a tick may be started without `catch_up`, so that restarting the only worker loses none."""

_LOOK_SECONDS: Final = 0.5
_TICKS_AT_ONCE: Final = 100  # a long backlog must not hold up the other schedules


class Scheduler:
    """`definitions` are the worker's flows, by name and by alias."""

    def __init__(self, store: Store, definitions: Mapping[str, Definition]) -> None:
        self._store = store
        self._database = store.database
        self._definitions = definitions
        self._undeclared = set(definitions)
        self._troubles: dict[str, str] = {}

    def run(self, stop: threading.Event) -> None:
        """Look again and again, until `stop` is set."""
        while not stop.wait(_LOOK_SECONDS):
            self.look()

    def look(self) -> None:
        """Do what is due. A trouble with one flow or one row is logged, and stops no other."""
        with self._surviving("Looking for ticks"):
            rows = schedules.read(self._database)
            for name in self._definitions:
                with self._surviving(f"The schedule of {name}"):
                    self._keep(name, rows.get(name))
        with self._surviving("Looking for missed deadlines"):
            for execution in workers.overdue(self._database, self._definitions.keys()):
                if cancel_if_overdue(self._store, execution):
                    logger.info("Execution %s of %s missed its deadline.", execution.exec_id, execution.flow)

    def _keep(self, name: str, row: ScheduleRecord | None) -> None:
        definition = self._definitions[name]
        schedule = definition.schedule if name == definition.name else None  # one under a former name has ended
        if row is not None or schedule is not None:
            row = self._in_force(name, schedule, row)
        self._undeclared.discard(name)
        for _ in range(_TICKS_AT_ONCE):
            if row is None or schedule is None or not self._see_to_tick(definition, schedule, row):
                return
            seen, row = row, schedules.read(self._database).get(name)
            if row is not None and row.terms != seen.terms:
                return

    def _in_force(self, name: str, schedule: Schedule | None, row: ScheduleRecord | None) -> ScheduleRecord | None:
        """The flow's row, unless it follows another live worker whose code differs from this one's."""
        now, seconds = self._database.now(), settings.lease_seconds()
        own = ScheduleRecord(flow=name, held_until=now + seconds)
        if schedule is not None:
            own.cron = " ".join(schedule.cron.split())
            own.timezone = schedule.timezone
            own.overlap = schedule.overlap
            own.catch_up = schedule.catch_up
        if row is not None and row.terms == own.terms:
            if row.held_until < now + seconds / 2:
                schedules.renew(self._database, row, own.held_until)
            return row
        is_reconnecting = now <= self._database.up_since + seconds
        if row is not None and name not in self._undeclared and (row.held_until >= now or is_reconnecting):
            return None
        own.next_at = _after(schedule, now) if schedule else None
        return schedules.declare(self._database, own)

    def _see_to_tick(self, definition: Definition, schedule: Schedule, row: ScheduleRecord) -> bool:
        """Start or skip the next tick. False if there is none to see to now."""
        now = self._database.now()
        if row.next_at is None or row.next_at > now:
            return False
        tick = _latest_or_next(schedule, row.next_at, now)
        if tick is None:
            if schedules.skip(self._database, row, _after(schedule, now), row.next_at):
                logger.warning("The ticks of %s since %s were missed, and are not run.", row.flow, moment(row.next_at))
            return True
        following = _after(schedule, tick.timestamp())
        busy_since = schedules.unfinished_since(self._database, definition.names) if row.overlap == "skip" else None
        if busy_since is None:
            run, blobs = scheduled_execution(self._store, definition, tick)
            if started := schedules.start(self._database, row, following, run, blobs):
                wake(self._store, started)
        elif schedule.catch_up and busy_since > tick.timestamp():
            return False  # both were missed, and they run one after the other
        elif schedules.skip(self._database, row, following, tick.timestamp()):
            logger.warning("The tick of %s at %s was skipped: an earlier run is unfinished.", row.flow, tick)
        return True

    @contextlib.contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, KitaruError) else repr(error)
            if self._troubles.get(what) != cause:
                logger.warning("%s failed, and will be tried again: %s", what, cause)
            self._troubles[what] = cause
        else:
            self._troubles.pop(what, None)


def _after(schedule: Schedule, time: float) -> float | None:
    return next((tick.timestamp() for tick in schedule.ticks(datetime.fromtimestamp(time, UTC))), None)


def _latest_or_next(schedule: Schedule, next_at: float, now: float) -> datetime | None:
    """The tick to run: with `catch_up` the oldest that is due, and otherwise the latest, if it is recent."""
    start = next_at - 1 if schedule.catch_up else max(next_at - 1, now - GRACE_SECONDS)
    due = itertools.takewhile(lambda tick: tick.timestamp() <= now, schedule.ticks(datetime.fromtimestamp(start, UTC)))
    return next(due, None) if schedule.catch_up else max(due, key=datetime.timestamp, default=None)

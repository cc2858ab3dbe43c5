"""The schedules that workers have declared in a store, with their last and next runs."""

from dataclasses import dataclass
from datetime import datetime

from kitaru_adk.runtime import moment
from kitaru_adk.store import Store
from kitaru_adk.store.coordination import schedules, workers
from kitaru_adk.store.records import ExecutionStatus


@dataclass(frozen=True)
class ScheduledFlow:
    """One flow's schedule, as it stood when it was read."""

    flow_name: str
    cron: str
    timezone: str
    overlap: str
    catch_up: bool
    last_run_at: datetime | None
    """The tick of the last run."""
    last_exec_id: str | None
    last_status: ExecutionStatus | None
    """None also if that execution has been deleted."""
    last_skipped_at: datetime | None
    next_run_at: datetime | None
    """None while no live worker has the flow, since nothing would start it."""


def scheduled_flows(store: Store) -> list[ScheduledFlow]:
    """In the order of their names."""
    listed = []
    for row in schedules.read(store.database).values():
        if row.cron is None:
            continue
        last = store.executions.get(row.last_exec_id) if row.last_exec_id else None
        listed.append(
            ScheduledFlow(
                flow_name=row.flow,
                cron=row.cron,
                timezone=row.timezone,
                overlap=row.overlap,
                catch_up=bool(row.catch_up),
                last_run_at=_moment(row.last_at),
                last_exec_id=row.last_exec_id,
                last_status=ExecutionStatus(last.status) if last else None,
                last_skipped_at=_moment(row.skipped_at),
                next_run_at=_moment(row.next_at) if workers.serving(store.database, row.flow) else None,
            )
        )
    return listed


def _moment(timestamp: object) -> datetime | None:
    return moment(timestamp) if isinstance(timestamp, int | float) and timestamp >= 0 else None

"""The workflow that stands for one execution. It knows the execution's id, and when to look at it again.

Open workflows are replayed by later releases. A change to the order of its commands needs `workflow.patched`.
"""

import contextlib
from dataclasses import dataclass
from datetime import timedelta
from typing import Final

from temporalio import workflow
from temporalio.common import RetryPolicy

from kitaru_adk.temporal.names import ACTIVITY, SIGNAL, SILENCE, WORKFLOW

_RECHECK_SECONDS: Final = 3600.0
_EVENTS_PER_RUN: Final = 100  # no worker caches a workflow, so each of its tasks replays them all
# Temporal cannot tell a poisonous execution from an outage. The store can, so it is the one that counts crashes.
_UNTIL_IT_REPORTS: Final = RetryPolicy(initial_interval=timedelta(seconds=0.5), backoff_coefficient=1.0)


@dataclass(frozen=True)
class Report:
    status: str
    sleep: float | None
    """The seconds until there is something to do. None if only a signal can bring that about."""
    is_over: bool = False


@workflow.defn(name=WORKFLOW, sandboxed=False)
class Execution:
    def __init__(self) -> None:
        self._was_woken = False

    @workflow.signal(name=SIGNAL)
    def wake(self) -> None:
        self._was_woken = True

    @workflow.run
    async def run(self, exec_id: str) -> str:
        while True:
            self._was_woken = False
            report: Report = await workflow.execute_activity(
                ACTIVITY,
                exec_id,
                result_type=Report,
                start_to_close_timeout=timedelta(days=3650),
                heartbeat_timeout=SILENCE,
                retry_policy=_UNTIL_IT_REPORTS,
            )
            # A failed execution may have been submitted again since the report was made. For a signal that comes
            # later still, the server refuses the workflow's end and has this line decide again.
            if report.is_over and not self._was_woken:
                return report.status
            seconds = _RECHECK_SECONDS if report.sleep is None else min(report.sleep, _RECHECK_SECONDS)
            if seconds > 0 and not self._was_woken:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._was_woken, timeout=seconds)
            # The next run begins with an attempt, which is all that a signal asks for.
            if workflow.info().get_current_history_length() > _EVENTS_PER_RUN:
                workflow.continue_as_new(exec_id)

"""Continuing the executions that are queued, whose owner died or whose wait is over."""

import logging
from collections.abc import Callable, Container, Iterator

from kitaru_adk.errors import KitaruError
from kitaru_adk.runtime.execution.driver import Outcome
from kitaru_adk.runtime.execution.launcher import Launcher
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord

logger = logging.getLogger("kitaru_adk")


def continue_all(
    store: Store, flows: Container[str] | None, launcher_of: Callable[[ExecutionRecord], Launcher]
) -> Iterator[Outcome]:
    """Oldest first. One that cannot be continued is logged and given as it stands; one that another took is not."""
    for execution in store.executions.continuable():
        if flows is not None and execution.flow not in flows:
            continue
        try:
            launcher = launcher_of(execution)
            outcome = launcher.definition.run(launcher.carry_on(execution))
        except KitaruError as error:
            logger.warning("Execution %s could not be continued: %s", execution.exec_id, error)
            outcome = Outcome(execution)
        if outcome is not None:
            yield outcome

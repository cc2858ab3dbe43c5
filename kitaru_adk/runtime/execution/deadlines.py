"""Cancelling an execution that is not done by its deadline.

A parked execution wakes at its deadline, and whoever takes it up cancels it. A running one is watched by its owner.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.runtime.host import cancel
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

logger = logging.getLogger("kitaru_adk")


def seconds_left(store: Store, execution: ExecutionRecord) -> float | None:
    """Until its deadline, and never below zero. None if it has no deadline."""
    return None if execution.deadline is None else max(execution.deadline - store.database.now(), 0.0)


def is_overdue(store: Store, execution: ExecutionRecord) -> bool:
    """Whether it is unfinished, and past its deadline."""
    return seconds_left(store, execution) == 0 and not ExecutionStatus(execution.status).is_finished


def cancel_if_overdue(store: Store, execution: ExecutionRecord) -> bool:
    """As any cancellation: the calls in flight finish, and no other starts. False if it is not overdue."""
    if not is_overdue(store, execution):
        return False
    cancel(store, execution)
    return True


@contextlib.contextmanager
def watched(store: Store, execution: ExecutionRecord) -> Iterator[None]:
    """Cancel the execution if its deadline comes meanwhile. From a thread, since a call may block."""
    is_over = threading.Event()

    def watch() -> None:
        pause = 0.0
        while not is_over.wait(min(seconds_left(store, execution) or pause, threading.TIMEOUT_MAX)):
            try:
                if cancel_if_overdue(store, execution):
                    return
            except KitaruBackendError as error:
                logger.warning(
                    "Execution %s missed its deadline, and is not cancelled yet: %s", execution.exec_id, error
                )
                pause = 1.0

    if execution.deadline is not None:
        threading.Thread(target=watch, name="kitaru-adk-deadline", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()

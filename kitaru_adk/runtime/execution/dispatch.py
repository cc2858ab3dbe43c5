"""Telling Temporal that an execution has something to do. The store says what; this only spares the delay."""

import logging
from collections.abc import Callable

from kitaru_adk import settings
from kitaru_adk.errors import KitaruError
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord

logger = logging.getLogger("kitaru_adk")

signal: Callable[[Store, ExecutionRecord], None] | None = None
"""Set by the package, which knows where the workers are."""


def wake(store: Store, execution: ExecutionRecord) -> None:
    if signal is not None and settings.temporal() is not None:
        try:
            signal(store, execution)
        except KitaruError as error:  # also a missing extra: a caller who saw a failure would submit it twice
            logger.warning("Execution %s is saved, and a worker will find it later. %s", execution.exec_id, error)

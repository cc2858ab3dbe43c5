"""The kind of process that runs an execution, and waking the process that is to run one next."""

import asyncio
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from kitaru_adk import extras, settings
from kitaru_adk.errors import KitaruError
from kitaru_adk.runtime.sync_async import BLOCKING, IOMode, complete
from kitaru_adk.runtime.trial import Trial
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

logger = logging.getLogger("kitaru_adk")

CRASH_LIMIT: Final = 5
"""The `crash_limit` of workers and servers."""

before_each_attempt: list[Callable[[], None]] = []
"""What the layers above must do before a flow's body runs, whether or not that body ever calls them."""


@dataclass
class Host:
    """What an attempt needs to know of the process around it."""

    kind: Literal["script", "worker", "server", "test"] = "script"
    """Only a script is told what to type next, and only there do `sys.exit` and Ctrl-C end the program."""
    crash_limit: int | None = None
    """An execution fails, and is not run, once this many owners in a row have died without finishing a call."""
    listener: Callable[[Any], None] | None = None
    """Is given each event as it happens, if someone is streaming the flow."""
    leaving: threading.Event = field(default_factory=threading.Event)
    """Once this is set, the calls in flight finish and the execution goes back into the queue."""
    trial: Trial | None = None
    """Set if this is a run of a backtest's case."""


def wake(store: Store, execution: ExecutionRecord) -> None:
    """Tell Temporal that an execution has something to do. The store says what; this only spares the delay."""
    if settings.temporal() is None:
        return
    try:
        with extras.needed("temporal", "Temporal"):
            from kitaru_adk.temporal.signals import signal
        signal(store, execution)
    except KitaruError as error:  # also a missing extra: a caller who saw a failure would submit it twice
        logger.warning("Execution %s is saved, and a worker will find it later. %s", execution.exec_id, error)


async def wake_from(io: IOMode, store: Store, execution: ExecutionRecord) -> None:
    """`wake`, without holding up an event loop."""
    if io.blocking or settings.temporal() is None:
        wake(store, execution)
    else:
        await asyncio.to_thread(wake, store, execution)


async def wake_parent(io: IOMode, store: Store, ended: ExecutionRecord) -> None:
    """`wake` an execution's parent, if the store has just made it due."""
    if ended.parent_id is not None and settings.temporal() is not None:
        parent = await io.run(store.database, store.executions.get, ended.parent_id)
        if parent is not None and parent.status == ExecutionStatus.WAITING and store.executions.can_continue(parent):
            await wake_from(io, store, parent)


def cancel(store: Store, execution: ExecutionRecord) -> None:
    """Cancel an execution and its unfinished descendants, and `wake` whatever was asleep on them."""
    asleep = [each for each in store.attempts.cancel(execution) if each.status == ExecutionStatus.WAITING]
    complete(wake_parent(BLOCKING, store, execution))
    for each in (execution, *asleep):
        wake(store, each)

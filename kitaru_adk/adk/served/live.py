"""The served turns that run on this event loop. Each has a task of its own, which outlives its readers."""

import asyncio
import contextlib
import contextvars
import dataclasses
import logging
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Final

from google.adk.events.event import Event

from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.runtime import ASYNC, AttemptResult, Launcher, Scope
from kitaru_adk.store import Store, served
from kitaru_adk.store.records import ExecutionRecord

logger = logging.getLogger("kitaru_adk")

_WATCH_SECONDS: Final = 0.2
_POLL_SECONDS: Final = 0.025
_LONGEST_PAUSE_SECONDS: Final = 1.0

Work = Callable[[Launcher], Coroutine[Any, Any, AttemptResult | None]]


class LiveTurn:
    """The task that makes attempts at one execution, and the events that it has made so far."""

    def __init__(self, launcher: Launcher, work: Work, context: contextvars.Context) -> None:
        self.events: list[Event] = []
        """The complete ones, for a reader who comes late."""
        self.readers: set[asyncio.Queue[Event | None]] = set()
        """Each is given every event, and then None."""
        self.is_stored = asyncio.Event()
        """The execution has its place in the store, or the task has ended."""
        self.was_refused = False
        """It gave way to a turn that another process had admitted a moment before."""
        host = dataclasses.replace(launcher.host, listener=self._tell)
        self.task = asyncio.create_task(work(dataclasses.replace(launcher, host=host)), context=context)
        self.task.add_done_callback(self._end)

    def _tell(self, event: Event) -> None:
        if not event.partial:
            self.events.append(event)
        for reader in self.readers:
            reader.put_nowait(event)

    def _end(self, task: asyncio.Task[AttemptResult | None]) -> None:
        self.is_stored.set()
        for reader in self.readers:
            reader.put_nowait(None)
        if task.cancelled():
            return
        outcome = None if task.exception() else task.result()
        if not self.readers and (error := task.exception() or (outcome and outcome.error)):
            which = f"Execution {outcome.execution.exec_id}" if outcome else "A served turn"
            logger.warning("%s failed, and no client was there to be told: %r", which, error)


class LiveTurns:
    """One store's turns on one event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_id: dict[str, LiveTurn] = {}
        self._stoppable: dict[int, tuple[Scope, bool]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._polling = asyncio.Lock()
        self.doors: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        """By session: its requests are admitted one at a time, in order of arrival."""

    def get(self, exec_id: str) -> LiveTurn | None:
        """The turn, unless it has ended or runs elsewhere."""
        turn = self._by_id.get(exec_id)
        return None if turn is None or turn.task.done() else turn

    def start(self, exec_id: str, launcher: Launcher, work: Work, context: contextvars.Context) -> LiveTurn:
        """Run an execution in a task of its own."""
        turn = self._by_id[exec_id] = LiveTurn(launcher, work, context)
        turn.task.add_done_callback(lambda _: self._by_id.get(exec_id) is turn and self._by_id.pop(exec_id))
        return turn

    def resume(self, execution: ExecutionRecord, launcher: Launcher, context: contextvars.Context) -> LiveTurn:
        """Continue an execution, unless that is already being done here."""
        exec_id = execution.exec_id
        return self.get(exec_id) or self.start(exec_id, launcher, lambda own: own.resume(execution), context)

    async def pause(self, since: float, unless_ended: LiveTurn | None = None) -> None:
        """Wait before asking the store again: longer if there has been no news `since`, by `time.monotonic`.

        All who poll share one rate, or many would starve the turns that they wait for.
        """
        seconds = min((time.monotonic() - since) / 4, _LONGEST_PAUSE_SECONDS)
        waiting = asyncio.create_task(self._wait_to_poll(seconds), context=contextvars.Context())
        try:
            ends: list[asyncio.Task[Any]] = [waiting] if unless_ended is None else [waiting, unless_ended.task]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()

    async def _wait_to_poll(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        async with self._polling:  # one after another, so a busy event loop slows the polls down too
            await asyncio.sleep(_POLL_SECONDS)

    async def drain(self) -> None:
        """Wait until every turn has ended, or has been handed back."""
        while tasks := [turn.task for turn in self._by_id.values() if not turn.task.done()]:
            await asyncio.wait(tasks)

    async def cancel(self, execution: ExecutionRecord) -> None:
        """Cancel a turn and abort its model call. If another process runs it, that one soon notices."""
        await asyncio.to_thread(self._store.attempts.cancel, execution)
        if found := self._stoppable.get(execution.number):
            adk_state(found[0]).aborter.abort()

    @contextlib.contextmanager
    def stoppable(self, scope: Scope, *, can_be_interrupted: bool) -> Iterator[None]:
        """While an attempt is in here, a cancellation from any process aborts its model calls."""
        number = scope.history.execution.number
        self._stoppable[number] = scope, can_be_interrupted
        adk_state(scope).aborter.is_armed = True
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch(), context=contextvars.Context())
        try:
            yield
        finally:
            self._stoppable.pop(number, None)

    async def _watch(self) -> None:
        while self._stoppable:
            await asyncio.sleep(_WATCH_SECONDS)
            with contextlib.suppress(KitaruBackendError):  # the attempts will hear of it themselves
                for number in await ASYNC.run(self._store.database, self._stopped, dict(self._stoppable)):
                    if found := self._stoppable.get(number):
                        adk_state(found[0]).aborter.abort()

    def _stopped(self, attempts: dict[int, tuple[Scope, bool]]) -> list[int]:
        """The cancelled ones, less those that a later message has interrupted: their calls may finish."""
        database = self._store.database

        def was_interrupted(execution: ExecutionRecord) -> bool:
            if not (attempts[execution.number][1] and execution.session_key):
                return False
            return any(other.number > execution.number for other in served.under_way(database, execution.session_key))

        cancelled = served.cancelled_among(database, attempts) if attempts else []
        return [execution.number for execution in cancelled if not was_interrupted(execution)]


_all: dict[tuple[asyncio.AbstractEventLoop, Store], LiveTurns] = {}


def live_turns(store: Store) -> LiveTurns:
    """Those of the running event loop."""
    key = asyncio.get_running_loop(), store
    if key not in _all:
        for closed in [other for other in list(_all) if other[0].is_closed()]:
            _all.pop(closed, None)
        _all[key] = LiveTurns(store)
    return _all[key]


async def drain_all() -> None:
    """Wait for the running event loop's turns, in every store."""
    for (loop, _), turns in list(_all.items()):
        if loop is asyncio.get_running_loop():
            await turns.drain()

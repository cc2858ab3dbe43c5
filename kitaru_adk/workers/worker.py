"""What every kind of worker has: its flows, and one way to make an attempt at an execution."""

import functools
import logging
import secrets
import threading
import time
from collections.abc import Iterable
from typing import Final, NamedTuple, Self

from kitaru_adk import hints, settings
from kitaru_adk.errors import KitaruBackendError, KitaruError, KitaruUsageError
from kitaru_adk.runtime import (
    ASYNC,
    CRASH_LIMIT,
    AttemptResult,
    Definition,
    Host,
    Launcher,
    Overtaken,
    current_task,
    message_of,
)
from kitaru_adk.store import Store
from kitaru_adk.store.coordination import workers
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus
from kitaru_adk.workers.isolation import ProcessLock
from kitaru_adk.workers.scheduler import Scheduler

logger = logging.getLogger("kitaru_adk.worker")

SUSPECT_AFTER_CRASHES: Final = 2
FIRST_PAUSE_SECONDS: Final = 1.0
LONGEST_PAUSE_SECONDS: Final = 300.0


class _Pause(NamedTuple):
    until: float
    seconds: float


_NOT_PAUSED: Final = _Pause(0.0, 0.0)


class Worker:
    """Makes attempts at its flows' executions. Inside `with worker:` the store knows that these flows have one."""

    def __init__(
        self, store: Store, definitions: Iterable[Definition], concurrency: int, host: Host | None = None
    ) -> None:
        self.store, self.concurrency = store, concurrency
        host = host or Host("worker", crash_limit=CRASH_LIMIT)
        self.leaving = host.leaving
        """Once set, no attempt starts, and those under way hand their executions back after the calls in flight."""
        self._launchers = {
            name: Launcher(definition, store, host=host) for name, definition in _by_name(definitions).items()
        }
        self.flow_names = tuple(self._launchers)
        self._scheduler = Scheduler(store, {name: each.definition for name, each in self._launchers.items()})
        self._process_lock = ProcessLock()
        self._set_aside: dict[int, _Pause] = {}
        self._name, self._closed = secrets.token_hex(8), threading.Event()
        # A thread, since a blocking tool may hold up the event loop.
        self._heart = threading.Thread(target=self._keep_beating, name="kitaru-adk-worker", daemon=True)
        self._clock = threading.Thread(
            target=self._scheduler.run, args=[self._closed], name="kitaru-adk-scheduler", daemon=True
        )

    def __enter__(self) -> Self:
        self._beat()
        self._heart.start()
        self._scheduler.look()
        self._clock.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._closed.set()
        self._heart.join(1.0)  # its row runs out by itself if the store is away
        self._clock.join(1.0)

    async def resume(self, execution: ExecutionRecord) -> None:
        """Make one attempt, if the execution is of one of these flows and can be continued.

        It raises only when it is cancelled. An execution that it could not continue is left as it is, and set aside.
        """
        launcher = self._launchers.get(execution.flow)
        if launcher is None or not self.store.executions.can_continue(execution):
            return
        is_unclaimed = functools.partial(ASYNC.run, self.store.database, self._is_unclaimed, execution)
        try:
            async with (
                self._process_lock.alone(is_unclaimed)
                if is_suspect(execution)
                else self._process_lock.shared() as may_run
            ):
                if not may_run or self.leaving.is_set():
                    return
                outcome = await self._attempt(launcher, execution)
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                raise
            self._put_aside(execution, error)
            if (task := current_task()) and task.cancelling():
                raise
        else:
            self._set_aside.pop(execution.number, None)
            if outcome is not None:
                self._log_ending(outcome)

    def set_aside_until(self, execution: ExecutionRecord) -> float:
        """When, by `time.monotonic`, it is worth trying again an execution that could not be continued. Else 0."""
        return self._set_aside.get(execution.number, _NOT_PAUSED).until

    async def _attempt(self, launcher: Launcher, execution: ExecutionRecord) -> AttemptResult | None:
        return await launcher.definition.run_async(launcher.resume(execution))

    def _is_unclaimed(self, seen: ExecutionRecord) -> bool:
        found = self.store.executions.get(seen.exec_id)
        return found is not None and (found.epoch, found.status) == (seen.epoch, seen.status)

    def _put_aside(self, execution: ExecutionRecord, error: BaseException) -> None:
        now, seconds = time.monotonic(), LONGEST_PAUSE_SECONDS
        # A takeover passes, and most troubles of the store do. That the code does not fit the execution does not.
        if isinstance(error, KitaruBackendError | Overtaken):
            last = self._set_aside.get(execution.number, _NOT_PAUSED)
            seconds = min(seconds, 2 * last.seconds or FIRST_PAUSE_SECONDS)
        self._set_aside[execution.number] = _Pause(now + seconds, seconds)
        if len(self._set_aside) % 1000 == 0:  # forget those that others have since run
            recent = now - LONGEST_PAUSE_SECONDS
            self._set_aside = {number: pause for number, pause in self._set_aside.items() if pause.until > recent}
        cause = str(error) if isinstance(error, KitaruError) else repr(error)
        logger.warning("Execution %s of %s could not be continued here: %s", execution.exec_id, execution.flow, cause)

    def _log_ending(self, outcome: AttemptResult) -> None:
        execution, error = outcome.execution, outcome.error
        subject = f"Execution {execution.exec_id} of {execution.flow}"
        if execution.status == ExecutionStatus.FAILED and error is not None:
            details = hints.command(self.store, "get", execution.exec_id)
            cause = message_of(error)
            logger.warning("%s failed: %s: %s (see `%s`)", subject, type(error).__name__, cause, details)
        elif execution.missed_deadline:
            logger.info("%s missed its deadline.", subject)
        else:
            endings = {"waiting": "is waiting", "queued": "was handed back", "cancelled": "was cancelled"}
            logger.info("%s %s.", subject, endings.get(execution.status, execution.status))

    def _beat(self) -> None:
        workers.beat(self.store.database, self._name, self.flow_names, settings.lease_seconds())

    def _keep_beating(self) -> None:
        while True:
            is_last = self._closed.wait(settings.lease_seconds() / 5)
            try:
                if is_last or self.leaving.is_set():
                    return workers.leave(self.store.database, self._name)
                self._beat()
            except KitaruBackendError as error:
                logger.debug("The worker's heartbeat was not recorded: %s", error)
                if is_last:
                    return None


def is_suspect(execution: ExecutionRecord) -> bool:
    """Whether it may be what kills its workers. It then runs alone, so that no other execution shares its count."""
    return execution.crashes + (execution.owner is not None) >= SUSPECT_AFTER_CRASHES


def _by_name(definitions: Iterable[Definition]) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for definition in definitions:
        for name in definition.names:
            if (other := found.setdefault(name, definition)) is not definition:
                raise KitaruUsageError(
                    f"Two flows go by the name {name!r}, in {other.reference['file']} and in "
                    f"{definition.reference['file']}, so a worker cannot tell their executions apart. "
                    "Give one another name with @flow(name=...)."
                )
    return found

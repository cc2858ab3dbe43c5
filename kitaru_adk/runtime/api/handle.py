"""`FlowHandle`: one execution, as its starter sees it."""

import time
from typing import Any, Final, Generic, cast

from typing_extensions import TypeVar

from kitaru_adk import hints
from kitaru_adk.errors import (
    KitaruDivergenceError,
    KitaruExecutionError,
    KitaruStateError,
    KitaruTimeoutError,
)
from kitaru_adk.runtime.api.terminal import ask_on_terminal, has_terminal
from kitaru_adk.runtime.execution.deadlines import cancel_if_overdue
from kitaru_adk.runtime.execution.driver import AttemptResult
from kitaru_adk.runtime.execution.events import EventFeed
from kitaru_adk.runtime.execution.launcher import Launcher
from kitaru_adk.runtime.execution.registry import find_flow
from kitaru_adk.runtime.execution.views import PendingWait, choices_of, moment, pending_waits, require_execution
from kitaru_adk.runtime.sync_async import ASYNC, BLOCKING, IOMode, complete
from kitaru_adk.settings import checked_seconds
from kitaru_adk.store import Store, children
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus
from kitaru_adk.values import View

_POLL_SECONDS: Final = 0.05


R = TypeVar("R", default=Any, covariant=True)


class FlowHandle(Generic[R]):
    """One execution of a flow: its id, its status now, its events and, once it has completed, its result."""

    def __init__(self, launcher: Launcher, outcome: AttemptResult | str, *, is_submitted: bool = False) -> None:
        self._is_submitted = is_submitted
        self._launcher, self._store = launcher, launcher.store
        self._outcome = None if isinstance(outcome, str) else outcome
        self.exec_id = outcome if isinstance(outcome, str) else outcome.execution.exec_id

    def __repr__(self) -> str:
        return f"FlowHandle(exec_id={self.exec_id!r}, status={self.status.value!r})"

    @property
    def status(self) -> ExecutionStatus:
        """The status now, read from the store."""
        return ExecutionStatus(self._read().status)

    def get(self) -> R:
        """What the flow returned. Raises if the execution failed, was cancelled or has not finished."""
        return self._result(self._read())

    def wait(self, timeout: float | None = None) -> R:
        """Block until there is something to `get`, continuing the execution here once its answer has arrived.

        A submitted one is left to the workers. On a terminal, and with no timeout, it asks the pending questions there.
        """
        return complete(self._wait(BLOCKING, timeout))

    async def wait_async(self, timeout: float | None = None) -> R:
        """`wait`, inside a running event loop. It never reads from the terminal."""
        return await self._wait(ASYNC, timeout)

    def events(self, after: str | None = None) -> EventFeed:
        """The recorded ADK events after the one with this id, for `for` or `async for`.

        It follows a running execution, from any process, and ends when the execution finishes, parks or crashes.
        """
        return EventFeed(self._store, self.exec_id, after)

    def _read(self) -> ExecutionRecord:
        return require_execution(self._store, self.exec_id)

    def _result(self, execution: ExecutionRecord) -> R:
        if execution.status == ExecutionStatus.COMPLETED:
            return cast(R, self._launcher.definition.load(self._store, execution.result))
        if ExecutionStatus(execution.status).is_finished:
            raise self._error(execution)
        asked = (wait for each in self._family(execution) for wait in pending_waits(self._store, each))
        if about_call := next(filter(choices_of, asked), None):
            raise self._asks_about(about_call)
        raise KitaruStateError(
            f"Execution {self.exec_id} is {execution.status}, so it has no result yet. "
            f"Call wait() on its handle, or see `{hints.command(self._store, 'get', self.exec_id)}`."
        )

    def _asks_about(self, wait: PendingWait) -> KitaruStateError:
        answer = hints.command(
            self._store, "input", wait.exec_id, "--wait", wait.wait_id, "--value", "JSON", "--resume"
        )
        ways = f"To answer, call wait() on its handle in a terminal, or use `{answer}`."
        if "source" in wait.metadata and "undone_by" not in wait.metadata:
            ways += f" To let it run unasked, replay with live=[{wait.name!r}]."
            if "checkpoint_id" in wait.metadata:
                ways += " If it changes nothing, give it read_only=True."
        return KitaruStateError(
            f"Execution {self.exec_id} is waiting, so it has no result yet. "
            f"{hints.printable(wait.question or wait.name)}\n{ways}"
        )

    def _error(self, execution: ExecutionRecord) -> KitaruExecutionError:
        error = error_of(self._store, execution)
        has_cause = execution.status == ExecutionStatus.FAILED and not isinstance(error, KitaruDivergenceError)
        if has_cause and self._outcome is not None and execution.epoch == self._outcome.execution.epoch:
            error.__cause__ = self._outcome.error
        return error

    async def _wait(self, io: IOMode, timeout: float | None) -> R:
        checked_seconds(timeout, "timeout", zero=True)
        deadline = None if timeout is None else time.monotonic() + timeout
        can_prompt = io.blocking and timeout is None and has_terminal()
        definition = self._launcher.definition
        while True:
            execution = await io.run(self._store.database, self._read)
            if ExecutionStatus(execution.status).is_finished:
                return await io.run(self._store.database, self._result, execution)
            if execution.deadline is not None and await io.run(
                self._store.database, cancel_if_overdue, self._store, execution
            ):
                continue
            if not self._is_submitted and self._store.executions.can_continue(execution):
                work = self._launcher.resume(execution)
                if outcome := definition.run(work) if io.blocking else await definition.run_async(work):
                    self._outcome = outcome
                    continue
            is_parked = execution.status == ExecutionStatus.WAITING
            if is_parked and not self._is_submitted and await self._carry_on_child(io):
                continue
            if deadline is not None and time.monotonic() >= deadline:
                raise KitaruTimeoutError(
                    f"Execution {self.exec_id} is still {execution.status} after {timeout:g} s. It was not stopped."
                )
            if can_prompt and is_parked:
                asking = (each for each in self._family(execution) if pending_waits(self._store, each))
                can_prompt = ask_on_terminal(self._store, next(asking, execution))
            await io.sleep(_POLL_SECONDS)

    def _family(self, execution: ExecutionRecord) -> list[ExecutionRecord]:
        return [execution, *children.unfinished_inline(self._store.database, self.exec_id)]

    async def _carry_on_child(self, io: IOMode) -> bool:
        """Make an attempt at a descendant that `run` started, if one can go on. Its end will wake its parent."""
        store = self._store
        for child in reversed(await io.run(store.database, children.unfinished_inline, store.database, self.exec_id)):
            if await io.run(store.database, store.executions.can_continue, child):
                definition = await io.run(store.database, find_flow, store, child)
                work = Launcher(definition, store, host=self._launcher.host).resume(child)
                if definition.run(work) if io.blocking else await definition.run_async(work):
                    return True
        return False


def error_of(store: Store, execution: ExecutionRecord) -> KitaruExecutionError:
    """What stands for the result of an execution that failed or was cancelled."""
    exec_id = execution.exec_id
    if (replay := execution.taken_over_by) is not None:
        see = hints.command(store, "get", replay)
        message = f"Execution {exec_id} was taken over by its replay {replay}. See `{see}`."
        return KitaruExecutionError(message, exec_id=exec_id)
    if execution.missed_deadline and execution.deadline is not None:
        when = moment(execution.deadline).isoformat(" ", "seconds")
        message = f"Execution {exec_id} was cancelled, since it was not done by its deadline, {when}."
        return KitaruExecutionError(message, exec_id=exec_id)
    failure = store.load(execution.failure, View.JSON)
    if execution.status == ExecutionStatus.CANCELLED:
        detail = f" {failure['message']}" if failure and failure["type"] == KitaruExecutionError.__name__ else ""
        return KitaruExecutionError(f"Execution {exec_id} was cancelled.{detail}", exec_id=exec_id)
    if failure["type"] == KitaruDivergenceError.__name__:
        return KitaruDivergenceError(failure["message"], exec_id=exec_id)
    message = f"Execution {exec_id} failed: {failure['type']}: {failure['message']}"
    return KitaruExecutionError(message, exec_id=exec_id)


def handle_or_raise(launcher: Launcher, outcome: AttemptResult) -> FlowHandle:
    handle = FlowHandle(launcher, outcome)
    if outcome.execution.status == ExecutionStatus.FAILED:
        raise handle._error(outcome.execution)
    return handle

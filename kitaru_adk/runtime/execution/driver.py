"""Running a flow body for an execution that this process owns, and leaving the execution in the right state."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kitaru_adk import hints, settings, values
from kitaru_adk.errors import KitaruBackendError, KitaruExecutionError, KitaruStateError
from kitaru_adk.runtime.engine import tracing
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.engine.concurrency.task_names import name_tasks_on
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.lifecycle import Lifecycle, superseded
from kitaru_adk.runtime.engine.replay import Mode, Plan, Source
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.engine.tries.retries import with_retries
from kitaru_adk.runtime.engine.waits import read_question
from kitaru_adk.runtime.execution import heartbeat, patches
from kitaru_adk.runtime.execution.registry import Definition, Options
from kitaru_adk.runtime.execution.views import PendingWait, moment, pending_waits
from kitaru_adk.runtime.failures import describe_error, message_of
from kitaru_adk.runtime.host import Host, before_each_attempt, wake_parent
from kitaru_adk.runtime.interruptions import Abandoned, Cancelled, DryRunOver, Interruption, Parked, Refused
from kitaru_adk.runtime.sync_async import POLL_SECONDS, IOMode, current_task, on_new_loop
from kitaru_adk.store import Store
from kitaru_adk.store.attempts import Superseded
from kitaru_adk.store.cleanup import removal
from kitaru_adk.store.records import Batch, Ending, ExecutionRecord, ExecutionStatus, Lease, Value

logger = logging.getLogger("kitaru_adk")

DRY_RUN_STOPPED = "The dry run stopped where "
_UNTOLD_SLEEP_SECONDS = 5.0
"""After the first attempt, a sleep this short is not logged: a polling loop would flood the log."""


@dataclass(frozen=True)
class AttemptResult:
    execution: ExecutionRecord
    error: BaseException | None = None
    """What failed the execution, if that happened in this process."""


class Driver:
    """Owns one claim on an execution: keeps its lease fresh, makes the attempts, and writes how the last one ended.

    However `drive` ends, the claim is given up. If no ending can be written, the execution is left as after a crash.
    """

    def __init__(
        self,
        definition: Definition,
        options: Options,
        store: Store,
        execution: ExecutionRecord,
        host: Host,
    ) -> None:
        self._definition, self._options, self._store, self._execution = definition, options, store, execution
        self._host = host
        self._io: IOMode = definition.io
        self._lease = Lease(execution.number, execution.exec_id, execution.epoch, execution.parent_id)
        self._attempt: Attempt | None = None
        self._plan: Plan | None = None

    async def drive(self) -> AttemptResult:
        patches.install()
        if not self._io.blocking:
            name_tasks_on(asyncio.get_running_loop())
        with heartbeat.renewed(self._store, self._lease), tracing.of_attempt(self._execution) as span:
            try:
                ending, error = await self._conclusion()
                execution = await self._end(ending)
            except BaseException:
                # A full disk, Ctrl-C, a cancelled task: as after a crash, but the next owner need not wait.
                with contextlib.suppress(KitaruBackendError, KitaruStateError):
                    await self._end(Ending(ExecutionStatus.RUNNING))
                raise
            tracing.note_ending(span, execution, error)
        if execution.ended_at is not None:
            await wake_parent(self._io, self._store, execution)
            if self._plan is not None and self._plan.mode is Mode.DRY_RUN and execution.parent_id is None:
                database = self._store.database
                await self._io.run(database, removal.remove_descendants, database, execution.exec_id)
        if self._host.kind == "script":
            self._say_what_next(execution, error)
        return AttemptResult(execution, error)

    async def _conclusion(self) -> tuple[Ending, BaseException | None]:
        error: BaseException
        try:
            stored = await self._io.run(self._store.database, self._store.load, self._execution.options)
            self._options = self._options.over(Options(cache=stored["cache"], retries=stored["retries"]))
            self._options = self._options.over(self._definition.options)
            self._plan = Plan.from_stored(stored["plan"]) if stored["plan"] else None
            result = await self._result()
            return Ending(ExecutionStatus.COMPLETED, result=self._stored(result)), None
        except Parked:
            assert self._attempt is not None
            if self._attempt.lifecycle.was_handed_back:
                return Ending(ExecutionStatus.QUEUED), None
            waits = self._attempt.waits
            recheck_in = min(waits.rechecks, default=None)
            return Ending(
                ExecutionStatus.WAITING,
                open_waits=frozenset(waits.open),
                recheck_in=recheck_in,
                children=frozenset(self._attempt.awaited_children),
            ), None
        except Cancelled:
            return Ending(ExecutionStatus.CANCELLED), None
        except DryRunOver as over:
            stop = KitaruExecutionError(f"{DRY_RUN_STOPPED}{over}.")
            return Ending(ExecutionStatus.CANCELLED, failure=self._described(stop)), None
        except Abandoned as abandoned:
            raise abandoned.error from None
        except Refused as refused:
            error = refused.error
        except Exception as raised:
            if self._attempt is None:  # the body never began
                raise
            error = raised
            self._attempt.waits.ask_again_if_cause_of(error)
        return Ending(ExecutionStatus.FAILED, failure=self._described(error)), error

    async def _result(self) -> Any:
        try:
            return await with_retries(self._make_attempt, self._options.retries or 0, self._io)
        except Parked:
            if self._attempt is not None and not self._attempt.lifecycle.was_handed_back:
                await _announce(self._attempt, self._io)
            raise

    def _stored(self, result: Any) -> Value:
        assert self._attempt is not None
        with self._attempt.journal.guarded():
            packed = values.pack(result, self._store.sealer, f"The result of {self._definition.label}")
        return self._attempt.journal.keep(packed)

    def _described(self, error: BaseException) -> Value:
        assert self._attempt is not None
        return self._attempt.journal.pack(describe_error(error))

    async def _make_attempt(self) -> Any:
        io, store = self._io, self._store
        for prepare in before_each_attempt:
            prepare()
        if last := self._attempt:
            await last.journal.commit(io)
            last.lifecycle.close()
        with last.journal.guarded() if last else contextlib.nullcontext():
            attempt = await io.run(store.database, self._read_attempt, last is None)
            inputs = await io.run(store.database, self._definition.load, store, self._execution.inputs)
        args, kwargs = self._definition.signature.unbind(inputs)
        self._attempt, scope = attempt, Scope(attempt)
        await attempt.journal.flush(io)

        async def body() -> Any:
            with scope.entered(), self._exit_as_failure():
                result = self._definition.function(*args, **kwargs)
                return result if io.blocking else await result

        try:
            result = await (body() if io.blocking else _in_own_task(body, attempt.lifecycle))
        except (Exception, Interruption, BaseExceptionGroup) as error:
            scope.failures.has_failed = attempt.lifecycle.interruption is None
            await self._drain(scope)
            scope.fail(error)
            raise
        except BaseException as stop:  # Ctrl-C, or the host's cancellation
            attempt.lifecycle.abort()
            scope.withdraw_cancellations(stop)
            raise
        await self._drain(scope)
        return result

    @contextlib.contextmanager
    def _exit_as_failure(self) -> Iterator[None]:
        """In a script these end the program. A worker goes on, and would meet them again at every attempt."""
        try:
            yield
        except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as stop:
            if self._host.kind == "script" or ((task := current_task()) and task.cancelling()):
                raise
            what = f"called sys.exit({stop.code!r})" if isinstance(stop, SystemExit) else f"raised {stop!r}"
            raise KitaruExecutionError(f"The flow {what}. Have it return, or raise an Exception.") from stop

    def _read_attempt(self, is_first_try: bool) -> Attempt:
        store, execution = self._store, self._execution
        is_new = is_first_try and execution.epoch == 1
        history = History(execution) if is_new and not execution.message_count else History.read(store, execution)
        source = None
        if self._plan is not None and execution.source_id is not None:
            original = store.executions.get(execution.source_id)
            if original is None:
                raise KitaruStateError(
                    f"Execution {execution.exec_id} is a replay of {execution.source_id}, which has been deleted, "
                    "so it cannot tell which calls have already run. Start a new execution."
                )
            recorded = History(original) if self._plan.is_new else History.read(store, original)
            source = Source(recorded, self._plan, history)
        attempt = Attempt(store, history, source, self._options.cache or False, self._host)
        if not is_new or source is not None:
            attempt.journal.flush_before_acting()
        return attempt

    async def _drain(self, scope: Scope) -> None:
        """Let the calls in flight finish and be recorded. Then raise what interrupted the body, caught or not."""
        attempt = scope.attempt
        if not attempt.lifecycle.parking:  # while parking, other branches may still come to their own waits
            attempt.lifecycle.end_body()
        while scope.in_flight.running and not attempt.lifecycle.abandoned:
            await self._io.sleep(POLL_SECONDS)
        await scope.drain(self._io)
        attempt.lifecycle.end_body()
        if attempt.lifecycle.interruption is not None:
            raise attempt.lifecycle.interruption

    async def _end(self, ending: Ending) -> ExecutionRecord:
        database = self._store.database
        try:
            if self._attempt is None:
                execution = await self._io.run(database, self._store.attempts.end, self._lease, Batch(), ending)
            else:
                self._attempt.lifecycle.close()
                execution = await self._io.run(database, self._attempt.journal.end, ending)
        except Superseded:
            raise superseded(self._execution.exec_id) from None
        await self._io.flush(database, database.commits)
        return execution

    def _say_what_next(self, execution: ExecutionRecord, error: BaseException | None) -> None:
        exec_id, store = execution.exec_id, self._store
        if execution.status == ExecutionStatus.FAILED and error is not None and not execution.inline:
            cause = hints.printable(f"{type(error).__name__}: {message_of(error)}")
            logger.warning("Execution %s failed: %s\n%s", exec_id, cause, self._way_on())
        if execution.status != ExecutionStatus.WAITING or self._attempt is None:
            return
        if store.executions.can_continue(execution):  # it is about to be, as after sleep(0)
            return
        if count := len(self._attempt.awaited_children):
            listing = hints.list_children(store, exec_id)
            logger.warning("Execution %s is waiting for %d of its children. To see them: %s", exec_id, count, listing)
        for wait in self._attempt.waits.open.values():
            if wait.timer and wait.expires_at is not None:
                if execution.epoch > 1 and wait.expires_at - wait.opened_at <= _UNTOLD_SLEEP_SECONDS:
                    continue
                until = moment(wait.expires_at).isoformat(" ", "seconds")
                resume = hints.command(store, "resume", exec_id)
                logger.warning("Execution %s sleeps until %s. After that: %s", exec_id, until, resume)
            else:
                content = read_question(store, wait, values.View.JSON)
                example = "true" if (content["schema"] or {}).get("type") == "boolean" else "JSON"
                answer = hints.command(store, "input", exec_id, "--wait", wait.wait_id, "--value", example, "--resume")
                answer = content["command"] or answer
                question = hints.printable(content["question"] or wait.name)
                logger.warning("Execution %s is waiting: %s\nTo answer: %s", exec_id, question, answer)

    def _way_on(self) -> str:
        assert self._attempt is not None
        advice = f"Once that is put right: {hints.command(self._store, 'retry', self._execution.exec_id)}"
        failed = [call for call in self._attempt.history.children.get(None, ()) if call.failure is not None]
        if failed and not any(call.rerun for call in failed):
            live = [f"--live={name}" for name in sorted({call.name for call in failed})]
            replay = hints.command(self._store, "replay", self._execution.exec_id, *live)
            advice += (
                f"\nA retry runs none of its failed calls again ({len(failed)}), since the flow handled their errors. "
                f"To run those: {replay}"
            )
        return advice


async def _in_own_task(body: Callable[[], Awaitable[Any]], lifecycle: Lifecycle) -> Any:
    """The host cancels the calling task, and the flow's timeouts cancel this one, so the two can be told apart."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await body(), None
        except BaseException as error:  # a task that ends with `SystemExit` would stop the loop
            return None, error

    task = asyncio.create_task(outcome())
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            lifecycle.abort()
            if not task.cancel():
                raise
    result, error = task.result()
    if error is not None:
        raise error
    return result


async def _announce(attempt: Attempt, io: IOMode) -> None:
    """Before the attempt parks, so that after a crash in between the next attempt announces them."""
    hook, store = settings.on_wait(), attempt.journal.store
    new = {wait.wait_id for wait in attempt.waits.open.values() if not (wait.timer or wait.announced)}
    if hook is None or not new or attempt.mode.is_dry_run:
        return
    await attempt.journal.sync(io)  # whoever is told can then answer at once
    for wait in await attempt.journal.ask_store(io, pending_waits, store, attempt.history.execution):
        if wait.wait_id in new:
            try:
                await _call(hook, wait, io)
            except Exception:
                logger.exception("on_wait failed for wait %r of execution %s, which is open", wait.name, wait.exec_id)


async def _call(hook: settings.OnWait, wait: PendingWait, io: IOMode) -> None:
    outcome = hook(wait) if io.blocking else await asyncio.to_thread(hook, wait)
    if not inspect.iscoroutine(outcome):
        return
    if io.blocking:
        on_new_loop(outcome)
    else:
        await outcome

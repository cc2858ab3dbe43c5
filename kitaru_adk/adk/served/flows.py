"""The flow of an app's served turns: wait for the session, run the turn, and wait for what the agent has asked."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias

from google.adk.agents.run_config import RunConfig

from kitaru_adk import values
from kitaru_adk.adk.handoffs import first_answer, responses, waits
from kitaru_adk.adk.results import ADKHandoffRequest, ADKRunRequest
from kitaru_adk.adk.runner import KitaruADKRunner
from kitaru_adk.adk.serialization import as_message
from kitaru_adk.adk.served.live import LiveTurn, live_turns
from kitaru_adk.adk.sessions.events import EVENT
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.runtime import ASYNC, Definition, Launcher, Options, Scope, current_scope
from kitaru_adk.store import Store, served
from kitaru_adk.store.attempts import WasCancelled
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

OnBusy: TypeAlias = Literal["queue", "reject", "interrupt"]

FLOW_PREFIX: Final = "served:"
_MAKER: Final = "kitaru_adk.adk.served.folders:find_served_flow"


@dataclass(frozen=True)
class Serving:
    """A runner, with what its plugin says of its turns."""

    runner: KitaruADKRunner
    on_busy: OnBusy


Lender: TypeAlias = Callable[[Scope], contextlib.AbstractAsyncContextManager[Serving]]


def session_key(app_name: str, user_id: str, session_id: str) -> str:
    """What the executions of one session have in common."""
    return values.hash_of(app_name, user_id, session_id.strip())[:32]


def served_flow(app_name: str, lend: Lender, source: dict[str, Any] | None) -> Definition:
    """An app's flow. Each attempt borrows its runner from `lend`. `source` says how another process can make one."""

    # Stores hold the names of these arguments: keep them.
    async def turn(user_id: str, session_id: str, message: Any, run_kwargs: dict[str, Any]) -> str:
        scope = current_scope()
        assert scope is not None
        async with lend(scope) as serving:
            line = _Line(scope, definition, serving.on_busy)
            await line.wait_for_earlier_turns()
            request = ADKRunRequest(
                user_id=user_id, session_id=session_id, message=message, run_kwargs=_thawed(run_kwargs)
            )
            with line.turns.stoppable(scope, can_be_interrupted=serving.on_busy == "interrupt"):
                return await _converse(scope, serving.runner, request, line)

    definition = Definition(turn, FLOW_PREFIX + app_name, (), Options(), maker=(_MAKER, source))
    return definition


def storable(run_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `run_async` as an execution keeps them. Of a `RunConfig`, that is what its caller has set."""
    if (config := run_kwargs.get("run_config")) is None:
        return run_kwargs
    chosen = {name: getattr(config, name) for name in sorted(config.model_fields_set)}
    if chosen.get("http_options") is not None:  # its headers may hold a token
        chosen["http_options"] = values.Secret(chosen["http_options"])
    return run_kwargs | {"run_config": chosen}


def _thawed(run_kwargs: dict[str, Any]) -> dict[str, Any]:
    if (chosen := run_kwargs.get("run_config")) is None:
        return run_kwargs
    kept = {name: value for name, value in chosen.items() if not isinstance(value, values.Withheld)}
    return run_kwargs | {"run_config": RunConfig(**kept)}


async def _converse(scope: Scope, runner: KitaruADKRunner, request: ADKRunRequest, line: "_Line") -> str:
    """The request's turn, and one more for each set of answers that comes through the waits."""
    result = await runner.run(request)
    if first_answer.answers_in(as_message(request.message)):
        if runner.checkpoint_strategy == "calls" and await line.retry_turn_that_made(result.events):
            result = await runner.run(request)  # for the rest of that turn's events
        await line.finish_earlier_turns()
    settings = {name: value for name, value in request.run_kwargs.items() if name == "run_config"}
    asked: set[str] = set()

    def is_open(handoff: ADKHandoffRequest) -> bool:
        return bool(handoff.request_function_call_id) and first_answer.request_key(handoff) not in asked

    while handoffs := list(filter(is_open, result.handoffs)):
        asked.update(map(first_answer.request_key, handoffs))
        parts = waits.answer_parts(scope, handoffs)
        elsewhere = await scope.journal.ask_store(ASYNC, _answered_in_the_session, scope)
        own = [
            part
            for asking, part in zip(handoffs, parts, strict=True)
            if first_answer.request_key(asking) not in elsewhere
        ]
        if own:
            result = await runner.run(responses.request(own, request.user_id, request.session_id, settings, None))
    return result.final_text


def _answered_in_the_session(scope: Scope) -> set[str | None]:
    """The requests whose answer came as a message, and so has an execution of its own."""
    return {wait.stands_for for wait in scope.history.waits if first_answer.passed_on_by(scope.journal.store, wait)}


def is_busy_with(store: Store, execution: ExecutionRecord) -> bool:
    """Whether this turn is a reason to reject a message. One that has crashed or been stopped is only waited for."""
    return execution.status == ExecutionStatus.RUNNING and store.executions.has_live_owner(execution)


class _Line:
    """One attempt's place among the executions of its session. A replay has none."""

    def __init__(self, scope: Scope, definition: Definition, on_busy: OnBusy) -> None:
        self._scope = scope
        self._store = scope.journal.store
        self._execution = scope.history.execution
        self._launcher = Launcher(definition, self._store, host=scope.host)
        self._on_busy = on_busy
        self._began_at = time.monotonic()
        self._continued: set[int] = set()
        self._passed: set[int] = set()
        """The earlier turns that this code cannot continue."""
        self.turns = live_turns(self._store)

    async def wait_for_earlier_turns(self) -> None:
        """Return once each has ended, parked or failed. One that has crashed is continued here."""
        scope, own = self._scope, self.turns.get(self._execution.exec_id)
        is_first_attempt = self._execution.epoch == 1
        if own is not None:
            if is_first_attempt and self._on_busy == "reject":
                await self._give_way_if_busy(own)
            own.is_stored.set()
        if not is_first_attempt and self._execution.session_key and not (own and own.readers):
            await scope.journal.ask_store(ASYNC, served.mark_unread, self._store.database, scope.exec_id, True)
        while earlier := await scope.journal.ask_store(ASYNC, self._earlier):
            if not scope.admits_calls:  # the server is shutting down
                raise scope.park()
            await scope.journal.forget_crashes(ASYNC)
            if is_first_attempt and self._on_busy == "interrupt":
                await self._interrupt([each for each in earlier if self._is_busy_with(each)])
            await self._see_to(earlier[0])

    async def _give_way_if_busy(self, own: LiveTurn) -> None:
        if any(map(self._is_busy_with, await self._scope.journal.ask_store(ASYNC, self._earlier))):
            own.was_refused = True
            with self._scope.journal.guarded():
                raise WasCancelled

    def _is_busy_with(self, execution: ExecutionRecord) -> bool:
        return is_busy_with(self._store, execution) and execution.number not in self._continued

    async def finish_earlier_turns(self) -> None:
        """Let the executions whose questions this turn has answered come to their end."""
        for execution in await self._scope.journal.ask_store(ASYNC, self._earlier):
            if self._has_only_to_end(execution):
                await asyncio.wait([self.turns.resume(execution, self._launcher, contextvars.Context()).task])

    async def retry_turn_that_made(self, events: list[dict[str, Any]]) -> bool:
        """A repeated answer gets the events of the turn that gave it first. If that one failed midway, it goes on."""
        failed = await self._scope.journal.ask_store(ASYNC, self._failed_with, {event["id"] for event in events})
        if failed is None:
            return False
        outcome = await asyncio.shield(self.turns.resume(failed, self._launcher, contextvars.Context()).task)
        if outcome is not None and outcome.error is not None:
            raise outcome.error
        return True

    def _failed_with(self, event_ids: set[str]) -> ExecutionRecord | None:
        own, executions = self._execution, self._store.executions
        for each in served.of_session(self._store.database, own.session_key) if own.session_key else ():
            is_candidate = each.status == ExecutionStatus.FAILED and each.number < own.number
            if is_candidate and any(entry.event_id in event_ids for entry in executions.entries(each.number)):
                return each
        return None

    def _has_only_to_end(self, execution: ExecutionRecord) -> bool:
        return execution.status == ExecutionStatus.WAITING and not self._scope.host.leaving.is_set()

    def _earlier(self) -> list[ExecutionRecord]:
        own = self._execution
        found = served.under_way(self._store.database, own.session_key) if own.session_key else []
        if any(each.number == own.number and each.status == ExecutionStatus.CANCELLED for each in found):
            raise WasCancelled
        return [each for each in found if each.number < own.number and each.number not in self._passed]

    async def _interrupt(self, running: list[ExecutionRecord]) -> None:
        """A turn is stopped only once its message is on record, so that the session loses none."""
        store = self._store
        for execution in running:
            entries = await self._scope.journal.ask_store(ASYNC, store.executions.entries, execution.number)
            if any(entry.kind == EVENT for entry in entries):
                with self._scope.journal.guarded():
                    await asyncio.to_thread(store.attempts.cancel, execution)
            elif execution is running[0]:
                self._began_at = time.monotonic()  # it is about to begin, so look again soon

    async def _see_to(self, execution: ExecutionRecord) -> None:
        turn = self.turns.get(execution.exec_id)
        if turn is None and self._store.executions.can_continue(execution):
            self._continued.add(execution.number)
            turn = self.turns.resume(execution, self._launcher, contextvars.Context())
        await self.turns.pause(self._began_at, unless_ended=turn)
        if turn is None:
            return
        error = turn.task.exception() if turn.task.done() and not turn.task.cancelled() else None
        if isinstance(error, KitaruBackendError):
            await self.turns.pause(self._began_at)
        elif error is not None:  # its finished calls still reach the session, through the session's lock
            self._passed.add(execution.number)

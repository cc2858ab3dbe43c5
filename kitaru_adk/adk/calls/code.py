"""A code executor's run, recorded as a tool call."""

import contextvars
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.adk.code_executors.code_execution_utils import CodeExecutionInput, CodeExecutionResult

from kitaru_adk.adk.calls.acting import before_unrecorded
from kitaru_adk.adk.calls.from_events import SourceEvents
from kitaru_adk.adk.gates import gated_calls
from kitaru_adk.adk.gates.base import GatedCheckpoint, Step, active_gates
from kitaru_adk.adk.serialization import frozen_arguments
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.sessions.recording_service import transcript_of
from kitaru_adk.adk.turn_context import enclosing_turn, recording_place
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import BLOCKING, IOMode, Scope, complete, perform, running_loop
from kitaru_adk.store.records import CheckpointRecord

_is_executing = contextvars.ContextVar("kitaru_adk.is_executing", default=False)


def run_code(executor: Any, invocation: Any, code: CodeExecutionInput, run: Callable[[CodeExecutionInput], Any]) -> Any:
    if _is_executing.get():  # an executor's super() or delegate
        return run(code)
    token = _is_executing.set(True)
    try:
        return _execute(executor, invocation, code, run)
    finally:
        _is_executing.reset(token)


def _execute(executor: Any, invocation: Any, code: CodeExecutionInput, run: Callable[[CodeExecutionInput], Any]) -> Any:
    name, step, invoke = type(executor).__name__, None, functools.partial(run, code)
    if active_gates():
        step = Step(kind="tool", name=name, args={"code": code.code}, context=invocation)
        invoke = functools.partial(gated_calls.code_result, step, code, run)
    if (place := recording_place(None)) is None:
        if (whole_turn := enclosing_turn()) is not None:
            whole_turn.check_options("tool", name, None)
        return invoke()
    scope, turn_context = place
    if (config := turn_context.config_for("tool", name)) is None:
        given = complete(before_unrecorded(executor, name, None, BLOCKING))
        return invoke() if given is None else CodeExecutionResult(stdout=str(given.value))
    if executor.stateful:
        turn_context.warn(f"The variables inside {name} are not recorded: code that is reused after a crash sets none.")
    arguments = {"code": code.code, "input_files": code.input_files}
    with scope.journal.guarded():
        call = _CodeCall(
            name=name,
            config=config,
            arguments=frozen_arguments(arguments, scope.journal.sealer, name),
            branch=str(Lane.of_context(invocation)),
            task=str(Lane.of_context(invocation)),
            cache_scope=invocation.session.id,
            keeps_inputs=turn_context.rules().keeps_inputs,
            scope=scope,
            is_set_to_record=turn_context.records_tool(name, None),
            invocation=invocation,
            invoke=invoke,
            step=step,
        )
    return complete(perform(scope, call, BLOCKING))


@dataclass(kw_only=True, eq=False)
class _CodeCall(GatedCheckpoint):
    kind = "tool"

    scope: Scope
    is_set_to_record: bool
    invocation: Any
    invoke: Callable[[], Any]

    async def inputs(self) -> dict[str, Any]:
        invocation = self.invocation
        caller = {"app": invocation.app_name, "user": invocation.user_id, "agent": invocation.agent.name}
        return {**caller, "arguments": self.arguments}

    async def run(self) -> Any:
        return self.invoke()

    async def unrecorded_in_source(self, io: IOMode) -> list[CheckpointRecord]:
        return await SourceEvents(self.scope, self.name, io).code_runs(is_recorded=self.is_set_to_record)

    def check_substitute(self, value: Any) -> Any:
        if not isinstance(value, str | CodeExecutionResult):
            raise KitaruUsageError(f"The output given for {self.label} must be what the code prints; got {value!r}.")
        return CodeExecutionResult(stdout=value) if isinstance(value, str) else value

    async def wait_for_order(self, effects: Any, *, recorded: bool) -> None:
        # On the loop's own thread, waiting would stop the very branches that it waits for.
        if running_loop() is None and (transcript := transcript_of(self.invocation)):
            await transcript.expected.hold_for(Lane.of_context(self.invocation), BLOCKING)

"""Running each kind of call once the gates have had their say."""

import contextlib
import copy
import dataclasses
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final

from google.adk.code_executors.code_execution_utils import CodeExecutionInput, CodeExecutionResult
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from kitaru_adk.adk import internals
from kitaru_adk.adk.gates.base import GatedCheckpoint, Refusal, Step, approaching
from kitaru_adk.adk.serialization import frozen_arguments, json_form, without_ids
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.turn_context import recording_place
from kitaru_adk.runtime import ASYNC, BLOCKING, complete, perform

Invoke = Callable[[dict[str, Any]], Awaitable[Any]]

ADMISSION_PREFIX: Final = "admit_"
"""Before a tool's name, it names the checkpoint that holds the decision on a hand-off."""

_READS_THE_REQUEST: Final = {"Gemini", "LiteLlm", "AnthropicLlm", "OpenAIResponsesLlm"}
_READS_ITSELF: Final = {"FallbackModel", "OpenAILlm", "OCIGenAILlm"}
"""ADK's classes, by where they find the model to call. They go by name, since most need an extra to be imported."""

_sending: dict[Step, str] = {}
"""The model calls that have been let through and are not yet answered, each with its model object's own name."""


def called_model(model: BaseLlm, request: LlmRequest) -> str:
    """The name of the model that a request will reach. A callback may have routed it by setting `request.model`."""
    own: str = getattr(model, "model", "")
    routed: str | None = getattr(request, "model", None)
    if not routed or routed == own:
        return own
    classes = {cls.__name__ for cls in model.__class__.__mro__}
    if classes & _READS_ITSELF:
        return own
    # A router that hands its request on unchanged has not named its delegate there.
    callers = {step.name: name for step, name in _sending.copy().items() if step.request is request}
    is_delegate = routed in callers and own not in callers.values()
    return own if is_delegate and not classes & _READS_THE_REQUEST else routed


def is_being_sent(request: LlmRequest, model_name: str) -> bool:
    """Whether this is a model's super() or its wrapper's delegate. A fallback to another model is judged too."""
    names = (step.name for step in _sending.copy() if step.request is request)
    return any(f"/{name}".endswith(f"/{model_name}") for name in names)  # a proxy's class strips its prefix


async def responses(
    step: Step, own_name: str, send: Callable[[], AsyncGenerator[LlmResponse]]
) -> AsyncGenerator[LlmResponse]:
    if step.scope is None:
        await step.admit()
    if step.refusal is not None:
        yield LlmResponse(content=types.Content(role="model", parts=[types.Part(text=step.refusal.reason)]))
        return
    _sending[step] = own_name
    try:
        async with contextlib.aclosing(send()) as sent:
            async for response in sent:
                # Before the yield: ADK never resumes this generator after a transfer.
                yield response if response.partial else await step.finish(_with_call_ids(response))
    except Exception as error:
        await step.fail(error)
        raise
    finally:
        _sending.pop(step, None)


def _with_call_ids(response: LlmResponse) -> LlmResponse:
    """ADK would draw them a moment later, too late for the evidence."""
    for part in (response.content and response.content.parts) or ():
        if part.function_call and not part.function_call.id:
            part.function_call.id = f"{internals.DRAWN_ID_PREFIX}{uuid.uuid4()}"
    return response


def tool_step(tool: Any, name: str, args: dict[str, Any], context: Any) -> Step:
    approaching.set(None)
    return Step(
        kind="tool",
        name=name,
        args=args,
        context=context,
        tool=tool,
        receiver=tool,
        call_id=context.function_call_id or "",
    )


async def tool_result(step: Step, invoke: Invoke) -> Any:
    if step.scope is None:
        await step.admit()
    return await step.through(lambda: _confirmed(step, invoke))


async def _confirmed(step: Step, invoke: Invoke) -> Any:
    """ADK's own confirmation was put off until now, so that a denied call asks no one and an approved one only once."""
    context, args = step.context, copy.deepcopy(step.args)
    if hasattr(step.tool, "check_require_confirmation") and context.tool_confirmation is None:
        if not step.is_approved:
            if (pause := await internals.confirmation_pause(step.tool, args, context)) is not None:
                return pause
        elif await step.tool.check_require_confirmation(args, context):
            context.tool_confirmation = ToolConfirmation(confirmed=True)
    return await invoke(args)


async def delegation_result(step: Step, invoke: Invoke) -> Any:
    """For a call that runs other agents or nodes. Their calls are recorded, so its own record is only its admission."""
    if (place := recording_place(None)) is None:
        return await tool_result(step, invoke)
    scope, _ = place
    with scope.journal.guarded():
        arguments = frozen_arguments(step.args, scope.journal.sealer, step.name)
    lane = without_ids(str(Lane.of_context(step.context)))
    admission = _Admission(
        name=ADMISSION_PREFIX + step.name,
        config={"cache": False, "read_only": True},
        arguments=arguments,
        branch=lane,
        task=step.call_id,
        step=step,
    )
    admitted = await perform(scope, admission, ASYNC)
    if step.scope is None:  # it was reused, and the gates have yet to see the result
        step.args, step.is_approved = admitted["args"], admitted["is_approved"]
        step.refusal = admitted["refusal"] and Refusal(admitted["refusal"])
        step.notes = dict.fromkeys(step.gates)
    return await step.through(lambda: _confirmed(step, invoke))


@dataclass(kw_only=True, eq=False)
class _Admission(GatedCheckpoint):
    kind = "function"

    async def inputs(self) -> dict[str, Any]:
        return {"arguments": self.arguments}

    async def run(self) -> Any:
        step = self.step
        assert step is not None
        refusal = step.refusal and step.refusal.reason
        return {"args": json_form(step.args), "is_approved": step.is_approved, "refusal": refusal}


async def task_result(context: Any, agent: Any, call_id: str, args: Any, invoke: Invoke) -> Any:
    """A hand-off is judged once. ADK runs the task's agent again in each later turn, until it has finished."""
    step = Step(kind="tool", name=agent.name, args=args or {}, receiver=agent, context=context, call_id=call_id)
    if not any(event.isolation_scope == call_id for event in context.session.events):
        return await delegation_result(step, invoke)
    step.notes = dict.fromkeys(step.gates)
    return await step.through(lambda: invoke(args))


def code_result(step: Step, code: CodeExecutionInput, invoke: Callable[[CodeExecutionInput], Any]) -> Any:
    """An executor is sync, and so is this."""

    async def run() -> Any:
        if step.scope is None:
            await step.admit(io=BLOCKING)
        return await step.through(printed)

    async def printed() -> dict[str, Any]:
        results.append(invoke(dataclasses.replace(code, code=step.args["code"])))
        return {"stdout": results[0].stdout, "stderr": results[0].stderr}

    results: list[CodeExecutionResult] = []
    shown = complete(run())
    if "error" in shown:
        return CodeExecutionResult(stderr=shown["error"])
    return dataclasses.replace(results[0], stdout=shown.get("stdout", ""), stderr=shown.get("stderr", ""))

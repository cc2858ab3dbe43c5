"""One model call. Explicit wrappers and `auto_wrap` both lead to `generate`."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import ValidationError

from kitaru_adk import values
from kitaru_adk.adk import internals, usage
from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.gates import gated_calls
from kitaru_adk.adk.gates.base import GatedCheckpoint, Step, active_gates
from kitaru_adk.adk.relay import Relay
from kitaru_adk.adk.serialization import frozen_arguments, json_form, without_ids
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.sessions.recording_service import transcript_of
from kitaru_adk.adk.turn_context import ModelSite, TurnContext, Wrapping, model_site, recording_place
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import ASYNC, Scope, describe_changes, perform
from kitaru_adk.values import Packed, Sealer

Responses: TypeAlias = AsyncGenerator[LlmResponse, None]


def generate_responses(
    model: BaseLlm, request: LlmRequest, stream: bool, send: Callable[[], Responses], wrapping: Wrapping | None = None
) -> Responses:
    """The responses to a request, from its record if it has one. `send` really calls the model."""
    site, step = model_site.get(), None
    site = site if site is not None and site.request is request else None
    model_name = getattr(model, "model", "")
    called = gated_calls.called_model(model, request)
    if active_gates() and not gated_calls.is_being_sent(request, called):
        step = Step(kind="model", name=called, request=request, context=site and site.context)
        send = functools.partial(gated_calls.responses, step, model_name, send)
    place = recording_place(wrapping)
    if place is None or isinstance(place[0].call, ModelCall):  # else it is a model's super(), delegate or fallback
        return send()
    scope, turn_context = place
    if site is not None and site.is_handled:
        return send()
    if site is not None:
        site.is_handled = True
    keyed_name = wrapping.name if wrapping else model_name
    name = called if keyed_name == model_name else keyed_name
    if (config := turn_context.config_for("model", name, wrapping)) is None:
        return send()
    call = ModelCall(
        name=name,
        keyed_name=keyed_name,
        config=config,
        keeps_inputs=turn_context.rules(wrapping).keeps_inputs,
        scope=scope,
        turn_context=turn_context,
        request=request,
        site=site,
        send=send,
        step=step,
    )
    return call.streamed() if stream else call.responses()


@dataclass(kw_only=True, eq=False)
class ModelCall(GatedCheckpoint):
    kind = "model"

    keyed_name: str
    """The model object's name, which differs from `name` if the request was routed to another model."""
    scope: Scope
    turn_context: TurnContext
    request: LlmRequest
    site: ModelSite | None
    send: Callable[[], Responses]
    partials: Relay[LlmResponse] | None = None

    def __post_init__(self) -> None:
        if self.site is not None:
            self.site.is_recorded = True
            self.branch = self.task = f"{Lane.of_context(self.site.context)}|{self.site.context.agent_name}"
            return
        # A summariser's call, or one under a plain runner: only its contents tell it from others that run beside it.
        self.branch = ((self.request.config and self.request.config.labels) or {}).get(internals.AGENT_LABEL, "")
        history = self._inputs()["history"]
        self.arguments = frozen_arguments({"contents": history.value}, self.scope.journal.sealer, self.label)

    async def responses(self) -> Responses:
        # ADK runs the tools while this generator is suspended, and never resumes it after a transfer: commit first.
        for response in await perform(self.scope, self, ASYNC):
            yield response

    async def streamed(self) -> Responses:
        self.partials = relay = Relay[LlmResponse]()
        async with contextlib.aclosing(relay.stream(lambda: perform(self.scope, self, ASYNC))) as partials:
            async for partial in partials:
                yield partial
        for response in relay.result:
            yield response

    def signature(self) -> str:
        # Not the model's name: a deploy that changes it must still find what the last one answered.
        return values.hash_of(self.kind, *(packed.digest for packed in self.arguments.values()))[:16]

    async def inputs(self) -> dict[str, Any]:
        return self._inputs() | ({"arguments": self.arguments} if self.arguments else {})

    async def keyed_inputs(self) -> tuple[str, dict[str, Any]]:
        key, inputs = await super().keyed_inputs()
        return key if self.name == self.keyed_name else values.fingerprint([self.kind, self.keyed_name, inputs]), inputs

    def _inputs(self) -> dict[str, Any]:
        scope = self.scope
        with scope.journal.guarded():
            asker = without_ids(self.branch)
            return adk_state(scope).model_inputs.inputs(self.request, asker, keeps_contents=self.keeps_inputs)

    async def run(self) -> list[LlmResponse]:
        held: list[LlmResponse] = []
        async with contextlib.aclosing(self.send()) as responses:
            async for response in responses:
                if response.partial and self.partials is not None and not held:
                    self.partials.send(response)
                else:
                    held.append(response)
        return held

    def pack(self, result: Any, sealer: Sealer) -> tuple[Packed, Any]:
        return values.pack(result, sealer, f"The response of {self.label}", fallback=json_form), result

    def usage(self, result: Any) -> dict[str, Any] | None:
        count = usage.of_responses(result, self.request.model)
        return count and usage.with_cost(count, self.turn_context.cost_calculator)

    def check_substitute(self, value: Any) -> Any:
        if isinstance(value, str):
            value = types.Content(role="model", parts=[types.Part(text=value)])
        try:
            if isinstance(value, types.Content) or (isinstance(value, dict) and "parts" in value):
                value = LlmResponse(content=types.Content.model_validate(value))
            return LlmResponse.model_validate(value).model_copy(deep=True)
        except ValidationError:
            raise KitaruUsageError(
                f"The output given for {self.label} must be text, a Content or an LlmResponse; got {value!r}."
            ) from None

    async def substitute(self, value: Any) -> Any:
        if value.content is not None:
            value.content.role = value.content.role or "model"
        return [value]

    async def wait_for_order(self, effects: Any, *, recorded: bool) -> None:
        if self.site is not None and (transcript := transcript_of(self.site.context)) and transcript.expected.remaining:
            await transcript.expected.hold_for(Lane.of_context(self.site.context), ASYNC)

    async def review(self, effects: Any) -> None:
        assert self.record is not None
        scope = self.scope
        key, inputs = await self.keyed_inputs()
        if key != self.record.key:
            changes = await scope.journal.ask_store(
                ASYNC, describe_changes, scope.journal.store, self.record.inputs, inputs
            )
            self.turn_context.warn(f"The recorded response of {self.label} was used, although its {changes}.")

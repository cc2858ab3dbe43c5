"""One model call. Explicit wrappers and `auto_wrap` both lead to `generate`."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import ValidationError

from kitaru_adk import values
from kitaru_adk.adk import internals, usage
from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.calls import other_model, provider_faults, unrecorded_model
from kitaru_adk.adk.calls.error_responses import ErrorResponse, is_only_an_error
from kitaru_adk.adk.calls.unrecorded_model import Responses
from kitaru_adk.adk.gates import gated_calls
from kitaru_adk.adk.gates.base import GatedCheckpoint, Step, active_gates
from kitaru_adk.adk.relay import Relay
from kitaru_adk.adk.serialization import frozen_arguments, json_form, without_ids
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.sessions.recording_service import transcript_of
from kitaru_adk.adk.turn_context import ModelSite, TurnContext, Wrapping, enclosing_turn, model_site, recording_place
from kitaru_adk.adk.usage import Count
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import (
    ASYNC,
    RetryRule,
    Scope,
    current_scope,
    describe_changes,
    is_under_limit,
    note_tokens,
    perform,
)
from kitaru_adk.values import Packed, Sealer


def generate_responses(
    model: BaseLlm, request: LlmRequest, stream: bool, send: Callable[[], Responses], wrapping: Wrapping | None = None
) -> Responses:
    """The responses to a request, from its record if it has one. `send` really calls the model."""
    site, step = model_site.get(), None
    site = site if site is not None and site.request is request else None
    own_name = getattr(model, "model", "")
    if (other := other_model.in_place_of(model, request, is_agents=site is not None)) is not None:
        model, send = other, functools.partial(other.generate_content_async, request, stream)
    model_name = getattr(model, "model", "")
    called = gated_calls.called_model(model, request)
    if active_gates() and not gated_calls.is_being_sent(request, called):
        step = Step(kind="model", name=called, request=request, context=site and site.context)
        send = functools.partial(gated_calls.responses, step, model_name, send)
    place = recording_place(wrapping)
    if place is None:
        return _without_checkpoint(model, request, site, send, wrapping)
    if isinstance(place[0].call, ModelCall):  # it is a model's super(), delegate or fallback
        return send()
    scope, turn_context = place
    if site is not None and site.is_sending:
        return send()
    keyed_name = wrapping.name if wrapping else model_name
    name = called if keyed_name == model_name else keyed_name
    if (config := turn_context.config_for("model", name, wrapping)) is None:
        send = functools.partial(_without_checkpoint, model, request, site, send, wrapping)
        return send() if site is None else _unrecorded(site, send)
    call = ModelCall(
        model=model,
        name=name,
        keyed_name=keyed_name,
        config=other_model.under_known_limit(scope, own_name, config),
        keeps_inputs=turn_context.rules(wrapping).keeps_inputs,
        scope=scope,
        turn_context=turn_context,
        request=request,
        site=site,
        send=send,
        step=step,
    )
    return call.responses(stream)


def _without_checkpoint(
    model: BaseLlm,
    request: LlmRequest,
    site: ModelSite | None,
    send: Callable[[], Responses],
    wrapping: Wrapping | None,
) -> Responses:
    """In a turn, a call that has no checkpoint still outlasts its provider's passing faults."""
    scope = current_scope()
    if scope is None or (turn_context := enclosing_turn(scope)) is None or unrecorded_model.is_under_way.get():
        return send()
    config = turn_context.rules(wrapping).for_model() or {}
    turn_context.check_options("model", wrapping.name if wrapping else getattr(model, "model", ""), wrapping)
    count = config.get("retries")  # a tenacity policy cannot take back what a stream has passed on
    rule = provider_faults.retry_rule(count if isinstance(count, int) else None, model, request, site and site.context)
    return unrecorded_model.retried(scope, rule, send)


async def _unrecorded(site: ModelSite, send: Callable[[], Responses]) -> Responses:
    """The responses of a call that is not to be recorded, and so neither is its model's super() or delegate."""
    site.is_recorded = False
    site.is_sending = True
    try:
        async with contextlib.aclosing(send()) as responses:
            async for response in responses:
                site.is_sending = False  # a callback may now show the request to another model
                yield response
                site.is_sending = True
    finally:
        site.is_sending = False


@dataclass(kw_only=True, eq=False)
class ModelCall(GatedCheckpoint):
    kind = "model"

    model: BaseLlm
    keyed_name: str
    """The model object's name, which differs from `name` if the request was routed to another model."""
    scope: Scope
    turn_context: TurnContext
    request: LlmRequest
    site: ModelSite | None
    send: Callable[[], Responses]
    partials: Relay[LlmResponse] | None = None
    streamed: list[LlmResponse] = field(default_factory=list)
    """The partial responses that this try has passed on as they came."""
    held: list[LlmResponse] = field(default_factory=list)
    """Its other responses, which ADK gets once they are committed."""
    has_answered: bool = False
    wasted: list[Count] = field(default_factory=list)
    """The tokens of the tries that failed."""

    def __post_init__(self) -> None:
        if self.site is not None:
            self.site.is_recorded = True
            self.site.recorded_calls += 1
            # A screening or a spare model shares the request. Each call after the first has a branch of its own.
            number = f"|{self.site.recorded_calls}" if self.site.recorded_calls > 1 else ""
            self.branch = self.task = f"{Lane.of_context(self.site.context)}|{self.site.context.agent_name}{number}"
            return
        # A summariser's call, or one under a plain runner: only its contents tell it from others that run beside it.
        self.branch = ((self.request.config and self.request.config.labels) or {}).get(internals.AGENT_LABEL, "")
        journal, model_inputs = self.scope.journal, adk_state(self.scope).model_inputs
        with journal.guarded():
            history = model_inputs.history(self.request, without_ids(self.branch), keeps_contents=self.keeps_inputs)
        self.arguments = frozen_arguments({"contents": history}, journal.sealer, self.label)

    async def responses(self, stream: bool) -> Responses:
        """What the model yielded, and then its error if it raised one."""
        failure = None
        try:
            if stream:
                self.partials = relay = Relay[LlmResponse]()
                async with contextlib.aclosing(relay.stream(lambda: perform(self.scope, self, ASYNC))) as partials:
                    async for partial in partials:
                        yield partial
                responses = relay.result
            else:
                responses = await perform(self.scope, self, ASYNC)
        except ErrorResponse as error:
            responses = self.held
            self.turn_context.error_response = error
            if enclosing_turn(self.scope) is None:  # a turn's result has a warning of its own
                self.turn_context.warn(f"The {self.label} gave no answer, only the error {error}")
        except Exception as error:
            responses = self.held
            failure = error
        # ADK runs the tools while this generator is suspended, and never resumes it after a transfer: commit first.
        for response in responses:
            yield response
        if failure is not None:
            raise failure

    def signature(self) -> str:
        # Not the model's name: a deploy that changes it must still find what the last one answered.
        return values.hash_of(self.kind, *(packed.digest for packed in self.arguments.values()))[:16]

    async def inputs(self) -> dict[str, Any]:
        model_inputs = adk_state(self.scope).model_inputs
        with self.scope.journal.guarded():
            inputs = await model_inputs.inputs(self.request, without_ids(self.branch), keeps_contents=self.keeps_inputs)
        return inputs | ({"arguments": self.arguments} if self.arguments else {})

    async def keyed_inputs(self) -> tuple[str, dict[str, Any]]:
        key, inputs = await super().keyed_inputs()
        return key if self.name == self.keyed_name else values.fingerprint([self.kind, self.keyed_name, inputs]), inputs

    def retry_rule(self) -> RetryRule | None:
        retries = self.config.get("retries")
        if retries is None and unrecorded_model.is_under_way.get():  # the model around it decides
            return None
        return provider_faults.retry_rule(retries, self.model, self.request, self.site and self.site.context)

    @property
    def may_be_retried(self) -> bool:
        return not any(not response.partial and response.content and response.content.parts for response in self.held)

    def expected_tokens(self) -> int:
        return usage.estimate(self.request)

    async def run(self) -> list[LlmResponse]:
        self.streamed = []
        self.held = []
        self.has_answered = False
        try:
            async with adk_state(self.scope).aborter.around(self.scope), contextlib.aclosing(self.send()) as responses:
                async for response in responses:
                    self._take(response)
            whole = [response for response in self.held if not response.partial]
            if whole and is_only_an_error(whole[-1]) and not any(r.content and r.content.parts for r in whole):
                raise ErrorResponse(whole[-1])
        except Exception:
            self._note_failure()
            raise
        finally:
            if is_under_limit() and (count := usage.of_responses(self.streamed + self.held, None)):
                note_tokens(count["total_tokens"])
        self.has_answered = True
        return self.held

    def _take(self, response: LlmResponse) -> None:
        if response.partial and self.partials is not None and not self.held:
            self.streamed.append(response.model_copy(deep=True))  # callbacks go on to edit it
            self.partials.send(response)
        else:
            self.held.append(response)

    def _note_failure(self) -> None:
        assert self.record is not None
        values.note_credentials([self.model, self.request.config and self.request.config.http_options])
        if count := usage.of_responses(self.streamed + self.held, self.request.model):
            self.wasted.append(count)
            self.record.usage = self.scope.journal.pack(self.usage([]))

    def effects(self) -> Any:
        effects = super().effects()
        if self.has_answered or not (yielded := self.streamed + self.held):
            return effects
        packed, _ = self.pack(yielded, self.scope.journal.sealer)
        return (effects or {}) | {"yielded": packed}

    async def apply(self, effects: Any) -> None:
        for response in (effects or {}).get("yielded", ()):
            self._take(response)

    def pack(self, result: Any, sealer: Sealer) -> tuple[Packed, Any]:
        return values.pack(result, sealer, f"The response of {self.label}", fallback=json_form), result

    def usage(self, result: Any) -> dict[str, Any] | None:
        last = usage.of_responses(result, self.request.model)
        count = usage.total([*self.wasted, last] if last else self.wasted) if self.wasted else last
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

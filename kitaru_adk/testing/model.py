"""`ScriptedModel`: an ADK model that follows a script. It keeps no counter, so it is still right after a recovery."""

import asyncio
import inspect
import re
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, TypeAlias

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import Field

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_name

Script: TypeAlias = Callable[[LlmRequest], Any]
Reply: TypeAlias = str | types.Part | Sequence[str | types.Part] | types.Content | LlmResponse | BaseException | Script


def call(tool: str, /, **args: Any) -> types.Part:
    """A step in which the model calls a tool. A list of them is one response with parallel calls."""
    return types.Part(function_call=types.FunctionCall(name=checked_name(tool, "The tool's name"), args=args))


def last_tool_result(request: LlmRequest, tool: str | None = None) -> dict[str, Any] | None:
    """The newest tool result in a request, or the newest from the named tool. None if there is none."""
    for part in reversed([part for content in request.contents for part in content.parts or ()]):
        if part.function_response and tool in (None, part.function_response.name):
            return part.function_response.response or {}
    return None


def last_user_text(request: LlmRequest) -> str | None:
    """The newest text in the user's role, in which ADK also quotes other agents. None if there is none."""
    for content in reversed(request.contents):
        if content.role == "user" and (text := "".join(part.text or "" for part in content.parts or ())):
            return text
    return None


class ScriptedModel(BaseLlm):
    """A model that answers from a list of steps, or from a function of the request that returns one step.

    A step is text, a `call(...)` or other `Part`, a list of those (one response), a `Content`, an `LlmResponse`, an
    exception to raise, or a sync or async function of the `LlmRequest` that returns any of these.

    A list's index is the number of this agent's own responses in the request, so one list covers a conversation of
    many turns. Where ADK cuts the history short, so does the count: with `include_contents="none"` each turn starts
    at the first step, and a compaction's summary counts as one response.

    `on_call` is given each request before it is answered. Token counts are a quarter of the characters.
    """

    steps: Any = Field(exclude=True, repr=False)
    on_call: Script | None = Field(exclude=True, repr=False)

    def __init__(
        self, steps: Sequence[Reply] | Script, *, model: str = "scripted", on_call: Script | None = None
    ) -> None:
        if not (isinstance(steps, list | tuple) or callable(steps)):
            raise KitaruUsageError(
                f"ScriptedModel needs a list of steps or a function of the request; got {steps!r}. "
                "Put a single step in a list."
            )
        fields: dict[str, Any] = {"model": model, "steps": steps, "on_call": on_call}
        super().__init__(**fields)

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        """Answer a request with its step. With `stream`, partial chunks come before the whole response."""
        if self.on_call is not None:
            await _result_of(self.on_call, llm_request)
        step = self.steps if callable(self.steps) else self._listed_step(llm_request)
        while callable(step) and not _is_error(step):
            step = await _result_of(step, llm_request)
        if _is_error(step):
            raise step
        response = self._response(step)
        response.model_version = response.model_version or self.model
        response.usage_metadata = response.usage_metadata or _usage(llm_request, response)
        if stream:
            for chunk in _chunks(response):
                content = types.Content(role="model", parts=[chunk])
                yield LlmResponse(content=content, partial=True, model_version=response.model_version)
                await asyncio.sleep(0)  # as between a real provider's chunks, other tasks get to run
        yield response

    def _listed_step(self, request: LlmRequest) -> Any:
        index = sum(map(_is_own_response, request.contents))
        if index >= len(self.steps):
            raise KitaruUsageError(
                f"ScriptedModel {self.model!r} is asked for response {index + 1}, and its script has "
                f"{len(self.steps)}. Add a step, or give it a function of the request."
            )
        return self.steps[index]

    def _response(self, step: object) -> LlmResponse:
        """Always a copy, because ADK writes its call ids into what it is given."""
        if isinstance(step, LlmResponse):
            return step.model_copy(deep=True)
        if isinstance(step, types.Content):
            content = types.Content(role=step.role or "model", parts=step.parts)
        else:
            parts = step if isinstance(step, list | tuple) and step else [step]
            content = types.Content(role="model", parts=[self._part(part) for part in parts])
        return LlmResponse(content=content.model_copy(deep=True), finish_reason=types.FinishReason.STOP)

    def _part(self, part: object) -> types.Part:
        if isinstance(part, str):
            return types.Part(text=part)
        if isinstance(part, types.Part):
            return part.model_copy(deep=True)  # a step may list one part twice
        raise KitaruUsageError(
            f"ScriptedModel {self.model!r} cannot answer with {part!r}. A step is text, call(...), a list of those, "
            "a Part, a Content, an LlmResponse, an exception, or a function of the request that returns one."
        )


async def _result_of(function: Script, request: LlmRequest) -> Any:
    result = function(request)
    return await result if inspect.isawaitable(result) else result


def _is_error(step: object) -> bool:
    return isinstance(step, BaseException) or (isinstance(step, type) and issubclass(step, BaseException))


def _is_own_response(content: types.Content) -> bool:
    # ADK quotes other agents in the user's role and leaves confirmations out, but files some results as the model's.
    is_result = all(part.function_response or part.code_execution_result for part in content.parts or ())
    return content.role == "model" and not is_result


def _chunks(response: LlmResponse) -> Iterator[types.Part]:
    for part in (response.content and response.content.parts) or ():
        for word in re.findall(r"\S+\s*|\s+", part.text or ""):
            yield types.Part(text=word, thought=part.thought)


def _usage(request: LlmRequest, response: LlmResponse) -> types.GenerateContentResponseUsageMetadata:
    instruction = request.config.system_instruction
    prompt = sum(map(_tokens, request.contents)) + (len(instruction) // 4 if isinstance(instruction, str) else 0)
    answer = _tokens(response.content) if response.content else 0
    return types.GenerateContentResponseUsageMetadata(
        prompt_token_count=prompt, candidates_token_count=answer, total_token_count=prompt + answer
    )


def _tokens(content: types.Content) -> int:
    return sum(1 + _characters(part) // 4 for part in content.parts or ())


def _characters(part: types.Part) -> int:
    """Call ids are left out: they are random, and only some requests hold them."""
    if part.function_call:
        return len(f"{part.function_call.name}{part.function_call.args}")
    if part.function_response:
        return len(f"{part.function_response.name}{part.function_response.response}")
    return len(part.text or "")

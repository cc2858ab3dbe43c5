"""A model call of a turn that has no checkpoint of its own. It is retried where it stands, and never parks."""

import asyncio
import contextlib
import contextvars
import itertools
from collections.abc import AsyncGenerator, Callable
from typing import Final, TypeAlias

from google.adk.models.llm_response import LlmResponse

from kitaru_adk.adk import usage
from kitaru_adk.runtime import ASYNC, RetryRule, Scope, note_tokens

Responses: TypeAlias = AsyncGenerator[LlmResponse, None]

_CHECK_SECONDS: Final = 1.0

is_under_way: contextvars.ContextVar[bool] = contextvars.ContextVar("kitaru_adk.unrecorded_model", default=False)
"""The running code is part of such a call, as a model's super(), delegate or fallback is."""


async def retried(scope: Scope, rule: RetryRule | None, send: Callable[[], Responses]) -> Responses:
    """The responses of `send`, which is called again as `rule` says until ADK has been given a complete one."""
    now = asyncio.get_running_loop().time
    first_failed_at = None
    for failures in itertools.count(1):
        has_delivered = False
        try:
            async with contextlib.aclosing(_one_try(send)) as responses:
                async for response in responses:
                    has_delivered = has_delivered or not response.partial
                    yield response
            return
        except Exception as error:
            first_failed_at = first_failed_at or now()
            if has_delivered or rule is None or (delay := rule(error, failures, now() - first_failed_at)) is None:
                raise
        next_try_at = now() + delay
        while (seconds := next_try_at - now()) > 0:
            await asyncio.sleep(min(seconds, _CHECK_SECONDS))
            await scope.journal.check_in(ASYNC)


async def _one_try(send: Callable[[], Responses]) -> Responses:
    responses: Responses | None = None
    noted = 0
    try:
        while True:
            token = is_under_way.set(True)  # for one step: ADK runs callbacks and tools between them
            try:
                responses = responses or send()
                response = await anext(responses, None)
            finally:
                is_under_way.reset(token)
            if response is None:
                return
            if count := usage.of_responses([response], None):  # now, since ADK may never resume this generator
                note_tokens(count["total_tokens"] - noted)
                noted = count["total_tokens"]
            yield response
    finally:
        if responses is not None:
            await responses.aclose()

"""A turn outside any flow: the runner is called as it is, and nothing is stored."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from typing import Any

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.runners import Runner
from pydantic import BaseModel

from kitaru_adk.adk import usage
from kitaru_adk.adk.results import ADKRunRequest
from kitaru_adk.adk.serialization import as_message
from kitaru_adk.adk.sessions.pending import Pending, read
from kitaru_adk.adk.turn.report import build_report
from kitaru_adk.adk.usage import CostCalculator


async def stream(runner: Any, request: ADKRunRequest, cost_calculator: CostCalculator | None) -> AsyncGenerator[Any]:
    """The runner's events, then the result."""
    message = request.message
    if isinstance(runner, Runner) or isinstance(message, str):
        message = as_message(message)
    if isinstance(runner, Runner):
        service = runner.session_service
        place: Any = {"app_name": runner.app_name, "user_id": request.user_id, "session_id": request.session_id}
        if await service.get_session(**place) is None:
            with contextlib.suppress(AlreadyExistsError):  # another first turn was quicker
                await service.create_session(**place, state=request.initial_state)
    run = getattr(runner, "run_async", None) or runner.run
    outcome = run(user_id=request.user_id, session_id=request.session_id, new_message=message, **request.run_kwargs)
    events, counts, state_delta = [], [], dict(request.run_kwargs.get("state_delta") or {})
    async with contextlib.aclosing(_events(outcome)) as yielded:
        async for event in yielded:
            yield event
            if _field(event, "partial"):
                continue
            events.append(event)
            state_delta.update(_field(_field(event, "actions"), "state_delta") or {})
            if report := _field(event, "usage_metadata"):
                counts.append(usage.of_report(_fields(report), _field(event, "model_version")))
    yield build_report(
        events,
        session_id=request.session_id,
        pending=Pending(),
        answered=(),
        state_delta=state_delta,
        counts=counts,
        cost_calculator=cost_calculator,
    )


async def _events(outcome: Any) -> AsyncGenerator[Any]:
    if inspect.isawaitable(outcome):
        outcome = await outcome
    if isinstance(outcome, AsyncGenerator):
        async with contextlib.aclosing(outcome):
            async for event in outcome:
                yield event
    elif isinstance(outcome, AsyncIterable):
        async for event in outcome:
            yield event
    elif isinstance(outcome, Iterable) and not isinstance(outcome, str | Mapping | BaseModel):
        for event in outcome:
            yield event
    elif outcome is not None:
        yield outcome


def _fields(thing: Any) -> Mapping[str, Any]:
    return thing if isinstance(thing, Mapping) else getattr(thing, "__dict__", {})


def _field(thing: Any, name: str) -> Any:
    return read(_fields(thing), name)

"""An agent that does its work elsewhere, in a backtest: it is a tool call whose result is its events."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, Final

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events.event import Event
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk.calls.effects import renewed
from kitaru_adk.adk.calls.from_events import SourceEvents
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.sessions.recording_service import transcript_of
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import ASYNC, Call, IOMode, Mode, Scope, current_scope, perform
from kitaru_adk.store.records import CheckpointRecord
from kitaru_adk.values import Packed, Sealer

_CLASSES: Final = frozenset({"RemoteA2aAgent", "ManagedAgent", "LangGraphAgent", "AntigravityAgent"})
"""ADK's agents whose tools do not pass through ADK. They go by name, since each needs an extra to be imported."""


def is_remote(agent_class: type) -> bool:
    """Whether what such an agent does is out of reach of the recording functions."""
    return any(base.__name__ in _CLASSES for base in agent_class.__mro__)


async def run_remote_agent(
    agent: BaseAgent, invocation: InvocationContext, run: Callable[[], AsyncGenerator[Event]]
) -> AsyncGenerator[Event]:
    """The agent's events. Outside a backtest, and in its own `super()`, it just runs."""
    scope = current_scope()
    if scope is None or scope.mode is not Mode.BACKTEST or isinstance(scope.call, _RemoteCall):
        async with contextlib.aclosing(run()) as events:
            async for event in events:
                yield event
        return
    lane = str(Lane.of_context(invocation))
    call = _RemoteCall(name=agent.name, config={}, branch=lane, task=lane, scope=scope, invocation=invocation, send=run)
    for event in await perform(scope, call, ASYNC):
        event.invocation_id = invocation.invocation_id
        event.branch = invocation.branch
        yield renewed(event)


@dataclass(kw_only=True, eq=False)
class _RemoteCall(Call):
    kind = "tool"

    scope: Scope
    invocation: InvocationContext
    send: Callable[[], AsyncGenerator[Event]]

    @property
    def label(self) -> str:
        return f"remote agent {self.name!r}"

    async def inputs(self) -> dict[str, Any]:
        said = [json_form(event.content) for event in self.invocation.session.events]
        return {"history": values.Digest(values.fingerprint(said))}

    async def run(self) -> list[Event]:
        async with contextlib.aclosing(self.send()) as events:
            return [event async for event in events if not event.partial]

    async def unrecorded_in_source(self, io: IOMode) -> list[CheckpointRecord]:
        return await SourceEvents(self.scope, self.name, io).agent_runs()

    def check_substitute(self, value: Any) -> Any:
        if not isinstance(value, str):
            raise KitaruUsageError(f"The result given for {self.label} must be the text of its reply; got {value!r}.")
        return [Event(author=self.name, content=types.Content(role="model", parts=[types.Part(text=value)]))]

    def pack(self, result: Any, sealer: Sealer) -> tuple[Packed, Any]:
        return values.pack(result, sealer, f"The reply of {self.label}", envelope=True, fallback=json_form), result

    async def wait_for_order(self, effects: Any, *, recorded: bool) -> None:
        if transcript := transcript_of(self.invocation):
            await transcript.expected.hold_for(Lane.of_context(self.invocation), ASYNC)

"""A workflow's function node, recorded as a tool call whose result is the events that it yields."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from google.adk.events.event import Event
from google.adk.events.request_input import RequestInput

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.calls.acting import before_unrecorded
from kitaru_adk.adk.calls.effects import renewed
from kitaru_adk.adk.calls.from_events import SourceEvents
from kitaru_adk.adk.calls.tool import ToolCall
from kitaru_adk.adk.relay import Relay
from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.runtime import ASYNC, IOMode
from kitaru_adk.store.records import CheckpointRecord
from kitaru_adk.values import Packed, Sealer, UnstorableError


async def run_function_node(
    node: Any, context: Any, node_input: Any, body: Callable[[], AsyncGenerator[Any]]
) -> AsyncGenerator[Any]:
    is_generator = internals.is_generator_node(node)

    async def collect() -> list[Any]:
        if not is_generator:
            async with contextlib.aclosing(body()) as returned:
                return [item async for item in returned]
        async with contextlib.aclosing(body()) as yielded:
            async for item in yielded:
                call.yielded.append(item.model_copy(deep=True))  # ADK goes on to edit it
                with call.watch.paused():
                    await call.relay.hand_over(item)
        call.was_relayed = True
        return call.yielded

    arguments = {"node_input": node_input, "answers": list(context.resume_inputs.values()) or None}
    if node.auth_config is not None and context.resume_inputs:
        arguments["answers"] = values.Secret(arguments["answers"])
    call: NodeCall = NodeCall.make(
        node, {name: value for name, value in arguments.items() if value is not None}, context, collect
    )
    if call is None and (given := await before_unrecorded(node, node.name, None, ASYNC)):
        yield Event(output=given.value)
        return
    async with contextlib.aclosing(body() if call is None else call.relay.stream(call.perform)) as items:
        async for item in items:
            yield item
    if call is None or call.was_relayed:
        return
    for item in call.relay.result:
        yield await call.when_due(item)


@dataclass(kw_only=True, eq=False)
class NodeCall(ToolCall):
    is_build_step = True

    relay: Relay[Any] = field(default_factory=Relay)
    yielded: list[Any] = field(default_factory=list)
    """What a generator has passed on, in all its tries."""
    was_relayed: bool = False
    """The generator has come to its end, and ADK has all that it yielded."""

    async def when_due(self, item: Any) -> Any:
        """A recorded item, once its place in the recorded order has come."""
        if self.transcript is not None:
            await self.transcript.expected.hold_for(self.lane, ASYNC)
        return renewed(item) if isinstance(item, Event) else item

    def effects(self) -> Any:
        effects = super().effects()
        if self.was_relayed or not self.yielded:
            return effects
        return (effects or {}) | {"yielded": self.pack(self.yielded, self.scope.journal.sealer)[0]}

    async def apply(self, effects: Any) -> None:
        for item in (effects or {}).get("yielded", ()):  # it failed after these
            await self.relay.hand_over(await self.when_due(item))
        await super().apply(effects)

    def pack(self, result: Any, sealer: Sealer) -> tuple[Packed, Any]:
        what = f"The output of node {self.name!r}"
        try:
            return values.pack(list(map(_without_types, result)), sealer, what), result
        except UnstorableError as error:
            if error.past_limit:
                raise
        # The next node takes the object itself, not its JSON form.
        self.give_up("its output cannot be stored")
        return values.pack(result, sealer, what, fallback=keyed_form), result

    async def substitute(self, value: Any) -> Any:
        return [Event(output=value)]

    async def unrecorded_in_source(self, io: IOMode) -> list[CheckpointRecord]:
        return await SourceEvents(self.scope, self.name, io).node_runs(is_recorded=self.is_set_to_record)

    async def before_repeating(self) -> Any:
        answer = self.context.resume_inputs.get(internals.NODE_CONFIRMATION_PREFIX + self.lane.node_path)
        return await self.ask_again() if isinstance(answer, dict) and answer.get("confirmed") else None


def _without_types(item: Any) -> Any:
    """A class cannot be stored, and ADK only sends the JSON Schema of the one that a request for input names."""
    if isinstance(item, RequestInput) and item.response_schema is not None:
        return item.model_copy(update={"response_schema": internals.json_schema(item.response_schema)})
    return item

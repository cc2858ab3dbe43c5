"""A workflow's function node, recorded as a tool call whose result is the events that it yields."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

from google.adk.events.event import Event
from google.adk.events.request_input import RequestInput

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.calls.effects import renewed
from kitaru_adk.adk.calls.tool import ToolCall
from kitaru_adk.adk.relay import Relay
from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.runtime import ASYNC
from kitaru_adk.values import Packed, Sealer, UnstorableError


async def run_function_node(
    node: Any, context: Any, node_input: Any, body: Callable[[], AsyncGenerator[Any]]
) -> AsyncGenerator[Any]:
    relay: Relay[Any] = Relay()
    is_generator = internals.is_generator_node(node)

    async def collect() -> list[Any]:
        items = []
        async with contextlib.aclosing(body()) as yielded:
            async for item in yielded:
                items.append(item.model_copy(deep=True) if is_generator else item)  # ADK goes on to edit it
                if is_generator:
                    with call.watch.paused():
                        await relay.hand_over(item)
        call.was_relayed = is_generator
        return items

    arguments = {"node_input": node_input, "answers": list(context.resume_inputs.values()) or None}
    if node.auth_config is not None and context.resume_inputs:
        arguments["answers"] = values.Secret(arguments["answers"])
    call: NodeCall = NodeCall.make(
        node, {name: value for name, value in arguments.items() if value is not None}, context, collect
    )
    async with contextlib.aclosing(body() if call is None else relay.stream(call.perform)) as items:
        async for item in items:
            yield item
    if call is None or call.was_relayed:
        return
    for item in relay.result:
        if call.transcript is not None:
            await call.transcript.expected.hold_for(call.lane, ASYNC)
        yield renewed(item) if isinstance(item, Event) else item


@dataclass(kw_only=True, eq=False)
class NodeCall(ToolCall):
    was_relayed: bool = False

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

    async def before_repeating(self) -> Any:
        answer = self.context.resume_inputs.get(internals.NODE_CONFIRMATION_PREFIX + self.lane.node_path)
        return await self.ask_again() if isinstance(answer, dict) and answer.get("confirmed") else None


def _without_types(item: Any) -> Any:
    """A class cannot be stored, and ADK only sends the JSON Schema of the one that a request for input names."""
    if isinstance(item, RequestInput) and item.response_schema is not None:
        return item.model_copy(update={"response_schema": internals.json_schema(item.response_schema)})
    return item

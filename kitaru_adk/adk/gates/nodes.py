"""What nodes put out as a tool's result, or on the way to one.

A generator tool, and a workflow that is used as a tool, run as nodes. Each node's output is recorded and appended to
the session before the tool returns, so the gates must see it here.
"""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents.context import Context
from google.adk.events.event import Event
from google.adk.workflow import BaseNode

from kitaru_adk.adk import internals
from kitaru_adk.adk.gates.base import active_gates, running_tool, screened


async def screened_items(node: BaseNode, context: Context, items: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
    """A node's events, with its output and its messages as the gates let them out. Its errors are screened too."""
    step = running_tool.get()

    async def screen(value: Any) -> Any:
        if tool := internals.tool_of_node(node):  # a callback may have answered for it
            return await screened(tool.name, context.function_call_id or "", value)
        return value if step is None else await screened(step.name, step.call_id, value)

    try:
        async with contextlib.aclosing(items):
            async for item in items:
                if isinstance(item, Event) and item.output is not None:
                    item.output = await screen(item.output)
                for part in (isinstance(item, Event) and item.content and item.content.parts) or ():
                    if part.text:
                        shown = await screen(part.text)
                        part.text = shown if isinstance(shown, str) else str(shown.get("error", shown))
                yield item
    except Exception as error:
        for gate in active_gates():
            await gate.screen_error(node.name, error)
        raise
    if context.output is not None:  # it may have been assigned, not yielded
        internals.replace_output(context, await screen(context.output))

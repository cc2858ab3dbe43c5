"""Running the after-tool callbacks inside a tool's call, when its result cannot be stored.

They must get the tool's own object, which no later attempt will have. So what they make of it is recorded as the
call's result, in the same commit. ADK's own run of them is skipped, in this attempt and whenever the call is reused.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from google.adk.agents.context import Context
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.base_tool import BaseTool

from kitaru_adk.adk import internals


@dataclass
class Callbacks:
    """The after-tool callbacks that ADK is going to run for one call."""

    tool: BaseTool
    args: dict[str, Any]
    are_done: bool = False
    error: Exception | None = None
    """What one of them raised. It is no error of the tool's, so it is kept until ADK comes to them."""

    def exist(self, context: Context) -> bool:
        """Whether any plugin or the agent has one."""
        invocation = internals.invocation(context)
        assert invocation is not None
        hooks = {type(plugin).after_tool_callback for plugin in invocation.plugin_manager.plugins}
        return bool(hooks - {BasePlugin.after_tool_callback} or _of_agent(context))

    async def run(self, context: Context, result: Any) -> Any:
        """What they make of the result."""
        invocation = internals.invocation(context)
        assert invocation is not None
        try:
            made = await invocation.plugin_manager.run_after_tool_callback(
                tool=self.tool, tool_args=self.args, tool_context=context, result=result
            )
            if made is None:
                made = await internals.run_tool_callbacks(
                    _of_agent(context), tool=self.tool, args=self.args, tool_context=context, tool_response=result
                )
        except Exception as error:
            self.error = error
            made = None
        self.are_done = True
        return result if made is None else made


_expected: weakref.WeakKeyDictionary[Any, Callbacks] = weakref.WeakKeyDictionary()


def expect(tool: BaseTool, args: dict[str, Any], context: Any) -> None:
    """ADK is about to call this tool with this context."""
    if internals.invocation(context):
        _expected.setdefault(context, Callbacks(tool, args))


def callbacks_of(tool: BaseTool, context: Context) -> Callbacks | None:
    """None if the tool is not the one that ADK calls, as when a callback calls another."""
    callbacks = _expected.get(context)
    return callbacks if callbacks and (callbacks.tool is tool or vars(callbacks.tool).get("wrapped") is tool) else None


def are_done(context: Any) -> bool:
    """For the patch on ADK's plugin manager: whether to skip them. If one of them failed, that error is raised."""
    callbacks = _expected.get(context) if internals.invocation(context) else None
    if callbacks is not None and callbacks.error is not None:
        raise callbacks.error
    return callbacks is not None and callbacks.are_done


def _of_agent(context: Context) -> list[Any]:
    """A workflow's tool node has no agent's callbacks, and no model asked for it."""
    invocation = internals.invocation(context)
    if not (callbacks := getattr(invocation and invocation.agent, "canonical_after_tool_callbacks", [])):
        return []
    events = reversed(context.session.events)
    is_asked = (call.id == context.function_call_id for event in events for call in event.get_function_calls())
    return callbacks if any(is_asked) else []

"""The pass-throughs on models, tools, code executors, nodes and state, which lead to `calls/` and `gates/`."""

import functools
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.context import Context
from google.adk.models.base_llm import BaseLlm
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.sessions.state import State
from google.adk.workflow import BaseNode, FunctionNode

from kitaru_adk.adk import internals
from kitaru_adk.adk.calls import after_tool, live_state
from kitaru_adk.adk.calls.code import run_code
from kitaru_adk.adk.calls.model import generate_responses
from kitaru_adk.adk.calls.node import run_function_node
from kitaru_adk.adk.calls.tool import RUNS_OTHER_NODES, ToolCall, run_tool
from kitaru_adk.adk.gates import gated_calls, nodes
from kitaru_adk.adk.gates.base import active_gates, approaching
from kitaru_adk.adk.patches.methods import cover_subclasses, patch
from kitaru_adk.adk.turn_context import enclosing_turn, recording_place
from kitaru_adk.runtime import current_scope


def _around_model(original: Any) -> Any:
    def generate_content_async(self: Any, llm_request: Any, *args: Any, **kwargs: Any) -> Any:
        stream = bool(args[0] if args else kwargs.get("stream"))
        return generate_responses(self, llm_request, stream, lambda: original(self, llm_request, *args, **kwargs))

    return generate_content_async


def cover_model(cls: type) -> None:
    patch(cls, "generate_content_async", _around_model)


def cover_models() -> None:
    """Also a class that is defined during a turn, as when a callback imports a spare model."""
    cover_subclasses(BaseLlm, "__pydantic_init_subclass__", cover_model)


def _around_tool(original: Any) -> Any:
    async def run_async(self: Any, *positional: Any, **named: Any) -> Any:
        def invoke(args: dict[str, Any]) -> Any:
            return original(self, *positional, **named | ({"args": args} if "args" in named else {}))

        return await run_tool(self, named.get("args", {}), named.get("tool_context"), invoke)

    return run_async


def _around_confirmation(original: Any) -> Any:
    async def check_require_confirmation(self: Any, args: Any, tool_context: Any) -> Any:
        if approaching.get() is tool_context and tool_context.tool_confirmation is None:
            return False  # it is asked again behind the gate
        return await original(self, args, tool_context)

    return check_require_confirmation


def cover_tool(cls: type) -> None:
    patch(cls, "run_async", _around_tool)
    if active_gates() and hasattr(cls, "check_require_confirmation"):
        patch(cls, "check_require_confirmation", _around_confirmation)


def _around_after_tool(original: Any) -> Any:
    async def run_after_tool_callback(self: Any, **arguments: Any) -> Any:
        # With an answer from here, ADK calls none of the agent's callbacks either.
        is_done = after_tool.are_done(arguments.get("tool_context"))
        return arguments["result"] if is_done else await original(self, **arguments)

    return run_after_tool_callback


def _around_state_read(original: Any) -> Any:
    def read(self: State, key: str) -> Any:
        value = original(self, key)
        live_state.on_access(self, key, value, is_read=True)
        return value

    return read


def _around_state_write(original: Any) -> Any:
    def write(self: State, key: str, value: Any) -> None:
        live_state.on_access(self, key, value, is_read=False)
        original(self, key, value)

    return write


def _around_state_copy(original: Any) -> Any:
    def to_dict(self: State) -> Any:
        whole = original(self)
        live_state.on_whole_read(self, whole)
        return whole

    return to_dict


def _around_executor(original: Any) -> Any:
    def execute_code(self: Any, invocation_context: Any, code_execution_input: Any) -> Any:
        invoke = functools.partial(original, self, invocation_context)
        return run_code(self, invocation_context, code_execution_input, invoke)

    return execute_code


def cover_executor(cls: type) -> None:
    patch(cls, "execute_code", _around_executor)


def _around_node(original: Any) -> Any:
    def body(self: Any, *, ctx: Any, node_input: Any) -> Any:
        def run() -> Any:
            items = original(self, ctx=ctx, node_input=node_input)
            return nodes.screened_items(self, ctx, items) if active_gates() else items

        is_plain = enclosing_turn() is None and recording_place(None) is None
        return run() if is_plain else run_function_node(self, ctx, node_input, run)

    return body


def _around_other_nodes(original: Any) -> Any:
    def run(self: Any, *, ctx: Any, node_input: Any) -> Any:
        events = original(self, ctx=ctx, node_input=node_input)
        # A function's output is screened inside its record, and an agent's is its model's own word.
        is_screened = active_gates() and not isinstance(self, FunctionNode | BaseAgent)
        return nodes.screened_items(self, ctx, events) if is_screened else events

    return run


def _around_run_node(original: Any) -> Any:
    async def run_node(self: Any, node: Any, node_input: Any = None, **options: Any) -> Any:
        scope = current_scope()
        for outer in scope.lineage() if scope else ():
            if isinstance(outer.call, ToolCall) and outer.call.context is self and outer.record is not None:
                outer.call.repeatable, outer.record.reason = False, RUNS_OTHER_NODES
        invoke = functools.partial(original, self, node, **options)
        if active_gates() and (call_id := internals.task_call_id(node, options)):
            return await gated_calls.task_result(self, node, call_id, node_input, invoke)
        return await invoke(node_input)

    return run_node


def cover_calls() -> None:
    """The classes that every program has."""
    patch(FunctionNode, internals.NODE_BODY, _around_node)
    patch(BaseNode, "run", _around_other_nodes)
    patch(Context, "run_node", _around_run_node)
    patch(PluginManager, "run_after_tool_callback", _around_after_tool)
    patch(State, "__getitem__", _around_state_read)
    patch(State, "__setitem__", _around_state_write)
    patch(State, "to_dict", _around_state_copy)

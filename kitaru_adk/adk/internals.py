"""Every private name of ADK that this library touches. `tests/adk/test_internals.py` has a contract test for each."""

import inspect
from pathlib import Path
from typing import Any, Final

from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.llm.task._finish_task_tool import FinishTaskTool
from google.adk.auth.auth_credential import _redact_credential_secrets
from google.adk.events._internal_metadata import public_event
from google.adk.events.event import Event
from google.adk.runners import Runner
from google.adk.sessions._session_util import make_json_safe_state
from google.adk.tools._confirmation_utils import apply_confirmation_gate
from google.adk.tools._node_tool import NodeTool
from google.adk.tools.agent_tool import AgentTool, _get_input_schema, _SingleTurnAgentTool, _TaskAgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.utils._callback_pipeline import _run_callbacks, _stop_on_non_none
from google.adk.utils._schema_utils import schema_to_json_schema
from google.adk.workflow import BaseNode, FunctionNode
from google.adk.workflow._tool_node import _ToolNode
from google.adk.workflow.utils._rehydration_utils import _unwrap_response
from google.genai import types
from pydantic import TypeAdapter
from pydantic_core import to_json

REQUEST_PREFIX: Final = "adk_request_"
CONFIRMATION_REQUEST: Final = "adk_request_confirmation"
CREDENTIAL_REQUEST: Final = "adk_request_credential"
INPUT_REQUEST: Final = "adk_request_input"
NODE_CONFIRMATION_PREFIX: Final = "wf_tool_confirmation:"
PAUSE: Final = {"error": "This tool call requires confirmation, please approve or reject."}
DRAWN_ID_PREFIX: Final = "adk-"
AGENT_LABEL: Final = "adk_agent_name"
ABORTED: Final = "INVOCATION_ABORTED"
REJECTION: Final = {"error": "This tool call is rejected."}

NODE_BODY: Final = "_run_impl"
"""The generator in which a `FunctionNode` calls its function."""

AGENT_BODY: Final = "_run_async_impl"
"""The generator in which an agent does its work, between its callbacks."""

A2A_SESSION_STEP: Final = "_prepare_session"
"""The method of `A2aAgentExecutor` that is given a request after its runner has been made, and before it is run."""

STEERING_TOOLS: Final = (_SingleTurnAgentTool, _TaskAgentTool, NodeTool, FinishTaskTool)
"""They only enter or leave other agents or nodes in the caller's session, and so are not recorded.

The calls beneath them are. How they steer differs between ADK releases, so one's record would mislead the next.
"""


def invocation(context: Any) -> InvocationContext | None:
    found = getattr(context, "_invocation_context", None)
    return found if isinstance(found, InvocationContext) else None


def retry_options_of_client(client: Any) -> types.HttpRetryOptions | None:
    """Those that a `genai.Client` was made with. None for any other object."""
    return getattr(getattr(getattr(client, "_api_client", None), "_http_options", None), "retry_options", None)


def litellm_arguments(model: Any) -> dict[str, Any]:
    """What a `LiteLlm` passes on to LiteLLM with each request. Empty for any other model."""
    return getattr(model, "_additional_args", None) or {}


def declaration(tool: Any) -> types.FunctionDeclaration | None:
    declared: types.FunctionDeclaration | None = tool._get_declaration() if hasattr(tool, "_get_declaration") else None
    return declared


async def confirmation_pause(tool: Any, args: dict[str, Any], context: Any) -> dict[str, str] | None:
    """What ADK does before a tool that has not been confirmed. None if it needs no confirmation."""
    if (pause := await apply_confirmation_gate(tool, args, context)) is not None:
        context.actions.skip_summarization = True
    return pause


async def run_tool_callbacks(callbacks: list[Any], **arguments: Any) -> Any:
    """Call an agent's tool callbacks as ADK does: in order, until one gives something other than None."""
    return await _run_callbacks(callbacks, _stop_on_non_none, **arguments)


def converted_arguments(receiver: object, args: dict[str, Any]) -> Any:
    """What ADK makes of a model's arguments for a tool, or for a task's agent: a dict, or an input schema's object."""
    if isinstance(receiver, FunctionTool):
        return receiver._preprocess_args_with_validation(args)[0]
    node = receiver.node if isinstance(receiver, NodeTool) else receiver
    if isinstance(node, FunctionNode):
        hints = node._type_hints
        return {
            name: node._coerce_param(name, arg, hints[name]) if name in hints else arg for name, arg in args.items()
        }
    schema = _get_input_schema(node.agent) if isinstance(node, AgentTool) else getattr(node, "input_schema", None)
    if not isinstance(node, AgentTool | BaseNode) or schema is None or isinstance(schema, dict | types.Schema):
        return args
    if json_schema(schema).get("type") == "object":
        return TypeAdapter(schema).validate_python(args)
    return {"request": TypeAdapter(schema).validate_python(args["request"])}


def tool_of_node(node: BaseNode) -> BaseTool | None:
    """The tool that a workflow's node calls, if it is a tool node."""
    return node.tool if isinstance(node, _ToolNode) else None


def replace_output(context: Context, output: Any) -> None:
    """The public setter takes only a node's first output."""
    context._output_value = output


def is_task_tool(tool: Any) -> bool:
    """Calling it does nothing: ADK hands the task over itself, by running the agent as a node."""
    return isinstance(tool, _TaskAgentTool)


def task_call_id(node: Any, options: dict[str, Any]) -> str | None:
    """The id of the model's call, if `Context.run_node` with these options hands a task over."""
    call_id = options.get("run_id")
    return (
        call_id
        if getattr(node, "mode", None) == "task" and call_id == options.get("override_isolation_scope")
        else None
    )


def json_schema(schema: Any) -> dict[str, Any]:
    """What ADK makes of a `RequestInput`'s schema, which may be a Python type."""
    return schema_to_json_schema(schema)


def is_missing_tool(tool: Any) -> bool:
    """ADK's stand-in for a tool that the model named and the agent lacks."""
    return bool(tool.description == "Tool not found")


def is_generator_node(node: Any) -> bool:
    return inspect.isasyncgenfunction(node._unwrapped_func) or inspect.isgeneratorfunction(node._unwrapped_func)


def inner_nodes(node: Any) -> list[Any]:
    """What a parallel worker wraps."""
    return [inner] if (inner := getattr(node, "_node", None)) is not None else []


def input_value(response: dict[str, Any]) -> Any:
    """What a workflow makes of the response to its `RequestInput`. Text that is JSON is parsed."""
    return _unwrap_response(response)


def session_not_found(runner: Runner, session_id: str) -> str:
    """The message of the error that a runner raises for a missing session."""
    return runner._format_session_not_found_message(session_id)


def loaded_from(agent: object) -> tuple[str, Path] | None:
    """The name and the folder under which ADK's loader found a root agent."""
    name, path = getattr(agent, "_adk_origin_app_name", None), getattr(agent, "_adk_origin_path", None)
    return (name, path) if name and path else None


def nested_agent_loader(agents_dir: Path) -> Any:
    """The loader of `adk web`, which also finds agents in folders of folders."""
    from google.adk.cli.utils._nested_agent_loader import NestedAgentLoader

    return NestedAgentLoader(str(agents_dir))


async def storage_of(service: Any, app_name: str) -> Any:
    """The service that holds an app's sessions. The default of ADK's commands hands it only one event at a time."""
    is_router = type(service).__name__ == "PerAgentDatabaseSessionService" and "append_event" not in vars(service)
    return await service._get_service(app_name) if is_router else service


def as_stored_in_state(value: Any) -> Any:
    """What ADK's SQL session services give back for a value of the state."""
    return make_json_safe_state({"value": value})["value"]


def server_of(app: Any) -> Any:
    """The `ApiServer` that has made this FastAPI app. Only its handlers hold it."""
    handler = next(route.endpoint for route in app.routes if getattr(route, "path", None) == "/run_sse")
    return inspect.getclosurevars(handler).nonlocals["self"]


def json_for_clients(event: Event) -> bytes:
    """An event as ADK's servers send it: without its internal metadata, and without the secrets of credentials."""
    return to_json(
        _redact_credential_secrets(public_event(event).model_dump(exclude_none=True, by_alias=True, mode="json"))
    )


class ToolForwarding:
    """The private members that ADK reads from a tool."""

    name: str
    wrapped: Any

    def _get_declaration(self) -> types.FunctionDeclaration | None:
        declared = declaration(self.wrapped)
        return declared and declared.model_copy(update={"name": self.name})

    @property
    def _defers_response(self) -> bool:
        return bool(getattr(self.wrapped, "_defers_response", False))


class ModelForwarding:
    """The private members that ADK reads from a model."""

    def _supports_dynamic_instruction_routing(self) -> bool:
        wrapped = vars(self)["wrapped"]
        return bool(getattr(wrapped, "_supports_dynamic_instruction_routing", lambda: True)())

"""Looking over an agent tree without running it."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

from google.adk.agents.llm_agent import LlmAgent
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import FunctionNode

from kitaru_adk import values
from kitaru_adk.adk import internals, members
from kitaru_adk.adk.serialization import chosen_settings, keyed_form
from kitaru_adk.values import Packed, Sealer


def actors(tree: list[Any]) -> Iterator[Any]:
    """All through which a turn on this tree may reach the world: tools, executors, function nodes, remote agents."""
    for member in tree:
        yield from (tool for tool in members.tools_of(member) if not isinstance(tool, internals.STEERING_TOOLS))
        if executor := vars(member).get("code_executor"):
            yield executor
        if isinstance(member, FunctionNode) or _is_a(member, "RemoteA2aAgent"):
            yield member


def description(tree: list[Any], sealer: Sealer) -> dict[str, Packed]:
    """What a whole turn's key covers of the agents. It is kept, so that a diff can show what changed."""
    agents = [member for member in tree if isinstance(member, LlmAgent)]
    parts = {
        "agent tree": [[m.name, m.description, [child.name for child in members.children(m)]] for m in tree],
        "instruction": [[a.instruction, a.global_instruction, _static_instruction(a)] for a in agents],
        "model": [getattr(agent.model, "model", agent.model) for agent in agents],
        "tools": [[_declared(tool) for tool in members.tools_of(member)] for member in tree],
        "generation settings": list(map(_settings, agents)),
    }
    return {
        name: values.shared(values.freeze(keyed_form(part), sealer, f"The agents' {name}"))
        for name, part in parts.items()
    }


def _static_instruction(agent: LlmAgent) -> list[Any]:
    given = agent.static_instruction
    return list(map(keyed_form, given if isinstance(given, list) else [given]))


def _settings(agent: LlmAgent) -> list[Any]:
    config = chosen_settings(agent.generate_content_config) or {}
    return [config, keyed_form(agent.output_schema), agent.output_key, agent.include_contents]


def _declared(tool: Any) -> Any:
    if isinstance(tool, BaseToolset):  # listing its tools would start its server
        return [type(tool).__name__, tool.tool_filter, tool.tool_name_prefix]
    if not isinstance(tool, BaseTool):
        if not callable(tool):
            return tool.name
        tool = FunctionTool(tool)
    return keyed_form(internals.declaration(tool) or tool.name)


def blind_spots(tree: list[Any], run_config: Any) -> Iterator[str]:
    """What a turn on this tree does that no checkpoint holds."""
    if getattr(run_config, "support_cfc", False):
        yield "support_cfc calls the model through run_live, which is not recorded: it is called again after a crash."
    for member in tree:
        if _is_a(member, "RemoteA2aAgent"):
            yield f"The remote agent {member.name!r} does its own, unrecorded I/O: it runs again after a crash."
        if any(_is_a(tool, "McpToolset") or _is_a(tool, "McpTool") for tool in members.tools_of(member)):
            yield (
                f"State inside the MCP server of {member.name!r} is not recorded: "
                "a call that is reused after a crash does not reach the server."
            )


def misspelt_tools(tree: list[Any], names: Collection[str]) -> Iterator[str]:
    """Toolsets and ADK itself add tools later, so only a name that is nearly a known one can be called wrong."""
    tools = [tool for member in tree for tool in members.tools_of(member)] if names else ()
    known = [getattr(tool, "name", None) or getattr(tool, "__name__", "") for tool in tools]
    has_toolset = any(isinstance(tool, BaseToolset) for tool in tools)
    for name in set(names).difference(known, (member.name for member in tree)):
        for meant in difflib.get_close_matches(name, known, 1, 0.85 if has_toolset else 0.6):
            yield f"tool_checkpoint_config_by_name names {name!r}, which no agent lists. Did you mean {meant!r}?"


def _is_a(thing: Any, class_name: str) -> bool:
    # By name, because importing these classes needs optional packages.
    return any(base.__name__ == class_name for base in thing.__class__.__mro__)

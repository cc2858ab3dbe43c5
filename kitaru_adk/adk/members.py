"""Finding the agents, nodes and tools of an app without running it."""

from collections.abc import Iterator
from typing import Any

from google.adk.tools.base_tool import BaseTool

from kitaru_adk.adk import internals


def under(root: Any) -> list[Any]:
    """Every agent and node under a root, also those behind tools."""
    found = {id(root): root}
    waiting = [root]
    for member in waiting:
        for child in children(member):
            if id(child) not in found:
                found[id(child)] = child
                waiting.append(child)
    return waiting


def children(member: Any) -> Iterator[Any]:
    """The agents and nodes directly under one."""
    fields = vars(member)
    yield from fields.get("sub_agents") or ()
    yield from getattr(fields.get("graph"), "nodes", ())
    yield from internals.inner_nodes(member)
    for tool in tools_of(member):
        if isinstance(tool, BaseTool) and (inner := getattr(tool, "agent", None) or getattr(tool, "node", None)):
            yield inner


def tools_of(member: Any) -> list[Any]:
    """An agent's tools and toolsets, or a tool node's tool."""
    fields = vars(member)
    return [*(fields.get("tools") or ()), *([fields["tool"]] if "tool" in fields else ())]

"""Tools in a replay: which of them act on the world, and what one takes from the source's call in place of running."""

from typing import Any, Final

from google.adk.events.event import Event
from google.adk.tools.function_tool import FunctionTool

from kitaru_adk.adk.turn_context import Wrapping, enclosing_turn, recording_place
from kitaru_adk.runtime import Adopted, CheckpointConfig, Given, IOMode, permit_unrecorded

_HARMLESS_MODULES: Final = frozenset(
    f"google.adk.tools.{name}_tool"
    for name in (
        "exit_loop",
        "get_user_choice",
        "load_artifacts",
        "load_memory",
        "preload_memory",
        "set_model_response",
        "transfer_to_agent",
    )
)
"""Where ADK defines the tools that only read, or steer the turn."""


def with_own_hint(config: CheckpointConfig, tool: Any) -> CheckpointConfig:
    """The config, with `read_only` if the user has not set that and the tool is known to change nothing."""
    return {**config, "read_only": True} if "read_only" not in config and _is_read_only(tool) else config


def _is_read_only(tool: Any) -> bool:
    if hints := getattr(getattr(tool, "raw_mcp_tool", None), "annotations", None):
        return hints.model_dump(by_alias=True).get("readOnlyHint") is True  # the field's own name varies by release
    origin = tool.func if isinstance(tool, FunctionTool) else tool
    return getattr(origin, "__module__", None) in _HARMLESS_MODULES


async def before_unrecorded(tool: Any, name: str, wrapping: Wrapping | None, io: IOMode) -> Given | None:
    """For a call that the user has chosen not to record: None if it may run, or else the result that they gave."""
    if (place := recording_place(wrapping)) is None:
        if (whole_turn := enclosing_turn()) is not None:
            whole_turn.check_options("tool", name, wrapping)
        return None
    scope, turn_context = place
    if with_own_hint(turn_context.rules(wrapping).for_tool(name) or {}, tool).get("read_only"):
        return None
    return await permit_unrecorded(scope, name, io)


def adopted(result: Any, effects: dict[str, Any] | None, *, has_same_state: bool) -> Adopted:
    """What a tool call or a node takes from another one. No write is applied to other state than it was made on."""
    kept = {name: effect for name, effect in (effects or {}).items() if name != "after"}  # its siblings are others
    if has_same_state:
        return Adopted(result, kept)
    left_out = {*kept.pop("state", ()), *kept.pop("in_place", ())}
    kept.pop("overwrote", None)
    kept.pop("aliases", None)

    def without_writes(item: Any) -> Any:
        if not isinstance(item, Event):
            return item
        left_out.update(item.actions.state_delta)
        return item.model_copy(update={"actions": item.actions.model_copy(update={"state_delta": {}})})

    if "events" in kept:
        kept["events"] = list(map(without_writes, kept["events"]))
    if isinstance(result, list) and any(isinstance(item, Event) for item in result):  # what a node yielded
        result = list(map(without_writes, result))
    return Adopted(result, kept, left_out)

"""A turn that is recorded whole, and in a replay what in it may act and what it takes from the source's turn."""

from dataclasses import dataclass, field
from typing import Any, Final

from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk.calls.acting import with_own_hint
from kitaru_adk.adk.sessions import events
from kitaru_adk.adk.turn import agent_tree
from kitaru_adk.adk.turn_context import TurnContext, Wrapping
from kitaru_adk.runtime import ASYNC, Adopted, Given, Scope, changed_names
from kitaru_adk.store.records import CheckpointRecord

_CONVERSATION: Final = ("app", "arguments", "history", "answered calls")


@dataclass(frozen=True)
class Reply:
    """What the root agent says, and writes to state, in a turn that does not run."""

    content: types.Content
    state_delta: dict[str, Any] = field(default_factory=dict)


def check_wrappers(tree: list[Any], turn_context: TurnContext) -> None:
    """Refuse a wrapper's rate limit before the turn's first call, which a retry of the turn would make again.

    A wrapper that only a toolset or a callback knows is checked when it is called.
    """
    for member in tree:
        if wrapping := _wrapping_of(getattr(member, "model", None)):
            turn_context.check_options("model", wrapping.name, wrapping)
    for actor in agent_tree.actors(tree):
        if wrapping := _wrapping_of(actor):
            turn_context.check_options("tool", wrapping.name, wrapping)


def _wrapping_of(part: Any) -> Wrapping | None:
    own = getattr(part, "__dict__", {})
    found = own.get("_wrapping") or own.get("wrapping")  # a tool's, or a model's
    return found if isinstance(found, Wrapping) else None


def acting_names(tree: list[Any], turn_context: TurnContext) -> list[str]:
    """The names of the tree's tools, executors, function nodes and remote agents that are not read-only."""
    names = []
    for actor in agent_tree.actors(tree):
        name = getattr(actor, "name", None) or getattr(actor, "__name__", None) or type(actor).__name__
        name = type(actor).__name__ if isinstance(actor, BaseToolset) else name
        config = turn_context.rules(_wrapping_of(actor)).for_tool(name)
        if not with_own_hint(config or {}, actor).get("read_only"):
            names.append(name)
    return names


async def adopt(
    scope: Scope, turn_context: TurnContext, inputs: dict[str, Any], original: CheckpointRecord, outcome: Any
) -> Adopted | Given:
    """The source's turn itself, if only the agents have changed. Otherwise its events would not fit: its last reply."""
    journal, source = scope.journal, scope.source_history
    assert source is not None
    old = await journal.load(ASYNC, original.inputs)
    has_same_state = not changed_names(old.get("state", {}), inputs["state"])
    if has_same_state and all(_digest(old.get(part)) == _digest(inputs[part]) for part in _CONVERSATION):
        return Adopted(outcome, None)
    stored = await journal.ask_store(ASYNC, events.read, journal.store, source.entries.get(original.slot, ()))
    made = [item.event for item in stored if item.is_shown]
    said = next((event.content for event in reversed(made) if event.is_final_response() and event.content), None)
    written = {key: value for event in made for key, value in event.actions.state_delta.items()}
    adopted = Adopted(outcome, None, left_out=() if has_same_state else list(written))
    if adopted.left_out:
        turn_context.warn(f"For turn {original.name!r}, {adopted.reason}.")
    return Given(Reply(said or types.Content(parts=[]), written if has_same_state else {}), adopted.reason)


def _digest(part: Any) -> Any:
    """Equal also where one side keeps only the digests of its arguments."""
    if isinstance(part, dict):
        return {name: values.fingerprint(value) for name, value in part.items()}
    return values.fingerprint(part)

"""What the shapes are made of. Every model and tool notes its real calls outside the store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from google.adk.agents import LlmAgent

from kitaru_adk.testing import ScriptedModel, note_call
from tests.support.ledger import Ledger

APPROVE = object()
"""As a message: say yes to the pending confirmation."""

SHAPES = {}


@dataclass(frozen=True)
class Shape:
    build: Callable
    """Returns a root agent, a workflow or an `App`."""
    calls: dict[str, int]
    """What really runs on plain ADK, so that a shape cannot pass by doing nothing."""
    messages: Sequence = ("go",)
    """Text, `APPROVE`, or a function from the last turn's events to a `Content`."""
    by_branch: bool = False
    failing: Sequence[str] = ()
    """The calls that raise. A replay reuses only what succeeded."""


def shape(calls, **options):
    def register(build):
        SHAPES[build.__name__] = Shape(build, calls, **options)
        return build

    return register


def effect(name):
    count = Ledger().note(name)
    note_call(name)
    return count


def model(name, steps):
    return ScriptedModel(steps, model=name, on_call=lambda request: effect(name))


def agent(name, steps, **options):
    return LlmAgent(name=name, model=model(name, steps), **options)


def reserve(item: str, tool_context) -> dict:
    effect("reserve")
    tool_context.state[item] = "reserved"
    return {"reserved": item}

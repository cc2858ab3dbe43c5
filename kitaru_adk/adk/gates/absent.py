"""In a backtest, a gate that keeps an audit trail elsewhere is not asked. No tool may then really run behind it."""

from typing import Any

from google.adk.events.event import Event
from google.adk.tools.agent_tool import AgentTool

from kitaru_adk.adk import internals
from kitaru_adk.adk.gates.base import Gate, Step
from kitaru_adk.runtime import current_scope


def stop_unjudged(step: Step, judge: str) -> None:
    """Stop the case at a tool that is about to run, since `judge` might have denied it or masked its result."""
    is_hand_off = isinstance(step.tool, (AgentTool, *internals.STEERING_TOOLS)) or step.receiver is not step.tool
    if step.kind == "tool" and not is_hand_off and (scope := current_scope()) is not None:
        raise scope.end_dry_run(f"tool {step.name!r} would run, and a backtest does not ask {judge}")


class AbsentGate(Gate):
    """Takes the place of such a gate."""

    def __init__(self, source: object, name: str) -> None:
        self.source = source
        self._name = name

    async def admit(self, step: Step) -> None:
        stop_unjudged(step, self._name)

    async def finish(self, step: Step, result: Any) -> Any:
        return result

    async def fail(self, step: Step, error: Exception) -> None:
        """No one is told."""

    async def observe(self, event: Event) -> None:
        """No one is told."""

    async def close(self) -> None:
        """No one is told."""

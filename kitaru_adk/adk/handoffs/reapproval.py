"""An approval is for one run of one call. A replay that would run an approved call again asks again."""

import json
from typing import Any

from kitaru_adk import values
from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.results import ADKHandoffRequest
from kitaru_adk.runtime import ASYNC, Question, Scope


def question_text(tool: str | None, arguments: dict[str, Any] | None, hint: str | None = None) -> str:
    shown = (
        f"{name}={json.dumps(value, ensure_ascii=False, default=str)}"
        for name, value in sorted(_without_secrets(arguments or {}).items())
    )
    is_own_hint = hint and not hint.startswith("Please approve or reject the tool call")
    return f"Approve {tool}({', '.join(shown)})?" + (f" {hint}" if is_own_hint else "")


def _without_secrets(value: Any) -> Any:
    """A question is stored as text, in which nothing can be sealed."""
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in values.with_secrets_marked(value).items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return "<secret>" if isinstance(value, values.Secret) else value


def note_fresh(scope: Scope, handoff: ADKHandoffRequest) -> None:
    adk_state(scope).decided_here.update((handoff.function_call_id, handoff.request_function_call_id))


async def still_stands(scope: Scope, call_id: str, tool: str | None, arguments: dict[str, Any] | None) -> bool:
    """Whether a call that was approved, and finished in the source, may run again. Parks until someone says."""
    if not scope.waits.any_carried or call_id in adk_state(scope).decided_here:
        return True
    text = question_text(tool, arguments, "It already ran in the source of this replay, and would run again.")
    question = Question(
        name=f"confirm_{tool}",
        text=text,
        json_schema={"type": "boolean"},
        metadata={"handoff_kind": "tool_confirmation", "tool_name": tool, "tool_args": arguments},
        about=text,
    )
    return (await scope.ask_or_park(question, ASYNC)).value is True

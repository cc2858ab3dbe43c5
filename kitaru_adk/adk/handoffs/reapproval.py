"""An approval is for one run of one call. A replay that would run an approved call again asks again."""

import json
from typing import Any

from kitaru_adk import values
from kitaru_adk.adk.results import ADKHandoffRequest
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.engine.waits import Question
from kitaru_adk.runtime.sync_async import ASYNC


class _Fresh(set[str | None]):
    """The calls, by their own id and by that of ADK's request, that were decided in this very execution."""

    def __init__(self, _: Attempt) -> None:
        super().__init__([None])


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
    scope.attempt.companion(_Fresh).update((handoff.function_call_id, handoff.request_function_call_id))


async def still_stands(scope: Scope, call_id: str, tool: str | None, arguments: dict[str, Any] | None) -> bool:
    """Whether a call that was approved, and finished in the source, may run again. Parks until someone says."""
    attempt = scope.attempt
    if not attempt.waits.any_carried or call_id in attempt.companion(_Fresh):
        return True
    text = question_text(tool, arguments, "It already ran in the source of this replay, and would run again.")
    question = Question(
        name=f"confirm_{tool}",
        text=text,
        json_schema={"type": "boolean"},
        metadata={"handoff_kind": "tool_confirmation", "tool_name": tool, "tool_args": arguments},
        about=text,
    )
    with attempt.guarded():
        answer = attempt.waits.ask(question)
    if answer is None:
        raise await scope.park_after_others(ASYNC)
    return answer.value is True

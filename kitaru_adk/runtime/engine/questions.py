"""The question about a call that may already have taken effect: its words, its choices and its answer."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Final

from kitaru_adk.runtime.engine.call import Call
from kitaru_adk.runtime.engine.waits import Question

REUSE: Final = "reuse"
RETRY: Final = "retry"
RETRY_ALL: Final = "retry_all"
USE: Final = "use"

_CHOICES: Final = {
    REUSE: "take the source's result",
    RETRY: "run it",
    RETRY_ALL: "run it and all that follow",
    USE: "supply its result",
}
_CHOICES_KEYWORD: Final = "x-choices"

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


@dataclass(frozen=True, kw_only=True)
class Concern:
    """Why a person is asked before a call runs."""

    text: str
    actions: Collection[str] = (RETRY, USE)
    metadata: dict[str, Any] = field(default_factory=dict)
    situation: str = ""
    """What an answer is about besides the call. If this changes, the question is asked again."""
    arose_at: float = 0.0
    """An answer that said to run all that follow does not cover what went wrong after it."""


def question_for(name: str, concern: Concern, about: str, call: Call | None = None) -> Question:
    """`about` identifies the call and its try. A supplied result is checked by the `call`."""
    choices = {action: label for action, label in _CHOICES.items() if action in concern.actions}
    answers = [
        f'{{"action": "use", "result": ...}} to {label}' if action == USE else f'{{"action": "{action}"}} to {label}'
        for action, label in choices.items()
    ]

    def parse(answer: dict[str, Any]) -> dict[str, Any]:
        return answer | ({"result": call.check_substitute(answer["result"])} if call and "result" in answer else {})

    return Question(
        name=name,
        text=f"{concern.text}\nAnswer {', '.join(answers[:-1])}, or {answers[-1]}.",
        json_schema=_schema(choices),
        metadata=concern.metadata,
        parse=parse,
        about=f"{about} {concern.situation}".rstrip(),
    )


def _schema(choices: dict[str, str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"action": {"enum": list(choices)}, "result": {}},
        "required": ["action"],
        "additionalProperties": False,
        "if": {"properties": {"action": {"const": USE}}},
        "then": {"required": ["result"]},
        "else": {"not": {"required": ["result"]}},
        _CHOICES_KEYWORD: choices,
    }


def choices_in(schema: dict[str, Any] | None) -> dict[str, str]:
    """By action, the words for each answer that a question about a call takes. Empty for any other wait's schema."""
    offered = (schema or {}).get(_CHOICES_KEYWORD)
    return {action: label for action, label in _CHOICES.items() if isinstance(offered, dict) and action in offered}


def without_answers(text: str) -> str:
    """The text of such a question, for those who show its choices in their own way."""
    return text.rpartition("\nAnswer ")[0] or text


def written_out(name: str, arguments: dict[str, Any] | None) -> str:
    """A call as it would be typed, from its arguments in JSON form. They are None if they are not kept."""
    if arguments is None:
        return f"{name}(...)"
    return f"{name}({', '.join(f'{key}={_short.repr(value)}' for key, value in sorted(arguments.items()))})"

"""ADK's contents, responses and events, as `View.JSON` gives them, turned into a conversation."""

from dataclasses import dataclass, field
from typing import Any, Final, Literal

from pydantic.alias_generators import to_snake

_UNSAID: Final = ("thought", "thought_signature", "part_metadata")


@dataclass(frozen=True)
class Part:
    kind: Literal["text", "thought", "call", "result", "state", "error", "other"]
    value: Any
    name: str = ""


@dataclass(frozen=True)
class Message:
    author: str
    parts: list[Part]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    is_cut: bool = False
    """Earlier messages are left out."""


def of_content(content: Any) -> Message:
    fields = _fields(content)
    return Message(fields.get("role", ""), [_part(_fields(part)) for part in fields.get("parts", ())])


def of_response(response: Any) -> Message:
    """A model's response, or an event, which is one with an author and actions."""
    fields = _fields(response)
    parts = of_content(fields.get("content")).parts
    if "output" in fields:
        parts.append(Part("other", fields["output"], "output"))
    if "error_code" in fields:
        parts.append(Part("error", fields.get("error_message", ""), fields["error_code"]))
    if delta := _fields(fields.get("actions")).get("state_delta"):
        parts.append(Part("state", delta))
    return Message(fields.get("author", "model"), parts)


def _part(fields: dict[str, Any]) -> Part:
    if "text" in fields:
        return Part("thought" if fields.get("thought") else "text", fields["text"])
    if call := fields.get("function_call"):
        return Part("call", call.get("args") or {}, call.get("name") or "")
    if response := fields.get("function_response"):
        return Part("result", response.get("response") or {}, response.get("name") or "")
    if attachment := _fields(fields.get("inline_data")):
        return Part("other", {name: value for name, value in attachment.items() if name != "data"}, "attachment")
    name = next((name for name in fields if name not in _UNSAID), "")
    return Part("other", fields.get(name), name.replace("_", " "))


def _fields(model: Any) -> dict[str, Any]:
    """A request is stored with camelCase names and a response with snake_case ones."""
    found = model.items() if isinstance(model, dict) else ()
    return {to_snake(name): value for name, value in found if value is not None}

"""An execution's turns as a conversation: who said what, and which tools were called with what result.

It reads ADK's events as `View.JSON` gives them, so it needs none of their classes and shows no secret.
"""

import base64
import functools
from dataclasses import dataclass
from typing import Any, Final, Literal

from pydantic.alias_generators import to_snake

from kitaru_adk.settings import UNSET
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord
from kitaru_adk.values import View, hash_of

_UNSAID: Final = ("thought", "thought_signature", "part_metadata")
_ADKS_OWN_CALLS: Final = "adk_request_"
"""How the names of ADK's requests to a person begin. They look like tool calls, and no tool runs."""


@dataclass(frozen=True)
class Attachment:
    """A file that is part of a message, such as an image."""

    mime_type: str
    name: str
    encoded: str

    @property
    def data(self) -> bytes:
        """The file's bytes."""
        return base64.urlsafe_b64decode(self.encoded)  # which takes both alphabets

    @functools.cached_property
    def digest(self) -> str:
        """Tells it from the other files of a conversation."""
        return hash_of(self.mime_type, self.encoded)[:32]

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self.encoded.rstrip("=")) * 3 // 4


@dataclass(frozen=True)
class Part:
    """One thing in a message."""

    kind: Literal["text", "thought", "call", "result", "state", "error", "attachment", "other"]
    value: Any
    """The text, a call's arguments, a tool's result, the state that was written, or an `Attachment`."""
    name: str = ""
    """Of the tool, the error or the other thing."""
    call_id: str | None = None
    """What a call shares with its result."""

    @property
    def is_handoff(self) -> bool:
        """Whether it is ADK's request for a confirmation, a credential or input, or the answer to one."""
        return self.kind in ("call", "result") and self.name.startswith(_ADKS_OWN_CALLS)


@dataclass(frozen=True)
class Message:
    """An event of a turn, a model's response, or one of the contents of its request."""

    author: str
    """An agent's name, or "user". Outside an event, the role."""
    parts: list[Part]
    at: float | None = None
    finish_reason: str | None = None
    """Why the model stopped, such as "STOP" or "MAX_TOKENS"."""

    @property
    def text(self) -> str:
        """What it says, without the model's thoughts."""
        return "".join(part.value for part in self.parts if part.kind == "text")


@dataclass(frozen=True)
class ToolCall:
    """A call that an agent made, with the last answer that it got in the same turn."""

    agent: str
    name: str
    arguments: dict[str, Any]
    result: Any
    """`UNSET` if it got none."""
    call_id: str | None


@dataclass(frozen=True)
class Turn:
    """One run of a runner. Its events are read when they are first asked for."""

    store: Store
    execution: ExecutionRecord
    record: CheckpointRecord
    """Its checkpoint, which has its status, `app_name`, `user_id` and `session_id`."""

    @functools.cached_property
    def messages(self) -> list[Message]:
        """In order, beginning with the user's."""
        entries = self.store.executions.entries_of(self.execution.number, self.record.slot, "event")
        events = [of_response(self.store.load(entry.data, View.JSON)["event"]) for entry in entries]
        return [message for message in events or [opening(self.store, self.record)] if message.parts]

    @property
    def replies(self) -> list[str]:
        """What the agents said."""
        return [message.text for message in self.messages if message.author != "user" and message.text]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """In the order in which they were asked for, under either checkpoint strategy."""
        parts = [(message.author, part) for message in self.messages for part in message.parts if not part.is_handoff]
        results = {(part.name, part.call_id): part.value for _, part in parts if part.kind == "result"}
        return [
            ToolCall(author, part.name, part.value, results.get((part.name, part.call_id), UNSET), part.call_id)
            for author, part in parts
            if part.kind == "call"
        ]


def turns(store: Store, execution: ExecutionRecord) -> list[Turn]:
    """In the order in which they started. One that a tool ran is among them, and has a `record.parent`."""
    records = store.executions.checkpoints(execution.number)
    return [Turn(store, execution, record) for record in records if record.kind == "turn"]


def opening(store: Store, turn: CheckpointRecord) -> Message:
    """The message that a turn was given, without reading its events. It has no parts if inputs are not kept."""
    arguments = (store.load(turn.inputs, View.JSON) or {}).get("arguments", {})
    return Message("user", of_content(arguments.get("message")).parts, turn.started_at)


def of_content(content: Any) -> Message:
    """From the JSON of a `Content`."""
    fields = _fields(content)
    return Message(fields.get("role", ""), [_part(_fields(part)) for part in fields.get("parts", ())])


def of_response(response: Any) -> Message:
    """From the JSON of a model's response, or of an event, which is one with an author and actions."""
    fields = _fields(response)
    parts = of_content(fields.get("content")).parts
    if "output" in fields:
        parts.append(Part("other", fields["output"], "output"))
    if "error_code" in fields:
        parts.append(Part("error", fields.get("error_message", ""), fields["error_code"]))
    if delta := _fields(fields.get("actions")).get("state_delta"):
        parts.append(Part("state", delta))
    return Message(fields.get("author", "model"), parts, fields.get("timestamp"), fields.get("finish_reason"))


def _part(fields: dict[str, Any]) -> Part:
    if "text" in fields:
        return Part("thought" if fields.get("thought") else "text", fields["text"])
    if call := fields.get("function_call"):
        return Part("call", call.get("args") or {}, call.get("name") or "", call.get("id"))
    if response := fields.get("function_response"):
        return Part("result", response.get("response") or {}, response.get("name") or "", response.get("id"))
    if blob := _fields(fields.get("inline_data")):
        file = Attachment(blob.get("mime_type", ""), blob.get("display_name", ""), blob.get("data", ""))
        return Part("attachment", file, file.name)
    name = next((name for name in fields if name not in _UNSAID), "")
    return Part("other", fields.get(name), name.replace("_", " "))


def _fields(model: Any) -> dict[str, Any]:
    """A request is stored with camelCase names and a response with snake_case ones."""
    found = model.items() if isinstance(model, dict) else ()
    return {to_snake(name): value for name, value in found if value is not None}

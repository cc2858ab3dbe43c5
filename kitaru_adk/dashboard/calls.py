"""What one checkpoint took, returned and changed, arranged for reading."""

from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk.client import conversations
from kitaru_adk.client.conversations import Message, Turn
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord
from kitaru_adk.values import View

_OTHER_EFFECTS: Final = ("actions", "artifacts", "requests", "events", "node", "in_place")
"""The rest of what a tool's record keeps is for the runtime's own use."""


@dataclass(frozen=True)
class Conversation:
    """The latest messages of a request or a turn."""

    messages: list[Message]
    is_cut: bool = False
    """Earlier messages are left out."""


@dataclass(frozen=True)
class Section:
    title: str
    content: Any
    """A JSON value or a `Conversation`."""
    is_folded: bool = False
    is_prose: bool = False

    @property
    def is_conversation(self) -> bool:
        return isinstance(self.content, Conversation)


def sections(store: Store, execution: ExecutionRecord, record: CheckpointRecord, *, most: int) -> list[Section]:
    """`most` is how many messages are read."""
    metadata = _if_any("Metadata", store.load(record.metadata, View.JSON))
    return _of_call(store, execution, record, most) + metadata


def of_flow(store: Store, execution: ExecutionRecord) -> list[Section]:
    stored = {"Inputs": execution.inputs, "Result": execution.result, "Metadata": execution.metadata}
    return [Section(title, store.load(value, View.JSON)) for title, value in stored.items() if value]


def _of_call(store: Store, execution: ExecutionRecord, record: CheckpointRecord, most: int) -> list[Section]:
    inputs, result = store.load(record.inputs, View.JSON) or {}, store.load(record.result, View.JSON)
    if record.kind == "model":
        return _of_model(store, inputs, result, most)
    if record.kind == "turn":
        return _of_turn(store, execution, record, inputs, result, most)
    effects = store.load(record.effects, View.JSON) or {}
    arguments, before, changes = inputs.pop("arguments", {}), inputs.pop("state", None), effects.pop("state", None)
    return [
        *_if_any("Arguments", arguments),
        *([Section("Result", result)] if record.result is not None else []),
        *_if_any("State change", changes),
        *_if_any("Other effects", {name: effect for name, effect in effects.items() if name in _OTHER_EFFECTS}),
        *_if_any("State before the call", before, is_folded=True),
        *_if_any("Context", inputs, is_folded=True),
    ]


def _of_model(store: Store, inputs: dict[str, Any], result: Any, most: int) -> list[Section]:
    head, instruction, tools = (inputs.pop(name, None) for name in ("contents", "instruction", "tools"))
    settings = {name: value for name, value in inputs.items() if value and name not in ("history", "arguments")}
    return [
        *_if_any("Response", result and Conversation(list(map(conversations.of_response, result)))),
        Section("Request", _history(store, head, most) if head else "No messages are kept.", is_prose=True),
        *_if_any("Instruction", instruction, is_folded=True, is_prose=True),
        *_if_any("Tools", tools, is_folded=True),
        *_if_any("Settings", settings, is_folded=True),
    ]


def _history(store: Store, head: str | None, most: int) -> Conversation:
    """The end of a hash chain, without reading the rest."""
    newest_first: list[Message] = []
    while head is not None and len(newest_first) < most:
        node = store.load(store.blob(head.removeprefix("sha256:")).decode(), View.JSON)
        newest_first.append(conversations.of_content(node["item"]))
        head = node["previous"]
    return Conversation(newest_first[::-1], is_cut=head is not None)


def _of_turn(
    store: Store, execution: ExecutionRecord, record: CheckpointRecord, inputs: dict[str, Any], result: Any, most: int
) -> list[Section]:
    said = Turn(store, execution, record).messages
    context = {"app": record.app_name, "user": record.user_id, "session": record.session_id}
    return [
        Section("Conversation", Conversation(said[-most:], is_cut=len(said) > most)),
        *_if_any("Warnings", result and "\n".join(result["warnings"]), is_prose=True),
        *_if_any("State before the turn", inputs.get("state"), is_folded=True),
        Section("Context", context, is_folded=True),
    ]


def _if_any(title: str, content: Any, *, is_folded: bool = False, is_prose: bool = False) -> list[Section]:
    return [Section(title, content, is_folded, is_prose)] if content else []

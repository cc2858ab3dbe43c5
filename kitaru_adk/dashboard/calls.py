"""What one checkpoint took, returned and changed, arranged for reading."""

from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk.dashboard import messages
from kitaru_adk.dashboard.messages import Conversation
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord
from kitaru_adk.values import View

_MOST_MESSAGES: Final = 20
_NOT_EFFECTS: Final = ("overwrote", "after", "refused")
"""What a tool's record keeps for the runtime's own use."""


@dataclass(frozen=True)
class Section:
    title: str
    content: Any
    """A JSON value or a `Conversation`."""
    is_folded: bool = False

    @property
    def is_conversation(self) -> bool:
        return isinstance(self.content, Conversation)


def sections(store: Store, execution: ExecutionRecord, record: CheckpointRecord, *, whole: bool) -> list[Section]:
    inputs, result = store.load(record.inputs, View.JSON) or {}, store.load(record.result, View.JSON)
    most = 2**32 if whole else _MOST_MESSAGES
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
        *_if_any("Other effects", {name: effect for name, effect in effects.items() if name not in _NOT_EFFECTS}),
        *_if_any("State before the call", before, is_folded=True),
        *_if_any("Context", inputs, is_folded=True),
    ]


def _of_model(store: Store, inputs: dict[str, Any], result: Any, most: int) -> list[Section]:
    head, instruction, tools = (inputs.pop(name, None) for name in ("contents", "instruction", "tools"))
    settings = {name: value for name, value in inputs.items() if value and name not in ("history", "arguments")}
    return [
        *_if_any("Response", result and Conversation(list(map(messages.of_response, result)))),
        Section("Request", _history(store, head, most) if head else "No messages are kept."),
        *_if_any("Instruction", instruction, is_folded=True),
        *_if_any("Tools", tools, is_folded=True),
        *_if_any("Settings", settings, is_folded=True),
    ]


def _history(store: Store, head: str | None, most: int) -> Conversation:
    """The end of a hash chain, without reading the rest."""
    newest_first: list[messages.Message] = []
    while head is not None and len(newest_first) < most:
        node = store.load(store.blob(head.removeprefix("sha256:")).decode(), View.JSON)
        newest_first.append(messages.of_content(node["item"]))
        head = node["previous"]
    return Conversation(newest_first[::-1], is_cut=head is not None)


def _of_turn(
    store: Store, execution: ExecutionRecord, record: CheckpointRecord, inputs: dict[str, Any], result: Any, most: int
) -> list[Section]:
    entries = store.executions.entries_of(execution.number, record.slot, "event")
    events = [messages.of_response(store.load(entry.data, View.JSON)["event"]) for entry in entries[-most:]]
    arguments = inputs.get("arguments", {})
    said = [event for event in events if event.parts] or [messages.of_content(arguments.get("message"))]
    return [
        Section("Conversation", Conversation(said, is_cut=len(entries) > most)),
        *_if_any("Warnings", result and "\n".join(result["warnings"])),
        *_if_any("State before the turn", inputs.get("state"), is_folded=True),
        Section("Context", {"app": inputs.get("app"), "user": arguments.get("user_id")}, is_folded=True),
    ]


def _if_any(title: str, content: Any, *, is_folded: bool = False) -> list[Section]:
    return [Section(title, content, is_folded)] if content else []

"""One side of a case: what an execution and its children said and did, as JSON in which no secret shows."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from kitaru_adk import values
from kitaru_adk.client import conversations
from kitaru_adk.client.comparison.incidentals import without_incidentals
from kitaru_adk.runtime import History, Meter, Usage, model_seconds
from kitaru_adk.store import Store, children
from kitaru_adk.store.records import CheckpointRecord, EntryRecord, ExecutionRecord, Value
from kitaru_adk.values import View


@dataclass(frozen=True)
class Line:
    """One thing in a turn: a text, a tool's call or its result, a write to state, an error or a file."""

    author: str
    """An agent's name, or "user"."""
    kind: Literal["text", "call", "result", "state", "error", "attachment", "other"]
    value: Any
    name: str = ""
    """Of the tool, the error or the file."""
    event: int = 0
    """Its event's place in the turn. Calls that a model asked for together share it."""

    @property
    def is_handoff(self) -> bool:
        """Whether it is ADK's request for a confirmation, a credential or input, or the answer to one."""
        return conversations.Part(self.kind, self.value, self.name).is_handoff

    @property
    def is_reply(self) -> bool:
        """Whether it is text from an agent."""
        return self.kind == "text" and self.author != "user"


@dataclass(frozen=True)
class ToolCall:
    """A call that an agent asked for, or that the flow made of a checkpoint."""

    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        shown = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in self.arguments.items())
        return f"{self.name}({', '.join(shown)})"


@dataclass(frozen=True)
class Run:
    """What the recorded execution did, or what today's code did in its place. Children are included."""

    turns: list[list[Line]] = field(default_factory=list)
    inner_turns: list[list[Line]] = field(default_factory=list)
    """Those of the agents that were called as tools."""
    checkpoints: list[ToolCall] = field(default_factory=list)
    """The `@checkpoint` calls and the children that the flow's own body made."""
    state: dict[str, Any] = field(default_factory=dict)
    """The session's, after the last turn."""
    result: Any = None
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    model_seconds: float = 0.0
    """How long its models took to answer."""

    @property
    def replies(self) -> list[str]:
        """What the agents said, in order."""
        return [line.value for turn in self.turns for line in turn if line.is_reply]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """In the order in which they were asked for, and then those of the agents that were called as tools."""
        lines = (line for turn in (*self.turns, *self.inner_turns) for line in turn)
        return [ToolCall(line.name, line.value) for line in lines if line.kind == "call" and not line.is_handoff]

    def _frozen(self) -> bytes:
        """Thousands of cases are held at once, and few are looked at."""
        return zlib.compress(json.dumps(self, default=vars).encode(), 1)

    @classmethod
    def _thawed(cls, data: bytes) -> Self:
        fields = json.loads(zlib.decompress(data))
        for name in ("turns", "inner_turns"):
            fields[name] = [[Line(**line) for line in turn] for turn in fields[name]]
        fields["checkpoints"] = [ToolCall(**call) for call in fields["checkpoints"]]
        return cls(**fields | {"usage": Usage(**fields["usage"])})


def family(store: Store, execution: ExecutionRecord) -> list[ExecutionRecord]:
    """The execution, then its descendants."""
    return [execution, *store.database.read(lambda db: children.descendants(db, execution.exec_id))]


class RunReader:
    """Reads the sides of one case. An event that they share is decoded once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._messages: dict[Value, conversations.Message] = {}

    def read(self, execution: ExecutionRecord) -> Run:
        """What the execution has recorded."""
        histories = {member.exec_id: History.read(self._store, member) for member in family(self._store, execution)}
        calls = list(self._calls(dict(histories), execution.exec_id))
        turns, inner_turns, state = [], [], {}
        for history, record in calls:
            entries = history.entries.get(record.slot, [])
            if record.kind == "turn":
                turns.append(self._lines(entries) or self._lines_of([conversations.opening(self._store, record)]))
                state = self._state_after(entries, turns[-1])
            elif lines := self._lines(entries):
                inner_turns.append(lines)
        failure = self.load(execution.failure)
        own = [(history, record) for history, record in calls if record.parent is None]
        return Run(
            turns=turns,
            inner_turns=inner_turns,
            checkpoints=[self.call(record) for _, record in own if self._is_checkpoint(record)],
            state=state,
            result=self.load(execution.result),
            error=f"{failure['type']}: {failure['message']}" if execution.status == "failed" and failure else None,
            usage=Usage.total(Meter(self._store, each.checkpoints.values()).total() for each in histories.values()),
            model_seconds=sum(model_seconds(history, record) for history, record in own),
        )

    def call(self, record: CheckpointRecord) -> ToolCall:
        """A recorded call with its arguments."""
        arguments = values.members(record.inputs, self._store.blob).get("arguments") if record.inputs else None
        return ToolCall(record.name, self.load(arguments) or {})

    def load(self, stored: Value | bytes | None) -> Any:
        """As JSON, without the ids, times and token counts that differ between any two runs."""
        store = self._store
        return None if stored is None else values.decode(stored, store.blob, store.sealer, View.JSON, adapt=_essence)

    def _calls(self, unread: dict[str, History], exec_id: str) -> Iterator[tuple[History, CheckpointRecord]]:
        """In order, with each child's where it was started."""
        history = unread.pop(exec_id)
        for record in history.checkpoints.values():
            yield history, record
            if record.kind == "flow" and isinstance(child := self.load(record.result), str) and child in unread:
                yield from self._calls(unread, child)
        while left := [name for name, each in unread.items() if each.execution.parent_id == exec_id]:
            yield from self._calls(unread, left[0])  # its start has no result

    def _is_checkpoint(self, record: CheckpointRecord) -> bool:
        return record.kind == "function" or (record.kind == "flow" and "children" not in self.call(record).arguments)

    def _lines(self, entries: list[EntryRecord]) -> list[Line]:
        stored = [entry.data for entry in entries if entry.kind == "event"]
        for data in stored:
            if data not in self._messages:
                self._messages[data] = conversations.of_response(self._store.load(data, View.JSON)["event"])
        return self._lines_of([self._messages[data] for data in stored])

    def _lines_of(self, messages: list[conversations.Message]) -> list[Line]:
        return [line for number, message in enumerate(messages) for line in lines_of(message, number)]

    def _state_after(self, entries: list[EntryRecord], lines: list[Line]) -> dict[str, Any]:
        start = next((entry.data for entry in entries if entry.kind == "start"), None)
        state: dict[str, Any] = self.load(values.members(start, self._store.blob)["state"]) if start else {}
        for line in lines:
            if line.kind == "state":
                state |= line.value
        return state


def lines_of(message: conversations.Message, event: int = 0) -> Iterator[Line]:
    """What a message says and does, without a model's thoughts."""
    if message.text:
        yield Line(message.author, "text", message.text, event=event)
    for part in message.parts:
        value = part.value
        if isinstance(value, conversations.Attachment):
            value = {"mime_type": value.mime_type, "bytes": value.size}
        if part.kind != "text" and part.kind != "thought":
            yield Line(message.author, part.kind, value, part.name, event)


def _essence(class_name: str, fields: Any) -> Any:
    if class_name.startswith("kitaru_adk") and class_name.endswith(":ADKRunResult"):  # its events are the turn's lines
        return {"status": fields.get("status"), "final_text": conversations.of_content(fields.get("final_output")).text}
    return without_incidentals(class_name, fields)

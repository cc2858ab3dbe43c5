"""Recorded conversations in the forms of ADK's evaluation: `Invocation`s for its evaluators, and an `EvalSet`."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase, IntermediateData, Invocation, SessionInput
from google.adk.evaluation.eval_set import EvalSet
from google.adk.events.event import Event
from google.genai import types

from kitaru_adk.adk.served.flows import FLOW_PREFIX
from kitaru_adk.backtests.runs import Line, family, lines_of
from kitaru_adk.backtests.selection import Selection
from kitaru_adk.client import conversations, files
from kitaru_adk.client.conversations import Attachment, Message
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import History
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointStatus, ExecutionRecord
from kitaru_adk.values import View


def invocation_of(turn: list[Line]) -> Invocation:
    """A turn, with its last reply as the final response."""
    own = [line for line in turn if not line.is_handoff]
    agents = [line for line in own if line.author != "user"]
    replies = [line for line in agents if line.is_reply]
    return Invocation(
        user_content=_text("user", *(line.value for line in own if line.author == "user" and line.kind == "text")),
        final_response=_text("model", replies[-1].value) if replies else None,
        intermediate_data=IntermediateData(
            tool_uses=[types.FunctionCall(name=ln.name, args=ln.value) for ln in agents if ln.kind == "call"],
            tool_responses=[
                types.FunctionResponse(name=ln.name, response=ln.value) for ln in agents if ln.kind == "result"
            ],
            intermediate_responses=[(line.author, [types.Part(text=line.value)]) for line in replies[:-1]],
        ),
    )


def write(store: Store, flow: str, selection: Selection, path: Path) -> EvalSet:
    """Write the conversations of a flow, or of the served app of that name."""
    if files.has_data(path) and not _is_eval_set(path):
        raise KitaruUsageError(f"{path} exists and is not an eval set, so it was left as it is. Choose another path.")
    found = (each for name in (flow, FLOW_PREFIX + flow) for each in selection.recorded(store, name))
    executions = list(itertools.islice(found, selection.limit))
    written = _eval_set(
        store, path.name.partition(".")[0] or flow, sorted(executions, key=lambda each: each.started_at)
    )
    if not written.eval_cases:
        raise KitaruStateError(
            f"No execution of flow {flow!r} that matches has a finished turn, so nothing was written. "
            f"The store's flows are: {', '.join(store.executions.flows(10)) or 'none'}."
        )
    with files.replacing(path, mode=0o600) as file:
        file.write(written.model_dump_json(indent=2, exclude_none=True).encode())
    return written


def _is_eval_set(path: Path) -> bool:
    with files.reading(path, "file") as file:
        try:
            EvalSet.model_validate_json(file.read())
        except ValueError:
            return False
    return True


def _eval_set(store: Store, name: str, executions: Iterable[ExecutionRecord]) -> EvalSet:
    """A case for each unbroken run of turns in one session. The executions come oldest first."""
    finished: list[_Conversation] = []
    latest: dict[tuple[str, ...], _Conversation] = {}
    for execution in executions:
        for member in family(store, execution):
            for turn in conversations.turns(store, member):
                if (start := _start_of(store, turn)) is None:
                    continue
                place = (start["app"], start["user"], start["session_id"])
                if place not in latest or latest[place].length != start["length"]:
                    latest[place] = _Conversation(member, _session_input(store, start))
                    finished.append(latest[place])
                latest[place].add(turn, start)
    cases = [conversation for conversation in finished if conversation.invocations]
    return EvalSet(eval_set_id=_identifier(name), name=name, eval_cases=list(_numbered(cases)))


@dataclass
class _Conversation:
    execution: ExecutionRecord
    session: SessionInput
    invocations: list[Invocation] = field(default_factory=list)
    length: int | None = None
    """Of its session, after its last turn. None if no later turn can follow on."""

    def add(self, turn: conversations.Turn, start: dict[str, Any]) -> None:
        """`adk eval` can send neither a failed turn's sequel nor the answer to a request, whose id it draws anew."""
        self.length = None
        message = turn.messages[0] if turn.messages else Message("", [])
        is_plain = message.author == "user" and all(part.kind != "result" for part in message.parts)
        if turn.record.status != CheckpointStatus.COMPLETED or not is_plain:
            return
        invocation = invocation_of([line for each in turn.messages for line in lines_of(each)])
        invocation.user_content = _content(message)
        invocation.creation_timestamp = turn.record.started_at
        self.invocations.append(invocation)
        events = turn.store.executions.entries_of(turn.execution.number, turn.record.slot, "event")
        self.length = start["length"] + len(events)


def _numbered(cases: list[_Conversation]) -> Iterator[EvalCase]:
    taken: set[str] = set()
    for case in cases:
        base = _identifier(case.execution.exec_id)
        names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
        taken.add(eval_id := next(name for name in names if name not in taken))
        yield EvalCase(
            eval_id=eval_id,
            conversation=case.invocations,
            session_input=case.session,
            creation_timestamp=case.execution.started_at,
        )


def _start_of(store: Store, turn: conversations.Turn) -> dict[str, Any] | None:
    entries = store.executions.entries_of(turn.execution.number, turn.record.slot, "start")
    if not entries or (turn.record.parent is not None and _is_in_a_turn(store, turn)):
        return None
    start: dict[str, Any] = store.load(entries[0].data, View.JSON)
    return start | {"history": store.load(entries[0].data, View.LENIENT)["history"]}


def _is_in_a_turn(store: Store, turn: conversations.Turn) -> bool:
    return any(outer.kind == "turn" for outer in History.read(store, turn.execution).ancestors(turn.record))


def _session_input(store: Store, start: dict[str, Any]) -> SessionInput:
    """With the earlier events, but for their state writes: the state is as they left it."""
    earlier = map(conversations.of_response, store.load_chain(start["history"], View.JSON))
    contents = ((message, _content(message)) for message in earlier)
    events = [Event(author=message.author, content=content) for message, content in contents if content.parts]
    history: dict[str, Any] = {"events": events} if events else {}
    return SessionInput(app_name=start["app"], user_id=start["user"], state=start["state"], **history)


def _content(message: Message) -> types.Content:
    parts = []
    for part in (part for part in message.parts if not part.is_handoff):
        if part.kind == "text":
            parts.append(types.Part(text=part.value))
        elif part.kind == "call":
            parts.append(types.Part(function_call=types.FunctionCall(id=part.call_id, name=part.name, args=part.value)))
        elif part.kind == "result":
            response = types.FunctionResponse(id=part.call_id, name=part.name, response=part.value)
            parts.append(types.Part(function_response=response))
        elif isinstance(part.value, Attachment):
            parts.append(types.Part.from_bytes(data=part.value.data, mime_type=part.value.mime_type))
        elif part.name == "file data":
            parts.append(types.Part(file_data=types.FileData.model_validate(part.value)))
    is_users = message.author == "user" or any(part.function_response for part in parts)
    return types.Content(role="user" if is_users else "model", parts=parts)


def _text(role: str, *texts: str) -> types.Content:
    return types.Content(role=role, parts=[types.Part(text=text) for text in texts])


def _identifier(name: str) -> str:
    """ADK takes no other characters in an id."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)

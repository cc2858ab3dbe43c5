"""For a backtest: records of the source's calls that have no checkpoint, made from the events that they left.

That is every call under `runner_call`, a tool that was not set to be recorded, and a remote agent's run.
"""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events.event import Event
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions import artifacts, events
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.runtime import IOMode, Scope
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus

_STEERING = ("transfer_to_agent", "escalate", "skip_summarization")
_REQUESTS = ("requested_auth_configs", "requested_tool_confirmations")


@dataclass(frozen=True)
class _Run:
    """A run of a runner in the source: a turn, or an `AgentTool`'s."""

    slot: str
    events: list[Event]
    saves: list[artifacts.Saved]


class SourceEvents:
    """Makes the records for one name. They have no key, and their parent is the turn that holds their events."""

    def __init__(self, scope: Scope, name: str, io: IOMode) -> None:
        assert scope.source_history is not None
        self._source = scope.source_history
        self._journal = scope.journal
        self._name = name
        self._io = io
        self._made: list[CheckpointRecord] = []

    async def tool_calls(self, *, is_recorded: bool) -> list[CheckpointRecord]:
        """If the tool `is_recorded`, a response with no checkpoint beside others' was a callback's, and is left out."""
        recorded = {call.task for call in self._source.checkpoints.values() if call.kind == "tool"}
        for run in await self._runs(only_whole=is_recorded):
            own = {call.id: call for event in run.events for call in event.get_function_calls()}
            answers = (event for event in run.events if event.author != "user")  # a person's own come again
            for event, response in ((e, response) for e in answers for response in e.get_function_responses()):
                if response.name != self._name or response.id in recorded or _is_adks_pause(event, response):
                    continue
                call = own.get(response.id) or await self._asked_earlier(run, response.id)
                inputs: dict[str, Any] = {"arguments": (call and call.args) or {}}
                if response.id not in own and _gives_confirmation(run.events[0]):
                    inputs["confirmation"] = True
                self._add(run, inputs, _as_returned(response.response), _effects(run, event, response.id))
            for call in _left_open(run):
                if call.name == self._name and call.id not in recorded:
                    self._add(run, {"arguments": call.args or {}}, None, None)
            for event in run.events:
                if event.output is not None and _node_name(event) == self._name:  # a workflow's tool node
                    self._add(run, {}, event.output, {"state": event.actions.state_delta})
        return await self._committed()

    async def node_runs(self, *, is_recorded: bool) -> list[CheckpointRecord]:
        """For a function node. What it was given is not in its events, so each fits any arguments."""
        for run in await self._runs(only_whole=is_recorded):
            by_path = collections.defaultdict(list)
            for event in run.events:
                if _node_name(event) == self._name:
                    by_path[event.node_info.path].append(event)
            for made in by_path.values():
                self._add(run, {}, list(map(_without_place, made)), None)
        return await self._committed()

    async def code_runs(self, *, is_recorded: bool) -> list[CheckpointRecord]:
        """For a code executor. A run that saved files is left out, since its event only names them."""
        for run in await self._runs(only_whole=is_recorded):
            code: dict[str | None, str | None] = {}
            for event, part in ((e, part) for e in run.events for part in (e.content and e.content.parts) or ()):
                if part.executable_code:
                    code[event.branch] = part.executable_code.code
                elif (ran := part.code_execution_result) and event.branch in code and not event.actions.artifact_delta:
                    arguments: dict[str, Any] = {"code": code.pop(event.branch), "input_files": []}
                    self._add(run, {"arguments": arguments}, _as_printed(ran), None)
        return await self._committed()

    async def agent_runs(self) -> list[CheckpointRecord]:
        """For a remote agent: each stretch of its events on one branch."""
        for run in await self._runs(only_whole=False):
            for branch in dict.fromkeys(event.branch for event in run.events if event.author == self._name):
                on_branch = (event for event in run.events if event.branch == branch)
                for author, made in itertools.groupby(on_branch, lambda event: event.author):
                    if author == self._name:
                        self._add(run, {}, list(map(_without_place, made)), None)
        return await self._committed()

    async def _runs(self, *, only_whole: bool) -> list[_Run]:
        def read() -> Iterator[_Run]:
            store = self._journal.store
            for slot, entries in self._source.entries.items():
                has_checkpoints = any(call.kind in ("model", "tool") for call in self._source.children.get(slot, ()))
                if slot in self._source.checkpoints and not (only_whole and has_checkpoints):
                    made = [stored.event for stored in events.read(store, entries)]
                    yield _Run(slot, made, artifacts.read(store, entries))

        return await self._journal.ask_store(self._io, lambda: list(read()))

    async def _asked_earlier(self, run: _Run, call_id: str | None) -> types.FunctionCall | None:
        def read() -> list[Event]:
            start = SessionSnapshot.read(self._journal.store, self._source.entries[run.slot])
            return self._journal.store.load_chain(start.history) if start else []

        history = await self._journal.ask_store(self._io, read)
        return next((call for event in history for call in event.get_function_calls() if call.id == call_id), None)

    def _add(self, run: _Run, inputs: dict[str, Any], result: Any, effects: dict[str, Any] | None) -> None:
        def pack(value: Any) -> str:
            return self._journal.keep(values.pack(value, self._journal.sealer, envelope=True, fallback=json_form))

        record = CheckpointRecord(
            position=len(self._made),
            slot=f"{self._name} {len(self._made)}",
            parent=run.slot,
            kind="tool",
            name=self._name,
            signature="",
            branch="",
            task="",
            status=CheckpointStatus.COMPLETED,
            started_at=0.0,
            inputs=pack(inputs),
            result=pack(result),
            effects=pack(effects) if effects else None,
        )
        self._made.append(record)

    async def _committed(self) -> list[CheckpointRecord]:
        if self._made:
            await self._journal.commit(self._io, durable=False)  # their values are read back from the store
        return self._made


def _node_name(event: Event) -> str:
    return event.node_info.path.rpartition("/")[2].partition("@")[0]


def _as_returned(response: dict[str, Any] | None) -> Any:
    """ADK wraps a result that is no dict, and will again."""
    inner = response["result"] if response and response.keys() == {"result"} else None
    return response if inner is None or isinstance(inner, dict) else inner


def _as_printed(ran: types.CodeExecutionResult) -> CodeExecutionResult:
    if ran.outcome != types.Outcome.OUTCOME_OK:
        return CodeExecutionResult(stderr=ran.output or "")
    return CodeExecutionResult(stdout=(ran.output or "").removeprefix("Code execution result:\n").removesuffix("\n"))


def _left_open(run: _Run) -> Iterator[types.FunctionCall]:
    """The long-running calls that returned nothing, and so have no response in their turn."""
    answered = {response.id for event in run.events for response in event.get_function_responses()}
    for event in run.events:
        open_ids = (event.long_running_tool_ids or set()) - answered
        yield from (call for call in event.get_function_calls() if call.id in open_ids)


def _is_adks_pause(event: Event, response: types.FunctionResponse) -> bool:
    """Whether ADK held the call back for `require_confirmation`. That is for today's code to decide anew."""
    return response.id in event.actions.requested_tool_confirmations and response.response == internals.PAUSE


def _gives_confirmation(message: Event) -> bool:
    return any(answer.name == f"{internals.REQUEST_PREFIX}confirmation" for answer in message.get_function_responses())


def _effects(run: _Run, event: Event, call_id: str | None) -> dict[str, Any]:
    """Calls that were made together share one event, so each of them gets the state writes of all."""
    actions = event.actions
    saves = [saved for saved in run.saves if actions.artifact_delta.get(saved.filename) == saved.version]
    is_first = event.get_function_responses()[0].id == call_id
    return {
        "state": actions.state_delta,
        "actions": {name: value for name in _STEERING if (value := getattr(actions, name))},
        "requests": {name: asked for name in _REQUESTS if (asked := getattr(actions, name).get(call_id))},
        "artifacts": [saved._asdict() for saved in saves if is_first],
        "called_back": True,  # the event holds the result as the callbacks left it
    }


def _without_place(event: Event) -> Event:
    """What an event says and does. ADK gives it its place again."""
    said = {name: getattr(event, name) for name in event.model_fields_set}
    return Event(**{name: value for name, value in said.items() if name not in ("id", "timestamp", "node_info")})

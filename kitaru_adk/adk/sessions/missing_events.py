"""The events that ADK was about to make of a turn's finished calls, when that turn stopped."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from google.adk.code_executors.code_execution_utils import CodeExecutionResult, CodeExecutionUtils
from google.adk.events.event import Event, NodeInfo
from google.adk.events.event_actions import EventActions
from google.adk.events.request_input import RequestInput
from google.adk.sessions.state import State
from google.genai import types

from kitaru_adk.adk.serialization import json_form, keyed_form
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.adk.sessions.settling import RESCUED_PREFIX
from kitaru_adk.adk.sessions.snapshot import SessionSnapshot
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus

_UNFINISHED: Final = {"error": "This call was interrupted. It may or may not have taken effect."}
_WITHHELD: Final = {"status": "This call has finished. Its result is not available yet."}
_FINISHED: Final = (CheckpointStatus.COMPLETED, CheckpointStatus.UNTRACKED)


@dataclass(frozen=True)
class FinishedCall:
    """A tool call, a node or a code executor's run. Or one that has not finished, and yet may have had an effect.

    Such a call is in doubt, or has finished calls `inside` it.
    """

    record: CheckpointRecord
    result: Any = None
    effects: dict[str, Any] = field(default_factory=dict)
    inside: list[str] = field(default_factory=list)


def finished_calls(
    store: Store, records: Sequence[CheckpointRecord], turn_slot: str, with_events: Collection[str]
) -> list[FinishedCall]:
    """Those of the turn in this slot. The tools in the slots `with_events` are `AgentTool`s, which pass state on."""
    sharing_state: set[str | None] = {turn_slot}
    calls: list[FinishedCall] = []
    unfinished: dict[str | None, FinishedCall] = {}
    """By the slot of each call that has not finished, the turn's own call that it is or lies in."""
    for record in records:
        is_finished = record.status in _FINISHED
        shares_state = record.parent in sharing_state and record.kind == "tool"
        if shares_state and record.slot in with_events:
            sharing_state.add(record.slot)
        if record.parent == turn_slot and record.kind == "tool":
            if is_finished:
                calls.append(FinishedCall(record, store.load(record.result), store.load(record.effects) or {}))
            else:
                unfinished[record.slot] = FinishedCall(record)
        elif (outer := unfinished.get(record.parent)) is not None:
            if not is_finished:
                unfinished[record.slot] = outer
            elif record.kind != "model" and not record.read_only:
                if not outer.inside:
                    calls.append(outer)
                outer.inside.append(record.name)
                if shares_state:
                    written = (store.load(record.effects) or {}).get("state", {})
                    outer.effects.setdefault("state", {}).update(written)
    parents = {record.parent for record in records}
    own = [record for record in records if record.parent == turn_slot and record.kind == "tool"]
    return calls + [FinishedCall(record) for record in own if _is_in_doubt(record) and record.slot not in parents]


def _is_in_doubt(record: CheckpointRecord) -> bool:
    is_open = record.status in (CheckpointStatus.RUNNING, CheckpointStatus.IN_DOUBT)
    return is_open and record.attempts > 0 and not record.read_only


def missing_events(
    start: SessionSnapshot, made: list[Event], calls: list[FinishedCall], held: Mapping[str, Event]
) -> Iterator[Event]:
    """For the calls that none of the events that the turn `made` tells of. `held` are the session's events."""
    calls = [call for call in calls if "requests" not in call.effects]
    yield from _answers(start, made, {call.record.task: call for call in calls}, held)
    for call in calls:
        if call.record.task == call.record.branch and call.record.status in _FINISHED:  # no event asks for it
            is_code = isinstance(call.result, CodeExecutionResult)
            yield from (_code_result if is_code else _node_events)(start, made, call)


def _answers(
    start: SessionSnapshot, made: list[Event], finished: dict[str | None, FinishedCall], held: Mapping[str, Event]
) -> Iterator[Event]:
    answered = {response.id for event in made for response in event.get_function_responses()}
    own = {event.id: event for event in made}
    for asking in {**held, **own}.values():  # a call that a person has approved was asked for in an earlier turn
        calls = asking.get_function_calls()
        done = {call.id: finished.pop(call.id) for call in calls if call.id in finished}
        # Its unfinished siblings need an answer too, or the event that asks for them all would stay held back.
        waiting = [call for call in calls if call.id not in answered and (call.id in done or asking.id in own)]
        if done and waiting:
            responses = [
                types.FunctionResponse(id=call.id, name=call.name, response=_response(start, done.get(call.id)))
                for call in waiting
            ]
            content = types.Content(role="user", parts=[types.Part(function_response=each) for each in responses])
            yield _event_after(asking, content, [done[call.id] for call in waiting if call.id in done])


def _response(start: SessionSnapshot, call: FinishedCall | None) -> dict[str, Any]:
    if call is not None and call.inside:
        return _UNFINISHED | {"finished_calls": call.inside}
    if call is None or call.record.status not in _FINISHED:
        return _UNFINISHED
    if start.edits_results or start.edits_events:  # the record holds the result as it was before a redaction
        return _WITHHELD
    response: dict[str, Any] = json_form(call.result if isinstance(call.result, dict) else {"result": call.result})
    return response


def _code_result(start: SessionSnapshot, made: list[Event], call: FinishedCall) -> Iterator[Event]:
    branch = call.record.branch.partition("|")[0]
    said = [event for event in made if event.content and event.content.parts and (event.branch or "") == branch]
    if not said or said[-1].timestamp > call.record.started_at:
        return
    result = CodeExecutionResult(stdout=_WITHHELD["status"]) if start.edits_events else call.result
    yield _event_after(said[-1], types.ModelContent([CodeExecutionUtils.build_code_execution_result_part(result)]), [])


def _node_events(start: SessionSnapshot, made: list[Event], call: FinishedCall) -> Iterator[Event]:
    """With its output, since a workflow that is resumed runs each node again that has none."""
    record, result, lane = call.record, call.result, Lane(*call.record.branch.split("|", 1))
    own = [event for event in made if Lane.of_event(event) == lane and event.timestamp >= record.started_at]
    names = [step.partition("@")[0] for step in lane.node_path.split("/")]
    place = Event(
        invocation_id=made[-1].invocation_id,
        author=names[-2:][0],  # its workflow
        branch=lane.branch or None,
        node_info=NodeInfo(path=lane.node_path),
    )
    event = _event_after(own[-1] if own else place, None, [call])
    actions = event.actions
    if own:  # of a generator, only what it wrote after its last event can be missing
        written = keyed_form({key: value for each in own for key, value in each.actions.state_delta.items()})
        saved = {name: version for each in own for name, version in each.actions.artifact_delta.items()}
        is_written = all(key in written and written[key] == new for key, new in keyed_form(actions.state_delta).items())
        if not (is_written and actions.artifact_delta.items() <= saved.items()):
            event.node_info = place.node_info
            yield event
        return
    is_function = isinstance(result, list) and all(isinstance(item, Event) for item in result)
    returned = (result[-1] if result else Event()) if is_function else Event(output=result)
    if returned.long_running_tool_ids or (isinstance(result, list) and RequestInput in map(type, result)):
        returned = Event()  # it has only come as far as a question
    set_on_context = call.effects.get("node", {})
    output = set_on_context.get("output") if returned.output is None else returned.output
    actions.route = set_on_context.get("route") if returned.actions.route is None else returned.actions.route
    actions.state_delta = _lasting(returned.actions.state_delta) | actions.state_delta
    is_withheld = start.edits_events or (start.edits_results and not is_function)
    event.content = None if is_withheld else returned.content
    if output is not None:
        event.output, event.node_info.output_for = _WITHHELD if is_withheld else output, [lane.node_path]
    if event.content or output is not None or actions != EventActions():
        yield event


def _event_after(earlier: Event, content: types.Content | None, calls: list[FinishedCall]) -> Event:
    actions = EventActions(
        state_delta=_lasting({key: value for call in calls for key, value in call.effects.get("state", {}).items()}),
        artifact_delta={
            saved["filename"]: saved["version"] for call in calls for saved in call.effects.get("artifacts", ())
        },
    )
    place = {name: getattr(earlier, name) for name in ("invocation_id", "author", "branch", "isolation_scope")}
    event_id = RESCUED_PREFIX + Event.new_id()
    return Event(**place, id=event_id, node_info=earlier.node_info, content=content, actions=actions)


def _lasting(delta: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in delta.items() if not key.startswith(State.TEMP_PREFIX)}

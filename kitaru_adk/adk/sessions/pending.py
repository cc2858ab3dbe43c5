"""Reading from events what the agent has asked of a person."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final, TypeAlias

from google.adk.events.event import Event

from kitaru_adk.adk import internals
from kitaru_adk.adk.results import ADKHandoffRequest
from kitaru_adk.adk.serialization import camel_case

EventDict: TypeAlias = Mapping[str, Any]

MASKED_ARGUMENTS: Final = "kitaru_adk_masked_arguments"
"""In an event's `custom_metadata`: by the id of a request, its call's arguments as a gate has masked them."""


def read(fields: Any, name: str) -> Any:
    """A field of an event's dict, in either letter case."""
    if not isinstance(fields, dict | Mapping):
        return None
    return fields[name] if name in fields else fields.get(camel_case(name))


def parts(event: EventDict, kind: str) -> list[Mapping[str, Any]]:
    """An event's "function_call" or "function_response" parts."""
    return [found for part in read(event.get("content"), "parts") or () if (found := read(part, kind))]


class Pending:
    """The requests that have no answer yet. ADK does not repeat one, so they are carried from turn to turn."""

    def __init__(self) -> None:
        self._by_request_id: dict[str | None, ADKHandoffRequest] = {}

    def is_touched_by(self, events: Iterable[Event]) -> bool:
        """Whether these events may ask or answer anything. Most turns do neither."""
        for event in events:
            if event.actions.requested_tool_confirmations or event.actions.requested_auth_configs:
                return True
            for call in event.get_function_calls():
                if (call.name or "").startswith(internals.REQUEST_PREFIX):
                    return True
        return bool(self._by_request_id)

    def after(self, answered: Iterable[str | None], events: list[EventDict]) -> list[ADKHandoffRequest]:
        """What is pending after a turn whose message answered these requests."""
        for request_id in answered:
            self._by_request_id.pop(request_id, None)
        calls, asked = {}, set()
        for event in events:
            for response in parts(event, "function_response"):
                self._by_request_id.pop(response.get("id"), None)
            for call in parts(event, "function_call"):
                calls[call.get("id")] = call
                if fields := _request(call, calls):
                    asked.add(fields["kind"])
                    self._by_request_id[call.get("id")] = _handoff(event, fields, call.get("id"))
        unaddressed = [
            _handoff(event, fields, None)
            for event in events
            for fields in _requested_in_actions(event, calls)
            if fields["kind"] not in asked
        ]
        return [handoff.model_copy(deep=True) for handoff in self._by_request_id.values()] + unaddressed


def _handoff(event: EventDict, fields: dict[str, Any], request_id: str | None) -> ADKHandoffRequest:
    if masked := read(read(event, "custom_metadata"), MASKED_ARGUMENTS):
        fields["tool_args"] = masked.get(request_id, fields.get("tool_args"))
    return ADKHandoffRequest(
        event_id=event.get("id"),
        invocation_id=read(event, "invocation_id"),
        author=event.get("author"),
        request_function_call_id=request_id,
        **fields,
    )


def _request(call: Mapping[str, Any], calls: dict[Any, Any]) -> dict[str, Any] | None:
    name, args = call.get("name"), call.get("args")
    if name == internals.CONFIRMATION_REQUEST:
        return _confirmation(read(args, "original_function_call"), read(args, "tool_confirmation"))
    if name == internals.CREDENTIAL_REQUEST:
        call_id = read(args, "function_call_id")
        original = calls.get(call_id) if call_id != call.get("id") else None
        return _credential(original or {"id": call_id}, read(args, "auth_config")) | {"message": read(args, "message")}
    if name != internals.INPUT_REQUEST:
        return None
    interrupt_id, payload = read(args, "interrupt_id") or call.get("id"), read(args, "payload")
    if str(interrupt_id).startswith(internals.NODE_CONFIRMATION_PREFIX):
        original = {"id": interrupt_id, "name": read(payload, "tool_name"), "args": read(payload, "args")}
        confirmation = {"hint": read(args, "message"), "payload": read(payload, "confirmation_payload")}
        return _confirmation(original, confirmation)
    return {
        "kind": "human_input",
        "function_call_id": interrupt_id,
        "message": read(args, "message"),
        "payload": payload,
        "response_schema": read(args, "response_schema"),
    }


def _requested_in_actions(event: EventDict, calls: dict[Any, Any]) -> Iterator[dict[str, Any]]:
    actions = event.get("actions")
    for call_id, confirmation in (read(actions, "requested_tool_confirmations") or {}).items():
        yield _confirmation(calls.get(call_id) or {"id": call_id}, confirmation)
    for call_id, config in (read(actions, "requested_auth_configs") or {}).items():
        yield _credential(calls.get(call_id) or {"id": call_id}, config)


def _confirmation(call: Any, confirmation: Any) -> dict[str, Any]:
    asked = {"message": read(confirmation, "hint") or None, "payload": read(confirmation, "payload")}
    return {"kind": "tool_confirmation", **_original(call), **asked}


def _credential(call: Any, config: Any) -> dict[str, Any]:
    return {"kind": "credential_request", **_original(call), "auth_config": config}


def _original(call: Any) -> dict[str, Any]:
    return {"function_call_id": read(call, "id"), "tool_name": read(call, "name"), "tool_args": read(call, "args")}

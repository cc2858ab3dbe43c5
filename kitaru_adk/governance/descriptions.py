"""From ADK's objects to the plain JSON that is judged and recorded."""

import fnmatch
import secrets
import traceback
from typing import Any

from google.adk.events.event import Event
from google.adk.events.request_input import RequestInput
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

from kitaru_adk.adk import internals
from kitaru_adk.adk.gates.arguments import as_received
from kitaru_adk.adk.gates.base import Step, invocation_of
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions.recording_service import RecordingSessionService
from kitaru_adk.governance import provenance
from kitaru_adk.governance.decisions import GatedCall
from kitaru_adk.runtime import current_execution_id


class Run:
    """One governed run, and the runs that `AgentTool` nests in it."""

    def __init__(self) -> None:
        self.run_id = ""
        self._root: Any = None
        self._results: list[tuple[str, Any]] = []
        """Those of this run. A nested run's are in no session that outlasts it."""

    def enter(self, invocation: Any) -> None:
        if self._root is None:
            self._root, self.run_id = invocation, current_execution_id() or invocation.invocation_id

    def call(self, **fields: Any) -> GatedCall:
        session = self._root.session
        place = {"app": session.app_name, "user_id": session.user_id, "session_id": session.id, "run_id": self.run_id}
        return GatedCall(**{"key": secrets.token_hex(16), **place, **fields})

    def call_of(self, response: types.FunctionResponse, invocation_id: str) -> GatedCall:
        return self.call(kind="tool", name=response.name or "", call_id=response.id or "", invocation_id=invocation_id)

    def describe(self, step: Step) -> GatedCall:
        invocation = invocation_of(step) or self._root
        self.enter(invocation)
        fields: dict[str, Any] = {"invocation_id": invocation.invocation_id, "attempt": 1}
        fields["agent"] = getattr(invocation.agent, "name", "") if step.context is not None else ""
        if step.scope is not None and (record := step.scope.record) is not None:
            fields["key"] = step.scope.history.execution.call_key(record.slot)
            fields["attempt"] += record.attempts
        if step.kind == "model":
            fields |= {"prompt": _prompt(step.request), "provider_tools": _provider_tools(step.request)}
        elif confirmation := getattr(step.context, "tool_confirmation", None):
            fields |= {"confirmation": json_form(confirmation.payload), "attempt": fields["attempt"] + 1}
        args, with_defaults = as_received(step.receiver, step.args)
        fields |= {"args": args, "args_with_defaults": None if with_defaults == args else with_defaults}
        return self.call(kind=step.kind, name=step.name, call_id=step.call_id, **fields)

    def changed_arguments(self, step: Step, call: GatedCall) -> dict[str, Any] | None:
        """What the model asked for, if that is not what is about to run."""
        history = invocation_of(step).session.events if step.tool is not None else ()
        calls = (asked for event in reversed(history) for asked in event.get_function_calls())
        asked = next((json_form(asked.args or {}) for asked in calls if asked.id == step.call_id), None)
        return None if asked == call.args else asked

    def note_result(self, tool: str, result: Any) -> None:
        self._results.append((tool, result))

    def untrusted_values(self, args: dict[str, Any], untrusted_tools: list[str]) -> list[str]:
        """From the session, so that it holds after a restart and for results that were reused."""
        events = self._root.session.events
        results = [(part.name or "", part.response) for event in events for part in event.get_function_responses()]
        untrusted = [
            json_form(result)
            for tool, result in results + self._results
            if any(fnmatch.fnmatchcase(tool, pattern) for pattern in untrusted_tools)
        ]
        said = [_text(event.content) for event in events if event.author == "user"]
        return provenance.untrusted_values(args, untrusted, said) if untrusted else []

    async def read_state(self, key: str) -> Any:
        session, service = self._root.session, self._root.session_service
        real = await (service.real if isinstance(service, RecordingSessionService) else service).get_session(
            app_name=session.app_name,
            user_id=session.user_id,
            session_id=session.id,
            config=GetSessionConfig(num_recent_events=0),  # Vertex lists every event for any other number
        )
        # A turn's own changes reach the real session only when it ends.
        own_events = service.transcript.events if isinstance(service, RecordingSessionService) else ()
        is_changed = any(key in stored.event.actions.state_delta for stored in own_events)
        return (session if real is None or is_changed else real).state.get(key)


def agent_and_branch(context: Any) -> tuple[str, str]:
    return context.agent_name, getattr(context, "branch", None) or ""


def as_response(result: Any) -> dict[str, Any]:
    """A tool's result in the dict that ADK gives the model."""
    return result if isinstance(result, dict) else {"result": result}


def error_texts(error: BaseException) -> dict[str, Any]:
    """All that is recorded of an error and its causes, but for the frames."""
    messages = traceback.format_exception(error, limit=0)
    return {"error": "".join(messages), "details": [repr(detail) for detail in (*error.args, *vars(error).values())]}


def is_paused(step: Step, result: Any) -> bool:
    """Whether the tool has only asked for a confirmation, a credential or input, and will be called again."""
    actions = getattr(step.context, "actions", None) if step.tool is not None else None
    asked = (*actions.requested_tool_confirmations, *actions.requested_auth_configs) if actions else ()
    return step.call_id in asked or isinstance(result, RequestInput)


def late_results(content: types.Content | None) -> list[types.FunctionResponse]:
    """The tool results in a message or an event. Answers to ADK's own requests are none."""
    responses = (part.function_response for part in (content and content.parts) or ())
    return [
        response
        for response in responses
        if response and not (response.name or "").startswith(internals.REQUEST_PREFIX)
    ]


def is_model_response(event: Event) -> bool:
    parts = (event.content and event.content.role == "model" and event.content.parts) or ()
    return any(part.text or (part.function_call and not _is_request(part)) for part in parts)


def of_response(content: types.Content | None) -> tuple[dict[str, Any], list[str], str]:
    """What the evidence commits to, the ids of the calls that it asks for, and its text."""
    parts = [part for part in (content and content.parts) or () if not _is_request(part)]
    call_ids = [part.function_call.id or "" for part in parts if part.function_call]
    return {"response": list(map(json_form, parts))}, call_ids, _text(content)


def _is_request(part: types.Part) -> bool:
    return bool(part.function_call and (part.function_call.name or "").startswith(internals.REQUEST_PREFIX))


def _text(content: types.Content | None) -> str:
    return "".join(part.text for part in (content and content.parts) or () if part.text and not part.thought)


def _prompt(request: Any) -> str:
    return next((text for c in reversed(request.contents) if c.role == "user" and (text := _text(c))), "")


def _provider_tools(request: Any) -> list[str]:
    tools = [tool for tool in (request.config and request.config.tools) or () if isinstance(tool, types.Tool)]
    return [name for tool in tools for name, value in vars(tool).items() if value and name != "function_declarations"]

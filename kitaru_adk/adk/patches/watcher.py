"""The plugin that learns which classes a turn calls, in time to patch them."""

from typing import Any

from google.adk.events.event import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.plugins.base_plugin import BasePlugin

from kitaru_adk.adk import internals, usage
from kitaru_adk.adk.calls import after_tool
from kitaru_adk.adk.patches.calls import cover_executor, cover_model, cover_tool
from kitaru_adk.adk.sessions.recording_service import transcript_of
from kitaru_adk.adk.turn_context import ModelSite, enclosing_turn, model_site
from kitaru_adk.runtime import Scope, current_scope


class Watcher(BasePlugin):
    """Goes before the user's plugins. It only looks: a plugin that answers would skip their callbacks."""

    async def on_user_message_callback(self, *, invocation_context: Any, user_message: Any) -> None:
        transcript = transcript_of(invocation_context)
        if transcript is not None and (recorded := transcript.expected.invocation_id):
            taken = {event.invocation_id for event in invocation_context.session.events}
            if taken.isdisjoint((recorded, invocation_context.invocation_id)):
                invocation_context.invocation_id = recorded

    async def on_event_callback(self, *, invocation_context: Any, event: Event) -> None:
        if not event.partial and (transcript := transcript_of(invocation_context)) and transcript.expected.remaining:
            transcript.expected.restore_call_ids(event)

    async def before_model_callback(self, *, callback_context: Any, llm_request: Any) -> None:
        invocation = internals.invocation(callback_context)
        agent = invocation and invocation.agent
        model = getattr(agent, "model", None)
        # The class of a model that is given by name may be imported only now.
        model = getattr(agent, "canonical_model", None) if isinstance(model, str) else model
        if isinstance(model, BaseLlm):
            cover_model(type(model))
        if executor := getattr(agent, "code_executor", None):
            cover_executor(type(executor))
        model_site.set(ModelSite(llm_request, callback_context))

    async def after_model_callback(self, *, callback_context: Any, llm_response: Any) -> None:
        site = model_site.get()
        if site is None or site.is_recorded or not (count := usage.of_responses([llm_response], site.request.model)):
            return
        if site.usage is None and (turn := enclosing_turn()):
            turn.unrecorded_sites.append(site)
        site.usage = count

    async def before_tool_callback(self, *, tool: Any, tool_args: Any, tool_context: Any) -> None:
        if not internals.is_missing_tool(tool):
            cover_tool(type(tool))
            after_tool.expect(tool, tool_args, tool_context)
        elif scope := current_scope():
            _refuse_if_recorded(scope, tool.name, tool_context.function_call_id)


def _refuse_if_recorded(scope: Scope, name: str, call_id: str) -> None:
    """Told that the tool does not exist, the model would do the same again under its new name."""
    records = scope.history.children.get(scope.slot, ())
    if any(record.name == name and record.task == call_id for record in records):
        what = f"the unfinished turn called tool {name!r}, which its agent no longer has"
        raise scope.diverge(what, "Give the tool its name back and retry")

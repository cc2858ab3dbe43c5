"""Letting ADK itself judge an unusual request, such as one with no message, before an execution is started for it."""

import contextlib
import copy
from typing import Any

from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.runners import Runner
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session

from kitaru_adk.adk.results import ADKRunRequest
from kitaru_adk.adk.serialization import answered_ids
from kitaru_adk.adk.sessions.window import reaching_back


class _Accepted(BaseException):
    """ADK has found nothing wrong, and was about to run the agent."""


class _Stopper(BasePlugin):
    async def before_run_callback(self, *, invocation_context: Any) -> None:
        raise _Accepted


async def check_with_adk(runner: Runner, session: Session | None, request: ADKRunRequest) -> None:
    """Raise what ADK raises for this request before its agent runs. No plugin, agent or real service is reached."""
    trial, sessions = copy.copy(runner), InMemorySessionService()
    if session is not None:
        sessions.sessions = {runner.app_name: {request.user_id: {request.session_id: session.model_copy(deep=True)}}}
    trial.session_service = sessions
    trial.artifact_service = None
    trial.plugin_manager = PluginManager(plugins=[_Stopper(name="kitaru_adk")])
    run_kwargs = reaching_back(request.run_kwargs, session.events if session else [], answered_ids(request.message))
    run_kwargs = {**run_kwargs, "yield_user_message": False}
    events = trial.run_async(
        user_id=request.user_id,
        session_id=request.session_id,
        new_message=copy.deepcopy(request.message),
        **run_kwargs,
    )
    with contextlib.suppress(_Accepted):
        async with contextlib.aclosing(events):
            await anext(events, None)

"""The pass-throughs on services and remote agents, which only a backtest needs."""

import functools
from collections.abc import Callable
from typing import Any

from google.adk.agents.base_agent import BaseAgent

from kitaru_adk.adk import internals
from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.calls import remote
from kitaru_adk.adk.patches.methods import cover_subclasses, patch
from kitaru_adk.adk.sessions import redirection
from kitaru_adk.runtime import current_scope


def _around_service(kind: type, name: str) -> Callable[[Any], Any]:
    def around(original: Any) -> Any:
        async def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (scope := current_scope()) is None or not redirection.applies(self):
                return await original(self, *args, **kwargs)
            return await adk_state(scope).sessions.redirect(self, kind, name, args, kwargs)

        return method

    return around


def _around_remote_agent(original: Any) -> Any:
    def body(self: Any, ctx: Any) -> Any:
        return remote.run_remote_agent(self, ctx, lambda: original(self, ctx))

    return body


def _cover_service(kind: type, cls: type) -> None:
    for name in redirection.METHODS[kind]:
        if hasattr(cls, name) and not cls.__module__.startswith("kitaru_adk."):
            patch(cls, name, _around_service(kind, name))


def _cover_agent(cls: type) -> None:
    if remote.is_remote(cls):
        patch(cls, internals.AGENT_BODY, _around_remote_agent)


def cover_services_and_agents() -> None:
    cover_subclasses(BaseAgent, "__pydantic_init_subclass__", _cover_agent)
    for kind in redirection.METHODS:
        cover_subclasses(kind, "__init_subclass__", functools.partial(_cover_service, kind))

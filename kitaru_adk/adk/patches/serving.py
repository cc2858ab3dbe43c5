"""The pass-throughs by which a runner with the `Durable` plugin is served, also through A2A."""

import abc
import contextlib
import sys
import weakref
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from google.adk.events.event import Event
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.runners import Runner

from kitaru_adk.adk import internals
from kitaru_adk.adk.exchange import Exchange, current_exchange
from kitaru_adk.adk.patches.methods import patch
from kitaru_adk.adk.turn_context import enclosing_turn


class Served(abc.ABC):
    """What takes the place of a runner's own methods, if it has a `ServingPlugin`."""

    @abc.abstractmethod
    def run(self, *, user_id: str, session_id: str, **others: Any) -> AsyncGenerator[Event]:
        """Called instead of `run_async`, with its arguments."""

    @abc.abstractmethod
    async def before_rewind(self, user_id: str, session_id: str, invocation_id: str) -> None:
        """Called before `rewind_async`."""


class ServingPlugin(BasePlugin, abc.ABC):
    """The base of `Durable`, which has no callbacks: it marks its runner."""

    @abc.abstractmethod
    def _served(self, runner: Runner) -> Served: ...


def serving_plugin(runner: Runner) -> ServingPlugin | None:
    """The first counts: an app's own goes before that of `--extra_plugins`."""
    return next((plugin for plugin in runner.plugin_manager.plugins if isinstance(plugin, ServingPlugin)), None)


def served_by(runner: Runner) -> Served | None:
    """None inside a turn too, where a runner is the turn's own copy or that of an `AgentTool`."""
    if (plugin := serving_plugin(runner)) is None or enclosing_turn() is not None:
        return None
    _patch_a2a()
    return plugin._served(runner)


def _around_runner_init(original: Any) -> Any:
    def __init__(self: Runner, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        served_by(self)

    return __init__


def _around_rewind(original: Any) -> Any:
    async def rewind_async(self: Runner, **arguments: Any) -> None:
        if served := served_by(self):
            await served.before_rewind(
                *(arguments[name] for name in ("user_id", "session_id", "rewind_before_invocation_id"))
            )
        await original(self, **arguments)

    return rewind_async


_a2a_exchanges: weakref.WeakValueDictionary[str, Exchange] = weakref.WeakValueDictionary()


def _around_a2a_request(original: Any) -> Any:
    async def handle(self: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        if context.message is not None:  # not reset: the executor runs the turn after it has prepared the session
            exchange = _a2a_exchanges[context.task_id] = Exchange(context.message.message_id or None)
            current_exchange.set(exchange)
        return await original(self, context, *args, **kwargs)

    return handle


def _around_a2a_cancel(original: Any) -> Any:
    async def cancel(self: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        if exchange := _a2a_exchanges.get(context.task_id):
            exchange.is_cancelled = True
        return await original(self, context, *args, **kwargs)

    return cancel


def _patch_a2a() -> None:
    """Only in a program that uses A2A. Under `adk api_server`, the first request is by now inside `execute`."""
    if executor := getattr(sys.modules.get("google.adk.a2a.executor.a2a_agent_executor"), "A2aAgentExecutor", None):
        patch(executor, "execute", _around_a2a_request)
        patch(executor, internals.A2A_SESSION_STEP, _around_a2a_request)
        patch(executor, "cancel", _around_a2a_cancel)


def cover_serving() -> None:
    patch(Runner, "__init__", _around_runner_init)
    patch(Runner, "rewind_async", _around_rewind)
    _patch_a2a()


@contextlib.contextmanager
def adks_command_serving(make_app: Any) -> Iterator[None]:
    """In here, `adk api_server` makes its app with this function. All else that its options mean stays ADK's."""
    from google.adk.cli import fast_api

    original, fast_api.get_fast_api_app = fast_api.get_fast_api_app, make_app
    try:
        yield
    finally:
        fast_api.get_fast_api_app = original

"""The pass-through on `Runner.run_async`, and installing all the others."""

import contextlib
import copy
import functools
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.events.event import Event
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.runners import Runner
from google.adk.tools.agent_tool import AgentTool

from kitaru_adk.adk.calls import unrecorded
from kitaru_adk.adk.calls.tool import ToolCall
from kitaru_adk.adk.gates import tracekit
from kitaru_adk.adk.gates.base import GateNotifier, gated_run, is_governed, new_gates
from kitaru_adk.adk.patches.backtests import cover_services_and_agents
from kitaru_adk.adk.patches.calls import cover_calls, cover_models
from kitaru_adk.adk.patches.methods import patch
from kitaru_adk.adk.patches.serving import cover_serving, served_by
from kitaru_adk.adk.patches.watcher import Watcher
from kitaru_adk.adk.sessions.recording_service import RecordingSessionService
from kitaru_adk.adk.sessions.transcript import Transcript
from kitaru_adk.adk.turn_context import enclosing_turn
from kitaru_adk.runtime import Mode, Scope, current_scope

_WATCHER, _GATE_NOTIFIER = Watcher(name="kitaru_adk"), GateNotifier(name="kitaru_adk_gate_notifier")


def _around_runner(original: Any) -> Any:
    async def nested(runner: Any, scope: Scope, arguments: dict[str, Any]) -> AsyncGenerator[Event]:
        runner, call = watched(runner), scope.call
        transcript = None
        if isinstance(call, ToolCall) and isinstance(call.tool, AgentTool):
            place = {name: arguments[name] for name in ("user_id", "session_id")}
            session = await runner.session_service.get_session(app_name=runner.app_name, **place)
            transcript = await Transcript.begin(
                scope, call.batch.state, history_rules=True, ignored_keys=call.ignored_keys, warn=call.turn_context.warn
            )
            runner.session_service = RecordingSessionService(runner.session_service, session, transcript)
        try:
            async with contextlib.aclosing(original(runner, **arguments)) as events:
                async for event in events:
                    yield event
        except Exception:
            if transcript is not None:
                transcript.fail()
            raise

    def run(runner: Any, arguments: dict[str, Any]) -> Any:
        scope = current_scope()
        if scope is None or isinstance(runner.session_service, RecordingSessionService):
            return original(runner, **arguments)
        if enclosing_turn(scope) is None:
            if not scope.records_everything:
                unrecorded.warn_of_plain_runner(runner, scope)
            return original(runner, **arguments)
        return nested(runner, scope, arguments)

    async def governed(runner: Any, arguments: dict[str, Any]) -> AsyncGenerator[Event]:
        arguments["new_message"] = copy.deepcopy(arguments.get("new_message"))  # a gate may mask a result in it
        runner = tracekit.adapted(watched(runner, _GATE_NOTIFIER))
        gated = gated_run(run(runner, arguments), new_gates(runner))
        async with contextlib.aclosing(gated) as events:
            async for event in events:
                yield event

    def run_async(self: Any, **arguments: Any) -> Any:
        if served := served_by(self):
            return served.run(**arguments)
        if (scope := current_scope()) is not None and scope.mode is Mode.BACKTEST and enclosing_turn(scope) is None:
            self = tracekit.adapted(watched(self))
        return (governed if is_governed(self) else run)(self, arguments)

    return run_async


def watched(runner: Any, *plugins: BasePlugin) -> Any:
    """A shallow copy of a runner, whose calls reach the recording functions. These plugins go before its own."""
    install()
    cover_models()
    if (scope := current_scope()) is not None and scope.mode is Mode.BACKTEST:
        install_backtests()  # the flow may have imported ADK only now
    runner = copy.copy(runner)
    runner.plugin_manager = manager = copy.copy(runner.plugin_manager)
    first = [_WATCHER, *plugins]
    manager.plugins = first + [plugin for plugin in manager.plugins if plugin not in first]
    return runner


def install() -> None:
    cover_calls()
    patch(Runner, "run_async", _around_runner)


def install_serving() -> None:
    """From now on, a runner with a `ServingPlugin` is served."""
    install()
    cover_serving()


@functools.cache
def install_backtests() -> None:
    """From now on, a backtest also intercepts what is called outside a turn, and remote agents."""
    install()
    cover_models()
    cover_services_and_agents()

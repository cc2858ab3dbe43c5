"""Tracekit's own plugin in a durable turn.

ADK calls a plugin before it is known whether a call is reused, so Tracekit would sign calls that never ran and ask
again for approvals that are spent. In a turn's copy of the runner, a gate takes its place and calls its callbacks.
"""

import weakref
from types import SimpleNamespace
from typing import Any, Final

from google.adk.events.event import Event
from google.adk.plugins.base_plugin import BasePlugin
from google.genai import types

from kitaru_adk.adk import internals
from kitaru_adk.adk.gates.absent import AbsentGate
from kitaru_adk.adk.gates.base import Gate, GatePlugin, Refusal, Step, active_gates, invocation_of
from kitaru_adk.runtime import Mode, current_scope

_MODULE: Final = "tracekit.integrations.google_adk"
_REPLACED: Final = {
    "before_run_callback",  # it warns unless the plugin is first, which its gate always is
    "on_event_callback",
    "before_tool_callback",
    "after_tool_callback",
    "on_tool_error_callback",
}

_announced: weakref.WeakKeyDictionary[BasePlugin, set[str]] = weakref.WeakKeyDictionary()
"""By plugin, the ids of the calls that it has heard a model ask for. It may outlive a turn, and an attempt."""


def adapted(runner: Any) -> Any:
    """A runner's copy, changed in place. Tracekit goes before the other gates, so it records their denials."""
    manager = runner.plugin_manager
    found = [plugin for plugin in manager.plugins if any(cls.__module__ == _MODULE for cls in type(plugin).__mro__)]
    inherited = [gate.plugin for gate in active_gates() if isinstance(gate, _TracekitGate)]
    stand_ins = [_StandIn(plugin) for plugin in found if plugin not in inherited]
    others = [plugin for plugin in manager.plugins if plugin not in found]
    first_gate = next((n for n, plugin in enumerate(others) if isinstance(plugin, GatePlugin)), len(others))
    manager.plugins = others[:first_gate] + stand_ins + others[first_gate:]
    return runner


class _StandIn(GatePlugin):
    def __init__(self, plugin: BasePlugin) -> None:
        super().__init__(name=plugin.name)
        self._plugin = plugin
        for name in vars(BasePlugin).keys() - _REPLACED:
            if name.endswith("_callback"):  # a subclass may have its own
                setattr(self, name, getattr(plugin, name))

    def gate(self) -> Gate:
        if (scope := current_scope()) is not None and scope.mode is Mode.BACKTEST:
            return AbsentGate(self, "Tracekit")
        return _TracekitGate(self, self._plugin)


class _TracekitGate(Gate):
    """Tracekit's signer pairs each call that a model asked for with a decision, and reports either one alone.

    A new response may ask for a call that is reused, and a reused response for one that runs. So a call is announced
    only as it is about to be decided, and a new response's words wait to go with the first of its calls.
    """

    def __init__(self, source: object, plugin: BasePlugin) -> None:
        self.source, self.plugin = source, plugin
        self._announced = _announced.setdefault(plugin, set())
        self._invocation: Any = None
        self._live: set[tuple[str, str]] = set()
        """The agents, with their branches, whose latest model call really ran."""
        self._seen: set[str] = set()
        self._held: dict[str, Event] = {}
        """By id, the new responses whose words are waiting."""

    async def begin(self, invocation: Any, message: types.Content | None) -> None:
        self._invocation = self._invocation or invocation

    def expect_model(self, context: Any) -> None:
        self._live.discard(_speaker(context))

    async def admit(self, step: Step) -> None:
        if not step.call_id:  # a model call or an executor's code, which Tracekit does not decide
            return
        if step.call_id not in self._announced:
            await self._announce(step)
        if (answer := await self.plugin.before_tool_callback(**_as_adk_passes(step))) is not None:
            raise Refusal(answer["error"])

    async def finish(self, step: Step, result: Any) -> Any:
        if step.call_id:
            await self.plugin.after_tool_callback(**_as_adk_passes(step), result=result)
        elif step.kind == "model" and step.context is not None:
            self._live.add(_speaker(step.context))
        return result

    async def fail(self, step: Step, error: Exception) -> None:
        if step.call_id:
            await self.plugin.on_tool_error_callback(**_as_adk_passes(step), error=error)

    async def observe(self, event: Event) -> None:
        answered = {response.id for response in event.get_function_responses()}
        for held in [held for held in self._held.values() if answered & _call_ids(held)]:
            await self._tell(held)
        if self._hold(event) and not event.get_function_calls():
            await self._tell(event)

    async def close(self) -> None:
        for held in list(self._held.values()):
            await self._tell(held)

    def _hold(self, event: Event) -> bool:
        """Keep a response that is new. A call may come to the gate before the runner has yielded its event."""
        is_live = (event.author, event.branch or "") in self._live
        if not (is_live and event.content and event.content.role == "model") or event.id in self._seen:
            return False
        self._seen.add(event.id)
        self._held[event.id] = event
        return True

    async def _announce(self, step: Step) -> None:
        events = reversed(invocation_of(step).session.events)
        if event := next((event for event in events if step.call_id in _call_ids(event)), None):
            self._announced.add(step.call_id)
            self._hold(event)
            await self._tell(event, step.call_id)

    async def _tell(self, event: Event, call_id: str | None = None) -> None:
        """Of a response, its words if they are waiting, and this one of its calls."""
        has_words = self._held.pop(event.id, None) is not None
        parts = [
            part
            for part in (event.content and event.content.parts) or ()
            if (part.function_call.id == call_id if part.function_call else has_words)
        ]
        told = event.model_copy(update={"content": types.Content(role="model", parts=parts)})
        await self.plugin.on_event_callback(invocation_context=self._invocation, event=told)


def _speaker(context: Any) -> tuple[str, str]:
    invocation = internals.invocation(context)
    return context.agent_name, (invocation and invocation.branch) or ""


def _call_ids(event: Event) -> set[str | None]:
    return {call.id for call in event.get_function_calls()}


def _as_adk_passes(step: Step) -> dict[str, Any]:
    tool, context = step.tool, step.context
    if tool is None:  # a task's hand-off, which ADK makes without a tool
        tool = SimpleNamespace(name=step.name)
        context = SimpleNamespace(function_call_id=step.call_id, actions=context.actions, tool_confirmation=None)
    return {"tool": tool, "tool_args": step.args, "tool_context": context}

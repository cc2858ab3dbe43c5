"""The place of a gate in a model call or a tool call. What a gate decides is up to `kitaru_adk.governance`."""

import abc
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from google.adk.events.event import Event
from google.adk.plugins.base_plugin import BasePlugin
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.adk.results import ADKCallRecord
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions.pending import MASKED_ARGUMENTS, Pending
from kitaru_adk.adk.turn_context import enclosing_turn
from kitaru_adk.runtime import ASYNC, Call, Cancelled, Interruption, IOMode, Scope, on_new_loop


@dataclass(eq=False)
class Refusal(Exception):
    """Why a call does not run, in the words that the model reads."""

    reason: str
    is_personal: bool = False
    """A person said no. That answer carries over to a replay, where any other refusal is judged afresh."""


@dataclass(kw_only=True, eq=False)
class Step:
    """A call on its way through the gates."""

    kind: Literal["model", "tool"]
    name: str
    context: Any
    """A tool's, a callback's or an invocation's. A summariser's model call has none."""
    args: dict[str, Any] = field(default_factory=dict)
    """A gate may replace them."""
    tool: Any = None
    receiver: object = None
    """Whose schema converts the arguments: the tool, or a task's agent."""
    request: Any = None
    call_id: str = ""
    gates: tuple["Gate", ...] = field(default_factory=lambda: _gates.get())
    scope: Scope | None = None
    """The call's own, if it is recorded."""
    io: IOMode = ASYNC
    is_approved: bool = False
    refusal: Refusal | None = None
    notes: dict["Gate", Any] = field(default_factory=dict)
    """By each gate that has let this try through, what it keeps for the end of the call."""

    def __post_init__(self) -> None:
        self._given_args = self.args
        for gate in self.gates:
            gate.notice(self)

    async def admit(self, scope: Scope | None = None, io: IOMode = ASYNC) -> None:
        """Before each try. In a scope it may park the execution."""
        self.scope, self.io, self.args = scope, io, self._given_args
        self.refusal, self.is_approved, self.notes = None, False, {}
        await self._in_io_mode(self._admit())

    async def _admit(self) -> None:
        try:
            for gate in self.gates:
                self.notes[gate] = await gate.admit(self)
        except Refusal as refusal:
            self.refusal = refusal
            self._report_denial(refusal.reason)
            await self._fail(refusal)

    def _report_denial(self, reason: str) -> None:
        """Put the denial where the turn's result finds it: in the call's record or, without one, in a list."""
        denied = ADKCallRecord(kind=self.kind, name=self.name, status="denied", reason=reason)
        if self.scope is not None and self.scope.record is not None:
            self.scope.record.reason = reason
        elif turn := enclosing_turn():
            expected = {"kind": self.kind, "name": self.name, "status": "untracked"}
            if noted := [call for call in turn.untracked if expected.items() <= call.items()]:
                noted[-1].update(denied.model_dump())
            else:
                turn.untracked.append(denied.model_dump())
        elif (denials := _denials.get()) is not None:
            denials.append(denied)

    async def finish(self, result: Any) -> Any:
        """The result, or one response of a model, as the gates let it out."""
        for gate in reversed(self.notes):
            result = await self._in_io_mode(gate.finish(self, result))
        return result

    async def fail(self, error: Exception) -> None:
        await self._in_io_mode(self._fail(error))

    async def _fail(self, error: Exception) -> None:
        for gate in reversed(self.notes):
            await gate.fail(self, error)

    async def _in_io_mode(self, work: Any) -> Any:
        return on_new_loop(work) if self.io.blocking else await work

    async def through(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do the work of a tool call that has been admitted, or else say why it was not."""
        if self.refusal is not None:
            return {"error": self.refusal.reason}
        token = running_tool.set(self)
        try:
            result = await work()
        except Exception as error:
            await self.fail(error)
            raise
        finally:
            running_tool.reset(token)
        return await self.finish(result)


@dataclass(kw_only=True, eq=False)
class GatedCheckpoint(Call):
    """A recorded call that goes through the gates when it really runs, and not when it is reused."""

    step: Step | None = None

    async def admit(self, scope: Scope, io: IOMode) -> None:
        if self.step is not None:
            await self.step.admit(scope, io)

    @property
    def is_refused(self) -> bool:
        return self.step is not None and self.step.refusal is not None

    async def substitute(self, value: Any) -> Any:
        step = self.step
        return value if step is None or step.tool is None else await screened(step.name, step.call_id, value)

    async def shown_arguments(self, arguments: dict[str, Any], io: IOMode) -> dict[str, Any]:
        if self.step is None or self.step.kind != "tool":
            return arguments
        masking = masked_arguments(self.step.name, "", arguments)
        return on_new_loop(masking) if io.blocking else await masking

    def effects(self) -> Any:
        if self.step is None or self.step.refusal is None:
            return None
        return {"rejected" if self.step.refusal.is_personal else "refused": True}

    def reuse_blocker(self, effects: Any) -> str | None:
        return "it was denied, and is judged again" if effects and effects.get("refused") else None


class Gate(abc.ABC):
    """Governs one run of one runner, and the runners nested in it."""

    source: object
    """What it was made for. A nested runner that has the same plugin gets no second gate."""

    @abc.abstractmethod
    async def admit(self, step: Step) -> Any:
        """Raise `Refusal`, or return what to keep in `step.notes`."""

    @abc.abstractmethod
    async def finish(self, step: Step, result: Any) -> Any: ...

    @abc.abstractmethod
    async def fail(self, step: Step, error: Exception) -> None: ...

    @abc.abstractmethod
    async def observe(self, event: Event) -> None:
        """A runner has yielded a whole event."""

    @abc.abstractmethod
    async def close(self) -> None:
        """The run has ended, other than by parking."""

    async def begin(self, invocation: Any, message: types.Content | None) -> None:  # noqa: B027
        """A runner is about to append this message, which the gate may edit, or to run without one."""

    def expect_model(self, context: Any) -> None:  # noqa: B027
        """An agent is about to call its model, unless a callback answers for it."""

    def notice(self, step: Step) -> None:  # noqa: B027
        """A call has got past the callbacks. If it is reused, the gate hears no more of it."""

    async def screen(self, name: str, call_id: str, result: Any) -> Any:
        """A tool's result as it may be stored and read, where it comes from a node, a callback or a person."""
        return result

    async def screen_error(self, name: str, error: Exception) -> bool:
        """Before the error of a node or a run is recorded. True if it holds what `values.hide_secrets` now hides."""
        return False

    def note_returned(self, call_id: str, result: Any) -> None:  # noqa: B027
        """A tool call has this result, fresh or reused, before the callbacks that follow it."""

    def note_raised(self, call_id: str) -> None:  # noqa: B027
        """A tool call has failed, so any result that follows is a callback's."""

    async def masked_arguments(self, name: str, call_id: str, args: dict[str, Any]) -> dict[str, Any]:
        """A tool call's arguments, given as JSON, as a question may show them."""
        return args


class GatePlugin(BasePlugin, abc.ABC):
    @abc.abstractmethod
    def gate(self) -> Gate: ...


_gates: contextvars.ContextVar[tuple[Gate, ...]] = contextvars.ContextVar("kitaru_adk.gates", default=())
active_gates = _gates.get
_denials: contextvars.ContextVar[list[ADKCallRecord] | None] = contextvars.ContextVar(
    "kitaru_adk.denials", default=None
)
running_tool: contextvars.ContextVar[Step | None] = contextvars.ContextVar("kitaru_adk.running_tool", default=None)
"""The innermost tool call that the gates have let through, and that has not yet returned."""

Events: TypeAlias = AsyncGenerator[Event]


async def screened(name: str, call_id: str, result: Any) -> Any:
    """`Gate.screen`, by each gate of the run."""
    for gate in reversed(_gates.get()):
        result = await gate.screen(name, call_id, result)
    return result


async def masked_arguments(name: str, call_id: str, args: dict[str, Any]) -> dict[str, Any]:
    """`Gate.masked_arguments`, by each gate of the run."""
    for gate in _gates.get():
        args = await gate.masked_arguments(name, call_id, args)
    return args


def is_governed(runner: Any) -> bool:
    return bool(_gates.get()) or any(isinstance(plugin, GatePlugin) for plugin in runner.plugin_manager.plugins)


def without_results(message: types.Content) -> types.Content | None:
    """A message with a note in place of each tool result, which the gates have yet to check. None if it has none."""
    message = message.model_copy(deep=True)
    responses = [part.function_response for part in message.parts or () if part.function_response]
    results = [response for response in responses if not (response.name or "").startswith(internals.REQUEST_PREFIX)]
    for result in results:
        result.response = {"note": "The turn's first event holds this result, as the gate let it through."}
    return message if results else None


def new_gates(runner: Any) -> tuple[Gate, ...]:
    """The gates that a runner's plugins add to those of the run around it."""
    known = [gate.source for gate in _gates.get()]
    plugins = runner.plugin_manager.plugins
    return tuple(plugin.gate() for plugin in plugins if isinstance(plugin, GatePlugin) and plugin not in known)


def activate_gate(gate: Gate) -> None:
    """For the rest of this task."""
    _gates.set((*_gates.get(), gate))


async def _with_value(events: Events, variable: contextvars.ContextVar[Any], value: Any) -> Events:
    """The same events, made while a variable has this value. The reader between two of them does not inherit it."""
    async with contextlib.aclosing(events):
        while True:
            token = variable.set(value)
            try:
                event = await anext(events, None)
            finally:
                variable.reset(token)
            if event is None:
                return
            yield event


def noting_denials(events: Events, denials: list[ADKCallRecord]) -> Events:
    """The events of a run outside a flow. Each call that a gate denies is appended to `denials`."""
    return _with_value(events, _denials, denials)


async def gated_run(events: Events, own: tuple[Gate, ...]) -> Events:
    """The events of a run whose calls go through these gates, and through those of the run around it."""
    gates = (*_gates.get(), *own)
    is_parked = False
    try:
        async with contextlib.aclosing(_with_value(events, _gates, gates)) as gated:
            async for event in gated:
                for gate in () if event.partial else gates:
                    await gate.observe(event)
                yield event
    except BaseException as error:
        is_parked = isinstance(error, Interruption) and not isinstance(error, Cancelled)
        if isinstance(error, Exception):
            for gate in own:
                await gate.screen_error("", error)
        raise
    finally:
        for gate in () if is_parked else own:
            await gate.close()


class GateNotifier(BasePlugin):
    """Tells the gates how far a run has come. It goes before the user's plugins, and only edits in place."""

    async def on_user_message_callback(self, *, invocation_context: Any, user_message: Any) -> None:
        for gate in _gates.get():
            await gate.begin(invocation_context, user_message)

    async def before_run_callback(self, *, invocation_context: Any) -> None:
        for gate in _gates.get():
            await gate.begin(invocation_context, None)

    async def before_model_callback(self, *, callback_context: Any, llm_request: Any) -> None:
        for gate in _gates.get():
            gate.expect_model(callback_context)

    async def before_tool_callback(self, *, tool: Any, tool_args: Any, tool_context: Any) -> None:
        approaching.set(tool_context)

    async def on_tool_error_callback(self, *, tool: Any, tool_args: Any, tool_context: Any, error: Exception) -> None:
        for gate in _gates.get():
            gate.note_raised(tool_context.function_call_id)

    async def after_tool_callback(self, *, tool: Any, tool_args: Any, tool_context: Any, result: Any) -> None:
        for gate in _gates.get():
            gate.note_returned(tool_context.function_call_id, result)

    async def on_event_callback(self, *, invocation_context: Any, event: Event) -> None:
        """The last stop before the session, and the first after every callback that may answer for a tool."""
        for gate in _gates.get() if event.error_message else ():
            if await gate.screen_error(event.author, Exception(event.error_message)):
                event.error_message = values.hide_secrets(event.error_message or "")
        for response in event.get_function_responses():
            if response.response and not (response.name or "").startswith(internals.REQUEST_PREFIX):
                response.response = await screened(response.name or "", response.id or "", response.response)
        for handoff in Pending().after((), [json_form(event)]) if event.long_running_tool_ids else ():
            if handoff.tool_args and handoff.request_function_call_id:
                shown = await masked_arguments(
                    handoff.tool_name or "", handoff.function_call_id or "", handoff.tool_args
                )
                if shown != handoff.tool_args:  # ADK needs the request itself as it is
                    event.custom_metadata = metadata = dict(event.custom_metadata or {})
                    metadata[MASKED_ARGUMENTS] = metadata.get(MASKED_ARGUMENTS, {}) | {
                        handoff.request_function_call_id: shown
                    }


approaching: contextvars.ContextVar[Any] = contextvars.ContextVar("kitaru_adk.approaching", default=None)
"""The context of a tool call that has not yet come to the gates."""


def invocation_of(step: Step) -> Any:
    return internals.invocation(step.context) or step.context

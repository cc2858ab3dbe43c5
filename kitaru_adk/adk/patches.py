"""All of this library's patching of ADK.

Each patch is a pass-through on a class. It is put there when a turn first needs it, and does nothing outside a flow
or a governed run.

| Method | Why |
|---|---|
| a model's `generate_content_async`, a tool's `run_async`, an executor's `execute_code` | to gate and record the call |
| a tool's `check_require_confirmation` | the gate must come before ADK's confirmation |
| `FunctionNode`'s body | to record it |
| `BaseNode.run` | a node's output may be a tool's result, which the gates must see before it is stored |
| `Context.run_node` | a call that runs nodes cannot be answered whole; a task is handed over here |
| `PluginManager.run_after_tool_callback` | to skip the callbacks that have run inside the tool's call |
| `State`'s `__getitem__`, `__setitem__` and `to_dict` | to tell which call read what, and to learn of secrets |
| `Runner.run_async` | `AgentTool` makes a runner of its own, perhaps with no plugins; a governed run begins here |
| | and a plain runner in a flow is warned of |
| | and a runner with the `Durable` plugin is served |
| `Runner`'s `__init__` and `rewind_async` | such a runner's flow is made, and its turns are cancelled |
| `A2aAgentExecutor`'s `execute`, `_prepare_session` and `cancel` | to learn a message's id, and why a run is stopped |
| a remote agent's body; the methods of a session, artifact, memory or credential service | a backtest intercepts them |
"""

import abc
import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, TypeVar

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.context import Context
from google.adk.events.event import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.runners import Runner
from google.adk.sessions.state import State
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import BaseNode, FunctionNode

from kitaru_adk.adk import internals, usage
from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.calls import after_tool, live_state, remote, unrecorded
from kitaru_adk.adk.calls.code import run_code
from kitaru_adk.adk.calls.model import generate_responses
from kitaru_adk.adk.calls.node import run_function_node
from kitaru_adk.adk.calls.tool import RUNS_OTHER_NODES, ToolCall, run_tool
from kitaru_adk.adk.exchange import Exchange, current_exchange
from kitaru_adk.adk.gates import gated_calls, nodes, tracekit
from kitaru_adk.adk.gates.base import GateNotifier, active_gates, approaching, gated_run, is_governed, new_gates
from kitaru_adk.adk.sessions import redirection
from kitaru_adk.adk.sessions.recording_service import RecordingSessionService, transcript_of
from kitaru_adk.adk.sessions.transcript import Transcript
from kitaru_adk.adk.turn_context import ModelSite, enclosing_turn, model_site, recording_place
from kitaru_adk.runtime import Mode, Scope, current_scope

F = TypeVar("F", bound=Callable[..., Any])

_covering: set[Any] = set()


def covers(method: F) -> F:
    """Mark a method as one that already leads to the recording functions."""
    _covering.add(method)
    return method


def _patch(cls: type, name: str, around: Callable[[Any], Any]) -> None:
    if getattr(cls, name) not in _covering:
        owner = next(base for base in cls.__mro__ if name in vars(base))
        original = vars(owner)[name]
        setattr(owner, name, covers(functools.wraps(original)(around(original))))


def _around_model(original: Any) -> Any:
    def generate_content_async(self: Any, llm_request: Any, *args: Any, **kwargs: Any) -> Any:
        stream = bool(args[0] if args else kwargs.get("stream"))
        return generate_responses(self, llm_request, stream, lambda: original(self, llm_request, *args, **kwargs))

    return generate_content_async


def _around_tool(original: Any) -> Any:
    async def run_async(self: Any, *positional: Any, **named: Any) -> Any:
        def invoke(args: dict[str, Any]) -> Any:
            return original(self, *positional, **named | ({"args": args} if "args" in named else {}))

        return await run_tool(self, named.get("args", {}), named.get("tool_context"), invoke)

    return run_async


def _around_confirmation(original: Any) -> Any:
    async def check_require_confirmation(self: Any, args: Any, tool_context: Any) -> Any:
        if approaching.get() is tool_context and tool_context.tool_confirmation is None:
            return False  # it is asked again behind the gate
        return await original(self, args, tool_context)

    return check_require_confirmation


def cover_tool(cls: type) -> None:
    _patch(cls, "run_async", _around_tool)
    if active_gates() and hasattr(cls, "check_require_confirmation"):
        _patch(cls, "check_require_confirmation", _around_confirmation)


def _around_after_tool(original: Any) -> Any:
    async def run_after_tool_callback(self: Any, **arguments: Any) -> Any:
        # With an answer from here, ADK calls none of the agent's callbacks either.
        is_done = after_tool.are_done(arguments.get("tool_context"))
        return arguments["result"] if is_done else await original(self, **arguments)

    return run_after_tool_callback


def _around_state_read(original: Any) -> Any:
    def read(self: State, key: str) -> Any:
        value = original(self, key)
        live_state.on_access(self, key, value, is_read=True)
        return value

    return read


def _around_state_write(original: Any) -> Any:
    def write(self: State, key: str, value: Any) -> None:
        live_state.on_access(self, key, value, is_read=False)
        original(self, key, value)

    return write


def _around_state_copy(original: Any) -> Any:
    def to_dict(self: State) -> Any:
        whole = original(self)
        live_state.on_whole_read(self, whole)
        return whole

    return to_dict


def _around_executor(original: Any) -> Any:
    def execute_code(self: Any, invocation_context: Any, code_execution_input: Any) -> Any:
        invoke = functools.partial(original, self, invocation_context)
        return run_code(self, invocation_context, code_execution_input, invoke)

    return execute_code


def _around_node(original: Any) -> Any:
    def body(self: Any, *, ctx: Any, node_input: Any) -> Any:
        def run() -> Any:
            items = original(self, ctx=ctx, node_input=node_input)
            return nodes.screened_items(self, ctx, items) if active_gates() else items

        is_plain = enclosing_turn() is None and recording_place(None) is None
        return run() if is_plain else run_function_node(self, ctx, node_input, run)

    return body


def _around_other_nodes(original: Any) -> Any:
    def run(self: Any, *, ctx: Any, node_input: Any) -> Any:
        events = original(self, ctx=ctx, node_input=node_input)
        # A function's output is screened inside its record, and an agent's is its model's own word.
        is_screened = active_gates() and not isinstance(self, FunctionNode | BaseAgent)
        return nodes.screened_items(self, ctx, events) if is_screened else events

    return run


def _around_run_node(original: Any) -> Any:
    async def run_node(self: Any, node: Any, node_input: Any = None, **options: Any) -> Any:
        scope = current_scope()
        for outer in scope.lineage() if scope else ():
            if isinstance(outer.call, ToolCall) and outer.call.context is self and outer.record is not None:
                outer.call.repeatable, outer.record.reason = False, RUNS_OTHER_NODES
        invoke = functools.partial(original, self, node, **options)
        if active_gates() and (call_id := internals.task_call_id(node, options)):
            return await gated_calls.task_result(self, node, call_id, node_input, invoke)
        return await invoke(node_input)

    return run_node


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


def _served(runner: Runner) -> Served | None:
    """None inside a turn too, where a runner is the turn's own copy or that of an `AgentTool`."""
    if (plugin := serving_plugin(runner)) is None or enclosing_turn() is not None:
        return None
    _patch_a2a()
    return plugin._served(runner)


def _around_runner_init(original: Any) -> Any:
    def __init__(self: Runner, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _served(self)

    return __init__


def _around_rewind(original: Any) -> Any:
    async def rewind_async(self: Runner, **arguments: Any) -> None:
        if served := _served(self):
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
        _patch(executor, "execute", _around_a2a_request)
        _patch(executor, internals.A2A_SESSION_STEP, _around_a2a_request)
        _patch(executor, "cancel", _around_a2a_cancel)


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
        if served := _served(self):
            return served.run(**arguments)
        if (scope := current_scope()) is not None and scope.mode is Mode.BACKTEST and enclosing_turn(scope) is None:
            self = tracekit.adapted(watched(self))
        return (governed if is_governed(self) else run)(self, arguments)

    return run_async


def _patch_models(cls: Any = BaseLlm) -> None:
    for subclass in cls.__subclasses__():
        _patch(subclass, "generate_content_async", _around_model)
        _patch_models(subclass)


def _patch_new_model(cls: Any, /, **options: Any) -> None:
    """For a class that is defined during a turn, as when a callback imports a spare model."""
    super(BaseLlm, cls).__pydantic_init_subclass__(**options)
    _patch(cls, "generate_content_async", _around_model)


class _Watcher(BasePlugin):
    """Goes before the user's plugins. It only looks: a plugin that answers would skip their callbacks."""

    async def on_user_message_callback(self, *, invocation_context: Any, user_message: Any) -> None:
        transcript = transcript_of(invocation_context)
        if transcript is not None and (recorded := transcript.expected.invocation_id):
            taken = {event.invocation_id for event in invocation_context.session.events}
            if taken.isdisjoint((recorded, invocation_context.invocation_id)):
                invocation_context.invocation_id = recorded

    async def on_event_callback(self, *, invocation_context: Any, event: Event) -> None:
        if not event.partial and (transcript := transcript_of(invocation_context)):
            transcript.expected.restore_call_ids(event)

    async def before_model_callback(self, *, callback_context: Any, llm_request: Any) -> None:
        invocation = internals.invocation(callback_context)
        agent = invocation and invocation.agent
        model = getattr(agent, "model", None)
        # The class of a model that is given by name may be imported only now.
        model = getattr(agent, "canonical_model", None) if isinstance(model, str) else model
        if isinstance(model, BaseLlm):
            _patch(type(model), "generate_content_async", _around_model)
        if executor := getattr(agent, "code_executor", None):
            _patch(type(executor), "execute_code", _around_executor)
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


_WATCHER, _GATE_NOTIFIER = _Watcher(name="kitaru_adk"), GateNotifier(name="kitaru_adk_gate_notifier")


def install() -> None:
    _patch(FunctionNode, internals.NODE_BODY, _around_node)
    _patch(BaseNode, "run", _around_other_nodes)
    _patch(Context, "run_node", _around_run_node)
    _patch(PluginManager, "run_after_tool_callback", _around_after_tool)
    _patch(State, "__getitem__", _around_state_read)
    _patch(State, "__setitem__", _around_state_write)
    _patch(State, "to_dict", _around_state_copy)
    _patch(Runner, "run_async", _around_runner)


def install_serving() -> None:
    """From now on, a runner with a `ServingPlugin` is served."""
    install()
    _patch(Runner, "__init__", _around_runner_init)
    _patch(Runner, "rewind_async", _around_rewind)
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
            _patch(cls, name, _around_service(kind, name))


def _cover_agent(cls: type) -> None:
    if remote.is_remote(cls):
        _patch(cls, internals.AGENT_BODY, _around_remote_agent)


def _cover_subclasses(base: Any, hook: str, cover: Callable[[type], None]) -> None:
    """Those that exist, and through this hook those that are imported later."""

    def on_subclass(cls: Any, /, **options: Any) -> None:
        getattr(super(base, cls), hook)(**options)
        cover(cls)

    setattr(base, hook, classmethod(on_subclass))
    waiting = base.__subclasses__()
    while waiting:
        cover(cls := waiting.pop())
        waiting += cls.__subclasses__()


@functools.cache
def install_backtests() -> None:
    """From now on, a backtest also intercepts what is called outside a turn, and remote agents."""
    install()
    _cover_models()
    _cover_subclasses(BaseAgent, "__pydantic_init_subclass__", _cover_agent)
    for kind in redirection.METHODS:
        _cover_subclasses(kind, "__init_subclass__", functools.partial(_cover_service, kind))


def _cover_models() -> None:
    _patch_models()
    BaseLlm.__pydantic_init_subclass__ = classmethod(_patch_new_model)  # type: ignore[method-assign, assignment]


def watched(runner: Any, *plugins: BasePlugin) -> Any:
    """A shallow copy of a runner, whose calls reach the recording functions. These plugins go before its own."""
    install()
    _cover_models()
    if (scope := current_scope()) is not None and scope.mode is Mode.BACKTEST:
        install_backtests()  # the flow may have imported ADK only now
    runner = copy.copy(runner)
    runner.plugin_manager = manager = copy.copy(runner.plugin_manager)
    first = [_WATCHER, *plugins]
    manager.plugins = first + [plugin for plugin in manager.plugins if plugin not in first]
    return runner

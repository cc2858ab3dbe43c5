"""`Durable`."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Final, Literal, get_args

from google.adk.events.event import Event
from google.adk.runners import Runner
from google.genai import types

from kitaru_adk import settings
from kitaru_adk.adk import patches
from kitaru_adk.adk.exchange import Conflict, Exchange, UnknownEvent, current_exchange
from kitaru_adk.adk.policy import ADKCallCheckpointPolicy
from kitaru_adk.adk.results import ADKRunRequest
from kitaru_adk.adk.runner import KitaruADKRunner, check_options
from kitaru_adk.adk.served import ending, flows
from kitaru_adk.adk.served.admission import Admission, Admitted
from kitaru_adk.adk.served.live import live_turns
from kitaru_adk.adk.served.reading import Reader
from kitaru_adk.adk.served.sources import source_of
from kitaru_adk.adk.usage import CostCalculator
from kitaru_adk.errors import KitaruBackendError, KitaruUsageError
from kitaru_adk.runtime import ASYNC, CRASH_LIMIT, CheckpointConfig, Definition, Host, Launcher, current_scope
from kitaru_adk.settings import StoreLocation
from kitaru_adk.store import open_store, served

_ATTRIBUTE: Final = "_kitaru_adk_served"

flows_in_process: dict[str, Definition] = {}
"""By name, the flows of the apps that this process has a runner for. They go before any agent folder."""


class Durable(patches.ServingPlugin):
    """An ADK plugin that makes each `run_async` of its runner a durable execution, or in a flow a turn of that flow.

    A turn goes on if its reader leaves, and after a crash it is continued before the session's next message.
    `on_busy` says what a message does while an earlier one runs: "queue", "reject" or "interrupt". `store` is a path
    or a `postgresql://` URL. The other options are those of `KitaruADKRunner`.
    """

    def __init__(
        self,
        *,
        store: StoreLocation | None = None,
        on_busy: Literal["queue", "reject", "interrupt"] = "queue",
        name: str | None = None,
        checkpoint_strategy: Literal["calls", "runner_call"] = "calls",
        auto_wrap: bool = True,
        run_checkpoint_config: CheckpointConfig | None = None,
        call_checkpoint_policy: ADKCallCheckpointPolicy | None = None,
        cost_calculator: CostCalculator | None = None,
    ) -> None:
        if on_busy not in get_args(flows.OnBusy):
            raise KitaruUsageError(f"Durable: on_busy must be 'queue', 'reject' or 'interrupt'; got {on_busy!r}.")
        check_options(checkpoint_strategy, auto_wrap, run_checkpoint_config, call_checkpoint_policy, cost_calculator)
        super().__init__(name="kitaru_adk_durable" if name is None else settings.checked_name(name, "Durable: name"))
        is_import_path = self.name.endswith(f".{type(self).__name__}")  # as `--extra_plugins` names a plugin
        self._store = store
        self._on_busy = on_busy
        self._options: dict[str, Any] = {
            "name": None if is_import_path else name,
            "checkpoint_strategy": checkpoint_strategy,
            "auto_wrap": auto_wrap,
            "run_checkpoint_config": run_checkpoint_config,
            "call_checkpoint_policy": call_checkpoint_policy,
            "cost_calculator": cost_calculator,
        }
        patches.install_serving()

    def _served(self, runner: Runner) -> "ServedRunner":
        found: ServedRunner | None = getattr(runner, _ATTRIBUTE, None)
        if found is None or found.runner is not runner:  # a copy of a runner has the original's
            serving = flows.Serving(KitaruADKRunner(runner, **self._options), self._on_busy)
            found = ServedRunner(serving, self._store)
            setattr(runner, _ATTRIBUTE, found)
        return found


def served_runner(runner: Runner) -> "ServedRunner":
    """What serves this runner's turns. It is given the plugin if it has none."""
    if (plugin := patches.serving_plugin(runner)) is None:
        runner.plugin_manager.register_plugin(plugin := Durable())
    assert isinstance(plugin, Durable)
    return plugin._served(runner)


class ServedRunner(patches.Served):
    """One runner that has the plugin, and the flow of its turns."""

    def __init__(self, serving: flows.Serving, store: StoreLocation | None) -> None:
        self.serving = serving
        self.runner = serving.runner.runner
        self.store = store
        self.host = Host("server", crash_limit=CRASH_LIMIT)
        self.describe_server(None)
        ending.watch_deletions(self.runner.session_service, store)

    def describe_server(self, options: Mapping[str, Any] | None) -> None:
        """Record with each execution that the runner's services were made from these options of ADK's server."""
        self.flow = flows.served_flow(
            self.runner.app_name, lambda scope: contextlib.nullcontext(self.serving), source_of(self.runner, options)
        )
        flows_in_process[self.flow.name] = self.flow

    def launcher(self) -> Launcher:
        """For the executions of this runner's turns."""
        return Launcher(self.flow, open_store(self.store), host=self.host)

    async def run(
        self,
        *,
        user_id: str,
        session_id: str,
        new_message: types.Content | None = None,
        abort_signal: asyncio.Event | None = None,
        **others: Any,
    ) -> AsyncGenerator[Event]:
        """What `Runner.run_async` does instead."""
        run_kwargs = {name: value for name, value in others.items() if value is not None and value is not False}
        if new_message is not None:  # as ADK does; a subclass or another role would only change the turn's key
            new_message = types.Content(role="user", parts=new_message.parts)
        request = ADKRunRequest(user_id=user_id, session_id=session_id, message=new_message, run_kwargs=run_kwargs)
        if current_scope() is None:
            events: AsyncGenerator[Any] = self._as_execution(request, abort_signal)
        else:
            request.run_kwargs |= {} if abort_signal is None else {"abort_signal": abort_signal}
            events = self.serving.runner.run_stream(request)
        async with contextlib.aclosing(events):
            async for event in events:
                if isinstance(event, Event):
                    yield event

    async def _as_execution(self, request: ADKRunRequest, abort_signal: asyncio.Event | None) -> AsyncGenerator[Event]:
        exchange, launcher = current_exchange.get() or Exchange(), self.launcher()
        admission = Admission(launcher, self.runner, request, self.serving.on_busy)
        try:
            admitted = await admission.admit()
            async with contextlib.aclosing(self._read(launcher, admitted, exchange, abort_signal)) as events:
                async for event in events:
                    if event.actions.artifact_delta:
                        exchange.with_artifacts.add(event.id)
                    yield event
        except Conflict as conflict:
            exchange.conflict = conflict
            raise

    async def _read(
        self, launcher: Launcher, admitted: Admitted, exchange: Exchange, abort_signal: asyncio.Event | None
    ) -> AsyncGenerator[Event]:
        store, exec_id, reading = launcher.store, admitted.exec_id, asyncio.current_task()
        cancel = functools.partial(_cancel, launcher, exec_id)

        async def cancel_on_signal(signal: asyncio.Event) -> None:
            # ADK's servers also set the signal when a client leaves. They then cancel the reader in the same breath.
            await signal.wait()
            if reading is None or not reading.cancelling():
                await cancel()

        watcher = None if abort_signal is None else asyncio.create_task(cancel_on_signal(abort_signal))
        try:
            reader = Reader(launcher, exec_id, self.runner.agent.name)
            if exchange.last_event_id is not None:
                await reader.skip_to(exchange.last_event_id)
            if exchange.on_admitted is not None:
                await exchange.on_admitted(exec_id)
            async with contextlib.aclosing(reader.events(admitted.turn)) as events:
                async for event in events:
                    yield event
        except (GeneratorExit, asyncio.CancelledError, UnknownEvent):
            if exchange.is_cancelled:
                await cancel()
            with contextlib.suppress(KitaruBackendError):
                await ASYNC.run(store.database, served.mark_unread, store.database, exec_id, True)
            raise
        finally:
            if watcher is not None:
                watcher.cancel()

    async def before_rewind(self, user_id: str, session_id: str, invocation_id: str) -> None:
        """Cancel the session's unfinished turns, unless ADK is about to refuse the rewind."""
        app_name = self.runner.app_name
        session = await self.runner.session_service.get_session(
            app_name=app_name, user_id=user_id, session_id=session_id
        )
        for event in session.events if session else ():
            if event.invocation_id == invocation_id:
                key = flows.session_key(app_name, user_id, session_id)
                await ending.cancel_unfinished(open_store(self.store), key, failed_since=event.timestamp)
                break


async def _cancel(launcher: Launcher, exec_id: str) -> None:
    store = launcher.store
    if (execution := await ASYNC.run(store.database, store.executions.get, exec_id)) and execution.ended_at is None:
        await live_turns(store).cancel(execution)

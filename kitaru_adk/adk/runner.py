"""`KitaruADKRunner`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import TYPE_CHECKING, Any, Final, Literal

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events.event import Event
from google.adk.runners import Runner

from kitaru_adk.adk import usage
from kitaru_adk.adk.attempt_state import adk_state
from kitaru_adk.adk.gates.base import noting_denials
from kitaru_adk.adk.policy import ADKCallCheckpointPolicy, checked_policy, has_rate_limit
from kitaru_adk.adk.relay import Relay
from kitaru_adk.adk.results import ADKCallRecord, ADKRunRequest, ADKRunResult
from kitaru_adk.adk.serialization import as_message
from kitaru_adk.adk.sessions.lock import TurnLocks
from kitaru_adk.adk.sessions.pending import Pending
from kitaru_adk.adk.turn.call import Turn
from kitaru_adk.adk.turn.report import build_report
from kitaru_adk.adk.turn.run import run_turn
from kitaru_adk.adk.turn_context import TurnContext
from kitaru_adk.adk.usage import CostCalculator
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import (
    CheckpointConfig,
    Scope,
    checked_config,
    current_scope,
    name_tasks_on,
    on_new_loop,
    refuse_in_child_process,
)
from kitaru_adk.settings import checked_name

_OPTIONS_OF_CALLS: Final = ("cache", "version", "on_interrupt", "read_only")
"""Under `calls` a turn is never reused or in doubt as a whole, so these options of its config go to the calls in it."""


class _NotARunner(KitaruUsageError, AttributeError):
    """A `KitaruADKRunner` was asked for something that only ADK's `Runner` has."""


class KitaruADKRunner:
    """An ADK runner whose turns are durable inside a flow. Outside one it only passes them through.

    Under `checkpoint_strategy="calls"` each model call and tool call is a checkpoint. Under `"runner_call"` the unit
    is the whole turn, so a crash inside it repeats its calls.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        name: str | None = None,
        checkpoint_strategy: Literal["calls", "runner_call"] = "calls",
        auto_wrap: bool = True,
        run_checkpoint_config: CheckpointConfig | None = None,
        call_checkpoint_policy: ADKCallCheckpointPolicy | None = None,
        cost_calculator: CostCalculator | None = None,
    ) -> None:
        if isinstance(runner, KitaruADKRunner):
            raise KitaruUsageError(f"Runner {runner.name!r} is already a KitaruADKRunner. Wrap its .runner instead.")
        if not isinstance(runner, Runner):
            raise KitaruUsageError(
                f"KitaruADKRunner wraps an ADK Runner, such as InMemoryRunner(agent=...); got {type(runner).__name__}."
            )
        self._config, self._policy = check_options(
            checkpoint_strategy, auto_wrap, run_checkpoint_config, call_checkpoint_policy, cost_calculator
        )
        self.name: str = checked_name(runner.app_name if name is None else name, "A runner's name").strip()
        self.runner, self.checkpoint_strategy = runner, checkpoint_strategy
        self._auto_wrap, self._cost_calculator = auto_wrap, cost_calculator

    async def run(self, request: ADKRunRequest | Mapping[str, Any]) -> ADKRunResult:
        """Run one turn. The runner's exceptions reach the caller."""
        if scope := current_scope():
            return await self._run_in_flow(scope, _checked(request), None)
        *_, result = [item async for item in self._pass_through(_checked(request))]
        assert isinstance(result, ADKRunResult)
        return result

    def run_sync(self, request: ADKRunRequest | Mapping[str, Any]) -> ADKRunResult:
        """`run`, from sync code."""
        return on_new_loop(self.run(request))

    async def run_stream(self, request: ADKRunRequest | Mapping[str, Any]) -> AsyncGenerator[Event | ADKRunResult]:
        """Yield the turn's ADK events as they come, partials too, and last its `ADKRunResult`.

        In a flow the turn goes on if the reader leaves. A call that is reused has no partials.
        """
        scope, checked = current_scope(), _checked(request)
        relay: Relay[Event] = Relay()
        items: AsyncGenerator[Event | ADKRunResult]
        if scope is None:
            items = self._pass_through(checked)
        else:
            items = relay.stream(lambda: self._run_in_flow(scope, checked, relay.send), outlives_reader=True)
        async with contextlib.aclosing(items):
            async for item in items:
                yield item
        if scope is not None:
            yield relay.result

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name):
            runner = None if name.startswith("_") else vars(self).get("runner")
            if runner is None or not hasattr(runner, name):
                raise AttributeError(f"'KitaruADKRunner' object has no attribute {name!r}")
            request = "ADKRunRequest(user_id=..., session_id=..., message=...)"
            instead = (
                f"To run a turn and record it, write `result = await runner.run({request})`, or for its events as "
                f"they come, `async for item in runner.run_stream({request})`."
                if name in ("run_async", "run_debug")
                else f"The one that it wraps has, and records nothing of it: write `runner.runner.{name}`."
            )
            raise _NotARunner(f"KitaruADKRunner is no ADK Runner, and has no {name}. {instead}")

    async def _pass_through(self, request: ADKRunRequest) -> AsyncGenerator[Event | ADKRunResult]:
        """Outside a flow the runner is called as it is, and nothing is stored."""
        refuse_in_child_process(f"turn {self.name!r}")
        runner, message = self.runner, as_message(request.message)
        ids: Any = {"user_id": request.user_id, "session_id": request.session_id}
        if await runner.session_service.get_session(app_name=runner.app_name, **ids) is None:
            with contextlib.suppress(AlreadyExistsError):  # another first turn was quicker
                await runner.session_service.create_session(
                    app_name=runner.app_name, state=request.initial_state, **ids
                )
        events: list[Event] = []
        state_delta = dict(request.run_kwargs.get("state_delta") or {})
        denials: list[ADKCallRecord] = []
        run = noting_denials(runner.run_async(new_message=message, **ids, **request.run_kwargs), denials)
        async with contextlib.aclosing(run) as yielded:
            async for event in yielded:
                yield event
                if not event.partial:
                    events.append(event)
                    state_delta.update(event.actions.state_delta)
        yield build_report(
            events,
            session_id=request.session_id,
            pending=Pending(),
            answered=(),
            state_delta=state_delta,
            counts=[count for event in events if (count := usage.of_responses([event], None))],
            cost_calculator=self._cost_calculator,
            calls=denials,
        )

    async def _run_in_flow(
        self, scope: Scope, request: ADKRunRequest, reader: Callable[[Event], None] | None
    ) -> ADKRunResult:
        name_tasks_on(asyncio.get_running_loop())
        listeners = [listener for listener in (reader, scope.host.listener) if listener is not None]

        def tell_all(event: Event) -> None:
            for listener in listeners:
                listener(event)

        defaults: Any = {name: value for name, value in self._config.items() if name in _OPTIONS_OF_CALLS}
        records_calls = self.checkpoint_strategy == "calls"
        chosen = await adk_state(scope).sessions.for_turn(self.runner, request.user_id, request.session_id)
        turn = Turn(
            name=self.name,
            config=self._config,
            turn_context=TurnContext(
                records_calls=records_calls,
                auto_wrap=self._auto_wrap,
                policy=self._policy,
                defaults=defaults,
                cost_calculator=self._cost_calculator,
            ),
            scope=scope,
            runner=self.runner,
            request=request,
            message=as_message(request.message),
            services=chosen.services,
            publisher=chosen.publisher,
            listener=tell_all if listeners else None,
            locks=TurnLocks(scope),
        )
        return await run_turn(turn)


def check_options(
    checkpoint_strategy: str,
    auto_wrap: bool,
    run_checkpoint_config: CheckpointConfig | None,
    call_checkpoint_policy: ADKCallCheckpointPolicy | None,
    cost_calculator: CostCalculator | None,
) -> tuple[CheckpointConfig, ADKCallCheckpointPolicy | None]:
    """Raise unless these are a runner's options. Returns the config and the policy, as it keeps them."""
    if checkpoint_strategy not in ("calls", "runner_call"):
        raise KitaruUsageError(f"checkpoint_strategy must be 'calls' or 'runner_call'; got {checkpoint_strategy!r}.")
    if not isinstance(auto_wrap, bool):
        raise KitaruUsageError(f"auto_wrap must be True or False; got {auto_wrap!r}.")
    if not (cost_calculator is None or callable(cost_calculator)):
        raise KitaruUsageError(f"cost_calculator must be a function of an ADKUsageSummary; got {cost_calculator!r}.")
    config = checked_config({} if run_checkpoint_config is None else run_checkpoint_config, "run_checkpoint_config")
    policy = checked_policy(call_checkpoint_policy, "call_checkpoint_policy")
    if checkpoint_strategy == "runner_call" and policy is not None and has_rate_limit(policy):
        raise KitaruUsageError(
            "call_checkpoint_policy has a rate_limit, and under checkpoint_strategy='runner_call' single calls cannot "
            "wait for one. Use 'calls', or limit whole turns with run_checkpoint_config={'rate_limit': ...}."
        )
    return config, policy


def _checked(request: Any) -> ADKRunRequest:
    if not isinstance(request, ADKRunRequest | Mapping):
        raise KitaruUsageError(
            f"A turn takes ADKRunRequest(user_id=..., session_id=..., message=...); got {type(request).__name__}."
        )
    return ADKRunRequest.model_validate(request)

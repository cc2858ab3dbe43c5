"""Creating, continuing, recovering and replaying executions."""

import dataclasses
import logging
import secrets
from collections.abc import Callable, Container, Iterator
from datetime import UTC, datetime
from typing import Any

from kitaru_adk import hints, settings, values
from kitaru_adk.errors import KitaruError, KitaruExecutionError, KitaruStateError, KitaruUsageError
from kitaru_adk.runtime.engine.failure_tracking import CLEANUP
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.journal import Journal
from kitaru_adk.runtime.engine.lifecycle import Lifecycle
from kitaru_adk.runtime.engine.replay import Live, Mode, Plan, has_taken_over, is_acting
from kitaru_adk.runtime.execution import deadlines
from kitaru_adk.runtime.execution.driver import AttemptResult, Driver
from kitaru_adk.runtime.execution.registry import Definition, Options, stop_if_importing
from kitaru_adk.runtime.execution.views import find_execution
from kitaru_adk.runtime.failures import describe_error
from kitaru_adk.runtime.host import Host, wake, wake_parent
from kitaru_adk.runtime.sync_async import BLOCKING, IOMode
from kitaru_adk.runtime.timing import timestamp
from kitaru_adk.store import Store, reachable
from kitaru_adk.store.records import Batch, CheckpointRecord, Ending, ExecutionRecord, ExecutionStatus, Lease
from kitaru_adk.values import Packed

logger = logging.getLogger("kitaru_adk")


@dataclasses.dataclass
class Launcher:
    """Its coroutines run in the flow's I/O mode: run them through `Definition.run` or `run_async`."""

    definition: Definition
    store: Store
    options: Options = dataclasses.field(default_factory=Options)
    host: Host = dataclasses.field(default_factory=Host)
    queues: bool = False
    """What it starts is left to a worker. Its coroutines then never suspend."""

    async def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AttemptResult:
        return await self._launch(self._frozen(self.bind(args, kwargs)))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The flow's arguments by name."""
        try:
            return self.definition.signature.bind(args, kwargs)
        except TypeError as error:
            raise KitaruUsageError(f"{self.definition.label} cannot take these arguments: {error}.") from None

    async def replay(
        self,
        source: ExecutionRecord,
        at: str | None,
        flow_overrides: dict[str, Any] | None,
        outputs: dict[str, Any] | None,
        mode: Mode,
        live: Live = False,
    ) -> AttemptResult:
        for name, given in (("flow_overrides", flow_overrides), ("outputs", outputs)):
            if not isinstance(given, dict | None):
                raise KitaruUsageError(f"{name} must map names to values; got {given!r}.")
        if source.flow not in self.definition.names:
            raise KitaruUsageError(
                f"Execution {source.exec_id} ran flow {source.flow!r}, not {self.definition.name!r}. "
                f"If the flow was renamed, add @flow(aliases=[{source.flow!r}])."
            )
        refuse_if_running(self.store, source)
        signature = self.definition.signature
        overrides = {name: signature.typed(name, value) for name, value in (flow_overrides or {}).items()}
        arguments = await self._ask(self._inputs_of, source) | overrides
        signature.unbind(arguments)
        history = await self._ask(History.read, self.store, source)
        plan = Plan.make(history, at, outputs or {}, mode, live, has_overrides=bool(overrides))
        return await self._launch(self._frozen(arguments), source.exec_id, plan)

    async def resume(self, execution: ExecutionRecord) -> AttemptResult | None:
        """Make a new attempt. None if someone else has the execution, or has moved it on since it was read."""
        stop_if_importing()
        # Before the claim, so that an execution whose inputs no longer fit the flow is left as it is.
        self.definition.signature.unbind(await self._ask(self._inputs_of, execution))
        outcome = None
        while owned := await self._ask(self.store.attempts.claim, execution, settings.lease_seconds()):
            outcome = await self._drive(owned)
            execution = outcome.execution
            if not self._is_ready_again(execution) or self.host.leaving.is_set():
                break
        return outcome

    async def _launch(
        self, inputs: dict[str, Packed], source_id: str | None = None, plan: Plan | None = None
    ) -> AttemptResult:
        stop_if_importing()
        options, definition = self.options, self.definition
        execution, blobs = new_execution(
            self.store, definition.name, definition.reference, inputs, options, source_id, plan, is_queued=self.queues
        )
        create, seconds = self.store.attempts.create, settings.lease_seconds()
        while True:
            if owned := await self._ask(create, execution, blobs, options.tags or (), seconds):
                if self.queues:
                    return await self._queued(owned)
                outcome = await self._drive(owned)
                again = await self.resume(outcome.execution) if self._is_ready_again(outcome.execution) else None
                return again or outcome
            if existing := await self._ask(self.store.executions.get, execution.exec_id):
                await self._ask(self._refuse_other_inputs, existing, source_id, plan, inputs)
                existing = await self._ask(self.last_to_take_over, existing)
                is_over = existing.status in (ExecutionStatus.COMPLETED, ExecutionStatus.CANCELLED)
                if is_over or self.store.executions.has_live_owner(existing):
                    return AttemptResult(existing)
                if self.queues:
                    await self._ask(self.store.attempts.requeue, existing)
                    return await self._queued(await self._ask(find_execution, self.store, existing.exec_id))
                if continued := await self.resume(existing):
                    return continued

    async def _queued(self, execution: ExecutionRecord) -> AttemptResult:
        await self._io.flush(self.store.database, self.store.database.commits)
        wake(self.store, execution)
        return AttemptResult(execution)

    def last_to_take_over(self, execution: ExecutionRecord) -> ExecutionRecord:
        """The execution that has this one's work now: itself, unless a replay has taken it over."""
        while execution.taken_over_by is not None:
            replay = self.store.executions.get(execution.taken_over_by)
            if replay is None or not has_taken_over(replay, execution):
                break  # it has been deleted
            execution = replay
        return execution

    def _refuse_other_inputs(
        self, existing: ExecutionRecord, source_id: str | None, plan: Plan | None, inputs: dict[str, Packed]
    ) -> None:
        if existing.imported:
            raise KitaruStateError(
                f"Execution {existing.exec_id} was imported, so it does not stand for this call. "
                "Delete it, or choose another exec_id."
            )
        if existing.flow not in self.definition.names:
            difference = f"belongs to flow {existing.flow!r}"
        elif existing.source_id != source_id:
            difference = f"is {f'a replay of {existing.source_id}' if existing.source_id else 'not a replay'}"
        elif plan and not plan.has_options_of(Plan.from_stored(self.store.load(existing.options)["plan"])):
            difference = "is a replay with other options"
        else:
            old = self._frozen(self._inputs_of(existing))
            changed = [n for n in old | inputs if n not in old or n not in inputs or old[n].digest != inputs[n].digest]
            if not changed:
                return
            difference = f"was started with another value for {changed[0]!r}"
        raise KitaruStateError(
            f"Execution {existing.exec_id} already exists and {difference}. "
            "Repeat the original call to continue it, or choose another exec_id."
        )

    def _inputs_of(self, execution: ExecutionRecord) -> dict[str, Any]:
        inputs: dict[str, Any] = self.definition.load(self.store, execution.inputs)
        return inputs

    def _frozen(self, arguments: dict[str, Any]) -> dict[str, Packed]:
        signature, sealer = self.definition.signature, self.store.sealer
        return signature.with_defaults(signature.freeze(arguments, sealer), sealer)

    def _is_ready_again(self, execution: ExecutionRecord) -> bool:
        """Whether it parked on a wait that was settled while the attempt ran."""
        return execution.status == ExecutionStatus.WAITING and self.store.executions.can_continue(execution)

    async def _drive(self, owned: ExecutionRecord) -> AttemptResult:
        if owned.deadline is not None and await self._ask(deadlines.cancel_if_overdue, self.store, owned):
            lease, ending = Lease(owned.number, owned.exec_id, owned.epoch), Ending(ExecutionStatus.CANCELLED)
            return AttemptResult(await self._ask(self.store.attempts.end, lease, Batch(), ending))
        if self.host.crash_limit is not None and owned.crashes >= self.host.crash_limit:
            return await self._give_up(owned)
        with deadlines.watched(self.store, owned):
            return await Driver(self.definition, self.options, self.store, owned, self.host).drive()

    async def _give_up(self, owned: ExecutionRecord) -> AttemptResult:
        error = KitaruExecutionError(
            f"Its worker died {owned.crashes} times in a row without finishing a call. Look for a call that runs out "
            f"of memory or ends the process, then use `{hints.command(self.store, 'retry', owned.exec_id)}`.",
            exec_id=owned.exec_id,
        )
        journal = Journal(self.store, History(owned), Lifecycle(owned.exec_id))
        ending = Ending(ExecutionStatus.FAILED, failure=journal.pack(describe_error(error)))
        failed = await self._ask(journal.end, ending)
        await wake_parent(self._io, self.store, failed)
        return AttemptResult(failed, error)

    @property
    def _io(self) -> IOMode:
        return BLOCKING if self.queues else self.definition.io

    async def _ask(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        return await self._io.run(self.store.database, operation, *arguments)


def queue_replay(store: Store, source: ExecutionRecord, at: str | None, live: Live = False) -> ExecutionRecord:
    """Leave a replay to a worker. The source's inputs are copied as they are stored, so its flow is never imported."""
    refuse_if_running(store, source)
    plan = Plan.make(History.read(store, source), at, outputs={}, mode=Mode.REPLAY, live=live)
    # With their blobs, which go if the source is deleted meanwhile.
    needed = reachable.blobs(reachable.addresses_in(source.inputs.encode()), store.blob, set())
    inputs, reference = Packed(source.inputs, dict(needed)), store.load(source.reference)
    replay, blobs = new_execution(
        store, source.flow, reference, inputs, Options(), source.exec_id, plan, is_queued=True
    )
    queued = store.attempts.create(replay, blobs, (), settings.lease_seconds())
    assert queued is not None  # its id is 64 random bits
    store.database.flush()
    wake(store, queued)
    return queued


def calls_run_again(store: Store, source: ExecutionRecord, at: str) -> list[CheckpointRecord]:
    """The source's acting calls that a replay with this `at` runs again without asking, in order."""
    history = History.read(store, source)
    forced = Plan.make(history, at, outputs={}, mode=Mode.REPLAY).forced_by_at(history)
    calls = (call for call in history.checkpoints.values() if call.slot in forced and is_acting(history, call))
    return [call for call in calls if not call.task.endswith(CLEANUP)]


def refuse_if_running(store: Store, source: ExecutionRecord) -> None:
    if store.executions.has_live_owner(source):
        raise KitaruStateError(
            f"Execution {source.exec_id} is still running, so a replay could repeat its calls. "
            "Let it finish, or cancel it first."
        )


def new_execution(
    store: Store,
    flow: str,
    reference: dict[str, Any],
    inputs: dict[str, Packed] | Packed,
    options: Options,
    source_id: str | None,
    plan: Plan | None,
    *,
    is_queued: bool,
) -> tuple[ExecutionRecord, dict[str, bytes]]:
    """Its row, and the blobs that the row names."""
    blobs = dict[str, bytes]()

    def pack(value: Any, what: str = "A flow's option") -> str:
        packed = values.pack(value, store.sealer, what, envelope=True)
        blobs.update(packed.blobs)
        return packed.text

    retries = options.retries if isinstance(options.retries, int) else None  # a policy is code
    stored: dict[str, Any] = {"cache": options.cache, "retries": retries, "plan": plan and plan.stored()}
    if secret_names := settings.secret_state_keys():  # for whoever sends it a message
        stored["secret_names"] = sorted(secret_names)
    execution = ExecutionRecord(
        exec_id=options.exec_id or secrets.token_hex(8),
        chosen=options.exec_id is not None,
        flow=flow,
        status=ExecutionStatus.QUEUED if is_queued else ExecutionStatus.RUNNING,
        started_at=store.database.now(),
        source_id=source_id,
        session_key=options.session_key,
        tags=pack(list(options.tags or ())),
        reference=pack(reference),
        options=pack(stored, "An output"),
        inputs=pack(inputs),
    )
    start = max(timestamp(options.start_at, execution.started_at) or 0.0, execution.started_at)
    if (deadline := timestamp(options.deadline, start)) is not None:
        execution.deadline = max(deadline, 0.0)
        start = max(min(start, deadline), execution.started_at)
    if is_queued and start > execution.started_at:
        execution.wake_at = start
    return execution, blobs


def scheduled_execution(
    store: Store, definition: Definition, tick: datetime
) -> tuple[ExecutionRecord, dict[str, bytes]]:
    """`new_execution`, for a tick of the flow's schedule."""
    inputs = Launcher(definition, store)._frozen(definition.signature.bind((tick,), {}))
    options = Options(
        exec_id=f"{definition.name}-{tick.astimezone(UTC):%Y%m%dT%H%M%SZ}",
        deadline=definition.schedule.deadline if definition.schedule else None,
    )
    run, blobs = new_execution(
        store, definition.name, definition.reference, inputs, options, None, None, is_queued=True
    )
    run.tick, run.wake_at = tick.timestamp(), run.started_at
    return run, blobs


def resume_all(
    store: Store, flows: Container[str] | None, launcher_of: Callable[[ExecutionRecord], Launcher]
) -> Iterator[AttemptResult]:
    """Oldest first. One that cannot be continued is logged and given as it stands; one that another took is not."""
    for execution in store.executions.continuable():
        if flows is not None and execution.flow not in flows:
            continue
        try:
            launcher = launcher_of(execution)
            outcome = launcher.definition.run(launcher.resume(execution))
        except KitaruError as error:
            logger.warning("Execution %s could not be continued: %s", execution.exec_id, error)
            outcome = AttemptResult(execution)
        if outcome is not None:
            yield outcome

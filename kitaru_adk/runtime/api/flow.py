"""`@flow` and `recover`."""

import asyncio
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, Protocol, overload

from typing_extensions import TypeVar

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime.api.children import ChildHandle, start_child, with_lasting_id
from kitaru_adk.runtime.api.handle import FlowHandle, handle_or_raise
from kitaru_adk.runtime.engine.replay import Live, Mode
from kitaru_adk.runtime.engine.scope import current_scope
from kitaru_adk.runtime.execution.launcher import Launcher, resume_all
from kitaru_adk.runtime.execution.registry import Definition, Options, refuse_another_project
from kitaru_adk.runtime.execution.signature import Signature
from kitaru_adk.runtime.execution.views import find_execution
from kitaru_adk.runtime.options import Cache, Retries, checked_config
from kitaru_adk.runtime.sync_async import ASYNC, BLOCKING, IOMode, complete
from kitaru_adk.runtime.timing import Schedule, When, check_times
from kitaru_adk.settings import StoreLocation, checked_name, checked_names
from kitaru_adk.store import open_store
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

if TYPE_CHECKING:
    from google.adk.events.event import Event

P = ParamSpec("P")
R = TypeVar("R", default=Any)

MAX_ID_LENGTH = 200
_MAX_SCHEDULED_NAME = MAX_ID_LENGTH - len("-20260330T010000Z")
_streamed: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly, and the reader may leave


class Flow(Generic[P, R]):
    """A function whose runs are durable. Make one with `@flow`, and start it with `run`, `run_async` or `submit`."""

    def __init__(self, definition: Definition, options: Options) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self._definition, self._options = definition, options
        self.name = definition.name

    def __repr__(self) -> str:
        return f"<{self._definition.label}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise KitaruUsageError(
            f"{self._definition.label} was called directly, which would record nothing. "
            f"Use {self.name}.run(...), or await {self.name}.run_async(...)."
        )

    def with_options(
        self,
        *,
        exec_id: str | None = None,
        store: StoreLocation | None = None,
        cache: Cache | None = None,
        retries: Retries | None = None,
        tags: Iterable[str] | None = None,
        start_at: When | None = None,
        deadline: When | None = None,
    ) -> "Flow[P, R]":
        """The same flow with other options. A chosen `exec_id` makes starting it idempotent.

        `start_at` delays a submission, and `deadline` cancels an execution that is not done in time. Each is a
        `datetime`, or a delay as a `timedelta` or seconds. A deadline's delay counts from the start.
        """
        checked_config({"cache": cache, "retries": 0 if retries is None else retries}, "with_options()")
        if exec_id is not None and len(checked_name(exec_id, "exec_id")) > MAX_ID_LENGTH:
            raise KitaruUsageError(f"exec_id has {len(exec_id)} characters; the limit is {MAX_ID_LENGTH}.")
        labels = None if tags is None else tuple(checked_name(tag, "A tag") for tag in checked_names(tags, "tags"))
        chosen = Options(
            exec_id=exec_id,
            store=store,
            cache=cache,
            retries=retries,
            tags=labels,
            start_at=start_at,
            deadline=deadline,
        ).over(self._options)
        check_times(chosen.start_at, chosen.deadline)
        return Flow(self._definition, chosen)

    def run(self, /, *args: P.args, **kwargs: P.kwargs) -> FlowHandle[R]:
        """Run until the flow completes or parks. A failure raises `KitaruExecutionError`."""
        return complete(self._start(self._launcher(), args, kwargs, BLOCKING))

    async def run_async(self, /, *args: P.args, **kwargs: P.kwargs) -> FlowHandle[R]:
        """`run`, inside a running event loop. A sync flow gets a thread."""
        return await self._start(self._launcher(), args, kwargs, ASYNC)

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> FlowHandle[R]:
        """Queue the flow for a worker. From an event loop, call it through `asyncio.to_thread`."""
        if not isinstance(self._options.retries, int | None):
            raise KitaruUsageError(
                f"{self._definition.label} cannot be submitted with a retry policy in with_options(), which is code "
                "that no worker has. Give a count there, or the policy to @flow."
            )
        launcher = dataclasses.replace(self._launcher(may_delay=True), queues=True)
        return complete(self._start(launcher, args, kwargs, BLOCKING))

    async def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator["Event"]:
        """Start the flow and yield its turns' ADK events, partials too. The flow goes on if the reader leaves."""
        loop, launcher = asyncio.get_running_loop(), self._launcher()
        items: asyncio.Queue[Any] = asyncio.Queue()

        def listen(event: Any) -> None:
            if launcher.host.listener is not None and not loop.is_closed():
                loop.call_soon_threadsafe(items.put_nowait, event)

        launcher.host.listener = listen
        task = _in_background(self._start(launcher, args, kwargs, ASYNC))
        task.add_done_callback(listen)
        seen = set()  # a flow that retries passes through its finished turns again
        try:
            while (event := await items.get()) is not task:
                if event.partial or event.id not in seen:
                    yield event
                if not event.partial:
                    seen.add(event.id)
        finally:
            launcher.host.listener = None
        handle = task.result()
        if not seen:  # it had finished, or runs in another process
            async for event in handle.events():
                yield event
            if not isinstance(handle, ChildHandle) and handle.status == ExecutionStatus.FAILED:
                handle.get()

    def replay(
        self,
        exec_id: str,
        *,
        at: str | None = None,
        flow_overrides: dict[str, Any] | None = None,
        outputs: dict[str, Any] | None = None,
        live: Live = False,
        dry_run: bool = False,
    ) -> FlowHandle[R]:
        """Start a new execution that reuses each result of an old one whose inputs have not changed.

        Before it runs a call that could repeat an effect, it waits for an answer. `live` names the calls that may run
        unasked, or is True for all.
        """
        launcher = self._launcher()
        source = find_execution(launcher.store, exec_id)
        mode = Mode.DRY_RUN if dry_run else Mode.REPLAY
        outcome = self._definition.run(launcher.replay(source, at, flow_overrides, outputs, mode, live))
        return handle_or_raise(launcher, outcome)

    async def _start(
        self, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any], io: IOMode
    ) -> FlowHandle[R]:
        if (scope := current_scope()) is not None:
            if launcher.store is scope.journal.store:
                return await start_child(scope, launcher, args, kwargs, io)
            launcher = await with_lasting_id(scope, launcher, args, kwargs, io)
        work = launcher.start(args, kwargs)
        if launcher.queues:
            return FlowHandle(dataclasses.replace(launcher, queues=False), await work, is_submitted=True)
        outcome = self._definition.run(work) if io.blocking else await self._definition.run_async(work)
        return handle_or_raise(launcher, outcome)

    def _launcher(self, *, may_delay: bool = False) -> Launcher:
        if self._options.start_at is not None and not may_delay:
            raise KitaruUsageError(
                f"{self._definition.label} has a start_at, so it cannot be run now. Use {self.name}.submit(...)."
            )
        if (scope := current_scope()) is None:
            return Launcher(self._definition, open_store(self._options.store), self._options)
        own = scope.journal.store
        store = own if self._options.store is None else open_store(self._options.store)
        return Launcher(self._definition, own if own.stands_for(store) else store, self._options)


def _in_background(work: Coroutine[Any, Any, FlowHandle[R]]) -> asyncio.Task[FlowHandle[R]]:
    task = asyncio.create_task(work)
    _streamed.add(task)
    task.add_done_callback(_streamed.discard)
    return task


class _FlowDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Flow[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Flow[P, R]: ...


@overload
def flow(function: Callable[P, Coroutine[Any, Any, R]], /) -> Flow[P, R]: ...
@overload
def flow(function: Callable[P, R], /) -> Flow[P, R]: ...
@overload
def flow(
    function: None = None,
    /,
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    retries: Retries = 0,
    cache: Cache = False,
    schedule: Schedule | None = None,
) -> _FlowDecorator: ...
def flow(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    retries: Retries = 0,
    cache: Cache = False,
    schedule: Schedule | None = None,
) -> Any:
    """Make a function, sync or async, durable. `aliases` are former names that old executions may carry.

    With a `schedule`, workers start it at each tick, and give it the tick's `datetime`.
    """

    def decorate(function: Any) -> Flow[...]:
        own_name = getattr(function, "__name__", type(function).__name__)
        flow_name = checked_name(own_name if name is None else name, "A flow's name")
        checked_config({"cache": cache, "retries": retries}, f"Flow {flow_name}()")
        defaults = Options(cache=cache, retries=retries, schedule=schedule)
        if schedule is not None:
            _check_scheduled(function, flow_name, schedule)
        return Flow(Definition(function, flow_name, checked_names(aliases, "aliases"), defaults), Options())

    return decorate if function is None else decorate(function)


def _check_scheduled(function: Any, name: str, schedule: object) -> None:
    if not isinstance(schedule, Schedule):
        raise KitaruUsageError(
            f"Flow {name}(): schedule must be a Schedule, as in Schedule('0 3 * * *'); got {schedule!r}."
        )
    if len(name) > _MAX_SCHEDULED_NAME:
        raise KitaruUsageError(
            f"Flow {name}() names its scheduled runs, so keep that name to {_MAX_SCHEDULED_NAME} characters."
        )
    try:
        Signature(function, f"flow {name}()").bind((None,), {})
    except TypeError as error:
        raise KitaruUsageError(
            f"Flow {name}() has a schedule, and cannot be called with the tick alone: {error}. "
            f"Write it as {name}(tick), and give any other argument a default."
        ) from None


def recover(*flows: Flow[...]) -> list[FlowHandle]:
    """Continue these flows' executions whose owner died or whose wait is over. One that fails stops no other."""
    if not flows or not all(isinstance(given, Flow) for given in flows):
        raise KitaruUsageError(f"recover() takes the flows to continue, as in recover(refund); got {flows!r}.")
    return [handle for given in flows for handle in _recovered(given._launcher(may_delay=True))]


def _recovered(launcher: Launcher) -> list[FlowHandle]:
    def launcher_of(execution: ExecutionRecord) -> Launcher:
        refuse_another_project(launcher.store, execution, launcher.definition)
        return launcher

    outcomes = resume_all(launcher.store, launcher.definition.names, launcher_of)
    return [FlowHandle(launcher, outcome) for outcome in outcomes]

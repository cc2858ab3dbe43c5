"""Flows that flows start: the handle that a parent gets, and `gather`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast, overload

from kitaru_adk import settings, values
from kitaru_adk.errors import KitaruExecutionError, KitaruUsageError
from kitaru_adk.runtime.api.child_calls import Child, IdElsewhere, Result, Results, Start, Status
from kitaru_adk.runtime.api.handle import FlowHandle
from kitaru_adk.runtime.engine.resolve import perform
from kitaru_adk.runtime.engine.scope import Scope, current_scope
from kitaru_adk.runtime.execution.children import ChildLauncher
from kitaru_adk.runtime.execution.launcher import Launcher
from kitaru_adk.runtime.execution.views import require_execution
from kitaru_adk.runtime.host import wake
from kitaru_adk.runtime.sync_async import BLOCKING, IOMode, complete
from kitaru_adk.store.records import ExecutionStatus

R = TypeVar("R")


class ChildHandle(FlowHandle[R]):
    """A child's handle. What its parent reads through it is recorded. To other code it is like any handle."""

    def __init__(self, child: Child, parent_id: str) -> None:
        super().__init__(child.launcher, child.exec_id, is_submitted=child.launcher.queues)
        self._child = child
        self._parent_id = parent_id

    def __repr__(self) -> str:
        return f"FlowHandle(exec_id={self.exec_id!r})"  # logging it must not make a call

    @property
    def status(self) -> ExecutionStatus:
        """The status when the parent first came here."""
        if (scope := self._parent_scope()) is None:
            return super().status
        call = Status(**_reading(scope, [self], f"{self._launcher.definition.name}.status", BLOCKING))
        return ExecutionStatus(complete(perform(scope, call, BLOCKING)))

    def get(self) -> R:
        """What the child returned. The parent parks until it has ended, and its failure is raised here."""
        if (scope := self._parent_scope()) is None:
            return super().get()
        return complete(self._recorded_result(scope, "get", BLOCKING, may_block=False))

    async def _wait(self, io: IOMode, timeout: float | None) -> R:
        if (scope := self._parent_scope()) is None:
            return await super()._wait(io, timeout)
        return await self._recorded_result(
            scope, "wait", io, timeout=settings.checked_seconds(timeout, "timeout", zero=True)
        )

    async def _recorded_result(self, scope: Scope, method: str, io: IOMode, **terms: Any) -> R:
        call = Result(**_reading(scope, [self], f"{self._launcher.definition.name}.{method}", io), **terms)
        return cast(R, await perform(scope, call, io))

    def _parent_scope(self) -> Scope | None:
        scope = current_scope()
        return scope if scope is not None and scope.exec_id == self._parent_id else None


async def start_child(
    scope: Scope, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any], io: IOMode
) -> FlowHandle:
    """Start a flow as a child of the running execution, or find the child that this call started before."""
    host = dataclasses.replace(scope.host, listener=launcher.host.listener)
    launcher = ChildLauncher(launcher.definition, launcher.store, launcher.options, host, launcher.queues)
    described = _starting(scope, launcher, args, kwargs)
    bound = launcher.definition.signature.with_defaults(described["arguments"], launcher.store.sealer)
    call = Start(**described, launcher=launcher, bound=bound, io=io, is_atomic=launcher.is_plain_submission(scope))
    exec_id = await perform(scope, call, io)
    assert call.record is not None
    if call.is_atomic and scope.has_run(call.record.slot) and settings.temporal() is not None:
        wake(launcher.store, await scope.journal.ask_store(io, require_execution, launcher.store, exec_id))
    return ChildHandle(Child(launcher, exec_id, call.record.slot), scope.exec_id)


async def with_lasting_id(
    scope: Scope, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any], io: IOMode
) -> Launcher:
    """For a flow that is started in another store: a launcher that finds the same execution on every attempt."""
    exec_id = await perform(scope, IdElsewhere(**_starting(scope, launcher, args, kwargs)), io)
    scope.admit_unrecorded(launcher.definition.label, "it is started in another store")
    return dataclasses.replace(launcher, options=dataclasses.replace(launcher.options, exec_id=exec_id))


def _starting(scope: Scope, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    definition = launcher.definition
    return {
        "scope": scope,
        "name": definition.name,
        "config": {"cache": False},
        "arguments": definition.signature.freeze(launcher.bind(args, kwargs), scope.journal.sealer),
        "branch": launcher.options.exec_id or "",
    }


def _reading(scope: Scope, handles: Sequence[ChildHandle[Any]], name: str, io: IOMode) -> dict[str, Any]:
    children = [handle._child for handle in handles]
    slots = values.freeze([child.slot for child in children], scope.journal.sealer, f"The handles given to {name}()")
    return {
        "scope": scope,
        "name": name,
        "config": {},
        "arguments": {"children": slots},
        "children": children,
        "io": io,
    }


@overload
def gather(*handles: FlowHandle[R], return_exceptions: Literal[False] = False) -> list[R]: ...
@overload
def gather(*handles: FlowHandle[R], return_exceptions: bool) -> list[R | KitaruExecutionError]: ...
def gather(*handles: FlowHandle[Any], return_exceptions: bool = False) -> list[Any]:
    """Wait until all these executions have ended, and return their results in the order given.

    In a flow they are its children, and it parks meanwhile. If some failed or were cancelled, the error of the first
    is raised or, with `return_exceptions`, each one's error stands in its place.
    """
    for handle in handles:
        if not isinstance(handle, FlowHandle):
            raise KitaruUsageError(
                f"gather() takes the handles that run() and submit() return; got a {type(handle).__name__}. "
                "Pass a list of them as gather(*handles)."
            )
    scope = current_scope()
    own = [handle for handle in handles if isinstance(handle, ChildHandle) and handle._parent_scope()]
    if scope is None or not handles:
        results, errors = zip(*map(_outcome, handles), strict=True) if handles else ((), ())
        if not return_exceptions and (first := next(filter(None, errors), None)):
            raise first
        return [error or result for result, error in zip(results, errors, strict=True)]
    if len(own) < len(handles):
        raise KitaruUsageError(
            f"In a flow, gather() takes the handles of its own children, and execution {scope.exec_id} gave it "
            "another. Start that flow in this one, and in the same store."
        )
    call = Results(**_reading(scope, own, "gather", BLOCKING), keeps_failures=return_exceptions)
    if return_exceptions:
        call.arguments["return_exceptions"] = values.freeze(True, scope.journal.sealer, "return_exceptions")
    gathered = complete(perform(scope, call, BLOCKING))
    if not return_exceptions:
        return list(gathered)
    for index in gathered["failed"]:  # each in a call of its own, so that raising one makes a retry run that child
        result, error = _outcome(own[index])
        gathered["results"][index] = error or result
    return list(gathered["results"])


def _outcome(handle: FlowHandle[Any]) -> tuple[Any, KitaruExecutionError | None]:
    try:
        return handle.wait(), None
    except KitaruExecutionError as error:
        return None, error

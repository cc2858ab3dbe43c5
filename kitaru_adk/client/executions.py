"""`KitaruClient`: looking at executions and steering them, from any process."""

import builtins
import os
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from kitaru_adk import hints
from kitaru_adk.client import comparison, exports
from kitaru_adk.client.comparison import Comparison
from kitaru_adk.client.periods import period
from kitaru_adk.client.retention import Cleanup, Deletion, age_in_seconds
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import (
    Execution,
    Launcher,
    Live,
    Message,
    Mode,
    PendingWait,
    cancel,
    execution_view,
    find_execution,
    find_flow,
    give_answer,
    handle_or_raise,
    is_flow_loaded,
    pending_waits,
    resume_all,
    send_message,
    wake,
)
from kitaru_adk.settings import StoreLocation, checked_names
from kitaru_adk.store import Store, open_store, search
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

_UNFINISHED = (ExecutionStatus.QUEUED, ExecutionStatus.WAITING, ExecutionStatus.RUNNING)


class KitaruClient:
    """Reads and steers executions from any process, through `executions`.

    `store` is a path or a `postgresql://` URL. By default it is the store that flows use.
    """

    def __init__(self, store: StoreLocation | None = None) -> None:
        self.executions = Executions(open_store(store))


class Executions:
    """`resume`, `retry`, `replay` and `recover` run the flow in this process, until it completes or parks."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, exec_id: str) -> Execution:
        """The execution with this id. A unique prefix will do for a generated id, never for a chosen one."""
        return execution_view(self._store, find_execution(self._store, exec_id))

    def list(
        self,
        *,
        flow: str | None = None,
        status: str | None = None,
        tags: Iterable[str] | None = None,
        since: str | datetime | timedelta | None = None,
        until: str | datetime | timedelta | None = None,
        user_id: str | None = None,
        session_id: str | None = None,
        parent: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> builtins.list[Execution]:
        """Newest first. `tags` must all match. For the next page, pass the last id as `after`.

        `since` and `until` bound the time at which they started. Each is an age, such as "7d", or a date and time.
        `user_id` and `session_id` find those that have a turn of that user or in that session.
        `parent` finds the children of the execution with that id.
        """
        if status is not None and status not in tuple(ExecutionStatus):
            raise KitaruUsageError(f"There is no status {status!r}. Use one of {', '.join(ExecutionStatus)}.")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise KitaruUsageError(f"limit must be 1 or more; got {limit!r}.")
        for name, value in (("user_id", user_id), ("session_id", session_id)):
            if not isinstance(value, str | None):
                raise KitaruUsageError(f"{name} must be a string; got {value!r}.")
        start, end = period(since, until, self._store.database.now())
        wanted = search.Filter(
            flow=getattr(flow, "name", flow),
            status=status,
            tags=checked_names(tags, "tags"),
            since=start,
            until=end,
            user_id=user_id,
            session_id=session_id,
            parent=None if parent is None else find_execution(self._store, parent).exec_id,
        )
        last = None if after is None else find_execution(self._store, after)
        records = search.newest(self._store.database, wanted, after=last, limit=limit and min(limit, 2**32))
        return [execution_view(self._store, record) for record in records]

    def latest(self, *, flow: str | None = None, status: str | None = None) -> Execution:
        """The newest execution, of this flow and with this status if given. With none, raises `KitaruStateError`."""
        for execution in self.list(flow=flow, status=status, limit=1):
            return execution
        wanted = f"{status or ''} execution{f' of flow {flow!r}' if flow else ''}".strip()
        raise KitaruStateError(f"The store {self._store.database.location} has no {wanted}.")

    def pending_waits(self, exec_id: str) -> builtins.list[PendingWait]:
        """The questions that an execution waits on, oldest first. `input` answers one."""
        return pending_waits(self._store, find_execution(self._store, exec_id))

    def diff(self, a: str, b: str) -> Comparison:
        """Two executions side by side, such as a source and its replay."""
        return comparison.compare(self._store, find_execution(self._store, a), find_execution(self._store, b))

    def export(self, exec_id: str, *, to: str | os.PathLike[str]) -> Execution:
        """Write an execution to one file, without its secrets. `import_` reads that file."""
        execution = self.get(exec_id)
        exports.write(self._store, execution.exec_id, Path(to))
        return execution

    def import_(self, path: str | os.PathLike[str]) -> Execution:
        """Add an exported execution. It can be looked at, compared and replayed, and never goes on itself."""
        export = exports.read(Path(path))
        exports.add(self._store, export)
        return self.get(export.contents.execution.exec_id)

    def input(
        self, exec_id: str, *, wait: str, value: Any, by: str | None = None, comment: str | None = None
    ) -> Execution:
        """Answer the wait with this id or name. Nothing runs until the execution is resumed."""
        execution = find_execution(self._store, exec_id)
        give_answer(self._store, execution, wait, value, by, comment)
        wake(self._store, execution)
        return self.get(execution.exec_id)

    def send(self, exec_id: str, name: str, value: Any, *, key: str | None = None) -> Message:
        """Keep a value until a `wait` of this name takes it. Nothing runs here.

        With the `key` of an earlier message of this name it adds nothing, and returns that one.
        """
        return send_message(self._store, find_execution(self._store, exec_id), name, value, key)

    def resume(self, exec_id: str) -> Execution:
        """Continue a queued, waiting or crashed execution. If the flow fails, raises `KitaruExecutionError`."""
        return self._continue(exec_id, "resume", _UNFINISHED)

    def retry(self, exec_id: str) -> Execution:
        """Continue a failed execution, running again only the calls that failed it."""
        return self._continue(exec_id, "retry", (ExecutionStatus.FAILED,))

    def replay(
        self,
        exec_id: str,
        *,
        at: str | None = None,
        flow_overrides: dict[str, Any] | None = None,
        outputs: dict[str, Any] | None = None,
        live: Live = False,
        dry_run: bool = False,
    ) -> Execution:
        """Start a new execution from this one, as `Flow.replay` does."""
        source = find_execution(self._store, exec_id)
        launcher = self._launcher(source)
        mode = Mode.DRY_RUN if dry_run else Mode.REPLAY
        outcome = launcher.definition.run(launcher.replay(source, at, flow_overrides, outputs, mode, live))
        return self.get(handle_or_raise(launcher, outcome).exec_id)

    def cancel(self, exec_id: str) -> Execution:
        """Stop an execution and its unfinished descendants for good. Calls in flight finish, and no other starts."""
        record = find_execution(self._store, exec_id)
        cancel(self._store, record)
        execution = self.get(record.exec_id)
        if execution.status is not ExecutionStatus.CANCELLED:
            raise KitaruStateError(f"Execution {record.exec_id} has completed, so there is nothing to cancel.")
        return execution

    def recover(self, *, flow: str | None = None) -> builtins.list[Execution]:
        """Continue every execution whose owner died or whose wait is over, and return them as they then stand.

        One that fails, or whose flow cannot be loaded, is logged and stops no other.
        """
        flows = None if flow is None else [getattr(flow, "name", flow)]
        outcomes = resume_all(self._store, flows, self._launcher)
        return [self.get(outcome.execution.exec_id) for outcome in outcomes]

    def delete(self, exec_id: str) -> Deletion:
        """Delete a finished execution for good, with the values that nothing else uses."""
        return Cleanup(self._store).delete(exec_id)

    def prune(self, *, older_than: str | timedelta, dry_run: bool = False) -> Deletion:
        """`delete` every execution that ended longer ago than this, such as "30d", unless it is still needed."""
        cleanup, cutoff = Cleanup(self._store), self._store.database.now() - age_in_seconds(older_than, "older_than")
        return cleanup.preview(cutoff) if dry_run else cleanup.prune(cutoff)

    def _continue(self, exec_id: str, verb: str, statuses: tuple[ExecutionStatus, ...]) -> Execution:
        while True:
            execution = find_execution(self._store, exec_id)
            if (
                execution.imported
                or execution.status not in statuses
                or self._store.executions.has_live_owner(execution)
            ):
                raise self._refusal(execution, verb)
            launcher = self._launcher(execution)
            if outcome := launcher.definition.run(launcher.resume(execution)):
                return self.get(handle_or_raise(launcher, outcome).exec_id)

    def _refusal(self, execution: ExecutionRecord, verb: str) -> KitaruStateError:
        exec_id = execution.exec_id
        if execution.status == ExecutionStatus.RUNNING and self._store.executions.has_live_owner(execution):
            return KitaruStateError(
                f"Cannot {verb} execution {exec_id}: a live process is running it. Wait, or cancel it."
            )
        if execution.taken_over_by is not None and not execution.imported:
            instead = hints.command(self._store, "get", execution.taken_over_by)
            return KitaruStateError(
                f"Cannot {verb} execution {exec_id}: its replay {execution.taken_over_by} has taken it over. "
                f"Go on with that one; see `{instead}`."
            )
        if execution.imported:
            instead = hints.replay_of_import(self._store, exec_id)
            return KitaruStateError(f"Cannot {verb} execution {exec_id}: it was imported. Use `{instead}`.")
        better = {"failed": "retry", "completed": "replay", "cancelled": "replay"}.get(execution.status, "resume")
        instead = hints.command(self._store, better, exec_id)
        stands = "has crashed" if execution.status == ExecutionStatus.RUNNING else f"is {execution.status}"
        return KitaruStateError(f"Cannot {verb} execution {exec_id}: it {stands}. Use `{instead}`.")

    def _launcher(self, execution: ExecutionRecord) -> Launcher:
        if execution.imported and not is_flow_loaded(execution.flow):
            raise KitaruStateError(
                f"Execution {execution.exec_id} was imported, and an import names no code to run. Import its flow "
                f"{execution.flow!r} first, or use `{hints.replay_of_import(self._store, execution.exec_id)}`."
            )
        return Launcher(find_flow(self._store, execution), self._store)

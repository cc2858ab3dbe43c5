"""Replaying an exported execution against today's code, with nothing really called."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kitaru_adk.client import comparison, exports
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import Flow, FlowHandle, Host, Launcher, Mode, Options, find_execution, key_after_export
from kitaru_adk.store import Store, children, open_store
from kitaru_adk.store.records import CheckpointStatus, ExecutionRecord, ExecutionStatus, WaitRecord, WaitStatus
from kitaru_adk.values import View


@dataclass(frozen=True)
class StillWaiting:
    """The flow came to the wait at which the exported execution was parked."""

    name: str


def replay_export(flow: Flow[Any], path: str | os.PathLike[str], *, outputs: dict[str, Any] | None = None) -> Any:
    """Run the flow on an export's inputs, results, errors and answers, in a temporary store, and return its result.

    A call that would run, or a new question, raises `AssertionError`. The flow's own error is raised as it is.
    `outputs` gives results by checkpoint name or id, also for calls that the exported execution never came to.
    """
    __tracebackhide__ = True
    if not isinstance(flow, Flow):
        raise KitaruUsageError(f"replay_export() takes a @flow function, then the export's path; got {flow!r}.")
    export = exports.read(Path(path))
    waits = [wait for contents in export.family for wait in contents.waits]
    parked_at = {key_after_export(wait) for wait in waits if wait.status == WaitStatus.PENDING}
    for wait in waits:
        if wait.status == WaitStatus.WITHDRAWN and wait.settled_at is not None:  # its expiry failed the execution
            wait.status = WaitStatus.EXPIRED

    with tempfile.TemporaryDirectory(prefix="kitaru-adk-") as folder:
        store = open_store(Path(folder, "store.db"))
        exports.add(store, export)
        source = find_execution(store, export.contents.execution.exec_id)
        launcher = Launcher(flow._definition, store, Options(retries=0), Host("test"))
        outcome = flow._definition.run(launcher.replay(source, None, None, outputs, Mode.OFFLINE))
        if outcome.error is not None:
            raise outcome.error
        replay = outcome.execution
        calls = store.executions.checkpoints(replay.number)
        if replay.status == ExecutionStatus.COMPLETED:
            used = {name for call in calls for name in (call.name, call.origin)}
            if unused := (outputs or {}).keys() - used:
                raise AssertionError(f"outputs names {min(unused)!r}, and the flow made no such call.")
            return FlowHandle(launcher, outcome).get()
        family = [replay, *store.database.read(lambda db: children.descendants(db, replay.exec_id))]
        calls = [call for each in family for call in store.executions.checkpoints(each.number)]
        waits = [wait for each in family for wait in store.executions.waits(each.number)]
        asked = [wait for wait in waits if wait.status == WaitStatus.WITHDRAWN]
        would_run = any(call.status == CheckpointStatus.WOULD_RUN for call in calls)
        if asked and not would_run and all(key_after_export(wait) in parked_at for wait in asked):
            return StillWaiting(asked[0].name)
        raise AssertionError("\n".join([f"{path} no longer replays.", *_reasons(store, source, replay, asked)]))


def _reasons(store: Store, source: ExecutionRecord, replay: ExecutionRecord, asked: list[WaitRecord]) -> list[str]:
    lines = [store.load(replay.failure, View.JSON)["message"]]
    for row in comparison.compare(store, source, replay).rows:
        if row.b is not None and row.b.status is CheckpointStatus.WOULD_RUN:
            for change in row.changes:
                if change.what not in ("status", "error"):
                    old, new = change.excerpts()
                    lines += [f"{change.place}:", f"  recorded: {old}", f"  now:      {new}"]
            return [
                *lines,
                f"Undo the change, export a new run, or give its result in outputs={{{row.b.name!r}: ...}}.",
            ]
    if asked:
        lines.append("The export has no answer to a wait with that name, question, schema and metadata.")
    return lines

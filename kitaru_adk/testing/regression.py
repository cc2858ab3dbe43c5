"""Replaying an exported execution against today's code, with nothing really called: a backtest at its strictest."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kitaru_adk.backtests import sandbox
from kitaru_adk.client import comparison, exports
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import Flow, FlowHandle, Host
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointStatus, ExecutionRecord, ExecutionStatus, WaitRecord
from kitaru_adk.store.scratch import ScratchStore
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
    with tempfile.TemporaryDirectory(prefix="kitaru-adk-") as folder:
        store, definition = ScratchStore(Path(folder, "store.db"), None), flow._definition
        source = sandbox.copy_in(store, export)
        replayed = definition.run(sandbox.replay(store, definition, source, Host("test"), outputs=outputs))
        if replayed.outcome.error is not None:
            raise replayed.outcome.error
        replay = replayed.outcome.execution
        if replay.status == ExecutionStatus.COMPLETED:
            used = {name for call in store.executions.checkpoints(replay.number) for name in (call.name, call.origin)}
            if unused := (outputs or {}).keys() - used:
                raise AssertionError(f"outputs names {min(unused)!r}, and the flow made no such call.")
            return FlowHandle(replayed.launcher, replayed.outcome).get()
        if replayed.is_still_waiting:
            return StillWaiting(replayed.asked[0].name)
        reasons = _reasons(store, source, replay, replayed.asked)
        raise AssertionError("\n".join([f"{path} no longer replays.", *reasons]))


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

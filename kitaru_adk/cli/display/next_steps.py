"""What a person can type to move an execution on."""

from datetime import UTC, datetime
from typing import NamedTuple

from kitaru_adk import hints
from kitaru_adk.runtime import Execution, PendingWait
from kitaru_adk.store import Store
from kitaru_adk.store.coordination import limits, workers
from kitaru_adk.store.records import ExecutionStatus


class NextCommand(NamedTuple):
    purpose: str
    command: str


def next_steps(
    store: Store, execution: Execution, waits: list[PendingWait], children: dict[str, int]
) -> list[NextCommand]:
    """`children` counts the execution's children by status."""
    waits_for_children = any(not ExecutionStatus(status).is_finished for status in children)
    steps = _own_steps(store, execution, waits, waits_for_children)
    if children:
        steps.append(NextCommand("To see its children", hints.list_children(store, execution.exec_id)))
    parent = store.executions.get(execution.parent_exec_id) if execution.parent_exec_id else None
    if parent is not None and parent.status == ExecutionStatus.WAITING and store.executions.can_continue(parent):
        steps.append(NextCommand("Its parent is ready to go on", hints.command(store, "resume", parent.exec_id)))
    return steps


def _own_steps(
    store: Store, execution: Execution, waits: list[PendingWait], waits_for_children: bool
) -> list[NextCommand]:
    def step(purpose: str, verb: str, *options: str) -> NextCommand:
        return NextCommand(purpose, hints.command(store, verb, execution.exec_id, *options))

    if execution.imported:
        return [NextCommand("To replay it with your own code", hints.replay_of_import(store, execution.exec_id))]
    if execution.taken_over_by is not None:
        return [NextCommand("A replay has taken it over", hints.command(store, "get", execution.taken_over_by))]
    if execution.status is ExecutionStatus.FAILED:
        return [step("Once the cause is put right", "retry")]
    if execution.crashed:
        return [step("Its process is gone. To continue it", "resume")]
    if execution.status is ExecutionStatus.QUEUED and not workers.serving(store.database, execution.flow_name):
        return [step("No worker has its flow. Start one with `kitaru-adk worker`, or run it here", "resume")]
    if execution.status is not ExecutionStatus.WAITING:
        return []
    steps = [
        step(f"To answer {wait.name}", "input", "--wait", wait.wait_id, "--value", _example(wait), "--resume")
        for wait in waits
    ]
    if execution.wake_at is not None and execution.wake_at <= datetime.now(UTC):
        return [*steps, step("It is ready to go on", "resume")]
    return steps or [step(_what_wakes(store, execution, waits_for_children), "resume")]


def _what_wakes(store: Store, execution: Execution, waits_for_children: bool) -> str:
    if names := limits.awaited_by(store.database, execution._record.number):
        return f"Once its turn has come under the rate limit {', '.join(map(repr, names))}"
    return "Once its children can go on" if waits_for_children else "Once it has slept"


def _example(wait: PendingWait) -> str:
    return "true" if (wait.schema or {}).get("type") == "boolean" else "JSON"

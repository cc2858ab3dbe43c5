"""Executions as JSON. Scripts depend on these names: add to them, and change none."""

from dataclasses import asdict
from typing import Any

from kitaru_adk.cli.display.next_steps import NextCommand
from kitaru_adk.runtime import Checkpoint, Execution, Message, PendingWait
from kitaru_adk.store.records import ExecutionStatus
from kitaru_adk.values import as_json


def summary(execution: Execution) -> dict[str, Any]:
    """What a listing holds: nothing that is large, or slow to load."""
    wait = execution.pending_wait if execution.status is ExecutionStatus.WAITING else None
    return {
        "exec_id": execution.exec_id,
        "flow_name": execution.flow_name,
        "status": execution.status,
        "crashed": execution.crashed,
        "started_at": execution.started_at,
        "ended_at": execution.ended_at,
        "wake_at": execution.wake_at,
        "deadline": execution.deadline,
        "missed_deadline": execution.missed_deadline,
        "original_exec_id": execution.original_exec_id,
        "parent_exec_id": execution.parent_exec_id,
        "taken_over_by": execution.taken_over_by,
        "imported": execution.imported,
        "tags": execution.tags,
        "pending_wait": wait and _wait(wait),
    }


def details(execution: Execution, waits: list[PendingWait], steps: list[NextCommand]) -> dict[str, Any]:
    return summary(execution) | {
        "pending_wait": _wait(waits[0]) if waits else None,
        "pending_waits": [_wait(wait) for wait in waits],
        "messages": [message(each) for each in execution.messages],
        "result": execution.result_json,
        "failure": execution.failure and asdict(execution.failure),
        "metadata": as_json(execution.metadata),
        "usage": asdict(execution.usage),
        "spent_usage": asdict(execution.spent_usage),
        "reused_usage": asdict(execution.reused_usage),
        "checkpoints": [checkpoint(each) for each in execution.checkpoints],
        "next_commands": [step.command for step in steps],
    }


def _wait(wait: PendingWait) -> dict[str, Any]:
    return {
        "wait_id": wait.wait_id,
        "name": wait.name,
        "question": wait.question,
        "schema": as_json(wait.schema),
        "metadata": as_json(wait.metadata),
        "entered_waiting_at": wait.entered_waiting_at,
        "expires_at": wait.expires_at,
        "secret": wait.secret,
        "rejection": wait.rejection,
    }


def message(message: Message) -> dict[str, Any]:
    return {
        "exec_id": message.exec_id,
        "name": message.name,
        "value": as_json(message.value),
        "key": message.key,
        "status": message.status,
        "sent_at": message.sent_at,
        "wait_id": message.wait_id,
        "rejection": message.rejection,
    }


def checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "checkpoint_id": checkpoint.checkpoint_id,
        "parent_id": checkpoint.parent_id,
        "name": checkpoint.name,
        "kind": checkpoint.kind,
        "status": checkpoint.status,
        "reused": checkpoint.reused,
        "paused": checkpoint.paused,
        "reason": checkpoint.reason,
        "attempts": checkpoint.attempts,
        "started_at": checkpoint.started_at,
        "ended_at": checkpoint.ended_at,
        "failure": checkpoint.failure and asdict(checkpoint.failure),
        "usage": checkpoint.usage and asdict(checkpoint.usage),
        "metadata": as_json(checkpoint.metadata),
    }

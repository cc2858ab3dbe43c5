"""Executions as text."""

import collections
import dataclasses
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Final

from rich.text import Text, TextType

import kitaru_adk
from kitaru_adk.cli.display import layout
from kitaru_adk.cli.display.layout import joined, styled
from kitaru_adk.cli.display.next_steps import NextCommand
from kitaru_adk.errors import KitaruExecutionError
from kitaru_adk.runtime import (
    Checkpoint,
    Execution,
    FailureInfo,
    Message,
    PendingWait,
    Usage,
    choices_of,
    usage_in_words,
)
from kitaru_adk.store.records import CheckpointStatus, ExecutionStatus
from kitaru_adk.values import as_json, reads_as_text

_COLOURS: Final = {
    "completed": "green",
    "running": "cyan",
    "waiting": "yellow",
    "failed": "red",
    "crashed": "red",
    "denied": "red",
    "paused": "yellow",
    "set aside": "red",
    "in doubt": "yellow",
    "untracked": "yellow",
    "would run": "magenta",
    "dry run": "magenta",
}
_OUR_FRAME: Final = f'  File "{Path(kitaru_adk.__file__).parent}/'


def listing(executions: list[Execution]) -> Iterator[TextType]:
    tags = "TAGS" if any(execution.tags for execution in executions) else ""
    has_children = any(execution.parent_exec_id for execution in executions)
    titles = ("ID", "FLOW", "STATUS", "STARTED", "TOOK", *(["PARENT"] if has_children else []), tags)
    rows: list[list[TextType]] = [[styled(title, "dim") for title in titles]]
    for execution in executions:
        rows.append(
            [
                styled(execution.exec_id, "bold"),
                execution.flow_name,
                _state(execution),
                layout.local_time(execution.started_at),
                _took(execution),
                *([execution.parent_exec_id or ""] if has_children else []),
                styled(", ".join(execution.tags), "dim"),
            ]
        )
    return layout.table(rows, right={4})


def details(
    execution: Execution,
    waits: list[PendingWait],
    steps: list[NextCommand],
    children: dict[str, int],
    started: dict[str, Execution],
) -> Iterator[TextType]:
    """`children` counts them by status, and `started` has them by the id of the checkpoint that started each."""
    yield joined(styled(execution.exec_id, "bold"), "  ", _state(execution))
    is_asleep = execution.status is ExecutionStatus.WAITING and not waits
    is_delayed = (
        execution.status is ExecutionStatus.QUEUED and execution.wake_at and execution.wake_at > datetime.now(UTC)
    )
    deadline = layout.time_and_distance(execution.deadline) if execution.deadline else None
    yield from layout.indented(
        layout.facts(
            [
                ("flow", execution.flow_name),
                ("child of", execution.parent_exec_id),
                ("children", ", ".join(f"{count} {status}" for status, count in children.items())),
                ("replay of", execution.original_exec_id),
                ("taken over by", execution.taken_over_by),
                ("imported", "from an export" if execution.imported else None),
                ("started", layout.time_and_distance(execution.started_at)),
                ("took", _took(execution)),
                ("wakes", layout.time_and_distance(execution.wake_at) if is_asleep and execution.wake_at else None),
                ("starts", layout.time_and_distance(execution.wake_at) if is_delayed and execution.wake_at else None),
                ("missed deadline" if execution.missed_deadline else "deadline", deadline),
                ("spent", _tokens_in_full(execution.spent_usage)),
                ("reused", _tokens_in_full(execution.reused_usage)),
                ("tags", ", ".join(execution.tags)),
                ("metadata", layout.brief(as_json(execution.metadata)) if execution.metadata else None),
            ]
        )
    )
    yield from layout.section("Checkpoints", _tree(execution, started))
    for wait in waits:
        yield from layout.section(f"Waiting for {wait.name}", _question(wait))
    yield from layout.section("Messages that no wait has taken", _untaken(execution.messages))
    yield from _ending(execution)
    yield from commands(steps)


def commands(steps: list[NextCommand]) -> Iterator[TextType]:
    for step in steps:
        yield from layout.section(f"{step.purpose}:", [styled(step.command, "cyan")])


def _state(execution: Execution) -> Text:
    return _status("crashed" if execution.crashed else "dry run" if _is_dry_run(execution) else execution.status)


def _status(name: str) -> Text:
    name = name.replace("_", " ")
    return styled(name, _COLOURS.get(name, "dim"))


def _is_dry_run(execution: Execution) -> bool:
    """A dry run cancels itself, and keeps where it stopped as its failure."""
    if execution.status is not ExecutionStatus.CANCELLED or not execution.original_exec_id or not execution.failure:
        return False
    failure = execution.failure
    return failure.exception_type == KitaruExecutionError.__name__ and failure.message.startswith("The dry run")


def _took(work: Execution | Checkpoint) -> str:
    return layout.duration((work.ended_at - work.started_at).total_seconds()) if work.ended_at else ""


def _tokens_in_full(usage: Usage) -> str | None:
    return usage_in_words(usage) if usage.total_tokens else None


def _tree(execution: Execution, started: dict[str, Execution]) -> Iterator[TextType]:
    checkpoints = execution.checkpoints
    known = {checkpoint.checkpoint_id for checkpoint in checkpoints}
    children: dict[str | None, list[Checkpoint]] = collections.defaultdict(list)
    for checkpoint in checkpoints:
        children[checkpoint.parent_id if checkpoint.parent_id in known else None].append(checkpoint)

    rows = []
    waiting = [(checkpoint, "", "") for checkpoint in reversed(children[None])]
    while waiting:
        checkpoint, guide, guide_below = waiting.pop()
        rows.append(_row(_as_it_stands(checkpoint, execution), guide, started.get(checkpoint.checkpoint_id)))
        for from_last, child in enumerate(reversed(children[checkpoint.checkpoint_id])):
            branch, below = ("├─ ", "│  ") if from_last else ("└─ ", "   ")
            waiting.append((child, guide_below + branch, guide_below + below))
    return layout.table(rows, right={3, 4})


def _as_it_stands(checkpoint: Checkpoint, execution: Execution) -> Checkpoint:
    """A dry run that stops inside a child has started nothing, so the child's start is not in doubt."""
    if checkpoint.kind == "flow" and checkpoint.status is CheckpointStatus.IN_DOUBT and _is_dry_run(execution):
        return dataclasses.replace(checkpoint, status=CheckpointStatus.WOULD_RUN)
    return checkpoint


def _row(checkpoint: Checkpoint, guide: str, child: Execution | None) -> list[TextType]:
    """The start of a child is over at once, so its row tells how the child stands."""
    if child is not None:
        name = joined(styled(guide, "dim"), checkpoint.name)
        own_id = styled(checkpoint.checkpoint_id, "dim")
        return [name, styled(checkpoint.kind, "dim"), _state(child), _took(child), "", own_id, f"child {child.exec_id}"]
    tokens = checkpoint.usage.total_tokens if checkpoint.usage else 0
    return [
        joined(styled(guide, "dim"), checkpoint.name),
        styled(checkpoint.kind, "dim"),
        _status("paused" if checkpoint.paused else checkpoint.status),
        "" if checkpoint.reused else _took(checkpoint),
        f"{tokens:,} tokens" if tokens else "",
        styled(checkpoint.checkpoint_id, "dim"),
        _why(checkpoint),
    ]


def _why(checkpoint: Checkpoint) -> Text:
    line = Text()
    if checkpoint.reused:
        line.append("reused", "blue")
    elif checkpoint.attempts > 1 and checkpoint.reason:
        line.append(f"attempt {checkpoint.attempts}")
    elif checkpoint.attempts and checkpoint.status not in (CheckpointStatus.WOULD_RUN, CheckpointStatus.DENIED):
        verb = "started" if checkpoint.status in (CheckpointStatus.RUNNING, CheckpointStatus.IN_DOUBT) else "ran"
        line.append(verb if checkpoint.attempts == 1 else f"{verb} {checkpoint.attempts} times")
    if checkpoint.reason:
        line.append(styled(f"{': ' if line else ''}{layout.brief(checkpoint.reason)}"))
    if (failure := checkpoint.failure) and not checkpoint.paused:
        error = f"{failure.exception_type}: {layout.brief(failure.message, 60)}"
        line.append(styled(f"{'  ' if line else ''}{error}", "red"))
    return line


def _question(wait: PendingWait) -> Iterator[TextType]:
    if wait.question:
        yield from layout.paragraph(wait.question, "yellow")
    if choices_of(wait):  # its text has the calls and the answers
        yield from layout.facts([("id", wait.wait_id), ("asked", layout.time_and_distance(wait.entered_waiting_at))])
        return
    schema = as_json(wait.schema) or {"type": "any JSON"}
    yield from layout.facts(
        [
            ("id", wait.wait_id),
            ("answer", layout.brief(schema["type"] if schema.keys() == {"type"} else schema, 600)),
            ("metadata", layout.brief(as_json(wait.metadata), 600) if wait.metadata else None),
            ("asked", layout.time_and_distance(wait.entered_waiting_at)),
            ("expires", layout.time_and_distance(wait.expires_at) if wait.expires_at else None),
            ("last answer", wait.rejection and f"refused: {wait.rejection}"),
        ]
    )


def _untaken(messages: list[Message]) -> Iterator[TextType]:
    rows: list[list[TextType]] = [
        [
            message.name,
            _status(message.status),
            layout.local_time(message.sent_at),
            styled(message.key or "", "dim"),
            layout.brief(as_json(message.value), 60),
            styled(layout.brief(message.rejection or "", 200), "red"),
        ]
        for message in messages
        if message.status != "taken"
    ]
    return layout.table(rows)


def _ending(execution: Execution) -> list[TextType]:
    if execution.status is ExecutionStatus.COMPLETED:
        result = execution.result_json
        text = result if reads_as_text(result) else json.dumps(result, indent=2, ensure_ascii=False)
        return layout.section("Result", layout.paragraph(text))
    if execution.failure is None:
        return []
    if _is_dry_run(execution):
        return layout.section("Dry run", layout.paragraph(execution.failure.message))
    return layout.section("Failure", _failure(execution.failure))


def _failure(failure: FailureInfo) -> list[TextType]:
    """The error, and the last few places in the user's code that it came through."""
    frames: list[list[str]] = []
    in_frame = False
    for line in failure.traceback.split("\n"):
        if line.startswith('  File "'):
            frames.append([line])
        elif in_frame and line.startswith("    ") and len(frames[-1]) == 1:
            frames[-1].append(line)
        in_frame = line.startswith('  File "')
    places = [frame for frame in frames if not frame[0].startswith(_OUR_FRAME) and "/site-packages/" not in frame[0]]
    return [
        *layout.paragraph(f"{failure.exception_type}: {failure.message}", "red"),
        *(styled(line, "dim") for frame in places[-4:] for line in frame),
    ]

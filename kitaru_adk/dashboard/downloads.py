"""Values that are too large for a page, and the files in messages. Secrets are hidden in them as on the pages."""

import dataclasses
import json
import mimetypes
import sys
from typing import Any, Final

from fastapi import HTTPException, Response

from kitaru_adk.client.conversations import Turn
from kitaru_adk.dashboard import calls, messages
from kitaru_adk.dashboard.questions import Question
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord
from kitaru_adk.values import View

IMAGE_TYPES: Final = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""Those that can hold no script. Any other file is only ever saved."""


def of_section(store: Store, execution: ExecutionRecord, slot: str | None, title: str) -> Response:
    record = None if slot is None else _call(store, execution, slot)
    if title == "Failure":
        return _saved(store.load((record or execution).failure, View.JSON), title)
    sections = calls.sections(store, execution, record, most=sys.maxsize) if record else calls.of_flow(store, execution)
    for section in sections:
        if section.title == title:
            content = section.content
            return _saved(dataclasses.asdict(content)["messages"] if section.is_conversation else content, title)
    raise HTTPException(404, f"There is nothing called {title!r} to download there.")


def of_question(question: Question) -> Response:
    asked = {"question": question.text, "tool": question.tool, "arguments": question.arguments}
    answer = question.settlement and question.settlement.value
    return _saved(asked | {"details": question.details, "answer": answer}, "question")


def of_message(store: Store, execution: ExecutionRecord, position: int) -> Response:
    if (message := messages.at(store, execution, position)) is None:
        raise HTTPException(404, f"Execution {execution.exec_id} has no message {position}.")
    return _saved(message.value, "message")


def of_attachment(store: Store, execution: ExecutionRecord, slot: str, digest: str) -> Response:
    said = Turn(store, execution, _call(store, execution, slot)).messages
    for file in (part.value for message in said for part in message.parts if part.kind == "attachment"):
        if file.digest == digest and file.mime_type in IMAGE_TYPES:
            return Response(file.data, media_type=file.mime_type)
        if file.digest == digest:
            return _file(file.data, f"attachment{mimetypes.guess_extension(file.mime_type) or ''}")
    raise HTTPException(404, "That turn has no such file.")


def _call(store: Store, execution: ExecutionRecord, slot: str) -> CheckpointRecord:
    for record in store.executions.checkpoints(execution.number):
        if record.slot == slot:
            return record
    raise HTTPException(404, f"Execution {execution.exec_id} has no checkpoint {slot!r}.")


def _saved(value: Any, title: str) -> Response:
    text, suffix = (
        (value, "txt") if isinstance(value, str) else (json.dumps(value, indent=2, ensure_ascii=False), "json")
    )
    return _file(text.encode(errors="backslashreplace"), f"{title.lower().replace(' ', '-')}.{suffix}")


def _file(data: bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(data, media_type="application/octet-stream", headers=headers)

"""What the forms do. Work is only queued here: a worker runs it."""

import secrets
import threading
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from kitaru_adk import hints, settings
from kitaru_adk.client.executions import Executions
from kitaru_adk.dashboard import questions, rendering
from kitaru_adk.dashboard.guard import checked_form
from kitaru_adk.dashboard.pages import TheStore, found
from kitaru_adk.errors import KitaruError, KitaruStateError
from kitaru_adk.runtime import queue_replay, wake
from kitaru_adk.store.records import ExecutionStatus

router: Final = APIRouter()

Fields = Annotated[dict[str, str], Depends(checked_form)]

_replays: Final[dict[tuple[str, str, str | None], str]] = {}
"""The execution that each replay form has made, so that sending the form again makes no other."""
_replaying: Final = threading.Lock()


@router.post("/retry")
def retry(store: TheStore, fields: Fields) -> Response:
    record = found(store, fields.get("execution", ""))
    if record.imported:
        instead = hints.replay_of_import(store, record.exec_id)
        raise KitaruStateError(f"Cannot retry execution {record.exec_id}: it was imported. Use `{instead}`.")
    if record.status != ExecutionStatus.FAILED:
        raise KitaruStateError(f"Cannot retry execution {record.exec_id}: it is {record.status}, not failed.")
    store.attempts.requeue(record)
    wake(store, record)
    return _go_to(rendering.execution_link(record.exec_id))


@router.post("/cancel")
def cancel(store: TheStore, fields: Fields) -> Response:
    record = found(store, fields.get("execution", ""))
    Executions(store).cancel(record.exec_id)
    return _go_to(rendering.execution_link(record.exec_id))


@router.post("/replay")
def replay(store: TheStore, fields: Fields) -> Response:
    source, at = found(store, fields.get("execution", "")), fields.get("at")
    form = fields.get("once") or secrets.token_hex(), source.exec_id, at
    with _replaying:
        if form not in _replays:
            _replays[form] = queue_replay(store, source, at=at).exec_id
    return _go_to(rendering.execution_link(_replays[form]))


@router.post("/answer")
def answer(request: Request, store: TheStore, fields: Fields) -> Response:
    question_id, back = settings.checked_name(fields.get("id", ""), "A question's id"), fields.get("back", "")
    question = questions.find(store, fields.get("execution"), question_id)
    try:
        question.answer(store, fields)
    except KitaruError as error:
        question = questions.find(store, question.exec_id, question_id)  # someone else may just have settled it
        typed = question.form.echo(fields) | {"comment": fields.get("comment", "")}
        shown = {"question": question, "whole": not back, "typed": typed, "error": error, "back": back}
        return rendering.page(request, store, "question.html", rendering.status_of(error), **shown)
    return _go_to(rendering.link("/question", execution=question.exec_id, id=question_id, back=back))


def _go_to(link: str) -> Response:
    return RedirectResponse(link, status_code=303)

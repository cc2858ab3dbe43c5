"""What the forms do. Work is only queued here: a worker runs it."""

from typing import Annotated, Final

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from kitaru_adk import settings
from kitaru_adk.client.executions import Executions
from kitaru_adk.dashboard import questions, rendering
from kitaru_adk.dashboard.guard import checked_form
from kitaru_adk.dashboard.pages import TheStore, found
from kitaru_adk.errors import KitaruError, KitaruStateError
from kitaru_adk.runtime import queue_replay, wake
from kitaru_adk.store.records import ExecutionStatus

router: Final = APIRouter()

Fields = Annotated[dict[str, str], Depends(checked_form)]


@router.post("/retry")
def retry(store: TheStore, fields: Fields) -> Response:
    record = found(store, fields.get("execution", ""))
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
    queued = queue_replay(store, found(store, fields.get("execution", "")), at=fields.get("at"))
    return _go_to(rendering.execution_link(queued.exec_id))


@router.post("/answer")
def answer(request: Request, store: TheStore, fields: Fields) -> Response:
    question_id, back = settings.checked_name(fields.get("id", ""), "A question's id"), fields.get("back", "")
    question, comment = questions.find(store, fields.get("execution"), question_id), fields.get("comment", "")
    try:
        question.answer(store, question.form.read(fields), comment.strip() or None)
    except KitaruError as error:
        typed, status = question.form.echo(fields) | {"comment": comment}, rendering.status_of(error)
        return rendering.page(
            request, store, "question.html", status, question=question, whole=True, typed=typed, error=error, back=back
        )
    if back == "execution" and question.exec_id:
        return _go_to(rendering.execution_link(question.exec_id))
    return _go_to(rendering.link("/inbox", answered=question.exec_id))


def _go_to(link: str) -> Response:
    return RedirectResponse(link, status_code=303)

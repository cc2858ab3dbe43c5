"""The pages. None of them changes anything."""

from typing import Annotated, Final

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response

from kitaru_adk import settings
from kitaru_adk.client import comparison
from kitaru_adk.client.executions import Executions
from kitaru_adk.dashboard import panel, questions, rendering, standing
from kitaru_adk.dashboard.paging import page_of
from kitaru_adk.dashboard.timeline import STATES, Timeline
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime import execution_view, find_execution
from kitaru_adk.store import Store, open_existing_store
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

_EXECUTIONS_ON_A_PAGE: Final = 50
_MOST_FLOWS: Final = 200

router: Final = APIRouter()


def _store() -> Store:
    try:
        return open_existing_store()
    except KitaruStateError as error:
        raise HTTPException(404, str(error)) from None


TheStore = Annotated[Store, Depends(_store)]
PageNumber = Annotated[int | None, Query(ge=1, le=10**6)]


def found(store: Store, exec_id: str) -> ExecutionRecord:
    try:
        return find_execution(store, exec_id)
    except KitaruStateError as error:
        raise HTTPException(404, str(error)) from None


@router.get("/")
@router.get("/executions")
def executions(request: Request, flow: str = "", status: str = "", tag: str = "", after: str = "") -> Response:
    shown = {"flow": flow, "status": status, "tag": tag, "after": after, "statuses": list(ExecutionStatus)}
    try:
        store = open_existing_store()
    except KitaruStateError as absence:
        return rendering.bare_page(
            request, "executions.html", 200, **shown, flows=[], rows=[], has_more=False, nothing=str(absence)
        )
    listed = Executions(store).list(
        flow=settings.checked_name(flow, "The flow") if flow else None,
        status=status or None,
        tags=[tag] if tag.strip() else None,
        limit=_EXECUTIONS_ON_A_PAGE + 1,
        after=after or None,
    )
    return rendering.page(
        request,
        store,
        "executions.html",
        200,
        **shown,
        flows=store.executions.flows(_MOST_FLOWS),
        rows=listed[:_EXECUTIONS_ON_A_PAGE],
        has_more=len(listed) > _EXECUTIONS_ON_A_PAGE,
        nothing="No execution matches." if flow or status or tag or after else "No flow has run in this store yet.",
    )


@router.get("/executions/{exec_id:path}")
def execution(
    request: Request,
    store: TheStore,
    exec_id: str,
    call: str | None = None,
    only: str | None = None,
    page: PageNumber = None,
    panel_version: Annotated[str | None, Header()] = None,
) -> Response:
    record = found(store, exec_id or request.query_params.get("id", ""))
    view, timeline = execution_view(store, record), Timeline(store, record)
    if call is not None and call not in timeline.records:
        raise HTTPException(404, f"Execution {record.exec_id} has no checkpoint {call!r}.")
    waits, now = store.executions.waits(record.number), store.database.now()
    asked = [wait for wait in waits if questions.is_open(wait, now)]
    version = panel.version(record, timeline, waits, call)
    if version == panel_version:
        side = None
    elif call is None:
        side = panel.of_flow(store, record, waits)
    else:
        side = panel.of_call(store, record, timeline, timeline.records[call], whole="whole" in request.query_params)
    return rendering.page(
        request,
        store,
        "execution.html",
        execution=view,
        handover=standing.handover(store, record),
        questions=[questions.of_wait(store, record, wait) for wait in asked[: questions.ON_A_PAGE]],
        more_questions=len(asked) - questions.ON_A_PAGE,
        timeline=timeline,
        states=STATES,
        only=only,
        page=timeline.page(page, only=only, showing=call),
        opened=call,
        panel=side,
        panel_version=version,
    )


@router.get("/compare")
def compare(
    request: Request,
    store: TheStore,
    a: str = "",
    b: str = "",
    page: PageNumber = None,
    row: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """`row` is the one whose changes are shown."""
    sides = [found(store, exec_id) for exec_id in (a, b) if exec_id]
    compared = comparison.compare(store, *sides) if a and b else None
    return rendering.page(
        request,
        store,
        "compare.html",
        a=a,
        b=b,
        recent=Executions(store).list(flow=sides[0].flow if sides else None, limit=_EXECUTIONS_ON_A_PAGE),
        found=compared,
        page=compared and page_of(list(enumerate(compared.rows)), page, holding=row or 0),
        opened=row,
    )


@router.get("/inbox")
def inbox(request: Request, store: TheStore, page: PageNumber = None, answered: str | None = None) -> Response:
    """`answered` is the execution whose wait has just been answered."""
    listed, has_more = questions.page(store, page or 1)
    record = store.executions.get(settings.checked_name(answered, "answered")) if answered else None
    return rendering.page(
        request,
        store,
        "inbox.html",
        questions=listed,
        page=page or 1,
        has_more=has_more,
        answered=record,
        handover=record and standing.handover(store, record),
    )


@router.get("/question")
def question(request: Request, store: TheStore, id: str, execution: str | None = None) -> Response:
    """One question, with nothing cut."""
    asked = questions.find(store, execution, settings.checked_name(id, "A question's id"))
    return rendering.page(request, store, "question.html", question=asked, whole=True, typed=None, error=None, back="")

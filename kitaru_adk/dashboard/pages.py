"""The pages. None of them changes anything."""

from typing import Annotated, Any, Final

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response

from kitaru_adk import settings
from kitaru_adk.client import comparison, periods
from kitaru_adk.client.executions import Executions
from kitaru_adk.client.schedules import scheduled_flows
from kitaru_adk.dashboard import chat, children, downloads, messages, overview, panel, questions, rendering, standing
from kitaru_adk.dashboard.paging import page_of
from kitaru_adk.dashboard.timeline import STATES, Timeline
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import Meter, execution_view, find_execution
from kitaru_adk.store import Store, open_existing_store, search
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
def executions(
    request: Request,
    flow: str = "",
    status: str = "",
    tag: str = "",
    after: str = "",
    q: str = "",
    since: str = "",
    until: str = "",
    user: str = "",
    session: str = "",
    parent: str = "",
) -> Response:
    """`q` is the beginning of an id."""
    typed = {"q": q, "flow": flow, "since": since, "until": until, "user": user, "session": session, "tag": tag}
    typed["parent"] = parent
    shown: dict[str, Any] = {"typed": typed, "status": status, "after": after, "statuses": list(ExecutionStatus)}
    shown |= {"flows": [], "rows": [], "turns": {}, "has_more": False, "mistake": None}
    try:
        store = open_existing_store()
    except KitaruStateError as absence:
        return rendering.bare_page(request, "executions.html", 200, **shown, nothing=str(absence))
    is_filtered = status or after or any(typed.values())
    shown["nothing"] = "No execution matches." if is_filtered else "No flow has run in this store yet."
    shown["flows"] = store.executions.flows(_MOST_FLOWS)
    try:
        wanted, last = _filter(store, status, typed), found(store, after) if after else None
    except KitaruUsageError as mistake:
        return rendering.page(request, store, "executions.html", 400, **shown | {"mistake": mistake})
    listed = search.newest(store.database, wanted, after=last, limit=_EXECUTIONS_ON_A_PAGE + 1)
    shown["rows"] = [execution_view(store, record) for record in listed[:_EXECUTIONS_ON_A_PAGE]]
    shown["turns"] = search.first_turns(store.database, listed)
    shown["has_more"] = len(listed) > _EXECUTIONS_ON_A_PAGE
    return rendering.page(request, store, "executions.html", 200, **shown)


def _filter(store: Store, status: str, typed: dict[str, str]) -> search.Filter:
    if status and status not in tuple(ExecutionStatus):
        raise KitaruUsageError(f"There is no status {status!r}. Use one of {', '.join(ExecutionStatus)}.")
    given = {name: settings.checked_name(text.strip(), name) for name, text in typed.items() if text.strip()}
    since, until = periods.period(given.get("since"), given.get("until"), store.database.now())
    return search.Filter(
        flow=given.get("flow"),
        status=status or None,
        tags=[given["tag"]] if "tag" in given else [],
        since=since,
        until=until,
        user_id=given.get("user"),
        session_id=given.get("session"),
        parent=given.get("parent"),
        id_prefix=given.get("q"),
        crashed_is_failed=True,
    )


@router.get("/executions/{exec_id:path}")
def execution(
    request: Request,
    store: TheStore,
    exec_id: str,
    call: str | None = None,
    only: str | None = None,
    page: PageNumber = None,
    find: str = "",
    panel_version: Annotated[str | None, Header()] = None,
) -> Response:
    record = found(store, exec_id or request.query_params.get("id", ""))
    view, timeline = execution_view(store, record), Timeline(store, record)
    if call is not None and call not in timeline.records:
        raise HTTPException(404, f"Execution {record.exec_id} has no checkpoint {call!r}.")
    asked = questions.open_waits(store, record)
    version = panel.version(record, timeline, call)
    if version == panel_version:
        side = None
    elif call is None:
        side = panel.of_flow(store, record, timeline.waits)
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
        meter=Meter.of_family(store, record.exec_id, timeline.calls.records),
        children=children.of(store, record),
        messages=messages.untaken(store, record),
        timeline=timeline,
        states=STATES,
        only=only,
        page=timeline.page(
            page, only=only, containing=find, showing=call or (timeline.focus.slot if timeline.focus else None)
        ),
        find=find,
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
def inbox(request: Request, store: TheStore, page: PageNumber = None) -> Response:
    listed, has_more = questions.page(store, page or 1)
    return rendering.page(request, store, "inbox.html", questions=listed, page=page or 1, has_more=has_more)


@router.get("/question")
def question(request: Request, store: TheStore, id: str, execution: str | None = None, back: str = "") -> Response:
    """One question, open or settled. Nothing is cut, unless it is for the page that `back` names."""
    asked = questions.find(store, execution, settings.checked_name(id, "A question's id"))
    shown = {"question": asked, "whole": not back, "typed": None, "error": None, "back": back}
    return rendering.page(request, store, "question.html", **shown)


@router.get("/conversation")
def conversation(
    request: Request,
    store: TheStore,
    app: str = "",
    user: str = "",
    session: str = "",
    execution: str | None = None,
    before: Annotated[int | None, Query(ge=1, lt=2**63)] = None,
) -> Response:
    """A session across its executions, or else the turns of one execution."""
    record = None if execution is None else found(store, execution)
    shown = chat.of_execution(store, record, before) if record else chat.of_session(store, app, user, session, before)
    context = {"chat": shown, "execution": record, "app": app, "user": user, "session": session, "before": before}
    return rendering.page(request, store, "conversation.html", **context)


@router.get("/overview")
def flow_overview(request: Request, store: TheStore, flow: str = "", period: str = "24h") -> Response:
    """Without a `flow`, that of the newest execution."""
    if period not in overview.PERIODS:
        raise KitaruUsageError(f"There is no period {period!r}. Use one of {', '.join(overview.PERIODS)}.")
    if not flow:
        flow = next((each.flow for each in search.newest(store.database, search.Filter(), limit=1)), "")
    shown = overview.of_flow(store, settings.checked_name(flow, "The flow"), period) if flow else None
    context = {
        "flows": store.executions.flows(_MOST_FLOWS),
        "flow": flow,
        "period": period,
        "periods": overview.PERIODS,
        "schedules": scheduled_flows(store),
    }
    return rendering.page(request, store, "overview.html", overview=shown, **context)


@router.get("/download")
def download(
    store: TheStore,
    execution: str | None = None,
    call: str | None = None,
    section: str = "",
    question: str | None = None,
    message: int | None = None,
) -> Response:
    """The whole of a value that a page cuts short: a section of a call or of the flow, a question or a message."""
    if message is not None:
        return downloads.of_message(store, found(store, execution or ""), message)
    if question is not None:
        return downloads.of_question(questions.find(store, execution, settings.checked_name(question, "A question")))
    return downloads.of_section(store, found(store, execution or ""), call, section)


@router.get("/attachment")
def attachment(store: TheStore, execution: str, call: str, digest: str) -> Response:
    """A file from one of a turn's messages."""
    return downloads.of_attachment(store, found(store, execution), call, digest)

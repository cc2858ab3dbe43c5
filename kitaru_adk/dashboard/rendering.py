"""Filling templates, which escape all that they are given."""

from datetime import datetime
from http import HTTPStatus
from typing import Any, Final
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response

from kitaru_adk import hints
from kitaru_adk.dashboard import excerpts, standing
from kitaru_adk.errors import KitaruBackendError, KitaruError, KitaruUsageError
from kitaru_adk.runtime import moment
from kitaru_adk.store import Store, inbox

_MOST_COUNTED: Final = 99


def page(request: Request, store: Store, template: str, status: int = 200, /, **context: Any) -> Response:
    count = inbox.size(store.database, at_most=_MOST_COUNTED + 1)
    waiting = f"{_MOST_COUNTED}+" if count > _MOST_COUNTED else count
    return bare_page(request, template, status, location=store.database.location, waiting=waiting, **context)


def problem(request: Request, status: int, message: str) -> Response:
    return bare_page(request, "problem.html", status, title=HTTPStatus(status).phrase, message=message)


def bare_page(request: Request, template: str, status: int, /, **context: Any) -> Response:
    """A page that needs no store."""
    query = {name: value for name, value in request.query_params.items() if name != "token"}

    def here(**changes: Any) -> str:
        return link("", **query | changes) or "?"

    shared = {"csrf": getattr(request.state, "form_token", None), "here": here, "whole": "whole" in query}
    text = _templates.get_template(template).render({"location": None, "waiting": 0, **shared, **context})
    return Response(text.encode(errors="backslashreplace"), status, media_type="text/html")


def status_of(error: KitaruError) -> int:
    return 400 if isinstance(error, KitaruUsageError) else 503 if isinstance(error, KitaruBackendError) else 409


def link(path: str, **query: Any) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def execution_link(exec_id: str, **query: Any) -> str:
    if exec_id in (".", ".."):  # a browser takes these out of a path, however they are quoted
        return link("/executions/", id=exec_id, **query)
    return link(f"/executions/{quote(exec_id, safe='')}", **query)


def _duration(start: datetime, end: datetime | None) -> str:
    if end is None:
        return ""
    seconds = max((end - start).total_seconds(), 0)
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


_templates: Final = jinja2.Environment(
    loader=jinja2.PackageLoader("kitaru_adk.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, execution_link=execution_link, duration=_duration, state_of=standing.state)
_templates.globals.update(excerpt=excerpts.of, contrast=excerpts.contrast)
_templates.filters.update(printable=hints.printable, moment=moment, clip=excerpts.clip, thousands="{:,}".format)

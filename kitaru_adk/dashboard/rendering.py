"""Filling templates, which escape all that they are given."""

import secrets
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, Final
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response

from kitaru_adk import hints
from kitaru_adk.dashboard import downloads, excerpts, standing
from kitaru_adk.errors import KitaruBackendError, KitaruError, KitaruUsageError
from kitaru_adk.runtime import dollars, moment, usage_in_words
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
    shared["once"] = secrets.token_urlsafe(12)  # tells a form that is sent twice from two forms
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
    return "" if end is None else _length((end - start).total_seconds())


def _length(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def _clock(time: datetime) -> str:
    """In this machine's zone, with only as much of the date as differs from today's."""
    local, today = time.astimezone(), datetime.now().date()
    day = (
        ""
        if local.date() == today
        else f"{local.day} {local:%b} "
        if local.year == today.year
        else f"{local:%Y-%m-%d} "
    )
    return f"{day}{local:%H:%M:%S}"


def _distance(time: datetime) -> str:
    seconds = (time - datetime.now(UTC)).total_seconds()
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if count := int(abs(seconds) // size):
            span = f"{count} {unit}{'s' * (count > 1)}"
            return f"in {span}" if seconds > 0 else f"{span} ago"
    return "in under a minute" if seconds > 0 else "just now"


_templates: Final = jinja2.Environment(
    loader=jinja2.PackageLoader("kitaru_adk.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, execution_link=execution_link, duration=_duration, state_of=standing.state)
_templates.globals.update(excerpt=excerpts.of, image_types=downloads.IMAGE_TYPES)
_templates.filters.update(printable=hints.printable, clip=excerpts.clip, arguments_line=excerpts.arguments_line)
_templates.filters.update(moment=moment, clock=_clock, distance=_distance, length_of_time=_length)
_templates.filters.update(thousands="{:,}".format, dollars=dollars, usage_in_words=usage_in_words)

"""Who may see a page or send a form, and what a browser may do with a page."""

import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Final

from fastapi import HTTPException, Request, Response

from kitaru_adk.dashboard.rendering import problem

STATIC: Final = "/static"

_MOST_FORM_BYTES: Final = 2**20
# Any port, so that a tunnel works. It is the name that gives a rebound domain away.
_LOOPBACK: Final = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",  # under no-referrer a browser sends forms with `Origin: null`
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, port: int) -> None:
        self.token, self._form_token = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._cookie = f"kitaru_adk_{port}"  # all the ports of a host share their cookies

    async def admit(self, request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        has_link = _matches(request.query_params.get("token"), self.token)
        if not _LOOPBACK.fullmatch(request.headers.get("host", "")):
            response = problem(request, 403, "The dashboard answers only as 127.0.0.1 or localhost.")
        elif has_link or _matches(request.cookies.get(self._cookie), self.token):
            request.state.form_token = self._form_token
            response = await respond(request)
            if has_link:
                response.set_cookie(self._cookie, self.token, httponly=True, samesite="lax")
        elif request.scope["path"].startswith(f"{STATIC}/"):
            response = await respond(request)
        else:
            advice = "Open the link that `kitaru-adk dashboard` printed. Its token is new at each start."
            response = problem(request, 401, advice)
        response.headers.update(_HEADERS)
        return response


async def checked_form(request: Request) -> dict[str, str]:
    """The fields of a form that came from one of our own pages."""
    own = f"http://{request.headers['host']}"
    if request.headers.get("origin", own) != own:
        raise HTTPException(403, "The form came from another site. Nothing was changed.")
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > _MOST_FORM_BYTES:
        raise HTTPException(413, "A form may be 1 MiB. Give a longer answer with `kitaru-adk executions input`.")
    fields = {name: value for name, value in (await request.form()).items() if isinstance(value, str)}
    if not _matches(fields.get("csrf"), request.state.form_token):
        raise HTTPException(403, "The form is not from this dashboard. Nothing was changed; reload its page.")
    return fields


def _matches(given: str | None, secret: str) -> bool:
    return given is not None and given.isascii() and secrets.compare_digest(given, secret)

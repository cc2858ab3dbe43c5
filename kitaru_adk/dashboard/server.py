"""The application, and serving it on the loopback interface."""

import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Final

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from kitaru_adk.dashboard import actions, pages
from kitaru_adk.dashboard.guard import STATIC, Guard, checked_form
from kitaru_adk.dashboard.rendering import problem, status_of
from kitaru_adk.errors import KitaruError, KitaruUsageError

_HOST: Final = "127.0.0.1"


def serve(port: int, announce: Callable[[str], None]) -> None:
    """`announce` is given the link once the port is open."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise KitaruUsageError(f"The dashboard cannot listen on port {port}: {cause}. Choose another --port.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small page waits 40 ms for an ACK
        port = listener.getsockname()[1]
        guard = Guard(port)
        # No access log, which would hold the token.
        config = uvicorn.Config(_application(guard), log_level="warning", access_log=False, timeout_graceful_shutdown=5)
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has stopped
            signal.signal(number, server.handle_exit)
        announce(f"http://{_HOST}:{port}/?token={guard.token}")
        server.run([listener])


def _application(guard: Guard) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(guard.admit)
    app.mount(STATIC, StaticFiles(directory=Path(__file__).parent / "static"))
    app.include_router(pages.router)
    app.include_router(actions.router, dependencies=[Depends(checked_form)])

    @app.exception_handler(KitaruError)
    def refused(request: Request, error: KitaruError) -> Response:
        return problem(request, status_of(error), str(error))

    @app.exception_handler(HTTPException)
    def not_served(request: Request, error: HTTPException) -> Response:
        return problem(request, error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return problem(request, 400, f"The parameter {first['loc'][-1]!r} is wrong. {first['msg']}.")

    return app

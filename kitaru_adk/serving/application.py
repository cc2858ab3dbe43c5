"""ADK's FastAPI app, and what is added to it."""

import contextlib
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from types import FrameType
from typing import Any

from fastapi import FastAPI
from fastapi.middleware import Middleware
from google.adk.cli import api_server
from google.adk.cli.fast_api import get_fast_api_app as adks_app

from kitaru_adk.adk import internals
from kitaru_adk.serving import turns
from kitaru_adk.serving.apps import Apps
from kitaru_adk.serving.recovery import recovering
from kitaru_adk.serving.runs import RunMiddleware, correct_disconnect_warning, is_worth_logging


def get_fast_api_app(*, agents_dir: str, web: bool, **options: Any) -> FastAPI:
    """ADK's `get_fast_api_app`, with the same arguments, in which every app has the `Durable` plugin.

    It adds the header `Idempotency-Key`, SSE ids and the `/turns` routes. During its lifespan it continues turns that
    have crashed or are due, and on SIGTERM it hands its own back.
    """
    app = adks_app(agents_dir=agents_dir, web=web, **options)
    apps = app.state.kitaru_adk = Apps(internals.server_of(app), options)
    app.include_router(turns.router)
    app.user_middleware.append(Middleware(RunMiddleware))  # innermost, so behind ADK's checks of origin and token
    api_server.logger.addFilter(is_worth_logging)
    api_server.logger.addFilter(correct_disconnect_warning)
    outer = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        # Inside the others: a turn may need what the user's lifespan has opened, and ADK's closes the runners.
        async with outer(app) as state, recovering(apps):
            with _set_on_signal(apps.host.leaving):
                yield state

    app.router.lifespan_context = lifespan
    return app


@contextlib.contextmanager
def _set_on_signal(leaving: threading.Event) -> Iterator[None]:
    """A server ends the lifespan only after its open streams, which would each run their turn to its end."""
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    servers_own = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}

    def leave(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        leaving.set()
        servers_own[number](number, frame)

    for number in servers_own:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number, handler in servers_own.items():
            if signal.getsignal(number) is leave:
                signal.signal(number, handler)

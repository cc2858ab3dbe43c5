"""What ADK's `/run` and `/run_sse` gain: `Idempotency-Key`, the turn's id, SSE ids, and statuses for refusals."""

import logging
from typing import Final

import orjson
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kitaru_adk.adk.exchange import Conflict, Exchange, HandedBack, UnknownEvent, current_exchange
from kitaru_adk.adk.served.reading import NOTICE

_DATA: Final = b"data: "
_TURN_HEADER: Final = "Turn-Id"
_ABORTING: Final = "Client disconnected. Aborting agent run for session %s."


class RunMiddleware:
    """ADK's own handlers still do the work. They are told of the request, and heard from, through an `Exchange`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_run(scope):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        key = headers.get("idempotency-key")
        if key is not None and not key.strip():
            detail = "The header Idempotency-Key is blank. Give each message a key of its own, or leave the header out."
            return await JSONResponse({"detail": detail}, 400)(scope, receive, send)
        response = _Response(key, send)
        if scope["path"].endswith("/run_sse"):
            response.exchange.last_event_id = headers.get("last-event-id") or None
        token = current_exchange.set(response.exchange)
        try:
            await self._app(scope, receive, response.send)
        except Conflict:
            if not response.is_refused:
                raise
        except HandedBack as error:
            if not response.is_stream:  # a stream lets it out only if its client has left
                await JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})(scope, receive, send)
        except Exception:
            # Starlette's own answer is made outside all middleware, so it would not name the turn to retry.
            if response.is_unanswered and not _answers_errors_itself(scope["app"]):
                await PlainTextResponse("Internal Server Error", 500)(scope, receive, response.send)
            raise
        finally:
            current_exchange.reset(token)
        if response.is_refused:
            conflict = response.exchange.conflict
            status = 400 if isinstance(conflict, UnknownEvent) else 409
            await JSONResponse({"detail": str(conflict)}, status)(scope, receive, send)
        else:
            await response.begin()  # also if the client has left by now: other middleware waits for it
        return None


def is_worth_logging(record: logging.LogRecord) -> bool:
    """ADK logs a traceback for each stream that ends with an error. A deploy or a refusal is no fault."""
    return not (record.exc_info and isinstance(record.exc_info[1], HandedBack | Conflict))


def correct_disconnect_warning(record: logging.LogRecord) -> bool:
    """ADK warns that it aborts the run of a client that has left. A durable turn goes on."""
    if current_exchange.get() is not None and record.msg == _ABORTING:
        record.msg = "Client disconnected. The turn of session %s goes on."
        record.levelno, record.levelname = logging.INFO, "INFO"
    return logging.getLogger(record.name).isEnabledFor(record.levelno)


def _answers_errors_itself(app: Starlette) -> bool:
    return app.debug or not {500, Exception}.isdisjoint(app.exception_handlers)


def _is_run(scope: Scope) -> bool:
    if scope["type"] != "http" or scope["method"] != "POST":
        return False
    return not {"/run", "/run_sse"}.isdisjoint((scope["path"], scope["path"].removeprefix(scope.get("root_path", ""))))


class _Response:
    """`/run_sse` says 200 before it asks the runner. That is held back until the request has been admitted."""

    def __init__(self, key: str | None, send: Send) -> None:
        self.exchange = Exchange(request_id=key, on_admitted=self._admitted)
        self._send = send
        self._start: Message | None = None
        self._has_status = False
        self.is_stream = False
        self._turn_id: str | None = None

    @property
    def is_refused(self) -> bool:
        return self.exchange.conflict is not None and self._turn_id is None

    @property
    def is_unanswered(self) -> bool:
        """Whether the request has a turn, and no response has begun."""
        return self._turn_id is not None and not self._has_status

    async def send(self, message: Message) -> None:
        if self.is_refused:
            return
        if message["type"] == "http.response.start":
            self._start, self._has_status = message, True
            self.is_stream = Headers(raw=message["headers"]).get("content-type", "").startswith("text/event-stream")
            self.exchange.has_session = self.is_stream  # or ADK would have said 404
            return
        await self.begin()
        if self.is_stream and message.get("body", b"").startswith(_DATA):
            message = {**message, "body": self._with_id(message["body"])}
        await self._send(message)

    async def _admitted(self, turn_id: str) -> None:
        self._turn_id = turn_id
        await self.begin()

    async def begin(self) -> None:
        start, self._start = self._start, None
        if start is None:
            return
        if self._turn_id is not None:
            MutableHeaders(scope=start).update(
                {_TURN_HEADER: self._turn_id, "Access-Control-Expose-Headers": _TURN_HEADER}
            )
        await self._send(start)

    def _with_id(self, chunk: bytes) -> bytes:
        try:
            event = orjson.loads(chunk[len(_DATA) :])
        except orjson.JSONDecodeError:  # an error's text may hold half a surrogate pair
            return chunk
        if "id" not in event or event.get("partial") or NOTICE in event.get("customMetadata", ()):
            return chunk
        # ADK sends an event with artifacts in two halves. A client has all of it only after the second.
        if event["id"] in self.exchange.with_artifacts and not event["actions"].get("artifactDelta"):
            return chunk
        return id_line(event["id"]) + chunk


def id_line(event_id: str) -> bytes:
    """Empty for an id that SSE cannot carry: a custom agent may choose any."""
    return f"id: {event_id}\n".encode() if event_id.isascii() and event_id.isprintable() else b""

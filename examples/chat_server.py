"""A durable chat over server-sent events. Kill the server mid-answer, start it again, and the answer goes on.

    python examples/chat_server.py [--mode live] [--port 8000]
    curl -N 'http://127.0.0.1:8000/chats/demo/messages/1?text=Where+is+my+order'

The client numbers its messages, and each is one execution, so repeating a request never repeats its work. A client
that reconnects with Last-Event-ID, as a browser's EventSource does, gets only the events after that one.
"""

import argparse
import asyncio
import json
import socket
from collections.abc import AsyncIterator
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, Header, Query
from fastapi.responses import StreamingResponse
from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.events import Event
from google.adk.models import LlmRequest
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    KitaruError,
    flow,
    require_google_credentials,
)
from kitaru_adk.testing import ScriptedModel, call, last_tool_result


async def track_order(order_id: str) -> dict[str, str]:
    """Ask the carrier where an order is."""
    print(f"Tracking {order_id}", flush=True)
    await asyncio.sleep(0.5)  # a slow service: time to disconnect, or to kill the server
    return {"place": "Oslo"}


def offline_reply(request: LlmRequest) -> Any:
    if request.contents[-1].parts[0].function_response is None:
        return call("track_order", order_id="A-17")
    asked = sum(1 for content in request.contents if content.role == "user" and content.parts[0].text)
    return f"Answer {asked}: your order is in {last_tool_result(request)['place']}."


def server_sent(kind: str, data: Any, event_id: str | None = None) -> str:
    return (f"id: {event_id}\n" if event_id else "") + f"event: {kind}\ndata: {json.dumps(data)}\n\n"


def describe(event: Event) -> str:
    parts = (event.content and event.content.parts) or ()
    text = "".join(part.text for part in parts if part.text and not part.thought)
    if event.partial:  # it is not recorded, so it gets no id to resume from
        return server_sent("partial", {"text": text})
    calls = [tool_call.name for tool_call in event.get_function_calls()]
    results = [result.response for result in event.get_function_responses()]
    return server_sent("message", {"text": text, "calls": calls, "results": results}, event.id)


def create_app(model: Any) -> FastAPI:
    agent = LlmAgent(name="support", model=model, instruction="Help with the user's order, A-17.", tools=[track_order])
    runner = KitaruADKRunner(Runner(app_name="chat", agent=agent, session_service=SqliteSessionService("chats.db")))
    app = FastAPI()

    @flow
    async def reply(chat: str, text: str) -> str:
        streaming = {"run_config": RunConfig(streaming_mode=StreamingMode.SSE)}
        result = await runner.run(ADKRunRequest(user_id="guest", session_id=chat, message=text, run_kwargs=streaming))
        return result.final_text

    async def events(chat: str, number: int, text: str, after: str | None) -> AsyncIterator[str]:
        try:
            # This starts the execution, continues it if it crashed, or follows it if it is running or over.
            # Each way, its events come from the first, with the ids that they had before.
            async for event in reply.with_options(exec_id=f"{chat}-{number}").stream(chat, text):
                if after is None:
                    yield describe(event)
                elif event.id == after and not event.partial:
                    after = None
        except KitaruError as error:
            yield server_sent("failed", {"error": str(error)})
        else:
            unknown = {"error": f"This answer has no event {after!r}. Ask again without Last-Event-ID."}
            yield server_sent("done", {}) if after is None else server_sent("failed", unknown)

    @app.get("/chats/{chat}/messages/{number}")
    async def message(
        chat: str,
        number: int,
        text: Annotated[str, Query(min_length=1)],
        last_event_id: Annotated[str | None, Header()] = None,
    ) -> StreamingResponse:
        return StreamingResponse(events(chat, number, text, last_event_id or None), media_type="text/event-stream")

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=["offline", "live"], default="offline")
    parser.add_argument("--model", default="gemini-2.5-flash", help="for --mode live")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    options = parser.parse_args()
    try:
        if options.mode == "live":
            require_google_credentials()
        listener = socket.create_server(("127.0.0.1", options.port))
    except (KitaruError, OSError, OverflowError) as error:
        parser.error(str(error))
    app = create_app(options.model if options.mode == "live" else ScriptedModel(offline_reply))
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()

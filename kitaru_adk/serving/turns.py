"""The routes that list, follow and cancel a session's turns. They read the store, so any replica can answer."""

import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Header, HTTPException, Request
from fastapi.responses import StreamingResponse
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from pydantic import BaseModel, Field

from kitaru_adk.adk import internals
from kitaru_adk.adk.exchange import UnknownEvent
from kitaru_adk.adk.served.flows import session_key
from kitaru_adk.adk.served.live import live_turns
from kitaru_adk.adk.served.plugin import ServedRunner
from kitaru_adk.adk.served.reading import NOTICE, Reader
from kitaru_adk.runtime import ASYNC
from kitaru_adk.serving.runs import id_line
from kitaru_adk.store import open_store, served
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus

router: Final = APIRouter(prefix="/apps/{app_name}/users/{user_id}/sessions/{session_id}/turns")


class Turn(BaseModel):
    """One message's execution. Times are seconds since the epoch, as in ADK's events."""

    id: str
    status: ExecutionStatus
    started_at: float = Field(serialization_alias="startedAt")
    ended_at: float | None = Field(serialization_alias="endedAt")


@dataclass(frozen=True)
class _Session:
    app: ServedRunner
    key: str

    async def turn(self, turn_id: str) -> ExecutionRecord:
        store = open_store(self.app.store)
        execution = await ASYNC.run(store.database, store.executions.get, turn_id) if turn_id.isalnum() else None
        if execution is None or execution.session_key != self.key:
            raise HTTPException(404, f"Turn not found: {turn_id}")
        return execution

    async def successor(self, execution: ExecutionRecord) -> ExecutionRecord:
        """The execution that has a turn's work: its own, or the replay that has repaired it."""
        if execution.taken_over_by is None:
            return execution
        launcher = self.app.launcher()
        return await ASYNC.run(launcher.store.database, launcher.last_to_take_over, execution)

    async def describe(self, execution: ExecutionRecord) -> Turn:
        latest = await self.successor(execution)
        status = ExecutionStatus(latest.status)
        return Turn(id=execution.exec_id, status=status, started_at=execution.started_at, ended_at=latest.ended_at)


async def _session(request: Request, app_name: str, user_id: str, session_id: str) -> _Session:
    return _Session(await request.app.state.kitaru_adk.served(app_name), session_key(app_name, user_id, session_id))


_InSession = Annotated[_Session, Depends(_session)]


@router.get("")
async def list_turns(app_name: str, user_id: str, session_id: str, session: _InSession) -> list[Turn]:
    """The session's turns, in order of arrival."""
    database = open_store(session.app.store).database
    found = await ASYNC.run(database, served.of_session, database, session.key)
    if not found and not await session.app.runner.session_service.get_session(
        app_name=app_name, user_id=user_id, session_id=session_id, config=GetSessionConfig(num_recent_events=0)
    ):
        raise HTTPException(404, "Session not found")
    return [await session.describe(execution) for execution in found]


@router.get("/{turn_id}/events")
async def follow_turn(
    turn_id: str, session: _InSession, last_event_id: Annotated[str | None, Header()] = None
) -> StreamingResponse:
    """The turn's events after `Last-Event-ID`, as server-sent events, until it ends or waits."""
    await session.turn(turn_id)
    reader = Reader(session.app.launcher(), turn_id, session.app.runner.agent.name)
    if last_event_id:
        try:
            await reader.skip_to(last_event_id)
        except UnknownEvent as error:
            raise HTTPException(400, str(error)) from None
    return StreamingResponse(_stream(reader), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


@router.post("/{turn_id}/cancel")
async def cancel_turn(turn_id: str, session: _InSession) -> Turn:
    """Stop the turn, without waiting for a tool in flight. One that has ended is left as it is."""
    if (execution := await session.successor(await session.turn(turn_id))).ended_at is None:
        await live_turns(open_store(session.app.store)).cancel(execution)
    return await session.describe(await session.turn(turn_id))


async def _stream(reader: Reader) -> AsyncIterator[bytes]:
    try:
        async with contextlib.aclosing(reader.events()) as events:
            async for event in events:
                yield _server_sent(event)
    except Exception as error:  # in the form that /run_sse gives it
        kind = type(error).__name__
        details = {"error_type": kind, "error_message": str(error), "timestamp": time.time()}
        yield f"data: {json.dumps({'error': f'{kind}: {error}', 'error_details': details})}\n\n".encode()


def _server_sent(event: Event) -> bytes:
    """In two halves if it has both content and artifacts, as `/run_sse` sends it."""
    halves = [event]
    if event.actions.artifact_delta and event.content and event.content.parts:
        without_artifacts = event.actions.model_copy(update={"artifact_delta": {}})
        halves = [event.model_copy(update={"actions": without_artifacts}), event.model_copy(update={"content": None})]
    *first, last = (b"data: " + internals.json_for_clients(half) + b"\n\n" for half in halves)
    is_recorded = not (event.partial or NOTICE in (event.custom_metadata or ()))
    return b"".join([*first, id_line(event.id) if is_recorded else b"", last])

"""The session service that a recorded runner sees."""

import contextvars
from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig, ListSessionsResponse
from google.adk.sessions.session import Session

from kitaru_adk.adk import internals
from kitaru_adk.adk.sessions.transcript import Transcript

collector: contextvars.ContextVar[tuple[Transcript | None, list[Event]] | None] = contextvars.ContextVar(
    "kitaru_adk.appended_events", default=None
)
"""While a tool runs: its transcript, and a list for the events that the tool itself appends to that session."""


class RecordingSessionService(BaseSessionService):
    """Serves one session from memory, and writes what is appended to it into a transcript. Others are the real ones."""

    def __init__(self, real: BaseSessionService, session: Session, transcript: Transcript) -> None:
        self.real, self.session, self.transcript = real, session, transcript
        self._runner_has_it = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def _is_private(self, app_name: str, user_id: str, session_id: str) -> bool:
        return (app_name, user_id, session_id.strip()) == (self.session.app_name, self.session.user_id, self.session.id)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        if not self._is_private(app_name, user_id, session_id):
            return await self.real.get_session(app_name=app_name, user_id=user_id, session_id=session_id, config=config)
        if not self._runner_has_it and config is None:
            self._runner_has_it = True
            return self.session
        session = self.session.model_copy(deep=True)
        if config and config.after_timestamp:
            session.events = [event for event in session.events if event.timestamp >= config.after_timestamp]
        if config and config.num_recent_events is not None:
            session.events = session.events[max(len(session.events) - config.num_recent_events, 0) :]
        return session

    async def append_event(self, session: Session, event: Event) -> Event:
        if not self._is_private(session.app_name, session.user_id, session.id):
            return await self.real.append_event(session, event)
        if event.partial:
            return event
        if (collecting := collector.get()) and collecting[0] is self.transcript:
            collecting[1].append(event.model_copy(deep=True))
        earlier = self.transcript.adopt(event)
        for holder in (session,) if session is self.session else (session, self.session):
            await super().append_event(holder, event)
            holder.last_update_time = event.timestamp
        self.transcript.write(event, earlier, self.session.state)
        return event

    async def create_session(self, **arguments: Any) -> Session:
        return await self.real.create_session(**arguments)

    async def list_sessions(self, **arguments: Any) -> ListSessionsResponse:
        return await self.real.list_sessions(**arguments)

    async def delete_session(self, **arguments: Any) -> None:
        await self.real.delete_session(**arguments)

    async def get_user_state(self, **arguments: Any) -> dict[str, Any]:
        return await self.real.get_user_state(**arguments)


def transcript_of(context: Any) -> Transcript | None:
    """The transcript of the run that an invocation's, a callback's or a tool's context belongs to."""
    service = getattr(internals.invocation(context) or context, "session_service", None)
    return service.transcript if isinstance(service, RecordingSessionService) else None

"""The session service that a recorded runner sees."""

import contextvars
import copy
from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig, ListSessionsResponse
from google.adk.sessions.session import Session

from kitaru_adk.adk import internals
from kitaru_adk.adk.sessions.publication import Publication
from kitaru_adk.adk.sessions.services import recent
from kitaru_adk.adk.sessions.transcript import Transcript

collector: contextvars.ContextVar[tuple[Transcript | None, list[Event]] | None] = contextvars.ContextVar(
    "kitaru_adk.appended_events", default=None
)
"""While a tool runs: its transcript, and a list for the events that the tool itself appends to that session."""


class RecordingSessionService(BaseSessionService):
    """Serves one session from memory, and writes what is appended to it into a transcript. Others are the real ones.

    A turn's own session has a `publication`, which each event is handed to before ADK goes on.
    """

    def __init__(
        self,
        real: BaseSessionService,
        session: Session,
        transcript: Transcript,
        publication: Publication | None = None,
        window: GetSessionConfig | None = None,
    ) -> None:
        """With a `window`, the session lacks older events. They are read if anyone asks for more than the window."""
        self.real = real
        self.transcript = transcript
        self._publication = publication
        if transcript.newer is None and (inside := collector.get()) and inside[0] is not None:
            transcript.newer = inside[0].newer  # an `AgentTool` passes the writes of its run on to the turn
        self._hides_caches = publication is not None and not publication.publisher.may_delete_caches
        if self._hides_caches:
            without_cache = {"cache_metadata": None}
            session.events = [e.model_copy(update=without_cache) if e.cache_metadata else e for e in session.events]
        self.session = session
        self._window = window
        self._starting_state = copy.deepcopy(session.state)
        self._runners: Session | None = None
        """The object that the runner works on. Its state also holds writes that no event has yet."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def _is_private(self, app_name: str, user_id: str, session_id: str) -> bool:
        return (app_name, user_id, session_id.strip()) == (self.session.app_name, self.session.user_id, self.session.id)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        if not self._is_private(app_name, user_id, session_id):
            return await self.real.get_session(app_name=app_name, user_id=user_id, session_id=session_id, config=config)
        if self._window is not None and config != self._window:
            await self._read_the_rest()
        if self._runners is None:
            self._runners = self.session if config is None else recent(self.session, config)
            return self._runners
        state = dict(self._starting_state)
        for stored in self.transcript.events:
            state.update(stored.event.actions.state_delta)
        if newer := self.transcript.newer:
            state.update(newer.values)
        return recent(self.session.model_copy(update={"state": state}), config)

    async def _read_the_rest(self) -> None:
        assert self._publication is not None
        earlier = await self._publication.publisher.events_before(self.session.events[0])
        if self._window is not None:  # a call beside this one may have been quicker
            self._window = None
            self.session.events[:0] = earlier

    async def append_event(self, session: Session, event: Event) -> Event:
        if not self._is_private(session.app_name, session.user_id, session.id):
            return await self.real.append_event(session, event)
        if event.partial:
            return event
        if (collecting := collector.get()) and collecting[0] is self.transcript:
            collecting[1].append(event.model_copy(deep=True))
        if self._hides_caches:
            event.cache_metadata = None
        earlier = self.transcript.adopt(event)
        for holder in (session,) if session is self.session else (session, self.session):
            await super().append_event(holder, event)
            holder.last_update_time = event.timestamp
        self.transcript.write(event, earlier, self.session.state)
        await self._publish(self.transcript.events[-1].event, is_recorded=earlier is not None)
        return event

    async def _publish(self, event: Event, *, is_recorded: bool) -> None:
        transcript = self.transcript
        # Under `runner_call` every call runs again, so even an event that was made before holds a new write.
        is_recorded = is_recorded and transcript.history_rules
        transcript.note_writes(event.actions.state_delta, is_recorded=is_recorded)
        if self._publication is not None:
            await self._publication.add(event, at_once=transcript.history_rules)
        if not (is_recorded and transcript.expected.remaining):
            transcript.show_newer_state((self._runners or self.session).state)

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

"""ADK's `VertexAiSessionService` over a fake client, which contacts nothing."""

import contextlib
import datetime
import re
import sys
from types import SimpleNamespace

from google.adk.sessions import VertexAiSessionService
from google.genai.errors import ClientError

ENGINE = "projects/p/locations/l/reasoningEngines/123"


class _Sessions:
    def __init__(self):
        self.stored = {}
        self.events = SimpleNamespace(append=self._append, list=self._list)

    async def create(self, name, user_id, config):
        if not re.fullmatch("[a-z0-9-]{1,63}", session_id := config["session_id"]):
            raise ClientError(400, {"message": "invalid session id"})
        self.stored[session_id] = made = SimpleNamespace(
            name=f"{name}/sessions/{session_id}",
            user_id=user_id,
            session_state=dict(config.get("session_state", {})),
            update_time=datetime.datetime.now(datetime.UTC),
            events=[],
        )
        return SimpleNamespace(response=await self.get(made.name))

    async def get(self, name):
        found = self._find(name)
        return SimpleNamespace(**vars(found) | {"session_state": dict(found.session_state)})

    def _find(self, name):
        if (found := self.stored.get(name.rpartition("/")[2])) is None:
            raise ClientError(404, {})
        return found

    async def _append(self, name, config, **fields):
        session = self._find(name)
        session.session_state.update(config["actions"]["state_delta"])
        event_name = f"{name}/events/{len(session.events)}"
        session.events.append(SimpleNamespace(name=event_name, raw_event=config["raw_event"], **fields))

    async def _list(self, name):
        async def pages(events):
            for event in events:
                yield event

        return pages(list(self._find(name).events))


class _Client(contextlib.AbstractAsyncContextManager):
    """Older releases of ADK enter it, and find the sessions under `agent_engines`."""

    def __init__(self):
        self.sessions = _Sessions()
        self.agent_engines = self

    async def __aexit__(self, *error):
        pass


def vertex_service(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.adk.dependencies._agentplatform", SimpleNamespace(agentplatform=None))
    monkeypatch.setitem(sys.modules, "vertexai", SimpleNamespace())
    client = _Client()
    monkeypatch.setattr(VertexAiSessionService, "_get_api_client", lambda self: client)
    return VertexAiSessionService("p", "l", "123")

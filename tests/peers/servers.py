"""An app behind ADK's FastAPI app, or a product's version of that."""

import asyncio
import time

from fastapi.testclient import TestClient
from google.adk.cli.utils.base_agent_loader import BaseAgentLoader

from tests.peers.scenarios import FAULT, stored_sessions
from tests.peers.turns import APP, MESSAGE, SESSION, summary

PATIENCE_SECONDS = 20


class OneApp(BaseAgentLoader):
    def __init__(self, app):
        self.app = app

    def load_agent(self, agent_name):
        return self.app

    def list_agents(self):
        return [APP]


async def serve_app(app, get_fast_api_app):
    """The first server gets the message. A later one gets none, and is given time to finish the turn."""
    server = get_fast_api_app(
        agents_dir=".",
        agent_loader=OneApp(app),
        session_service_uri="sqlite:///sessions.db",
        web=False,
        auto_create_session=True,
    )
    with TestClient(server) as http:
        if FAULT.exists():
            http.post("/run", json={"app_name": APP, **SESSION, "new_message": MESSAGE.to_json_dict()})
        deadline = time.monotonic() + PATIENCE_SECONDS
        while "Done." not in (await summary(stored_sessions()))["messages"] and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
    return await summary(stored_sessions())

"""ADK's three session services, on files in the current folder."""

from google.adk.sessions import DatabaseSessionService, InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService

SERVICES = ["memory", "sqlite", "database"]
STRATEGIES = ["calls", "runner_call"]


def session_service(kind):
    if kind == "sqlite":
        return SqliteSessionService("sessions.db")
    if kind == "database":
        return DatabaseSessionService("sqlite+aiosqlite:///sessions.db")
    return InMemorySessionService()

"""Outlasting a short outage of the server behind a `DatabaseSessionService`."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Final

from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.sessions.session import Session

from kitaru_adk.runtime import cause_chain

_OUTAGE_SECONDS: Final = 60.0
_OUTAGE_ERRORS: Final = ("OperationalError", "InterfaceError", "CannotConnectNowError", "AdminShutdownError")
"""By name, since SQLAlchemy and asyncpg are optional."""

_reached: weakref.WeakSet[BaseSessionService] = weakref.WeakSet()


class Patience:
    """Waits for a service's database server as the store does for its own: for a minute, if it was ever reached.

    Only reads need this, since an append that has failed is followed by one.
    """

    def __init__(self, service: BaseSessionService) -> None:
        self._service = service
        self._away_since: float | None = None

    async def read(self, get: Callable[[], Awaitable[Session | None]]) -> Session | None:
        while True:
            try:
                session = await get()
            except Exception as error:
                self._away_since = self._away_since or time.monotonic()
                waited = time.monotonic() - self._away_since
                if waited > _OUTAGE_SECONDS or not self._is_outage(error):
                    raise
                await asyncio.sleep(min(0.1 + waited / 4, 2.0))
            else:
                self._away_since = None
                _reached.add(self._service)
                return session

    def _is_outage(self, error: Exception) -> bool:
        engine = getattr(self._service, "db_engine", None)
        if engine is None or engine.dialect.name == "sqlite" or self._service not in _reached:
            return False
        return getattr(error, "connection_invalidated", False) or any(
            isinstance(cause, OSError) or type(cause).__name__ in _OUTAGE_ERRORS
            for cause in cause_chain(error).values()
        )

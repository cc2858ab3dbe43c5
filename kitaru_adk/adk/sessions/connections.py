"""Letting flows on several event loops share one of ADK's SQL session services.

Their locks and pooled connections belong to the loop that first used them, and each sync flow has a loop of its own.
So once such a flow uses a service, that service does all its work, whoever asks, on the background loop.
"""

import asyncio
import functools
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Final

from google.adk.sessions.base_session_service import BaseSessionService

from kitaru_adk.adk.sessions import redirection
from kitaru_adk.background import in_background
from kitaru_adk.runtime import is_on_own_loop

_CLASSES: Final = ("DatabaseSessionService", "SqliteSessionService")  # by name: one needs optional packages
_METHODS: Final = (
    "create_session",
    "get_session",
    "list_sessions",
    "delete_session",
    "get_user_state",
    "append_event",
    "append_events",
    "prepare_tables",
    "close",
)

_shared: weakref.WeakSet[BaseSessionService] = weakref.WeakSet()
_patched: set[type] = set()
_sharing = threading.Lock()


def share_across_loops(service: BaseSessionService) -> None:
    """Called before a turn uses a service. On the application's own main loop it is left as it is."""
    if threading.current_thread() is threading.main_thread() and not is_on_own_loop():
        return
    bases = [base for base in type(service).__mro__ if base.__name__ in _CLASSES]
    with _sharing:
        if not bases or service in _shared:
            return
        # ADK's own class, so that a subclass's code still runs in its caller's context.
        if (adks := bases[-1]) not in _patched:
            _patched.add(adks)
            for name in vars(adks).keys() & _METHODS:
                setattr(adks, name, _in_background(vars(adks)[name]))
        engine = getattr(service, "db_engine", None)
        if engine is not None and engine.dialect.name != "sqlite":
            engine.sync_engine.dispose(close=False)  # what it has pooled so far belongs to other loops
        _shared.add(service)


def _in_background(method: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Coroutine[Any, Any, Any]]:
    @functools.wraps(method)
    async def forwarded(self: BaseSessionService, *args: Any, **kwargs: Any) -> Any:
        if self not in _shared or redirection.applies(self):  # the background loop would not know of the backtest
            return await method(self, *args, **kwargs)
        running = asyncio.wrap_future(in_background(method(self, *args, **kwargs)))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.wait([running])  # or a write could land after its caller has looked again
            running.exception()
            raise

    return forwarded

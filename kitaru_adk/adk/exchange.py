"""What a server knows of a request and `run_async` is not told: its name, and how it is answered."""

import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kitaru_adk.errors import KitaruStateError


class Conflict(KitaruStateError):
    """A request is refused because of another: the session is busy, its name is taken, or it answers too late."""


class UnknownEvent(Conflict):
    """A request is refused because it asks for what follows an event that its turn does not have."""


class HandedBack(KitaruStateError):
    """The server is shutting down before the turn has ended. The same request, sent to another, goes on with it."""


@dataclass
class Exchange:
    """One request to a server, from the server's side."""

    request_id: str | None = None
    last_event_id: str | None = None
    """The client has reconnected, and already has its turn's events up to this one."""
    on_admitted: Callable[[str], Awaitable[None]] | None = None
    """Is given the id of the request's turn, before its first event."""
    has_session: bool = False
    """The server has just found the request's session."""
    conflict: Conflict | None = None
    """Why the request was refused, for a route that would bury the error in a stream."""
    with_artifacts: set[str] = field(default_factory=set)
    """The ids of its events so far that have saved an artifact."""
    is_cancelled: bool = False
    """Its reader is about to be stopped because the client has asked for that, and not because the client has left."""


current_exchange: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar("kitaru_adk.exchange", default=None)

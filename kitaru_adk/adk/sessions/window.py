"""Reading only the end of a long session, for a turn whose runner asks for a window of recent events.

The turn still records the whole history. It leaves an *anchor* just before its window, and the next turn reads the
session back to that anchor, and takes the chain up to there from the store. So what a runner sees is always read from
the service. An older event that was edited or deleted there leaves the records at the next whole reading, which
comes at once if the execution that made the last one is deleted.
"""

import dataclasses
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Final

from google.adk.events.event import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.session import Session

from kitaru_adk import settings, values
from kitaru_adk.adk.sessions.services import Place, events_in
from kitaru_adk.runtime import ASYNC, Journal
from kitaru_adk.store import search
from kitaru_adk.values import Link

ANCHOR: Final = "anchor"
WHOLE_EVERY: Final = 256
"""A session is read whole each time that it has grown by this many events."""
_NEW_EVENTS: Final = 8
"""A first guess at how many events the last turn has added."""


def _secret_keys() -> str:
    return values.hash_of(*sorted(settings.secret_state_keys()))


@dataclass(frozen=True)
class Anchor:
    """An event of a session, and the number and the chain of the events up to and with it."""

    event_id: str
    timestamp: float
    length: int
    link: Link
    read_by: str = ""
    """The execution that last read the session whole."""
    secret_keys: str = dataclasses.field(default_factory=_secret_keys)
    """A digest of the state keys that were sealed in that chain."""

    def position_in(self, events: list[Event]) -> int | None:
        """None if its event is not among these."""
        own = self.event_id, self.timestamp
        return next((at for at, event in enumerate(events) if (event.id, event.timestamp) == own), None)

    def record(self, journal: Journal, slot: str) -> None:
        """Leave it under the turn in this slot, for the next turn to find."""
        journal.add_entry(slot, ANCHOR, journal.pack(vars(self)))


def count_before(events: list[Event], window: GetSessionConfig) -> int:
    """How many events precede a window. The last one never does, since a turn knows by it where it began."""
    first = next(iter(events_in(events, window)), None)
    return next((at for at, event in enumerate(events) if event is first), max(len(events) - 1, 0))


async def read(
    journal: Journal,
    place: Place,
    window: GetSessionConfig,
    get: Callable[[GetSessionConfig | None], Awaitable[Session | None]],
) -> tuple[Session | None, Anchor | None]:
    """The session with only the events after an anchor, among which is the window. Without an anchor it is whole."""
    if (anchor := await journal.ask_store(ASYNC, _last_anchor, journal, place)) is None:
        return await get(None), None
    count = (window.num_recent_events or 0) + _NEW_EVENTS
    while (session := await get(GetSessionConfig(num_recent_events=count))) and len(session.events) == count:
        if (at := anchor.position_in(session.events)) is not None:
            passed = count_before(session.events, window) - (at + 1)
            if passed < 0 or (anchor.length + passed) // WHOLE_EVERY > anchor.length // WHOLE_EVERY:
                break
            del session.events[: at + 1]
            return session, anchor
        count *= 4
    return await get(None), None


def _last_anchor(journal: Journal, place: Place) -> Anchor | None:
    """The latest that can be built on. The execution then holds its chain."""
    store = journal.store
    if (data := store.database.read(lambda db: search.last_entry_on_session(db, place, ANCHOR))) is None:
        return None
    anchor = Anchor(**store.load(data))
    is_current = anchor.secret_keys == _secret_keys() and store.executions.get(anchor.read_by) is not None
    return anchor if is_current and store.attempts.hold(journal.lease, anchor.link.address) else None


def reaching_back(run_kwargs: dict[str, Any], history: list[Event], answered: Collection[str | None]) -> dict[str, Any]:
    """A runner's arguments, with a window that holds the calls which its message answers. ADK would raise otherwise."""
    config = run_kwargs.get("run_config")
    if not answered or config is None or (window := config.get_session_config) is None:
        return run_kwargs
    asking = {
        event.invocation_id
        for event in history[: count_before(history, window)]
        if any(call.id in answered for call in event.get_function_calls())
    }
    first = next((at for at, event in enumerate(history) if event.invocation_id in asking), None)
    if first is None:
        return run_kwargs
    wider = GetSessionConfig(num_recent_events=len(history) - first)
    return run_kwargs | {"run_config": config.model_copy(update={"get_session_config": wider})}

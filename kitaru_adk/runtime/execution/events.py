"""Following an execution's recorded events."""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Final, cast

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime.execution.views import require_execution
from kitaru_adk.runtime.sync_async import ASYNC, BLOCKING, IOMode, complete
from kitaru_adk.store import Store
from kitaru_adk.store.records import EntryRecord, ExecutionStatus

if TYPE_CHECKING:
    from google.adk.events.event import Event

_POLL_SECONDS: Final = 0.05
WITHDRAWN: Final = "withdrawn"
"""The kind of an entry whose event is no part of its turn as that finally went."""


class EventFeed:
    """Iterable with `for` and with `async for`. Iterating again carries on after the last event given."""

    def __init__(self, store: Store, exec_id: str, after: str | None) -> None:
        self._store, self._exec_id, self._after = store, exec_id, after
        self._position = 0

    def __iter__(self) -> Iterator["Event"]:
        while batch := complete(self._next_batch(BLOCKING)):
            for self._position, event in batch:
                yield event

    async def __aiter__(self) -> AsyncIterator["Event"]:
        while batch := await self._next_batch(ASYNC):
            for self._position, event in batch:
                yield event

    async def _next_batch(self, io: IOMode) -> list[tuple[int, "Event"]]:
        """Each new event with the position after it. Empty once no more can come."""
        while True:
            is_live, batch = await io.run(self._store.database, self._read)
            if batch or not is_live:
                return batch
            await io.sleep(_POLL_SECONDS)

    def _read(self) -> tuple[bool, list[tuple[int, "Event"]]]:
        execution = require_execution(self._store, self._exec_id)
        # First, so that its last events are not missed.
        is_live = execution.status == ExecutionStatus.QUEUED or self._store.executions.has_live_owner(execution)
        if self._after is not None:
            self._position, self._after = self._position_of(execution.number, self._after) + 1, None
        entries = self._store.executions.events(execution.number, self._position)
        return is_live, [(entry.position + 1, self._event_of(entry)) for entry in entries]

    def _event_of(self, entry: EntryRecord) -> "Event":
        from google.adk.events.event import Event  # a stored object is only built from a class that is loaded

        return cast(Event, self._store.load(entry.data)["event"])

    def _position_of(self, number: int, event_id: str) -> int:
        if (position := self._store.executions.position_of(number, event_id)) is not None:
            return position
        for entry in self._store.executions.entries(number):  # the reader may have got it before it was taken back
            if entry.kind == WITHDRAWN and self._event_of(entry).id == event_id:
                return entry.position
        raise KitaruUsageError(
            f"Execution {self._exec_id} has recorded no event {event_id!r}. "
            "Pass the id of the last complete event that you received: partial ones are not recorded."
        )


def recorded_events(store: Store, exec_id: str, after: str | None) -> list["Event"]:
    """The events that an execution has recorded so far, after the one with this id."""
    _, batch = EventFeed(store, exec_id, after)._read()
    return [event for _, event in batch]

"""The events that a turn is expected to make again, and holding calls back so that it makes them in that order."""

import collections
import time
from collections.abc import Callable, Collection
from typing import Any, Final

from google.adk.events.event import Event

from kitaru_adk.adk.serialization import is_drawn
from kitaru_adk.adk.sessions import events
from kitaru_adk.adk.sessions.events import Lane, StoredEvent
from kitaru_adk.runtime import IOMode, Mode, Scope, ordering, timeouts_paused

_GRACE_SECONDS: Final = 1.0
"""How long an order that may be dropped is kept without progress: that of a replay, or of a turn that runs anew."""
_POLL_SECONDS: Final = 0.001


class ExpectedEvents:
    """`own` events are from an earlier attempt at this turn; `borrowed` ones, from the source of a replay.

    Where calls are restored, history rules: an event stands for an own one of the same shape. Otherwise content rules:
    it stands for an equal one, and only while every event before it has.
    """

    def __init__(
        self,
        scope: Scope,
        own: list[StoredEvent],
        borrowed: list[StoredEvent],
        *,
        history_rules: bool,
        ignored_keys: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        own_ids, borrowed_ids = ({stored.event.id for stored in group} for group in (own, borrowed))
        borrowed = [stored for stored in borrowed if stored.event.id not in own_ids] if own_ids <= borrowed_ids else []
        self.own = set(own)
        self.remaining = dict.fromkeys(own + borrowed)
        self.invocation_id = next((stored.event.invocation_id for stored in self.remaining), None)
        self._lanes: dict[Lane, collections.deque[StoredEvent]] = collections.defaultdict(collections.deque)
        for stored in self.remaining:
            self._lanes[Lane.of_event(stored.event)].append(stored)
        self._history_rules, self._ignored_keys, self._warn = history_rules, ignored_keys, warn
        self._scope = scope
        self._is_binding = history_rules and bool(own) and scope.mode is Mode.LIVE
        self._has_parted = False
        self._keeps_order = True
        self._progressed_at = time.monotonic()

    def restore_call_ids(self, event: Event) -> None:
        """Give an event's function calls the ids that they drew before, so that answers and branches still fit."""
        calls = event.get_function_calls() if self.remaining else ()
        if not calls or (stored := self._counterpart(event)) is None or not self._stands_for(event, stored):
            return
        for call, recorded in zip(calls, stored.event.get_function_calls(), strict=True):
            if call.id == recorded.id or recorded.id is None or not is_drawn(call.id, call.name):
                continue
            if event.long_running_tool_ids and call.id in event.long_running_tool_ids:
                event.long_running_tool_ids.symmetric_difference_update({call.id, recorded.id})
            if call.args and call.args.get("interruptId") == call.id:
                call.args["interruptId"] = recorded.id
            call.id = recorded.id

    def take(self, event: Event) -> StoredEvent | None:
        """Note that the event is being appended, and return the one that it stands for."""
        if not self.remaining:
            return None
        self.restore_call_ids(event)
        self._progressed_at = time.monotonic()
        stored = self._counterpart(event)
        lane = self._lanes[Lane.of_event(event)]
        # Nor is an error waited for, once its node has done something else.
        while stored in self.remaining or (stored is None and lane and events.is_error(lane[0].event)):
            del self.remaining[lane.popleft()]
        if stored is not None and self._stands_for(event, stored):
            return stored
        self._has_parted = True
        return None

    def _counterpart(self, event: Event) -> StoredEvent | None:
        shape = _shape(event)
        for stored in self._lanes.get(Lane.of_event(event), ()):
            if _shape(stored.event) == shape:
                return stored
            # A callback may have stopped making an event. And a failed batch of tools leaves a part of its responses.
            is_stale = stored.event.content is None or (
                stored.event.get_function_responses() and event.get_function_responses()
            )
            if not is_stale:
                break
        return None

    def _stands_for(self, event: Event, stored: StoredEvent) -> bool:
        if self._history_rules and stored in self.own:
            return True
        ignored = {*self._ignored_keys, *stored.loose_keys}
        return not self._has_parted and events.digest(event, ignored) == events.digest(stored.event, ignored)

    def is_next(self, lane: Lane) -> bool:
        upcoming = next(iter(self.remaining), None)
        return upcoming is None or Lane.of_event(upcoming.event).is_in_line_with(lane)

    def note_progress(self) -> None:
        self._progressed_at = time.monotonic()

    async def hold_for(self, lane: Lane, io: IOMode) -> None:
        await self.hold_until(lambda: self.is_next(lane), io)

    async def hold_until(self, is_due: Callable[[], bool], io: IOMode) -> None:
        """Hold a call back. A resume diverges if the work that comes before it does not, and a replay goes on."""
        if not self._keeps_order or is_due():
            return
        self._scope.finish_order.held_by_events += 1
        try:
            with timeouts_paused():
                arrived_at = time.monotonic()
                while self._keeps_order and not is_due():
                    self._check_patience(time.monotonic() - max(arrived_at, self._progressed_at))
                    await io.sleep(_POLL_SECONDS)
        finally:
            self._scope.finish_order.held_by_events -= 1

    def _check_patience(self, idle: float) -> None:
        scope = self._scope
        if self._is_binding and scope.has_running_calls and not scope.is_unwinding:
            self.note_progress()
        elif idle > _GRACE_SECONDS and (scope.is_unwinding or not self._is_binding):
            self._keeps_order = False
            if not self._is_binding:
                self._warn(
                    f"The recorded order of parallel work was dropped after {_GRACE_SECONDS:g} s without progress, "
                    "so events may now come in another order."
                )
        elif self._is_binding and idle > ordering.PATIENCE_SECONDS:
            raise scope.diverge(
                f"{self._awaited()} came next last time, and has not come in {ordering.PATIENCE_SECONDS:g} s",
                "Undo the change to the agents and retry",
            )

    def _awaited(self) -> str:
        if (upcoming := next(iter(self.remaining), None)) is None:
            return "another of the tools that were called together"
        event = upcoming.event
        if responses := event.get_function_responses():
            return f"tool {responses[0].name!r} of agent {event.author!r}"
        node_path = Lane.of_event(event).node_path
        return f"the next event of {event.author!r}" + (f" at {node_path!r}" if node_path else "")


def _shape(event: Event) -> tuple[Any, ...]:
    return (
        event.author,
        event.content is None,
        events.is_error(event),
        event.actions.compaction is None,
        [call.name for call in event.get_function_calls()],
        [response.name for response in event.get_function_responses()],
    )

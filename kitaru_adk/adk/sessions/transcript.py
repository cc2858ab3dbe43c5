"""The events of one run of a runner, written down as ADK appends them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.state import State

from kitaru_adk.adk.sessions import events
from kitaru_adk.adk.sessions.event_order import ExpectedEvents
from kitaru_adk.adk.sessions.events import StoredEvent
from kitaru_adk.adk.sessions.newer_state import NewerState
from kitaru_adk.adk.sessions.state import CommittedState, Frozen
from kitaru_adk.runtime import ASYNC, Scope
from kitaru_adk.values import in_place
from kitaru_adk.values.plain import plain_copy


class Transcript:
    def __init__(self, scope: Scope, expected: ExpectedEvents, state: CommittedState, *, history_rules: bool) -> None:
        assert scope.slot is not None
        self.expected = expected
        self.state = state
        self.history_rules = history_rules
        """Its calls are restored one by one, and do not all run again."""
        self.newer: NewerState | None = None
        """The state that has moved in the real session. A run inside a tool has that of its turn."""
        self.events: list[StoredEvent] = []
        """Copies as they were when appended: the live ones share objects with state that tools go on changing."""
        self._scope, self._slot = scope, scope.slot
        self._by_id: dict[str, StoredEvent] = {}

    @classmethod
    async def begin(
        cls,
        scope: Scope,
        start: Frozen,
        *,
        history_rules: bool,
        ignored_keys: Collection[str],
        warn: Callable[[str], None],
    ) -> "Transcript":
        """For the checkpoint that is running in this scope."""
        record = scope.record
        assert record is not None
        own_entries = scope.journal.entries(record.slot)
        source_entries = scope.source_history.entries.get(record.origin or "", []) if scope.source_history else []
        own = await scope.journal.ask_store(ASYNC, events.read, scope.journal.store, own_entries)
        borrowed = await scope.journal.ask_store(ASYNC, events.read, scope.journal.store, source_entries)
        expected = ExpectedEvents(
            scope, own, borrowed, history_rules=history_rules, ignored_keys=ignored_keys, warn=warn
        )
        return cls(scope, expected, CommittedState(start, scope.journal.sealer, warn), history_rules=history_rules)

    def adopt(self, event: Event) -> StoredEvent | None:
        """If the event was appended before, make it that event again, whatever the clock and the dice now say."""
        earlier = self.expected.take(event)
        if earlier is not None:
            recorded, actions = earlier.event, event.actions
            event.id, event.timestamp, event.custom_metadata = recorded.id, recorded.timestamp, recorded.custom_metadata
            actions.agent_state = recorded.actions.agent_state
            live = actions.state_delta
            actions.state_delta = {
                key: in_place.either(live.get(key), value) for key, value in recorded.actions.state_delta.items()
            } | {
                key: value
                for key, value in live.items()
                if key.startswith(State.TEMP_PREFIX) or key in earlier.loose_keys
            }
        return earlier

    def write(self, event: Event, earlier: StoredEvent | None, live_state: dict[str, Any]) -> None:
        journal, store = self._scope.journal, self._scope.journal.store
        with self._scope.journal.guarded():
            packed, loose_keys = events.pack(event, store.sealer)
            if loose_keys:
                data = journal.pack({"event": packed, "loose": loose_keys})
            else:
                data = f'{{"event":{journal.keep(packed)}}}'
            copy: Event = plain_copy(event) if packed.is_plain else store.peek(packed)
        for key in loose_keys:
            copy.actions.state_delta[key] = event.actions.state_delta[key]
        if earlier is not None and earlier in self.expected.own:
            self.expected.own.remove(earlier)
            entry = earlier.entry
            if entry.data != data:
                entry.data = data
                journal.put_entry(entry)
        else:
            entry = journal.add_entry(self._slot, events.EVENT, data)
        self._by_id[event.id] = stored = StoredEvent(copy, entry, loose_keys)
        self.events.append(stored)
        self.state.commit(event, live_state)

    def note_writes(self, delta: Mapping[str, Any], *, is_recorded: bool) -> None:
        """A call or an event writes to state, now or from its record."""
        if delta and self.newer is not None:
            self.newer.note(delta, is_recorded=is_recorded)

    def show_newer_state(self, live_state: dict[str, Any]) -> None:
        """What runs from here on is not in the records, and so is to see the session's current values."""
        if self.newer is not None:
            self.newer.show(live_state)

    def show(self, event: Event) -> None:
        """The runner has yielded the event, so readers of the execution get it too."""
        if (stored := self._by_id.get(event.id)) and not stored.is_shown:
            stored.entry.event_id = event.id
            self._scope.journal.put_entry(stored.entry)

    def complete(self) -> None:
        for stored in self.expected.own:
            stored.withdraw(self._scope.journal)

    def fail(self) -> None:
        """Take back what ADK says of the error, so that a retry leaves the session of a run that never failed."""
        count = events.count_before_failure([stored.event for stored in self.events])
        while len(self.events) > count:
            self.events.pop().withdraw(self._scope.journal)

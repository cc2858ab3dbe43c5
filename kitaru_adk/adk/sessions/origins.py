"""The turns of a replay's source, and what happened around them that was not their doing."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.adk.sessions import events
from kitaru_adk.adk.sessions.snapshot import Start
from kitaru_adk.adk.sessions.state import is_shared
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.store.records import EntryRecord

Place: TypeAlias = tuple[str, str, str]
"""App, user and session id."""


class SharedState:
    """`user:` and `app:` keys, across sessions."""

    def __init__(self) -> None:
        self._by_owner: dict[tuple[str, str | None], dict[str, Any]] = {}

    def of(self, app: str, user: str) -> dict[str, Any]:
        return self._by_owner.get((app, None), {}) | self._by_owner.get((app, user), {})

    def update(self, app: str, user: str, delta: dict[str, Any]) -> None:
        for key in filter(is_shared, delta):
            self._by_owner.setdefault((app, user if key.startswith("user:") else None), {})[key] = delta[key]


@dataclass(frozen=True)
class SourceTurn:
    start: Start
    entries: list[EntryRecord]
    event_ids: set[str]
    drift: dict[str, Any]
    """The shared state that it found and that no earlier turn of the source had found or written."""


class Origins:
    def __init__(self, attempt: Attempt) -> None:
        assert attempt.source is not None
        self.turns: list[SourceTurn] = []
        self.written = SharedState()
        """As far as the replay has come."""
        expected = SharedState()
        for entries in attempt.source.recording.entries.values():
            if (start := Start.read(attempt.store, entries)) is None:
                continue
            made = [stored.event for stored in events.read(attempt.store, entries)]
            drift = _shared_changes(expected.of(start.app, start.user), start.state)
            for delta in (drift, *(event.actions.state_delta for event in made)):
                expected.update(start.app, start.user, delta)
            self.turns.append(SourceTurn(start, entries, {event.id for event in made}, drift))

    def turns_at(self, place: Place) -> list[SourceTurn]:
        return [turn for turn in self.turns if (turn.start.app, turn.start.user, turn.start.session_id) == place]

    def shared_state(self, app: str, user: str) -> dict[str, Any] | None:
        """None if the source had no turn for this user."""
        first = next((turn.start for turn in self.turns if (turn.start.app, turn.start.user) == (app, user)), None)
        return None if first is None else _shared_changes({}, first.state) | self.written.of(app, user)


def _shared_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {
        key: new[key]
        for key in filter(is_shared, new)
        if key not in old or keyed_form(old[key]) != keyed_form(new[key])
    }

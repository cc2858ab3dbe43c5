"""A tool's starting state: that of the committed events, not the live state that its siblings are writing to."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from google.adk.events.event import Event
from google.adk.sessions.state import State

from kitaru_adk import settings, values
from kitaru_adk.adk.serialization import keyed_form
from kitaru_adk.adk.sessions.events import Lane
from kitaru_adk.values import Packed, Sealer, UnstorableError

Frozen: TypeAlias = dict[str, Packed]


def is_shared(key: str) -> bool:
    return key.startswith((State.APP_PREFIX, State.USER_PREFIX))


def updated(state: Frozen, delta: Mapping[str, Any], sealer: Sealer, warn: Callable[[str], None]) -> Frozen:
    """A copy with the delta in it, less what may be in no key."""
    state = dict(state)
    for key, value in delta.items():
        if key.startswith(State.TEMP_PREFIX) or key in settings.secret_state_keys():
            continue
        try:
            state[key] = values.freeze(value, sealer, f"State key {key!r}")
        except UnstorableError as error:
            state.pop(key, None)
            warn(f"{error} A change to it goes unnoticed, as it is in no checkpoint's key.")
    return state


def fingerprints(state: Mapping[str, Any], keys: Collection[str] | None = None) -> dict[str, str]:
    if not state or (keys is not None and not keys):
        return {}
    chosen = state if keys is None else {key: state[key] for key in keys if key in state}
    marked = values.with_secrets_marked(chosen)
    return {key: _fingerprint(value) for key, value in marked.items()}


def _fingerprint(value: Any) -> str:
    try:
        return values.fingerprint(value, fallback=keyed_form)
    except ValueError:  # past a limit, or it contains itself
        return type(value).__qualname__


@dataclass(slots=True)
class ToolBatch:
    """The tool calls that one event asks for."""

    state: Frozen
    call_ids: list[str | None] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    """Indexes into `call_ids`, in the order in which the calls finished."""
    written: dict[str, str] = field(default_factory=dict)
    """The fingerprints of what the finished calls wrote."""
    temporary: dict[str, str] = field(default_factory=dict)
    """The fingerprints of the `temp:` keys, which no event holds."""


class CommittedState:
    def __init__(self, start: Frozen, sealer: Sealer, warn: Callable[[str], None]) -> None:
        self._start = self._current = start
        self._sealer, self._warn = sealer, warn
        self._batches: dict[str | None, ToolBatch] = {}
        self._by_lane: dict[Lane, Frozen] = {}
        """The state after each lane's latest event, oldest first."""

    def commit(self, event: Event, live: Mapping[str, Any]) -> None:
        if event.actions.state_delta:
            self._current = updated(self._current, event.actions.state_delta, self._sealer, self._warn)
        lane = Lane.of_event(event)
        self._by_lane.pop(lane, None)
        self._by_lane[lane] = self._current
        if calls := event.get_function_calls():
            call_ids = [call.id for call in calls]
            temporary = fingerprints(live, [key for key in live if key.startswith(State.TEMP_PREFIX)])
            self._batches.update(dict.fromkeys(call_ids, ToolBatch(self._current, call_ids, temporary=temporary)))

    def batch_of(self, call_id: str | None) -> ToolBatch | None:
        return self._batches.get(call_id)

    def seen_from(self, lane: Lane) -> Frozen:
        """For a call that no event of this turn asks for. What lanes beside its own add later is up to timing."""
        in_line = (state for other, state in reversed(self._by_lane.items()) if other.is_in_line_with(lane))
        return next(in_line, self._start)

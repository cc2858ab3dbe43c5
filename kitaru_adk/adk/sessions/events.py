"""Events as a turn's entries in the store, and the lanes that they come from."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions
from google.adk.sessions.state import State

from kitaru_adk import values
from kitaru_adk.adk.serialization import is_storable, json_form, keyed_form, without_drawn_ids, without_ids
from kitaru_adk.runtime import WITHDRAWN, Journal
from kitaru_adk.store import Store
from kitaru_adk.store.records import EntryRecord
from kitaru_adk.values import Packed, Sealer, UnstorableError

EVENT: Final = "event"
_NO_ACTIONS: Final = keyed_form(EventActions())


@dataclass(slots=True, eq=False)
class StoredEvent:
    event: Event
    entry: EntryRecord
    loose_keys: list[str] = field(default_factory=list)
    """State that the entry holds only in JSON form."""

    @property
    def is_shown(self) -> bool:
        """Whether the runner yielded it. It does not yield the user's message or a compaction."""
        return self.entry.event_id is not None

    def withdraw(self, journal: Journal) -> None:
        self.entry.kind, self.entry.event_id = WITHDRAWN, None
        journal.put_entry(self.entry)


def pack(event: Event, sealer: Sealer) -> tuple[Packed, list[str]]:
    """The event, and the keys of its state delta that cannot be stored exactly."""
    what = f"An event of {event.author!r}"
    try:
        return values.pack(event, sealer, what, envelope=True), []
    except UnstorableError as error:
        if error.past_limit:
            raise
    loose_keys = [key for key, value in event.actions.state_delta.items() if not is_storable(value)]
    return values.pack(event, sealer, what, envelope=True, fallback=json_form), loose_keys


def read(store: Store, entries: Iterable[EntryRecord]) -> list[StoredEvent]:
    loaded = ((entry, store.load(entry.data)) for entry in entries if entry.kind == EVENT)
    return [StoredEvent(data["event"], entry, data.get("loose", [])) for entry, data in loaded]


def digest(event: Event, ignored_keys: Collection[str]) -> str:
    """Equal for events that say and do the same, whatever ids they drew and whichever service has stored them."""
    dumped: dict[str, Any] = keyed_form(event.actions)
    # Without defaults, so that an action that a later ADK adds changes no digest.
    actions = {name: value for name, value in dumped.items() if value != _NO_ACTIONS.get(name)}
    actions["stateDelta"] = {
        key: value
        for key, value in dumped["stateDelta"].items()
        if key not in ignored_keys and not key.startswith(State.TEMP_PREFIX)
    }
    actions["requestedAuthConfigs"] = len(dumped["requestedAuthConfigs"])
    actions["requestedToolConfirmations"] = list(dumped["requestedToolConfirmations"].values())
    actions.pop("agentState", None)
    if compaction := actions.get("compaction"):
        actions["compaction"] = compaction["compactedContent"]
    place = [event.author, without_ids(event.branch), without_ids(event.node_info.path)]
    said = [without_drawn_ids(event.content), keyed_form(event.output), event.error_code]
    return values.fingerprint([place, said, actions])


def is_error(event: Event) -> bool:
    """Whether it is what ADK adds when a node raises."""
    return bool(event.error_code) and event.content is None


def count_before_failure(made: Sequence[Event], tells_of_error: Callable[[Event], object] = is_error) -> int:
    """How many events precede ADK's last words on an error. A resumable workflow adds the states of its nodes."""
    count = len(made)
    for at in reversed(range(count)):
        event = made[at]
        if tells_of_error(event):
            count = at
        elif event.actions.agent_state is None or event.content or event.actions.state_delta:
            break
    return count


class Lane(NamedTuple):
    branch: str = ""
    node_path: str = ""

    @classmethod
    def of_event(cls, event: Event) -> "Lane":
        return cls(event.branch or "", event.node_info.path)

    @classmethod
    def of_context(cls, context: Any) -> "Lane":
        """Of an invocation's, a callback's or a tool's context."""
        return cls(getattr(context, "branch", None) or "", getattr(context, "node_path", None) or "")

    def __str__(self) -> str:
        return f"{self.branch}|{self.node_path}"

    def is_in_line_with(self, other: "Lane") -> bool:
        """Whether one encloses the other, so that they do not run side by side."""
        return self == other or all(map(_one_encloses_the_other, self, other))


def _one_encloses_the_other(first: str, second: str) -> bool:
    steps = (re.findall(r"[^./]+", path) for path in (first, second))
    return all(mine == theirs for mine, theirs in zip(*steps, strict=False))

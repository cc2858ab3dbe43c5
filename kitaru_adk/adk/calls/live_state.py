"""What a call does to the session's live state that ADK's delta does not tell: what it reads, and changes in place.

ADK puts `state["cart"].append(...)` into the delta only for some values, and on 2.12 for none. Later calls of
the turn see the change all the same, so a restored call makes it again, and again leaves it out of the delta.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from google.adk.agents.context import Context
from google.adk.sessions.state import State

from kitaru_adk import values
from kitaru_adk.runtime import Scope, current_scope
from kitaru_adk.values import Withheld, aliases, in_place

_running: dict[int, "StateWatch"] = {}
"""By the id of its context's `State`, the watch of each call that is running."""


class StateWatch:
    """Compares the live state before and after one call.

    Calls that overlap share that state, so each of them answers only for the keys that it has read.
    """

    def __init__(self, context: Context) -> None:
        self._state = context.state
        self._live = context.session.state
        self._before: dict[str, tuple[Any, int]] | None = None
        self._has_company = False
        self._read: dict[str, str | None] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """While the call runs. What an earlier try changed still counts."""
        if self._before is None:
            self._before = {key: _marked(value) for key, value in self._live.items() if in_place.is_mutable(value)}
        for other in list(_running.values()):
            if other._live is self._live:
                other._has_company = self._has_company = True
        _running[id(self._state)] = self
        try:
            yield
        finally:
            _running.pop(id(self._state), None)

    def note_read(self, key: str) -> None:
        """The call is about to get this key's value."""
        assert self._before is not None
        value = self._live.get(key)
        if key in self._read or not in_place.is_mutable(value):
            return
        is_as_found = key in self._before and self._before[key][0] is value
        # It may already have changed the value, through another key that holds it.
        is_unchanged = is_as_found and (self._has_company or self._before[key][1] == in_place.checksum(value))
        self._read[key] = digest_of(key, self._live) if is_unchanged else None
        if self._has_company or not is_as_found:
            self._before[key] = _marked(value)

    def changed(self, *, besides: Collection[str]) -> dict[str, Any]:
        """The values that the call changed in place, as they are now."""
        return {
            key: value
            for key, (value, checksum) in (self._before or {}).items()
            if key not in besides
            and self._live.get(key) is value
            and (key in self._read or not self._has_company)
            and in_place.checksum(value) != checksum
        }

    def aliases_of(self, written: Mapping[str, Any]) -> list[aliases.Alias]:
        """The objects in these values that the state also holds elsewhere, as after `state["a"] = state["b"][0]`."""
        if not written:
            return []
        return aliases.find(written, {key: value for key, value in self._live.items() if key not in written})

    def found(self, changed: Collection[str]) -> dict[str, str]:
        """The fingerprints of the containers that it read, which its key may not reflect: that is of committed state.

        What a call beside it does is up to timing, so among others only those count that it `changed` itself.
        """
        return {
            key: digest
            for key, digest in self._read.items()
            if digest and (key in changed or not (self._has_company or key.startswith(State.TEMP_PREFIX)))
        }


def _marked(value: Any) -> tuple[Any, int]:
    return value, in_place.checksum(value)


def digest_of(key: str, live: Mapping[str, Any]) -> str | None:
    """The fingerprint of a key's live value, in which an object that cannot be stored counts as its type."""
    try:
        value = values.with_secrets_marked({key: live.get(key)})[key]
        return values.exact_fingerprint(value, lambda unstorable: type(unstorable).__qualname__)
    except values.UnstorableError:
        return None


def change_again(changed: Mapping[str, Any], context: Context) -> None:
    """Do to the live state what `StateWatch.changed` found."""
    live = context.session.state
    for key, value in changed.items():
        if type(live.get(key)) is type(value):
            in_place.refill(live[key], value)
        else:
            live[key] = value


def join_again(found: Sequence[aliases.Alias], context: Context) -> None:
    """Make the live state share what `StateWatch.aliases_of` found."""
    if found:
        live, delta = context.session.state, context.actions.state_delta
        aliases.join(live, found)
        delta.update({key: in_place.either(live.get(key), value) for key, value in delta.items()})


def sealed(state: Mapping[str, Any]) -> dict[str, Any]:
    """State as a record holds it. The secrets and tokens in it become known."""
    return values.with_temp_state_marked(values.with_secrets_marked(state))


def stop_if_needed(state: Mapping[str, Any], scope: Scope) -> None:
    """Have each restored value that was not kept fail the execution if it is used. No handler may see that."""
    for key, value in state.items():
        if isinstance(value, Withheld):
            value.name = f"The value of state key {key!r}"
            value.stop = scope.refuse


def on_access(state: State, key: str, value: Any, *, is_read: bool) -> None:
    """For the patches on `State`: code reads or writes this value."""
    if current_scope() is None:
        return
    if isinstance(value, Withheld) and is_read:
        value.refuse()
    sealed({key: value})
    if is_read and (watch := _running.get(id(state))):
        watch.note_read(key)


def on_whole_read(state: State, keys: Collection[str]) -> None:
    """For the patch on `State.to_dict`."""
    if watch := _running.get(id(state)):
        for key in keys:
            watch.note_read(key)

"""State that someone else has changed since a turn began. An old value of the turn's never replaces it."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypeAlias

from kitaru_adk.adk.sessions.state import fingerprints
from kitaru_adk.store import Store
from kitaru_adk.store.records import EntryRecord

INFORMED_WRITE: Final = "informed write"

InformedWrite: TypeAlias = tuple[str, str, str]
"""A key, and the fingerprints of what the turn wrote to it and of the newer value that it had been shown."""


def read(store: Store, entries: Iterable[EntryRecord]) -> list[InformedWrite]:
    """The informed writes among a turn's entries."""
    return [tuple(store.load(entry.data)) for entry in entries if entry.kind == INFORMED_WRITE]


class NewerState:
    """The keys that have moved under one turn, and which of the turn's writes to them may still be published.

    A call that really runs is shown the newer values, so what it writes is *informed*, and stands. That is recorded,
    since after another crash the write comes back from a record like any other. Every other write is withheld.
    """

    def __init__(self, informed: Iterable[InformedWrite], record: Callable[[InformedWrite], object]) -> None:
        self._informed = set(informed)
        self._record = record
        self.may_be_shown = False
        """False for a replay that is to see the session as its source did."""
        self._found: dict[str, str] = {}
        """By key, the fingerprint of the value that someone else wrote."""
        self._current: dict[str, Any] = {}
        """By key, that value, or the turn's latest informed write."""
        self._shown: set[str] = set()
        self._rewritten: set[str] = set()
        self._outdated: set[tuple[str, str]] = set()

    @property
    def values(self) -> Mapping[str, Any]:
        """What the turn's calls are to see of the keys that have moved."""
        return self._current if self.may_be_shown else {}

    def update(self, moved: Mapping[str, Any]) -> None:
        """The session was read again, and these are the values that have moved."""
        found = fingerprints(moved)
        self.drop([key for key, value in self._found.items() if found.get(key) != value])
        self._current = dict(moved) | self._current
        self._found = found

    def show(self, state: dict[str, Any]) -> None:
        """Put the newer values into a running turn's state, over whatever its records have set."""
        if self._current and self.may_be_shown:
            state.update(copy.deepcopy(self._current))
            self._shown.update(self._current)

    def note(self, delta: Mapping[str, Any], *, is_recorded: bool) -> None:
        """A call or an event writes these values, now or from its record."""
        for key, written in fingerprints(delta, self._found).items() if self._found else ():
            write = (key, written, self._found[key])
            if write not in self._informed:
                if is_recorded or key not in self._shown or (key, written) in self._outdated:
                    self._outdated.add((key, written))
                    continue
                self._informed.add(write)
                self._record(write)
            self._current[key] = copy.deepcopy(delta[key])
            self._rewritten.add(key)

    def allowed(self, delta: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """An event's delta as it may be published, and the keys whose writes are withheld."""
        allowed, withheld = dict(delta), []
        for key, written in fingerprints(delta, self._found).items() if self._found else ():
            if (key, written, self._found[key]) in self._informed:
                continue
            if key in self._rewritten:  # ADK has merged a recorded call's write over its sibling's informed one
                allowed[key] = self._current[key]
            elif written != self._found[key]:
                del allowed[key]
                withheld.append(key)
        return allowed, withheld

    def note_published(self, keys: Iterable[str]) -> None:
        """The session now holds the turn's own value for these keys, if that was an informed one."""
        self.drop(self._rewritten.intersection(keys))

    def drop(self, keys: Iterable[str]) -> None:
        """These keys no longer count as moved."""
        for key in keys:
            del self._found[key], self._current[key]
            self._shown.discard(key)
            self._rewritten.discard(key)

"""The session as a turn found it."""

import itertools
import operator
from collections.abc import Collection, Iterable, Reversible
from dataclasses import dataclass
from typing import Any, Final

from google.adk.events.event import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.session import Session

from kitaru_adk import values
from kitaru_adk.adk import chains
from kitaru_adk.adk.chains import Chain, Head
from kitaru_adk.adk.serialization import is_storable, json_form
from kitaru_adk.adk.sessions import events
from kitaru_adk.adk.sessions.window import Anchor, count_before
from kitaru_adk.runtime import Scope
from kitaru_adk.store import Store
from kitaru_adk.store.records import EntryRecord, Value
from kitaru_adk.values import Digest, Link

START: Final = "start"


@dataclass(frozen=True)
class Opened:
    """A private copy of a session, for a new turn to start from."""

    session: Session
    created: bool
    window: GetSessionConfig | None = None
    """Set if the next turn may want to read no more than this window."""
    anchor: Anchor | None = None
    """Set if the copy has only the events after it."""


@dataclass(frozen=True, kw_only=True)
class SessionSnapshot:
    app: str
    user: str
    session_id: str
    created: bool
    """The turn created the session, with its `initial_state`."""
    state: dict[str, Any]
    loose_keys: list[str]
    """State that is held only in JSON form."""
    history: Link | None
    length: int
    last_id: str | None
    agents: list[str]
    edits_results: bool = True
    """A callback may change a tool's result on its way into the session."""
    edits_events: bool = True
    """A plugin may change any event on its way there."""
    unread: int = 0
    """How many of the history's first events were taken from an earlier turn's record, and not from the session."""

    @property
    def place(self) -> tuple[str, str, str]:
        """App, user and session id, as the turn was asked for."""
        return self.app, self.user, self.session_id

    def later_among(self, stored: Reversible[Event]) -> list[Event]:
        """Those of a session's events that follow the last one that the turn found. All, if that is not among them."""
        return list(itertools.takewhile(lambda event: event.id != self.last_id, reversed(stored)))[::-1]

    @classmethod
    def read(cls, store: Store, entries: Iterable[EntryRecord]) -> "SessionSnapshot | None":
        return next((cls(**store.load(entry.data)) for entry in entries if entry.kind == START), None)


class Snapshots:
    """Takes the starts of one session's turns. Each event of its history is encoded once, however many follow."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._ids: list[str] = []
        self._heads: list[Head] = []
        self._chain = Chain(scope.journal, "events", self._step)
        self._digests: dict[str, str] = {}

    async def take(
        self,
        opened: Opened,
        slot: str,
        requested_id: str,
        *,
        agents: list[str],
        edits_results: bool,
        edits_events: bool,
    ) -> tuple[SessionSnapshot, Value]:
        """The start of the turn in this slot, and the data of its entry."""
        session = opened.session
        store = self._scope.journal.store
        loose_keys = [key for key, value in session.state.items() if not is_storable(value)]
        with self._scope.journal.guarded():
            what = f"The state of session {session.id!r}"
            state = values.pack(values.Sectioned(session.state), store.sealer, what, envelope=True, fallback=json_form)
            head = await self._record_history(opened, slot)
            fields: dict[str, Any] = {
                "app": session.app_name,
                "user": session.user_id,
                "session_id": requested_id,
                "created": opened.created,
                "loose_keys": loose_keys,
                "history": head.link,
                "length": head.length,
                "unread": opened.anchor.length if opened.anchor else 0,
                "last_id": session.events[-1].id if session.events else None,
                "agents": agents,
                "edits_results": edits_results,
                "edits_events": edits_events,
            }
            return SessionSnapshot(**fields, state=store.peek(state)), self._scope.journal.pack(
                fields | {"state": state}
            )

    def digest(self, history: list[Event], ignored_keys: Collection[str]) -> Digest:
        """Equal for histories that say and do the same."""
        new = [event for event in history if event.id not in self._digests]
        form = values.hash_of("digests of events", *sorted(ignored_keys))
        found = chains.digests(new, form, lambda event: events.digest(event, ignored_keys))
        for event, digest in zip(new, found, strict=True):
            self._digests.setdefault(event.id, digest)
        return Digest(values.hash_of(*(self._digests[event.id] for event in history)))

    async def _record_history(self, opened: Opened, slot: str) -> Head:
        """Store the whole history's chain. With a window, leave an anchor before it."""
        history, journal = opened.session.events, self._scope.journal
        before = 0 if opened.window is None else count_before(history, opened.window)
        if (anchor := opened.anchor) is None:
            outside = await self._head_of(history[:before]) if before else Head()
            whole = await self._head_of(history)
        else:
            heads, blobs = [Head(anchor.length, link=anchor.link)], dict[str, bytes]()
            for event in history:
                heads.append(self._step(heads[-1], event, blobs))
            journal.keep_blobs(blobs)
            outside, whole = heads[before], heads[-1]
        if before and outside.link is not None:
            last, read_by = history[before - 1], anchor.read_by if anchor else self._scope.exec_id
            anchor = Anchor(last.id, last.timestamp, outside.length, outside.link, read_by)
        if anchor is not None:
            anchor.record(journal, slot)
        return whole

    async def _head_of(self, history: list[Event]) -> Head:
        ids = [event.id for event in history]
        known = sum(itertools.takewhile(bool, map(operator.eq, ids, self._ids)))
        self._heads = await self._chain.carried_over(history, self._heads, known)
        self._ids = ids
        return self._heads[-1]

    def _step(self, head: Head, event: Event, blobs: dict[str, bytes]) -> Head:
        packed, _ = events.pack(event, self._scope.journal.sealer)
        return Head(head.length + 1, link=values.extend_chain(head.link, packed, blobs))

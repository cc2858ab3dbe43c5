"""The session as a turn found it."""

import itertools
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Final

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from kitaru_adk import values
from kitaru_adk.adk.serialization import is_storable, json_form
from kitaru_adk.adk.sessions import events
from kitaru_adk.runtime import Scope
from kitaru_adk.store import Store
from kitaru_adk.store.records import EntryRecord, Value
from kitaru_adk.values import Digest, Link

START: Final = "start"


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

    @property
    def place(self) -> tuple[str, str, str]:
        """App, user and session id, as the turn was asked for."""
        return self.app, self.user, self.session_id

    @classmethod
    def read(cls, store: Store, entries: Iterable[EntryRecord]) -> "SessionSnapshot | None":
        return next((cls(**store.load(entry.data)) for entry in entries if entry.kind == START), None)


class Snapshots:
    """Takes the starts of one session's turns. Each event of its history is encoded once, however many follow."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._ids: list[str] = []
        self._links: list[Link] = []
        self._digests: dict[str, str] = {}

    def take(
        self, session: Session, requested_id: str, *, created: bool, agents: list[str], edits_results: bool
    ) -> tuple[SessionSnapshot, Value]:
        """The start, and the data of its entry."""
        store = self._scope.journal.store
        loose_keys = [key for key, value in session.state.items() if not is_storable(value)]
        with self._scope.journal.guarded():
            what = f"The state of session {session.id!r}"
            state = values.pack(values.Sectioned(session.state), store.sealer, what, envelope=True, fallback=json_form)
            fields: dict[str, Any] = {
                "app": session.app_name,
                "user": session.user_id,
                "session_id": requested_id,
                "created": created,
                "loose_keys": loose_keys,
                "history": self._chain(session.events),
                "length": len(session.events),
                "last_id": session.events[-1].id if session.events else None,
                "agents": agents,
                "edits_results": edits_results,
            }
            return SessionSnapshot(**fields, state=store.peek(state)), self._scope.journal.pack(
                fields | {"state": state}
            )

    def digest(self, history: list[Event], ignored_keys: Collection[str]) -> Digest:
        for event in history:
            if event.id not in self._digests:
                self._digests[event.id] = events.digest(event, ignored_keys)
        return Digest(values.hash_of(*(self._digests[event.id] for event in history)))

    def _chain(self, history: list[Event]) -> Link | None:
        ids = [event.id for event in history]
        known = sum(itertools.takewhile(bool, map(operator.eq, ids, self._ids)))
        links, blobs = self._links[:known], dict[str, bytes]()
        for event in history[known:]:
            packed, _ = events.pack(event, self._scope.journal.sealer)
            links.append(values.extend_chain(links[-1] if links else None, packed, blobs))
        self._scope.journal.keep_blobs(blobs)
        self._ids, self._links = ids, links
        return links[-1] if links else None

"""One run of a flow's body, and what its scopes share."""

import collections
from datetime import timedelta
from typing import Any

from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.journal import Journal
from kitaru_adk.runtime.engine.lifecycle import Lifecycle
from kitaru_adk.runtime.engine.replay import Consent, Mode, Source
from kitaru_adk.runtime.engine.waits import Waits
from kitaru_adk.runtime.host import Host
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord


class Attempt:
    """Owns the parts that live for one run of a flow's body: its history, journal, lifecycle and waits.

    An execution has one attempt at a time, and only that attempt's journal can write to it. Nothing outside the
    runtime sees an attempt: the layers above work through a `Scope`.
    """

    def __init__(
        self, store: Store, history: History, source: Source | None, cache: bool | timedelta, host: Host
    ) -> None:
        self.history = history
        self.source = source
        self.cache = cache
        self.host = host
        self.exec_id = history.execution.exec_id
        self.mode = Mode.LIVE if source is None else source.plan.mode
        self.lifecycle = Lifecycle(self.exec_id)
        self.journal = Journal(store, history, self.lifecycle)
        self.waits = Waits(store, history, self.journal, source)
        self.consent = None if source is None else Consent(self.journal, source, history)
        self.actions_chosen: dict[str, tuple[str, float]] | None = None
        """By call, how and when the questions about calls were answered before this attempt. Read when needed."""
        self.metadata: dict[str, Any] = {}
        self.awaited_children: set[int] = set()
        """The numbers of the children that it parks for."""
        self.ran: set[str] = set()
        """The slots of the calls that have really run."""
        self.skipped: list[CheckpointRecord] = []
        """Checkpoints nested in one that was answered whole, so that their calls were never made."""
        self.cache_occurrences: dict[str, dict[str, int]] = collections.defaultdict(dict)
        """By key, the slots that have it, numbered."""
        for record in history.checkpoints.values():
            self.cache_occurrences[record.key][record.slot] = len(self.cache_occurrences[record.key])
        self._cache_sources: dict[int, History] = {}

    def note_reuse(self, record: CheckpointRecord) -> None:
        self.skipped.extend(self.history.descendants(record.slot))

    def find_cached(self, cache_key: str, since: float) -> tuple[History, CheckpointRecord] | None:
        found = self.journal.store.executions.cached(cache_key, since=since, outside=self.history.execution.number)
        if found is None:
            return None
        execution, record = found
        known = self._cache_sources.get(execution.number)
        seen = known.checkpoints.get(record.slot) if known else None
        if known is None or seen is None or seen.ended_at != record.ended_at:  # it may still be running
            known = self._cache_sources[execution.number] = History.read(self.journal.store, execution)
        return known, record

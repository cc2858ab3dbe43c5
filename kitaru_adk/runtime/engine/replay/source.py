"""The source of a replay: which of its calls a new call stands for, and whether its result may be reused."""

import collections
import threading
from collections.abc import Iterable
from typing import Any

from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.replay.plan import Mode, Plan
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus


class Source:
    def __init__(self, history: History, plan: Plan, replay: History) -> None:
        self.history, self.plan = history, plan
        self._lock = threading.Lock()
        self._by_key: dict[str, dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        """The results that have not been used, in order."""
        self._unpaired: dict[str, dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        """By signature, the calls that no new call stands for."""
        self._by_name: dict[tuple[str, str], dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        for record in history.checkpoints.values():
            self._by_key[record.key][record.slot] = record
            self._unpaired[record.signature][record.slot] = record
            self._by_name[record.kind, record.name][record.slot] = record
        self._forced = dict(self._reasons_to_run())
        self._opened: set[str] = set()
        for record in replay.checkpoints.values():  # the replay is itself being continued
            if original := history.checkpoints.get(record.origin or ""):
                self._pair(original, record)

    def _reasons_to_run(self) -> Iterable[tuple[str, str]]:
        plan, records = self.plan, self.history.checkpoints
        at = records[plan.at] if plan.at else None
        for record in records.values():
            if at is not None and record.position >= at.position:
                for forced in (record, *self.history.ancestors(record)):
                    yield forced.slot, f"forced by at={at.name!r}"
            if record.name in plan.outputs_by_name or record.slot in plan.outputs_by_slot:
                for forced in self.history.ancestors(record):
                    yield forced.slot, f"the output of {record.name} was replaced"

    def pair(self, record: CheckpointRecord) -> CheckpointRecord | None:
        """The call of the source that this one stands for: one with its key, else one with its arguments."""
        with self._lock:
            equal, alike = self._by_key[record.key], self._unpaired[record.signature]
            original = (
                equal.get(record.slot)
                or next((found for found in equal.values() if found.status == CheckpointStatus.COMPLETED), None)
                or next((found for found in equal.values() if found.slot in alike), None)
                or alike.get(record.slot)
                or next((found for found in alike.values() if found.branch == record.branch), None)
            )
            if original is not None:
                self._pair(original, record)
            return original

    def _pair(self, original: CheckpointRecord, record: CheckpointRecord) -> None:
        record.origin = original.slot
        self._unpaired[original.signature].pop(original.slot, None)
        self._by_name[original.kind, original.name].pop(original.slot, None)
        if original.key == record.key or original.status != CheckpointStatus.COMPLETED:
            self._by_key[original.key].pop(original.slot, None)
            self._opened.update(ancestor.slot for ancestor in self.history.ancestors(original))

    def use_up_contents(self, original: CheckpointRecord) -> None:
        """A checkpoint is reused whole, so the results nested in it are no longer to be had."""
        with self._lock:
            for nested in self.history.descendants(original.slot):
                self._by_key[nested.key].pop(nested.slot, None)
                self._unpaired[nested.signature].pop(nested.slot, None)
                self._by_name[nested.kind, nested.name].pop(nested.slot, None)

    def namesake(self, record: CheckpointRecord) -> CheckpointRecord | None:
        """For a call with new arguments, the one that it most likely replaces."""
        with self._lock:
            return next(iter(self._by_name[record.kind, record.name].values()), None)

    def reason_to_run(self, original: CheckpointRecord) -> str | None:
        """Why the call must run even if its inputs are unchanged."""
        if original.slot in self._forced:
            return self._forced[original.slot]
        if self.plan.mode is Mode.OFFLINE and original.failure is not None:
            return None
        if original.status == CheckpointStatus.FAILED:
            return "failed in the source"
        if original.status != CheckpointStatus.COMPLETED:
            return "has no result in the source"
        return "a call inside it was already reused" if original.slot in self._opened else None

    def output_for(self, record: CheckpointRecord) -> tuple[bool, Any]:
        """Whether the user replaced this call's result, and with what."""
        if record.origin in self.plan.outputs_by_slot:
            return True, self.plan.outputs_by_slot[record.origin]
        return record.name in self.plan.outputs_by_name, self.plan.outputs_by_name.get(record.name)

    @property
    def allows_cache(self) -> bool:
        return not self._forced

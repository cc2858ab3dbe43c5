"""The source of a replay: which of its calls a new call stands for, and whether its result may be reused."""

import collections
import threading
from collections.abc import Iterable
from typing import Any

from kitaru_adk.runtime.engine.failure_tracking import CLEANUP
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.replay.plan import Mode, Plan
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus


def is_finished(call: CheckpointRecord) -> bool:
    """Whether a call has run to its end without an error."""
    return call.status in (CheckpointStatus.COMPLETED, CheckpointStatus.UNTRACKED)


def is_in_doubt(call: CheckpointRecord) -> bool:
    """Whether a call was started and has no outcome."""
    return call.status in (CheckpointStatus.RUNNING, CheckpointStatus.IN_DOUBT) and call.attempts > 0


def is_acting(history: History, call: CheckpointRecord) -> bool:
    """Whether a recorded call may itself have changed the world. A turn that holds other calls has not."""
    only_holds_calls = call.kind == "turn" and bool(history.children.get(call.slot))
    return not (call.read_only or call.kind == "model" or only_holds_calls)


def is_undecided(call: CheckpointRecord) -> bool:
    """Whether a call has neither started nor been given a result. Its record only stands for a question about it."""
    return not call.attempts and not call.reused


class Source:
    """The source's calls, as one attempt of a replay uses them up."""

    def __init__(self, history: History, plan: Plan, replay: History) -> None:
        self.history, self.plan = history, plan
        self.at = history.checkpoints[plan.at] if plan.at else None
        self.from_at = plan.forced_by_at(history)
        self.cleanups: dict[str | None, list[CheckpointRecord]] = {}
        """By parent, the calls that finished while an error was on its way out."""
        self._replay = replay
        self._lock = threading.RLock()
        self._by_key: dict[str, dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        """The results that have not been used, in order."""
        self._unpaired: dict[str, dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        """By signature, the calls that no new call stands for."""
        self._by_name: dict[tuple[str, str], dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        self._unused: dict[tuple[str, str], dict[str, CheckpointRecord]] = collections.defaultdict(dict)
        """By kind and name, the calls that have not been reused."""
        self._namesakes: dict[str, CheckpointRecord | None] = {}
        """By slot, what each call with new arguments most likely replaces."""
        self._replaced: set[str] = set()
        self._unrecorded: dict[tuple[str, str], list[CheckpointRecord]] = {}
        """In a backtest, by kind and name: records that were made up for the calls that left only events."""
        for record in history.checkpoints.values():
            if record.task.endswith(CLEANUP):
                self.cleanups.setdefault(record.parent, []).append(record)
            self._unused[record.kind, record.name][record.slot] = record
            self._by_key[record.key][record.slot] = record
            self._unpaired[record.signature][record.slot] = record
            self._by_name[record.kind, record.name][record.slot] = record
        self._forced = dict(self._reasons_to_run())
        self._opened: set[str] = set()
        for record in replay.checkpoints.values():  # the replay is itself being continued
            if is_undecided(record):
                continue
            if (original := history.checkpoints.get(record.origin or "")) is None:
                self.counterpart(record)
            elif record.reused and record.result == original.result:
                self.use_up(original, record)
            else:
                self._pair(original, record)

    def _reasons_to_run(self) -> Iterable[tuple[str, str]]:
        plan = self.plan
        if self.at is not None:
            yield from ((slot, f"forced by at={self.at.name!r}") for slot in self.from_at)
        for record in self.history.checkpoints.values():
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

    def use_up(self, original: CheckpointRecord, record: CheckpointRecord) -> None:
        """A checkpoint is reused whole, so its result and those nested in it are no longer to be had."""
        with self._lock:
            self._pair(original, record)
            for used in (original, *self.history.descendants(original.slot)):
                self._by_key[used.key].pop(used.slot, None)
                self._unpaired[used.signature].pop(used.slot, None)
                self._by_name[used.kind, used.name].pop(used.slot, None)
                self._unused[used.kind, used.name].pop(used.slot, None)

    def unused(self, kind: str, name: str) -> list[CheckpointRecord]:
        """The calls of this name that the replay has not reused so far, in order."""
        with self._lock:
            return list(self._unused[kind, name].values())

    def named(self, kind: str, name: str) -> list[CheckpointRecord]:
        """All the calls of this name, used or not."""
        recorded = (call for call in self.history.checkpoints.values() if (call.kind, call.name) == (kind, name))
        return [*recorded, *self._unrecorded.get((kind, name), ())]

    def has_looked_for(self, kind: str, name: str) -> bool:
        """Whether `add_unrecorded` has been called for this name."""
        return (kind, name) in self._unrecorded

    def add_unrecorded(self, kind: str, name: str, records: list[CheckpointRecord]) -> None:
        """Count these among the unused calls, unless a call beside this one has been quicker."""
        with self._lock:
            if self._unrecorded.setdefault((kind, name), records) is records:
                self._unused[kind, name].update((record.slot, record) for record in records)

    def is_unused(self, original: CheckpointRecord) -> bool:
        """Whether this call's result is still to be had."""
        return original.slot in self._unused[original.kind, original.name]

    def counterpart(self, record: CheckpointRecord) -> CheckpointRecord | None:
        """The call that `pair` found for this one or, if its arguments are new, the one it most likely replaces."""
        with self._lock:
            if record.origin is not None:
                return self.history.checkpoints.get(record.origin)
            if record.slot not in self._namesakes:
                self._namesakes[record.slot] = self._take_namesake(record)
            return self._namesakes[record.slot]

    def _take_namesake(self, record: CheckpointRecord) -> CheckpointRecord | None:
        """The next unpaired call of its name, in the same enclosing call if there is one."""
        unpaired = self._by_name[record.kind, record.name]
        enclosing = self._replay.checkpoints.get(record.parent or "")
        around = enclosing and self.counterpart(enclosing)
        beside = self.history.children.get(around.slot, ()) if around else ()
        near = (call for call in beside if call.slot in unpaired and call.slot not in self._replaced)
        if found := next(near, None) or next(iter(unpaired.values()), None):
            self._replaced.add(found.slot)
            unpaired[found.slot] = unpaired.pop(found.slot)  # to the back, so that the next call gets another
        return found

    def reason_to_run(self, original: CheckpointRecord) -> str | None:
        """Why the call must run even if its inputs are unchanged."""
        if original.slot in self._forced:
            return self._forced[original.slot]
        if self.plan.mode is Mode.BACKTEST and original.failure is not None:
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

"""Which acting calls a replay may run unasked."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from kitaru_adk.runtime.engine.failure_tracking import CLEANUP
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.journal import Journal
from kitaru_adk.runtime.engine.replay.source import Source, is_finished, is_in_doubt, is_undecided
from kitaru_adk.runtime.engine.replay.takeover import Takeover, has_taken_over
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus, Influence


@dataclass(frozen=True)
class Objection:
    """Why a call may not run unasked."""

    reason: str
    """A clause that follows the source's id."""
    earlier: CheckpointRecord | None
    """The call of the source that it might repeat."""


class Consent:
    """What the user has agreed to, as one attempt of a replay knows it. Making one reads the store.

    An acting call runs if the user asked for it (`is_live`, `is_forced`, `is_reached_by_change`), or else if there is
    no `objection`, which is so only where the replay repairs an unfinished source.
    """

    def __init__(self, journal: Journal, source: Source, replay: History) -> None:
        self.source = source
        self.takeover = Takeover(journal, source.history, replay.execution, source.plan.obstacle)
        self.is_forked = False
        self._replay = replay
        self._inherited = _unused_calls_behind(journal.store, source.history)
        self._has_chance = False
        self._is_past_at = False
        self._bumped: list[CheckpointRecord] = []
        for record in replay.checkpoints.values():
            if not is_undecided(record):
                self.note_running(record)

    def note_running(self, record: CheckpointRecord) -> None:
        """This call is about to run, or ran in an earlier attempt."""
        self._has_chance |= record.influence == Influence.CHANCE
        if record.influence == Influence.CHANGE:
            self._bumped.append(record)
        earlier, at = self.source.counterpart(record), self.source.at
        self._is_past_at |= earlier is not None and at is not None and earlier.position >= at.position

    def is_live(self, name: str, parts: Collection[str] = ()) -> bool:
        """Whether `live=` names the call, or else all the `parts` through which it acts."""
        live = self.source.plan.live
        if isinstance(live, bool):
            return live
        return name in live or (bool(parts) and all(part in live for part in parts))

    def is_forced(self, earlier: CheckpointRecord | None) -> bool:
        """Whether `at=` covers the call that stands for this one of the source, or for none."""
        return self._is_past_at if earlier is None else earlier.slot in self.source.from_at

    def is_reached_by_change(self, record: CheckpointRecord) -> bool:
        """For a step of plain code: whether it runs because of what the user changed, as in a build system."""
        if self._has_chance:
            return False
        plan = self.source.plan
        if plan.has_overrides or plan.outputs_by_name or plan.outputs_by_slot or record.influence == Influence.CHANGE:
            return True
        return any(self._has_new_result(bumped) for bumped in self._bumped)

    def _has_new_result(self, record: CheckpointRecord) -> bool:
        earlier = self.source.counterpart(record)
        return earlier is None or earlier.result != record.result

    @property
    def why_no_repair(self) -> str | None:
        """Why the replay is an experiment, as a clause that follows the source's id. None if it repairs the source."""
        if self.takeover.obstacle is not None:
            return self.takeover.obstacle
        if self._inherited is None:
            return "is itself a replay, of work that was not its to finish"
        return "has a session that this replay has left for a fork" if self.is_forked else None

    def objection(self, record: CheckpointRecord) -> Objection | None:
        """For an acting call that has no reusable record, and that the user has not asked for."""
        if reason := self.why_no_repair:
            return Objection(reason, self.source.counterpart(record))
        if (earlier := next(self._rivals(record), None)) is not None:
            outcome = "finished" if is_finished(earlier) else "may have taken effect"
            return Objection(f"holds a call of that name that {outcome}", earlier)
        if self._inherited and (record.kind, record.name) in self._inherited:
            return Objection("took over an execution that had made a call of that name", None)
        return None

    def why_not_new(self, start: CheckpointRecord) -> str | None:
        """`objection`, for a child that the source never started."""
        if self.why_no_repair is None and self._inherited and (start.kind, start.name) in self._inherited:
            return "took over an execution that had started a child of that name"
        return self.why_no_repair

    def _rivals(self, record: CheckpointRecord) -> Iterator[CheckpointRecord]:
        """The source's calls that this one might repeat, the likeliest first."""
        source = self.source
        paired = source.history.checkpoints.get(record.origin or "")
        if paired is not None and is_finished(paired) and not paired.is_denied:
            yield paired  # wherever it was: a pool may share out work anew
        for earlier in source.unused(record.kind, record.name):
            is_risky = is_finished(earlier) or (is_in_doubt(earlier) and earlier.signature != record.signature)
            if is_risky and not earlier.is_denied and self._share_turn_or_task(record, earlier):
                yield earlier

    def _share_turn_or_task(self, record: CheckpointRecord, earlier: CheckpointRecord) -> bool:
        ours = [record, *self._replay.ancestors(record)]
        theirs = [earlier, *self.source.history.ancestors(earlier)]
        if turn := next((outer for outer in ours[1:] if outer.kind == "turn"), None):
            same_turn = self.source.counterpart(turn)
            return same_turn is None or any(outer is same_turn for outer in theirs)
        return ours[-1].task.removesuffix(CLEANUP) == theirs[-1].task.removesuffix(CLEANUP)

    def why_not_unrecorded(self, enclosing: CheckpointRecord | None) -> str | None:
        """`objection`, for a call that is not recorded. It may have run wherever the source got past it."""
        earlier = enclosing and self.source.counterpart(enclosing)
        if self.why_no_repair is None and earlier is not None and earlier.status == CheckpointStatus.COMPLETED:
            return "finished the turn that makes it"
        return self.why_no_repair


def _unused_calls_behind(store: Store, source: History) -> set[tuple[str, str]] | None:
    """For a source that is itself a replay: the kinds and names of what its own sources did, and it never came to.

    None if it did not take its source over. Its being unfinished then says nothing of what has been done.
    """
    unused = set[tuple[str, str]]()
    while (source_id := source.execution.source_id) is not None:
        execution = store.executions.get(source_id)
        if execution is None or not has_taken_over(source.execution, execution):
            return None
        met = {call.origin for call in source.checkpoints.values() if call.reused or call.attempts}
        source = History.read(store, execution)
        calls = (call for call in source.checkpoints.values() if call.slot not in met)
        unused.update((call.kind, call.name) for call in calls if is_finished(call) or is_in_doubt(call))
    return unused

"""Deleting executions, one by one or by age, with the values that nothing else uses."""

import collections
import re
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Final

from kitaru_adk import hints
from kitaru_adk.errors import KitaruBackendError, KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import find_execution
from kitaru_adk.store import Store, children
from kitaru_adk.store.cleanup import removal, tombstones, walk
from kitaru_adk.store.cleanup.janitor import Janitor
from kitaru_adk.store.cleanup.removal import Verdicts
from kitaru_adk.store.cleanup.sweep import Sweep
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus
from kitaru_adk.store.schema import NO_HOME


@dataclass
class Deletion:
    """What was deleted or, in a dry run, would be."""

    exec_ids: list[str] = field(default_factory=list, repr=False)
    """Newest first, and then their children."""
    by_flow: dict[str, dict[str, int]] = field(default_factory=dict)
    """How many, by flow and status."""
    spared: list[str] = field(default_factory=list)
    """Executions that are old enough, but in use, needed by a replay, or children of one that stays."""
    vaults: list[str] = field(default_factory=list, repr=False)
    """Deleted executions whose contents the evidence vault still holds."""
    freed_values: int = 0
    freed_bytes: int = 0
    deferred: int = 0
    """How many deleted executions keep their contents until a later deletion, since a running flow may be reusing
    their cached results."""


class Cleanup:
    def __init__(self, store: Store, progress: walk.Progress = walk.silently) -> None:
        self._store, self._database, self._progress = store, store.database, progress

    def delete(self, exec_id: str) -> Deletion:
        deletion, execution = Deletion(), find_execution(self._store, exec_id)
        if execution.exec_id != exec_id:  # or deleting "17" a second time could hit "17c0ffee..."
            raise KitaruStateError(
                f"There is no execution {exec_id!r}, and deleting takes no prefix. "
                f"If you mean {execution.exec_id}, give its whole id."
            )
        self._refuse_if_spared(self._judge([execution], set()))  # at once, also while a long prune is on duty
        self._refuse_if_parent_may_run(execution)
        with Janitor(self._database, self._progress).on_duty() as janitor:
            below = self._database.read(lambda db: children.descendants(db, exec_id))
            if not (verdicts := removal.remove(janitor, [execution])).going:
                raise KitaruStateError(
                    f"Another process has just deleted, continued or replayed execution {exec_id}, so this one deleted "
                    f"nothing. See `{hints.command(self._store, 'get', exec_id)}`."
                )
            self._note(deletion, verdicts)
            numbers = [each.number for each in below]
            self._go_through(numbers, deletion, lambda page: removal.remove(janitor, page), "Deleting its children")
            self._free(janitor, deletion)
        self._vacuum()
        return deletion

    def preview(self, cutoff: float) -> Deletion:
        deletion, gone = Deletion(), set[int]()
        self._go_through(
            removal.ended_before(self._database, cutoff),
            deletion,
            lambda page: self._judge(_older(page, cutoff), gone),
            "Finding old executions",
        )
        return deletion

    def prune(self, cutoff: float, only: Container[str] | None = None) -> Deletion:
        """Delete what ended before this time, and whatever an earlier deletion has left.

        A time before 1970, when nothing ended, asks for a search of the whole store: see `tidy_command`.
        `only` are the ids that a person has agreed to. Others may have been imported or let go by a replay since.
        """
        deletion = Deletion()
        with Janitor(self._database, self._progress).on_duty() as janitor:

            def remove(page: list[ExecutionRecord]) -> Verdicts:
                agreed = [each for each in _older(page, cutoff) if only is None or each.exec_id in only]
                return removal.remove(janitor, agreed)

            self._go_through(removal.ended_before(self._database, cutoff), deletion, remove, "Deleting executions")
            self._free(janitor, deletion, searches=cutoff < 0)
        self._vacuum()
        return deletion

    def _go_through(
        self, numbers: list[int], deletion: Deletion, decide: Callable[[list[ExecutionRecord]], Verdicts], doing: str
    ) -> None:
        """Have `decide` see these executions, a generation at a time. It sees a child only if its parent goes."""
        total = len(deletion.exec_ids) + len(numbers)
        children_of: dict[str, dict[int, str]] = collections.defaultdict(dict)
        gone: set[str] = set()
        while numbers:
            for page in removal.in_pages(self._database, numbers):
                free = []
                for each in page:
                    if each.parent_id is None or each.parent_id in gone:
                        free.append(each)
                    else:
                        children_of[each.parent_id][each.number] = each.exec_id
                self._note(deletion, decide(free))
                self._progress(doing, len(deletion.exec_ids) + len(deletion.spared), total)
            gone = set(deletion.exec_ids)
            numbers = [number for parent_id in gone & children_of.keys() for number in children_of.pop(parent_id)]
        deletion.spared += [exec_id for staying in children_of.values() for exec_id in staying.values()]

    def _judge(self, candidates: list[ExecutionRecord], gone: set[int]) -> Verdicts:
        return self._database.read(lambda db: removal.judge(db, self._database, candidates, gone))

    def _note(self, deletion: Deletion, verdicts: Verdicts) -> None:
        for (flow, status), count in collections.Counter((each.flow, each.status) for each in verdicts.going).items():
            counts = deletion.by_flow.setdefault(flow, {})
            counts[status] = counts.get(status, 0) + count
        deletion.exec_ids += [each.exec_id for each in verdicts.going]
        deletion.spared += [each.exec_id for each in verdicts.busy] + [each.exec_id for each, _ in verdicts.needed]
        deletion.vaults += self._database.read(lambda db: removal.with_vaults(db, verdicts.going))

    def _free(self, janitor: Janitor, deletion: Deletion, *, searches: bool = False) -> None:
        sweep = Sweep(janitor)
        sweep.empty([NO_HOME])  # first, since they share none of the blobs that they name
        if searches:
            removal.remove_strays(janitor)
        deletion.deferred = tombstones.clear(janitor, sweep)
        if searches:
            sweep.trim_all()
        deletion.freed_values = sweep.freed_values
        deletion.freed_bytes = sweep.freed_bytes

    def _vacuum(self) -> None:
        self._progress("Vacuuming", 0, None)
        try:
            self._database.vacuum()
        except KitaruBackendError as error:
            raise KitaruBackendError(
                f"The deletion is done, but the store's files may hold a copy until `{tidy_command(self._store)}` "
                f"succeeds. {error}"
            ) from error

    def _refuse_if_parent_may_run(self, child: ExecutionRecord) -> None:
        parent = None if child.parent_id is None else self._store.executions.get(child.parent_id)
        if (
            parent
            and not parent.imported
            and parent.status not in (ExecutionStatus.COMPLETED, ExecutionStatus.CANCELLED)
        ):
            raise KitaruStateError(
                f"Cannot delete execution {child.exec_id}: its parent {parent.exec_id} is {parent.status} and may "
                f"need it to go on. Finish the parent, or use `{hints.command(self._store, 'cancel', parent.exec_id)}`."
            )

    def _refuse_if_spared(self, verdicts: Verdicts) -> None:
        for execution in verdicts.busy:
            why = "its process is still finishing the calls in flight. Try again when it has"
            if execution.status not in removal.FINISHED:  # in a damaged store it may be no status at all
                cancel = hints.command(self._store, "cancel", execution.exec_id)
                why = f"it is {execution.status}. Let it finish, or stop it first with `{cancel}`"
            raise KitaruStateError(f"Cannot delete execution {execution.exec_id}: {why}.")
        for execution, replay in verdicts.needed:
            verb = "delete" if replay.status == ExecutionStatus.CANCELLED else "cancel"
            raise KitaruStateError(
                f"Cannot delete execution {execution.exec_id}: its replay {replay.exec_id} is {replay.status} and "
                f"needs it to go on. Finish the replay, or use `{hints.command(self._store, verb, replay.exec_id)}`."
            )


def _older(page: list[ExecutionRecord], cutoff: float) -> list[ExecutionRecord]:
    """One may have been retried since it was found."""
    return [each for each in page if each.ended_at is not None and each.ended_at < cutoff]


def tidy_command(store: Store) -> str:
    """The command that searches the whole store for leftovers, and finds no execution old enough to delete."""
    return shlex.join(
        ["kitaru-adk", "executions", "prune", "--older-than", "100y", "--yes", *hints.store_options(store)]
    )


_UNITS: Final = {
    1: "s sec secs second seconds",
    60: "min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    7 * 86400: "w wk wks week weeks",
    365 * 86400: "y yr yrs year years",
}
_SECONDS: Final = {word: seconds for seconds, words in _UNITS.items() for word in words.split()}
_PART: Final = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]+)?)\s*([a-z]+)")
_EXAMPLES: Final = "Write it like 30d, 12h, 2w or 90min."


def age_in_seconds(age: str | timedelta, what: str) -> float:
    if isinstance(age, timedelta):
        if age < timedelta(0):
            raise KitaruUsageError(f"{what} cannot be negative; got {age!r}.")
        return age.total_seconds()
    if not isinstance(age, str):
        raise KitaruUsageError(f"{what} must be a timedelta or text such as '30d'; got {age!r}.")
    text = age.strip().lower()
    parts = _PART.findall(text)
    units = {unit for _, unit in parts}
    if text.startswith("-"):
        problem = "is negative"
    elif re.fullmatch(r"[0-9.]+", text):
        problem = "has no unit"
    elif "m" in units:  # whoever means months would lose nearly everything
        problem = "could mean minutes or months"
    elif not parts or _PART.sub("", text) or not units <= _SECONDS.keys():
        problem = "is not an age"
    else:
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise KitaruUsageError(f"{what} {age[:40]!r} {problem}. {_EXAMPLES}")

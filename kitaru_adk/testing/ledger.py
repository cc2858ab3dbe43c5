"""The calls that really ran in one trial, written to a file outside the store, and which of them may run again."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kitaru_adk.store import open_store
from kitaru_adk.store.records import CheckpointRecord, CheckpointStatus


class Place(NamedTuple):
    """Where a checkpoint's record is."""

    store: str
    execution: int
    slot: str


@dataclasses.dataclass(frozen=True)
class Entry:
    """One line of the ledger."""

    name: str
    place: Place | None
    """The innermost call that is recorded or repeated as a whole. None in plain code."""
    in_doubt: bool = False
    """Its process died before that call's result was committed."""


class Ledger:
    """The file of one trial's real calls, which outlives each process that is killed."""

    def __init__(self, path: Path) -> None:
        self._settled, self._latest = path, path.with_suffix(".latest")

    def add(self, entry: Entry) -> None:
        _append(self._latest, [entry])

    def settle(self) -> None:
        """After a kill, and before anything else runs: ask the store which of the dead process's calls are in doubt."""
        entries = _read(self._latest)
        executions = {(entry.place.store, entry.place.execution) for entry in entries if entry.place}
        records = {
            Place(store, number, record.slot): record
            for store, number in executions
            for record in open_store(store).executions.checkpoints(number)
        }
        _append(
            self._settled, (_settled(entry, records.get(entry.place) if entry.place else None) for entry in entries)
        )
        self._latest.unlink(missing_ok=True)

    def entries(self) -> list[Entry]:
        return _read(self._settled) + _read(self._latest)


def _settled(entry: Entry, record: CheckpointRecord | None) -> Entry:
    if record is None:
        return entry
    # Running a failed execution again is a retry, which repeats the calls that failed it.
    is_unfinished = record.status in (CheckpointStatus.RUNNING, CheckpointStatus.IN_DOUBT) or bool(record.rerun)
    return dataclasses.replace(entry, in_doubt=is_unfinished or _starts_plain_code(entry, record))


def _starts_plain_code(entry: Entry, record: CheckpointRecord) -> bool:
    """Starting a node that runs other nodes again is no repeat, though an effect that is noted in it is."""
    if record.status != CheckpointStatus.UNTRACKED or entry.name != f"{record.kind} {record.name!r}":
        return False
    from kitaru_adk.adk.calls.tool import RUNS_OTHER_NODES  # it imports ADK, as has any scenario that gets here

    return record.reason == RUNS_OTHER_NODES


def _append(path: Path, entries: Iterable[Entry]) -> None:
    with path.open("ab", buffering=0) as file:  # one write for each line, so that a kill cuts none
        for entry in entries:
            file.write(f"{json.dumps([entry.name, entry.place, entry.in_doubt])}\n".encode())


def _read(path: Path) -> list[Entry]:
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [Entry(name, place and Place(*place), in_doubt) for name, place, in_doubt in rows]


def counts(entries: Iterable[Entry]) -> collections.Counter[str]:
    return collections.Counter(entry.name for entry in entries)


def differences(expected: list[Entry], actual: list[Entry]) -> Iterator[str]:
    """Each call that was left out, or was repeated without having been in doubt."""
    wanted, ran, excused = counts(expected), counts(actual), counts(entry for entry in actual if entry.in_doubt)
    wanted_places, places = _places(expected), _places(actual)
    for name in wanted | ran:
        if ran[name] - excused[name] > wanted[name]:
            yield f"{name} ran {_times(ran[name])} instead of {wanted[name]}, with {excused[name]} in doubt"
        elif ran[name] < wanted[name]:
            yield f"{name} ran {_times(ran[name])} instead of {wanted[name]}"
        elif places[name] < wanted_places[name]:  # the repeat of one call must not make up for the loss of another
            yield f"{name} ran for {places[name]} separate calls instead of {wanted_places[name]}"


def _places(entries: list[Entry]) -> collections.Counter[str]:
    return collections.Counter(name for name, _ in {(entry.name, entry.place) for entry in entries})


def _times(count: int) -> str:
    return "1 time" if count == 1 else f"{count} times"

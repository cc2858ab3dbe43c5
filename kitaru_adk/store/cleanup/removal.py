"""Which executions may be deleted, and deleting them."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from kitaru_adk.store import children, executions
from kitaru_adk.store.cleanup import tombstones, walk
from kitaru_adk.store.cleanup.janitor import Janitor, owned
from kitaru_adk.store.database import Database, Transaction, marks
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus
from kitaru_adk.store.schema import POSITIONS

FINISHED: Final = tuple(status for status in ExecutionStatus if status.is_finished)
_MAY_RUN: Final = "(status NOT IN ('completed', 'cancelled') OR status = 'cancelled' AND owner IS NOT NULL)"


class Verdicts(NamedTuple):
    going: list[ExecutionRecord]
    busy: list[ExecutionRecord]
    """Unfinished, or still in a live process."""
    needed: list[tuple[ExecutionRecord, ExecutionRecord]]
    """Each with a replay of it that may still run."""


def ended_before(database: Database, cutoff: float) -> list[int]:
    """Their numbers."""
    query = "SELECT number FROM executions WHERE ended_at < ?"  # with ORDER BY it would walk past all the young ones
    return [number for (number,) in database.read(lambda db: db.execute(query, (cutoff,)).fetchall())]


def in_pages(database: Database, numbers: Iterable[int]) -> Iterator[list[ExecutionRecord]]:
    """Those that still exist, newest first: a failed replay thus goes before the source that it needs."""

    def page(some: list[int]) -> list[ExecutionRecord]:
        found = database.read(lambda db: executions.select(db, f"WHERE number IN ({marks(some)})", *some))
        return sorted(found, key=lambda each: -each.number)

    ordered = sorted(numbers, reverse=True)
    return (page(ordered[start : start + walk.PAGE]) for start in range(0, len(ordered), walk.PAGE))


def judge(db: Transaction, database: Database, candidates: Sequence[ExecutionRecord], gone: set[int]) -> Verdicts:
    """`gone` are replays to count as deleted. Those among the candidates that may go are added to it."""
    verdicts, replays = Verdicts([], [], []), dict[str | None, list[ExecutionRecord]]()
    ids = [candidate.exec_id for candidate in candidates]
    clause = f"WHERE {_MAY_RUN} AND imported IS NULL AND source_id IN ({marks(ids)})"
    for replay in executions.select(db, clause, *ids) if ids else ():
        if replay.status != ExecutionStatus.CANCELLED or not database.is_dead(replay.owner or 0):
            replays.setdefault(replay.source_id, []).append(replay)
    for candidate in sorted(candidates, key=lambda candidate: -candidate.number):
        needing = [replay for replay in replays.get(candidate.exec_id, ()) if replay.number not in gone]
        if candidate.status not in FINISHED or executions.has_live_owner(database, candidate):
            verdicts.busy.append(candidate)
        elif needing:
            verdicts.needed.append((candidate, needing[0]))
        else:
            verdicts.going.append(candidate)
            if candidate.source_id is not None:
                gone.add(candidate.number)
    return verdicts


def remove(janitor: Janitor, seen: Sequence[ExecutionRecord]) -> Verdicts:
    """Delete those that may go. One that has moved on since it was `seen` counts as busy."""
    if not seen:
        return Verdicts([], [], [])
    database, as_seen = janitor.database, {each.number: (each.epoch, each.status) for each in seen}
    cached = database.read(lambda db: _with_cached_results(db, seen))

    def remove(db: Transaction) -> Verdicts:
        found = executions.select(db, f"WHERE number IN ({marks(as_seen)})", *as_seen)
        unmoved = [each for each in found if (each.epoch, each.status) == as_seen[each.number]]
        verdicts = judge(db, database, unmoved, set())
        verdicts.busy.extend(each for each in found if (each.epoch, each.status) != as_seen[each.number])
        if numbers := {each.number for each in verdicts.going}:
            _delete(db, list(numbers))
            ids = [each.exec_id for each in verdicts.going]
            db.execute(f"DELETE FROM approvals WHERE run_id IN ({marks(ids)})", ids)  # also those that parked nothing
            tombstones.add(db, numbers - cached, {})
            if numbers & cached:
                tombstones.add(db, numbers & cached, owned(db, database))
        return verdicts

    return janitor.write(remove)


def remove_descendants(database: Database, exec_id: str) -> None:
    """For a dry run's children, which hold nothing of their own. It does not wait for the janitor's duty."""

    def remove(db: Transaction) -> None:
        numbers = [each.number for each in children.descendants(db, exec_id)]
        for start in range(0, len(numbers), walk.PAGE):
            _delete(db, numbers[start : start + walk.PAGE])
        tombstones.add(db, numbers, {})

    if database.read(lambda db: children.has_any(db, exec_id)):
        database.write_alone(remove)


def remove_strays(janitor: Janitor) -> None:
    """Delete the rows of executions that were lost in some other way. It reads the whole store."""

    def remove(numbers: list[int], db: Transaction) -> None:
        taken = {each.number for each in executions.select(db, f"WHERE number IN ({marks(numbers)})", *numbers)}
        if numbers := [number for number in numbers if number not in taken]:  # SQLite may give a lost number out again
            _delete(db, numbers)
            tombstones.add(db, numbers, {})

    lost = tombstones.lost(janitor.database)
    for start in range(0, len(lost), walk.PAGE):
        janitor.write(functools.partial(remove, lost[start : start + walk.PAGE]))


def with_vaults(db: Transaction, found: Sequence[ExecutionRecord]) -> list[str]:
    ids = [each.exec_id for each in found]
    query = f"SELECT run_id FROM vault_seeds WHERE run_id IN ({marks(ids)}) ORDER BY run_id"
    return [run_id for (run_id,) in db.execute(query, ids).fetchall()] if ids else []


def _delete(db: Transaction, numbers: list[int]) -> None:
    db.execute("INSERT INTO highest_deleted VALUES (?) ON CONFLICT DO NOTHING", (max(numbers),))
    db.execute("DELETE FROM highest_deleted WHERE execution < (SELECT max(execution) FROM highest_deleted)")
    their_ids = f"SELECT exec_id FROM executions WHERE number IN ({marks(numbers)})"  # which others may come to have
    db.execute(f"UPDATE executions SET parent_id = NULL, inline = FALSE WHERE parent_id IN ({their_ids})", numbers)
    db.execute(f"DELETE FROM executions WHERE number IN ({marks(numbers)})", numbers)
    for table in ("awaited", "places", "tags", "turn_queue", "approvals"):
        db.execute(f"DELETE FROM {table} WHERE execution IN ({marks(numbers)})", numbers)


def _with_cached_results(db: Transaction, found: Sequence[ExecutionRecord]) -> set[int]:
    """Those that offer a result to other executions, or whose owner may yet record one."""
    query = f"SELECT DISTINCT id / {POSITIONS} FROM checkpoints WHERE id BETWEEN ? AND ? AND cache_key IS NOT NULL"
    ranges = tombstones.id_ranges(each.number for each in found)
    offering = {number for ids in ranges for (number,) in db.execute(query, ids).fetchall()}
    return offering | {each.number for each in found if each.owner is not None}

"""What an execution reused, against what it spent."""

from dataclasses import dataclass

from kitaru_adk.runtime import Calls, Meter
from kitaru_adk.store import Store, children
from kitaru_adk.store.records import CheckpointRecord


@dataclass(frozen=True)
class Tally:
    """A number of calls, with their tokens and cost."""

    calls: int
    """A turn counts only if no call inside it was recorded."""
    tokens: int
    cost_usd: float | None
    """None if any of these tokens have no price."""


@dataclass(frozen=True)
class Spending:
    """An execution's calls and its descendants', split into those that it reused and those that it paid for."""

    reused: Tally
    spent: Tally


def spending(store: Store, exec_id: str, calls: Calls) -> Spending:
    below = store.database.read(lambda db: children.descendants(db, exec_id))
    family = [calls.records, *(store.executions.checkpoints(each.number) for each in below)]
    meter = Meter.of_family(store, exec_id, calls.records)

    def tally(*, reused: bool) -> Tally:
        usage = meter.total(reused=reused)
        return Tally(sum(_count(records, reused=reused) for records in family), usage.total_tokens, usage.cost_usd)

    return Spending(reused=tally(reused=True), spent=tally(reused=False))


def _count(records: list[CheckpointRecord], *, reused: bool) -> int:
    holders = {record.parent for record in records}
    chosen = [record for record in records if record.reused == reused and (reused or record.attempts)]
    return sum(record.kind != "flow" and (record.kind != "turn" or record.slot not in holders) for record in chosen)

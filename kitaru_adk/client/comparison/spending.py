"""What an execution reused, against what it spent."""

from dataclasses import dataclass

from kitaru_adk.runtime import Calls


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
    """An execution's calls, split into those that it reused and those that it paid for."""

    reused: Tally
    spent: Tally


def spending(calls: Calls) -> Spending:
    holders = {record.parent for record in calls.records}

    def tally(*, reused: bool) -> Tally:
        chosen = [record for record in calls.records if record.reused == reused and (reused or record.attempts)]
        count = sum(record.kind != "turn" or record.slot not in holders for record in chosen)
        usage = calls.meter.total(reused=reused)
        return Tally(count, usage.total_tokens, usage.cost_usd)

    return Spending(reused=tally(reused=True), spent=tally(reused=False))

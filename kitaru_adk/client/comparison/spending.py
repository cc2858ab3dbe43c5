"""What an execution reused, against what it spent."""

import collections
from dataclasses import dataclass
from typing import Any

from kitaru_adk.runtime import History
from kitaru_adk.store import Store


@dataclass(frozen=True)
class Tally:
    """A number of calls, with their tokens and cost."""

    calls: int
    """A turn counts only if no call inside it was recorded."""
    tokens: int
    cost_usd: float | None
    """None unless a `cost_calculator` priced all of these tokens."""


@dataclass(frozen=True)
class Spending:
    """An execution's calls, split into those that it reused and those that it paid for."""

    reused: Tally
    spent: Tally


def spending(store: Store, history: History) -> Spending:
    records = history.checkpoints.values()
    usages = {record.slot: store.load(record.usage) for record in records if record.usage}
    counted_inside = collections.Counter[str]()
    for record in records:  # a turn's tokens include those of the model calls in it, and its cost does not
        if record.kind == "model" and record.slot in usages:
            for outer in history.ancestors(record):
                counted_inside[outer.slot] += usages[record.slot]["total_tokens"]
    is_priced = any(usage.get("cost_usd") is not None for usage in usages.values())

    def tally(*, reused: bool) -> Tally:
        chosen = [record for record in records if record.reused == reused and (reused or record.attempts)]
        calls = sum(record.kind != "turn" or not history.children.get(record.slot) for record in chosen)
        tokens = {r.slot: usages[r.slot]["total_tokens"] - counted_inside[r.slot] for r in chosen if r.slot in usages}
        costs: list[Any] = [usages[slot].get("cost_usd") for slot, count in tokens.items() if count > 0]
        cost = sum(costs, 0.0) if is_priced and None not in costs else None
        return Tally(calls, sum(max(count, 0) for count in tokens.values()), cost)

    return Spending(reused=tally(reused=True), spent=tally(reused=False))

"""One rule, and the limit that it may have."""

import fnmatch
import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from kitaru_adk.governance.decisions import Decision, GatedCall, Verdict
from kitaru_adk.governance.policy.conditions import Expression, Facts

Usage: TypeAlias = Callable[[str, float], tuple[int, float]]
"""From a bucket and a window in seconds to the number and the sum of the earlier calls in them."""


class Tally(NamedTuple):
    """What one call adds to a limit's bucket, and for how many seconds that counts."""

    bucket: str
    amount: float
    window: float


@dataclass(frozen=True, kw_only=True)
class Limit:
    """A bound on the number or the summed amount of a rule's calls, within a sliding window."""

    window: float
    per: str
    count: int | None
    sum: Expression | None
    max: float | None

    def tally(self, rule_id: str, facts: Facts) -> Tally:
        call = facts.call
        whose = {"all": [], "user": [call.app, call.user_id], "session": [call.app, call.user_id, call.session_id]}
        # Not by the policy's digest, or any edit to the file would empty every bucket.
        bucket = hashlib.sha256(json.dumps([rule_id, *whose[self.per]]).encode()).hexdigest()[:32]
        return Tally(bucket, self.sum.amount(facts) if self.sum else 0.0, self.window)

    def is_passed_by(self, tally: Tally, usage: Usage) -> bool:
        count, total = usage(tally.bucket, self.window)
        if self.count is not None and count >= self.count:
            return True
        total += tally.amount
        # Amounts of 0.1 and 0.2 fit a maximum of 0.3, though their floats do not.
        return self.max is not None and total > self.max and not math.isclose(total, self.max, rel_tol=1e-13)

    def meaning(self) -> dict[str, Any]:
        return vars(self) | {"sum": self.sum and self.sum.meaning}


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One entry of a policy's `rules`: which calls it matches, and what becomes of them."""

    id: str
    tools: tuple[str, ...]
    models: tuple[str, ...]
    when: Expression | None
    limit: Limit | None
    action: Verdict
    reason: str
    expires_in: float | None

    def judge(self, facts: Facts, usage: Usage) -> tuple[Decision | None, Tally | None]:
        if not self._covers(facts.call) or (self.when and not self.when.holds(facts)):
            return None, None
        decision = Decision(self.action, self.reason, rule=self.id, expires_in=self.expires_in)
        if self.limit is None:
            return decision, None
        tally = self.limit.tally(self.id, facts)
        return decision if self.limit.is_passed_by(tally, usage) else None, tally

    def _covers(self, call: GatedCall) -> bool:
        return any(
            fnmatch.fnmatchcase(call.name, glob) for glob in (self.tools if call.kind == "tool" else self.models)
        )

    def meaning(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "tool": list(self.tools),
            "model": list(self.models),
            "when": self.when and self.when.meaning,
            "limit": self.limit and self.limit.meaning(),
            "action": str(self.action),
            "reason": self.reason,
            "expires_in": self.expires_in,
        }

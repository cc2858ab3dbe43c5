"""A policy: the rules, limits and PII settings of one YAML file."""

import functools
import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import Any

from kitaru_adk.governance.decisions import Decision, GatedCall, Verdict
from kitaru_adk.governance.pii import PiiPolicy
from kitaru_adk.governance.policy import reading
from kitaru_adk.governance.policy.conditions import EvaluationError, Facts
from kitaru_adk.governance.policy.rules import Rule, Tally, Usage

__all__ = ["Judgement", "Policy", "Tally"]


@dataclass(frozen=True)
class Judgement:
    """What a policy says of one call."""

    decisions: list[Decision] = field(default_factory=list)
    """One for each rule that matches, and one for PII. None at all allows."""
    tallies: list[Tally] = field(default_factory=list)
    """What to count if the call goes on to run."""


@dataclass(frozen=True)
class Policy:
    """A checked policy file. It decides, and keeps no state: a limit's usage is passed in."""

    rules: tuple[Rule, ...]
    untrusted: tuple[str, ...]
    """Globs for the tools whose results anyone may have written."""
    pii: PiiPolicy

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        return cls(*reading.read(path))

    @classmethod
    def empty(cls) -> "Policy":
        return cls((), (), PiiPolicy())

    def meaning(self) -> dict[str, Any]:
        """The policy as JSON, with nothing left of how its file was written."""
        rules = [rule.meaning() for rule in self.rules]
        return {"rules": rules, "untrusted": list(self.untrusted), "pii": self.pii.meaning()}

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.meaning(), sort_keys=True).encode()).hexdigest()

    @property
    def judges_models(self) -> bool:
        return bool(self.pii.prompts) or any(rule.models for rule in self.rules)

    def judge(self, call: GatedCall, usage: Usage) -> Judgement:
        judgement, facts = Judgement(), Facts(call)
        for rule in self.rules:
            try:
                decision, tally = rule.judge(facts, usage)
            except EvaluationError as error:
                reason = f"Denied, because the rule {rule.id!r} could not be evaluated: {error}."
                decision, tally = Decision(Verdict.DENY, reason, rule=rule.id), None
            if decision:
                judgement.decisions.append(decision)
            if tally:
                judgement.tallies.append(tally)
        if finding := self.pii.judge(call):
            judgement.decisions.append(finding)
        return judgement

    def screen(self, call: GatedCall, result: dict[str, Any]) -> Decision | None:
        """What to do about PII in a tool's result."""
        return self.pii.screen(call, result)

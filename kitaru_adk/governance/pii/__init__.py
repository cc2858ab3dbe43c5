"""What a policy does about personal data and secrets."""

from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk.governance.decisions import Decision, GatedCall, Verdict
from kitaru_adk.governance.pii import phones
from kitaru_adk.governance.pii.masking import DETECTORS, masked

KINDS: Final = tuple(DETECTORS)
ACTIONS: Final = {
    "arguments": ("flag", "mask", "ask", "deny"),
    "results": ("flag", "mask", "deny"),
    "prompts": ("flag", "ask", "deny"),
}
RULE_PREFIX: Final = "pii."


@dataclass(frozen=True, kw_only=True)
class PiiPolicy:
    arguments: str | None = None
    results: str | None = None
    prompts: str | None = None
    kinds: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if "phone" in self.kinds:
            phones.library()  # a missing extra shows now, not at the first phone number

    def meaning(self) -> dict[str, Any]:
        return vars(self) | {"kinds": list(self.kinds)}

    def judge(self, call: GatedCall) -> Decision | None:
        if call.kind == "model":
            return self._decision("prompts", call.prompt, "The message holds")
        return self._decision("arguments", call.args, "The arguments hold")

    def screen(self, call: GatedCall, result: dict[str, Any]) -> Decision | None:
        withheld = " was withheld, as it" if self.results == "deny" else ""
        return self._decision("results", result, f"The result of {call.name}{withheld} holds")

    def _decision(self, place: str, value: Any, subject: str) -> Decision | None:
        if (action := getattr(self, place)) is None:
            return None
        replacement, found = masked(value, self.kinds)
        if not found:
            return None
        reason, rule = f"{subject} sensitive data: {', '.join(found)}.", RULE_PREFIX + place
        if action == "mask":
            return Decision(Verdict.FLAG, f"{reason} It was masked.", rule=rule, replacement=replacement)
        return Decision(Verdict(action), reason, rule=rule)

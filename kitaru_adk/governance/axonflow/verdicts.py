"""From the platform's answers to decisions."""

import json
from dataclasses import dataclass
from typing import Any, Final

import httpx

from kitaru_adk.governance.axonflow import exchange
from kitaru_adk.governance.axonflow.bodies import first_policy
from kitaru_adk.governance.decisions import Decision, GatedCall, Verdict

_PREFIXES: Final = {"model": "[AxonFlow policy denial]", "tool": "[AxonFlow]"}


@dataclass(frozen=True)
class Answer:
    """A check's answer that holds a verdict."""

    fields: dict[str, Any]
    is_allowed: bool
    reason: str

    @classmethod
    def of(cls, response: httpx.Response, verdict_field: str, *secrets: str) -> "Answer":
        fields = exchange.fields_of(response)
        said = fields.get(verdict_field)
        if not ((response.is_success and isinstance(said, bool)) or (response.status_code == 403 and said is False)):
            raise exchange.bad_answer(response, *secrets)
        is_allowed = said is True and fields.get("verdict") in (None, "", "allow")
        reason = exchange.quoted(exchange.text_of(fields, "block_reason"), *secrets)
        return cls(fields, is_allowed, reason or "blocked by policy")

    @property
    def needs_approval(self) -> bool:
        """From v11 on the reason begins `approval_required:`, and there is no queue to poll."""
        return self.fields.get("block_reason") == "require_approval"

    @property
    def rule(self) -> str:
        policy_id, _ = first_policy(self.fields)
        return f"AxonFlow {exchange.quoted(policy_id)}".strip()


def denial(call: GatedCall, reason: str, rule: str = "AxonFlow") -> Decision:
    return Decision(Verdict.DENY, f"{_PREFIXES[call.kind]} {reason}", rule=rule)


def on_prompt(call: GatedCall, answer: Answer, on_requires_redaction: str) -> Decision | None:
    """For a model call that may run. The answer says that something must be masked, and not what."""
    if not answer.fields.get("requires_redaction"):
        return None
    if on_requires_redaction == "flag":
        return Decision(Verdict.FLAG, "AxonFlow requires redaction, and nothing was masked.", rule=answer.rule)
    return denial(call, "the message holds data that must be redacted. Send it again without that data", answer.rule)


def on_arguments(call: GatedCall, answer: Answer) -> Decision | None:
    """For a tool call that may run. It never runs on arguments that the platform wanted masked."""
    fields = answer.fields
    masked = fields.get("redacted_statement")
    if not (fields.get("redacted") or fields.get("requires_redaction")) and masked in (None, "", call.name):
        return None
    arguments = _object(masked)
    if arguments is None or arguments.keys() != call.args.keys():
        return denial(call, "the arguments must be redacted, and no masked arguments were given", answer.rule)
    return Decision(Verdict.FLAG, "AxonFlow masked the arguments.", rule=answer.rule, replacement=arguments)


def on_result(call: GatedCall, answer: Answer, *, has_handshake: bool) -> Decision | None:
    fields = answer.fields
    masks = (fields.get("redacted_data"), fields.get("redacted_message"))
    if (masked := next((mask for mask in masks if mask not in (None, "")), None)) is not None:
        parsed = _object(masked)
        replacement = ({"result": masked} if parsed is None else parsed) | {"_axonflow_redacted": True}
        return Decision(Verdict.FLAG, "AxonFlow masked the result.", rule=answer.rule, replacement=replacement)
    if not answer.is_allowed:
        return denial(call, answer.reason, answer.rule)
    if fields.get("redacted") or fields.get("requires_redaction"):
        return denial(call, "the result must be redacted, and no masked result was given", answer.rule)
    if has_handshake and fields.get("redaction_evaluated") is not True:
        return denial(call, "the platform did not check the result for data to redact", answer.rule)
    return None


def _object(masked: Any) -> dict[str, Any] | None:
    try:
        value = json.loads(masked) if isinstance(masked, str) else masked
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

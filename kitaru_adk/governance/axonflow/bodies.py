"""What each request says."""

import base64
import copy
import json
import logging
from typing import Any, Final

from pydantic_core import to_jsonable_python

from kitaru_adk.governance.axonflow.exchange import text_of
from kitaru_adk.governance.axonflow.settings import Account, Settings
from kitaru_adk.governance.decisions import GatedCall, Outcome

logger = logging.getLogger("kitaru_adk")

Body = dict[str, Any]

_SUMMARY_CHARACTERS: Final = 2000
_PROVIDERS: Final = {
    "google": ("gemini",),
    "openai": ("gpt", "openai"),
    "anthropic": ("claude", "anthropic"),
    "bedrock": ("bedrock",),
    "ollama": ("ollama",),
}


class Bodies:
    def __init__(self, account: Account, settings: Settings) -> None:
        self._client_id, self._settings = account.client_id, settings

    def pre_check(self, call: GatedCall, token: str) -> Body:
        return {
            "user_token": token,
            "client_id": self._client_id,
            "query": call.prompt,
            "data_sources": [],
            "context": self._model_context(call),
        }

    def _model_context(self, call: GatedCall) -> Body:
        own = {"framework": "google-adk", "agent_name": call.agent, "invocation_id": call.invocation_id}
        return own | self._settings.extra_context

    def check_input(self, call: GatedCall, token: str) -> Body:
        fields = {"statement": call.name, "operation": "execute"}
        return self._tool_check(token) | fields | _present(parameters=call.args)

    def check_output(self, call: GatedCall, result: dict[str, Any], token: str) -> Body:
        # Escapes would hide every name and address that is not ASCII from the platform's detectors.
        message = json.dumps(result, ensure_ascii=False)
        return self._tool_check(token) | {"message": message, "metadata": {"tool_name": call.name}}

    def _tool_check(self, token: str) -> Body:
        fields = {"connector_type": self._settings.tool_connector_type, "user_token": token}
        return fields | _present(tenant_id=self._settings.tenant_id)

    def handshake(self, pep_id: str, *capabilities: str) -> dict[str, str]:
        """The header that tells the platform what this check can enforce."""
        if not self._settings.pep_audience:
            return {}
        profile = {
            "profile_version": 1,
            "pep_id": pep_id,
            "audience": self._settings.pep_audience,
            "capabilities": [{"type": name, "version": 1} for name in capabilities],
        }
        encoded = base64.urlsafe_b64encode(json.dumps(profile, separators=(",", ":")).encode())
        return {"X-Axonflow-PEP-Handshake": encoded.decode().rstrip("=")}

    def queue_row(self, call: GatedCall, answer: Body) -> Body:
        if call.kind == "model":
            query, kind, context = call.prompt, self._settings.request_type, self._model_context(call)
        else:
            query, kind = f"tool: {call.name}", self._settings.tool_connector_type
            context = {"tool_name": call.name, "tool_args": call.args}
        policy_id, policy_name = first_policy(answer)
        return {
            "client_id": self._client_id,
            "original_query": query,
            "request_type": kind,
            "request_context": context,
            "triggered_policy_id": policy_id,
            "triggered_policy_name": policy_name or policy_id,
            "trigger_reason": answer["block_reason"],
        } | _present(user_id=call.user_id, severity=text_of(answer, "risk_level"))

    def model_audit(self, call: GatedCall, outcome: Outcome, context_id: str) -> Body:
        usage, model = outcome.usage or {}, call.name.lower()
        providers = (name for name, words in _PROVIDERS.items() if any(word in model for word in words))
        return {
            "context_id": context_id,
            "client_id": self._client_id,
            "response_summary": (outcome.result or "<no-content>")[:_SUMMARY_CHARACTERS],
            "provider": next(providers, "google"),
            "model": call.name,
            "token_usage": {
                "prompt_tokens": usage.get("input_tokens", 0),
                "completion_tokens": usage.get("output_tokens", 0),
                "total_tokens": usage.get("total_tokens", 0),
            },
            "latency_ms": round(outcome.seconds * 1000),
            "metadata": _present(error=(outcome.error or "")[:_SUMMARY_CHARACTERS]),
        }

    def tool_audit(self, call: GatedCall, outcome: Outcome) -> Body:
        return {
            "tool_name": call.name,
            "caller_name": self._settings.tool_connector_type,
            "tool_type": self._settings.tool_connector_type,
            "input": self._audited_arguments(call),
            "user_id": call.user_id,
            "success": outcome.error is None,
        } | _present(error_message=(outcome.error or "")[:_SUMMARY_CHARACTERS])

    def _audited_arguments(self, call: GatedCall) -> Any:
        if (redactor := self._settings.argument_redactor) is None:
            return call.args
        try:
            if isinstance(redacted := redactor(copy.deepcopy(call.args)), dict):
                return to_jsonable_python(redacted, bytes_mode="base64")
            cause = f"returned {type(redacted).__name__}, not a dict"
        except Exception as error:
            cause = f"raised {type(error).__name__}"
        logger.warning("AxonFlow's audit of %r has no arguments, because argument_redactor %s.", call.name, cause)
        return {}


def first_policy(answer: Body) -> tuple[str, str]:
    """The id and the name of the policy that an answer names first. A pre-check gives only ids."""
    match answer:
        case {"policy_matches": [dict() as policy, *_]}:
            return text_of(policy, "policy_id"), text_of(policy, "policy_name")
        case {"policies": [str() as policy_id, *_]}:
            return policy_id, ""
    return "", ""


def _present(**fields: Any) -> Body:
    return {name: value for name, value in fields.items() if value}

"""`AxonFlow`."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal

from kitaru_adk.background import PerProcess
from kitaru_adk.governance.axonflow import exchange, outbox, verdicts
from kitaru_adk.governance.axonflow.bodies import Bodies, Body
from kitaru_adk.governance.axonflow.connection import Connection
from kitaru_adk.governance.axonflow.exchange import BadAnswer, NoAnswer
from kitaru_adk.governance.axonflow.outbox import Outbox
from kitaru_adk.governance.axonflow.queue import NotApproved, Queue
from kitaru_adk.governance.axonflow.settings import ANONYMOUS, Account, Settings, text_setting
from kitaru_adk.governance.axonflow.verdicts import Answer
from kitaru_adk.governance.decisions import Decider, Decision, GateContext, GatedCall, Outcome, Verdict
from kitaru_adk.settings import StoreLocation, checked_seconds
from kitaru_adk.store import Store, open_store

logger = logging.getLogger("kitaru_adk")

_TOKEN_KEY: Final = "axonflow_user_token"


class AxonFlow(Decider):
    """Puts each model call, tool call and tool result to an AxonFlow platform, and sends it an audit of each call.

    Any answer but an allow denies. `fail_open` says only what happens when there is no answer at all.
    """

    is_remote = True

    def __init__(
        self,
        endpoint: str | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        *,
        fail_open: bool = True,
        call_timeout_seconds: float = 5.0,
        default_user_token: str = ANONYMOUS,
        enable_hitl_polling: bool = True,
        approval_poll_interval_seconds: float = 2.0,
        approval_max_wait_seconds: float = 300.0,
        breaker_failure_threshold: int = 5,
        breaker_recovery_seconds: float = 30.0,
        request_type: str = "adk-chat",
        tool_connector_type: str = "adk-tool",
        tenant_id: str | None = None,
        extra_context: Mapping[str, Any] | None = None,
        argument_redactor: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        pep_audience: str | None = None,
        on_requires_redaction: Literal["deny", "flag"] = "deny",
    ) -> None:
        self._account = Account.of(endpoint, client_id, client_secret)
        context: Any = {} if extra_context is None else extra_context
        self._settings = Settings(
            fail_open=fail_open,
            call_timeout_seconds=call_timeout_seconds,
            default_user_token=text_setting(default_user_token, "default_user_token") or ANONYMOUS,
            enable_hitl_polling=enable_hitl_polling,
            approval_poll_interval_seconds=approval_poll_interval_seconds,
            approval_max_wait_seconds=approval_max_wait_seconds,
            breaker_failure_threshold=breaker_failure_threshold,
            breaker_recovery_seconds=breaker_recovery_seconds,
            request_type=request_type,
            tool_connector_type=tool_connector_type,
            tenant_id=tenant_id,
            extra_context=dict(context) if isinstance(context, Mapping) else context,
            argument_redactor=argument_redactor,
            pep_audience=text_setting(None, "", "AXONFLOW_PEP_AUDIENCE") or text_setting(pep_audience, "pep_audience"),
            on_requires_redaction=on_requires_redaction,
        )
        self._bodies = Bodies(self._account, self._settings)
        self._connection = PerProcess(functools.partial(Connection, self._settings))
        self._outboxes: PerProcess[dict[Store, Outbox]] = PerProcess(dict)

    async def decide(self, call: GatedCall, context: GateContext) -> Decision | None:
        """Ask AxonFlow whether a model call or a tool call may run."""
        self._outbox(context.store)
        try:
            answer = await self._check_call(call, await self._token(context))
        except (NoAnswer, BadAnswer) as failure:
            return self._without_verdict(call, f"The {call.kind} {call.name!r}", failure)
        if not (answer.is_allowed or (answer.needs_approval and self._settings.enable_hitl_polling)):
            return verdicts.denial(call, answer.reason, answer.rule)
        if call.kind == "model":
            context.notes["context_id"] = exchange.text_of(answer.fields, "context_id")
            decision = verdicts.on_prompt(call, answer, self._settings.on_requires_redaction)
        else:
            decision = verdicts.on_arguments(call, answer)
        if answer.is_allowed or (decision and decision.verdict == Verdict.DENY):
            return decision
        try:
            queue = Queue(self._account, self._settings, self._connection.get(), context.store)
            row_id = await queue.approval(call, self._bodies.queue_row(call, answer.fields))
        except NotApproved as objection:
            return verdicts.denial(call, f"{answer.reason}: {objection}", answer.rule)
        return decision or Decision(Verdict.ALLOW, f"Approved in AxonFlow as {row_id}.", rule=answer.rule)

    async def review(self, call: GatedCall, result: dict[str, Any], context: GateContext) -> Decision | None:
        """Ask AxonFlow whether the model may read a tool's result, and what to mask in it."""
        try:
            body = self._bodies.check_output(call, result, await self._token(context))
            handshake = self._bodies.handshake("adk-response", "field_redact")
            answer = await self._check("/api/v1/mcp/check-output", body, "allowed", handshake)
        except (NoAnswer, BadAnswer) as failure:
            return self._without_verdict(call, f"The result of {call.name!r}", failure)
        return verdicts.on_result(call, answer, has_handshake=bool(handshake))

    async def report(self, call: GatedCall, outcome: Outcome, context: GateContext) -> None:
        """Queue the audit of a call that has run, to be sent to AxonFlow."""
        audits = self._outbox(context.store)
        if call.kind == "tool":
            await audits.add("/api/v1/audit/tool-call", self._bodies.tool_audit(call, outcome))
        elif context_id := context.notes.get("context_id"):  # the platform takes none without its pre-check's id
            await audits.add("/api/audit/llm-call", self._bodies.model_audit(call, outcome, context_id))

    def flush(
        self, timeout: float = outbox.FLUSH_SECONDS, *, store: StoreLocation | None = None, resend_refused: bool = False
    ) -> bool:
        """Send the audits that wait, and say whether none is left. It blocks for at most `timeout` seconds.

        They are those of `store`, else of the stores that this decider has used, else of the configured store.
        """
        seconds = checked_seconds(timeout, "AxonFlow.flush: timeout", zero=True) or 0.0
        used = list(self._outboxes.get().values()) if store is None else []
        outboxes = used or [self._outbox(open_store(store))]
        for audits in outboxes if resend_refused else ():
            audits.restore_refused()
        return outbox.flush(outboxes, seconds)

    def close(self) -> None:
        """Stop sending audits, until this decider is next used. Those that wait stay in the store."""
        outboxes = self._outboxes.get()
        while outboxes:
            outboxes.popitem()[1].close()

    def _outbox(self, store: Store) -> Outbox:
        """The first use of a store sends what earlier processes have left in it."""
        outboxes = self._outboxes.get()
        if (found := outboxes.get(store)) is None:
            found = outboxes.setdefault(store, Outbox(self._account, self._settings.call_timeout_seconds, store))
            found.hurry()
        return found

    async def _token(self, context: GateContext) -> str:
        token = await context.read_state(_TOKEN_KEY)
        if not isinstance(token, str | None):
            raise BadAnswer(f"the state key {_TOKEN_KEY!r} holds {type(token).__name__}, and must hold a string")
        return (token or "").strip() or self._settings.default_user_token

    async def _check_call(self, call: GatedCall, token: str) -> Answer:
        if call.kind == "model":
            return await self._check("/api/policy/pre-check", self._bodies.pre_check(call, token), "approved", {})
        body, handshake = self._bodies.check_input(call, token), self._bodies.handshake("adk-request")
        return await self._check("/api/v1/mcp/check-input", body, "allowed", handshake)

    async def _check(self, path: str, body: Body, verdict_field: str, headers: dict[str, str]) -> Answer:
        response = await self._connection.get().send(exchange.request(self._account, path, body, headers))
        return Answer.of(response, verdict_field, body["user_token"], self._account.secret)

    def _without_verdict(self, call: GatedCall, subject: str, failure: Exception) -> Decision:
        is_silence = isinstance(failure, NoAnswer)
        cause = f"{'no answer from the platform' if is_silence else 'the check failed'}: {failure}"
        if is_silence and self._settings.fail_open:
            logger.warning("%s goes ahead unchecked by AxonFlow (%s).", subject, cause)
            return Decision(Verdict.ALLOW, f"Unchecked: {cause}", rule="AxonFlow fail_open")
        logger.warning("%s is denied by AxonFlow (%s).", subject, cause)
        return verdicts.denial(call, cause)

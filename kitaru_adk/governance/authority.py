"""The owner of the policy, the approvals and the evidence. It runs inside the agent's process, or inside a signer."""

import dataclasses
import functools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Literal, Protocol, TypeVar

from kitaru_adk import hints, values
from kitaru_adk.governance.approvals import view
from kitaru_adk.governance.decisions import ALLOW, Decision, GatedCall, Verdict, combined
from kitaru_adk.governance.evidence.log import EvidenceLog
from kitaru_adk.governance.policy import Judgement, Policy
from kitaru_adk.runtime import ASYNC
from kitaru_adk.settings import checked_seconds
from kitaru_adk.store import Store, attempts, blobs
from kitaru_adk.store.database import Transaction
from kitaru_adk.store.governance import approvals, evidence
from kitaru_adk.store.records import ApprovalRecord, Lease, WaitStatus

T = TypeVar("T")

PARKED_SECONDS: Final = 7 * 86400.0
"""How long an ask that parks its execution stays open, if its rule does not say."""


class Unreachable(Exception):
    """The authority gave no answer, which is the one failure that an open gate lets a call through on."""


@dataclass(frozen=True, kw_only=True)
class DecisionRequest:
    """A call that the gate puts to the authority, with what only the agent's process knows of it."""

    call: GatedCall
    decisions: list[Decision] = field(default_factory=list)
    """Those of the deciders in the agent's process."""
    asked_args: dict[str, Any] | None = None
    """What the model asked for, if a callback has changed that."""
    given_args: dict[str, Any] | None = None
    """The arguments before ADK converts them, if that changes them. An approval is bound to these."""
    hold_seconds: float | None = None
    """How long the caller can wait for a person. None if it parks."""
    keeps_approval: bool = False
    """The call may safely be repeated, so one approval covers every attempt at it."""

    def __post_init__(self) -> None:
        checked_seconds(self.hold_seconds, "A request's hold_seconds")


@dataclass(frozen=True, kw_only=True)
class DecisionResponse:
    """The authority's decision on a call, and the approval that it rests on, if any."""

    decision: Decision
    """While it is an ask, the approval is pending: ask again later."""
    approval_id: str | None = None
    approval_status: str | None = None
    opened_at: float | None = None
    expires_at: float | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """What only the agent's process can know."""

    kind: Literal["outcome", "model_response"]
    call: GatedCall
    status: Literal["ok", "error", "paused", "not_executed", "replaced"]
    contents: dict[str, Any] = field(default_factory=dict)
    """What the evidence commits to without holding it."""
    decisions: list[Decision] = field(default_factory=list)
    """About the result."""
    call_ids: list[str] = field(default_factory=list)
    """The tool calls that a response asks for."""
    record_id: str | None = None
    """A report whose id the run already has is left out."""


class Authority(Protocol):
    """What the gate needs of the policy's owner. `LocalAuthority` is one, and a signer's client another."""

    @property
    def options(self) -> list[str]:
        """What tells the command line where it is."""

    async def untrusted_tools(self) -> list[str]: ...
    async def judge(self, call: GatedCall) -> Decision:
        """What the policy alone would say. Nothing is recorded."""

    async def decide(self, request: DecisionRequest) -> DecisionResponse: ...
    async def is_pending(self, approval_id: str) -> bool: ...
    async def withdraw(self, approval_id: str) -> None: ...
    async def screen(self, call: GatedCall, result: dict[str, Any]) -> Decision | None: ...
    async def record(self, report: Report) -> None: ...
    async def close(self, run_id: str) -> None: ...


@dataclass(frozen=True)
class LocalAuthority:
    """Decides by a policy, and keeps approvals, limits and evidence in a store."""

    store: Store
    policy: Policy
    log: EvidenceLog
    requester: str | None = None
    """The OS user who is asking, where a signer knows that."""
    lease: Lease | None = None
    """That of the asking execution, where this store holds it."""

    @property
    def options(self) -> list[str]:
        location = self.store.database.location
        return hints.store_options(self.store) if "://" in location else ["--store", location]

    async def untrusted_tools(self) -> list[str]:
        return list(self.policy.untrusted)

    async def judge(self, call: GatedCall) -> Decision:
        return combined((await self._read(lambda db: self._judgement(db, call))).decisions)

    async def decide(self, request: DecisionRequest) -> DecisionResponse:
        if request.call.kind == "model" and not request.decisions and not self.policy.judges_models:
            return DecisionResponse(decision=ALLOW)  # nothing has judged it, so there is no decision to record
        response = await self._write(lambda db: self._decide(db, request))
        if response.approval_status == "approved":  # or a power cut could give the approval back after its call has run
            await ASYNC.flush(self.store.database, self.store.database.commits)
        return response

    async def is_pending(self, approval_id: str) -> bool:
        record = await self._read(lambda db: approvals.by_id(db, approval_id))
        return bool(record and record.status == WaitStatus.PENDING and record.expires_at > self.store.database.now())

    async def withdraw(self, approval_id: str) -> None:
        def withdraw(db: Transaction) -> None:
            if opened := approvals.by_id(db, approval_id):
                evidence.hold(db, opened.run_id)
            approvals.withdraw(db, approval_id)
            if record := approvals.by_id(db, approval_id):
                self._note_approval(db, record)

        await self._write(withdraw)

    async def screen(self, call: GatedCall, result: dict[str, Any]) -> Decision | None:
        return self.policy.screen(call, result)

    async def record(self, report: Report) -> None:
        call = report.call
        fields = _subject(call) | {"status": report.status, "rules": _rules(report.decisions)}
        if report.kind == "model_response":
            fields["call_ids"] = report.call_ids

        def record(db: Transaction) -> None:
            evidence.hold(db, call.run_id)
            if report.status == "paused":  # nothing was done, and ADK will make the same call again
                approvals.untally(db, call.key)
                for used in approvals.of_call(db, call.key, _resumption_key(call))[-1:]:
                    approvals.put(db, dataclasses.replace(used, call_key=_resumption_key(call), uses=0))
            self.log.append(db, call.run_id, report.kind, fields, report.contents, report.record_id)

        await self._write(record)

    async def close(self, run_id: str) -> None:
        await self._write(lambda db: self.log.close(db, run_id))
        await ASYNC.flush(self.store.database, self.store.database.commits)

    async def _read(self, operation: Callable[[Transaction], T]) -> T:
        return await ASYNC.run(self.store.database, self.store.database.read, operation)

    async def _write(self, operation: Callable[[Transaction], T]) -> T:
        return await ASYNC.run(self.store.database, self.store.database.write, operation)

    def _judgement(self, db: Transaction, call: GatedCall) -> Judgement:
        def usage(bucket: str, window: float) -> tuple[int, float]:
            return approvals.tallied(db, bucket, self.store.database.now() - window, but_for=call.key)

        return self.policy.judge(call, usage)

    def _decide(self, db: Transaction, request: DecisionRequest) -> DecisionResponse:
        """One transaction, so that no two calls fit into the room that a limit has for one."""
        if self.lease is not None:
            attempts.admit(db, self.lease)
        evidence.hold(db, request.call.run_id)
        call, judgement = request.call, self._judgement(db, request.call)
        decisions = judgement.decisions + request.decisions
        decision = combined(decisions)
        response = (
            self._ask(db, request, decision) if decision.verdict == Verdict.ASK else DecisionResponse(decision=decision)
        )
        verdict = response.decision.verdict
        for tally in judgement.tallies if verdict in (Verdict.ALLOW, Verdict.FLAG) else ():
            approvals.tally(db, tally.bucket, call.key, tally.amount, self.store.database.now(), tally.window)
        fields = _subject(call) | {
            "verdict": str(verdict),
            "rules": _rules(decisions),
            "policy": self.policy.digest,
            "approval_id": response.approval_id,
        }
        contents = {
            "arguments": _arguments(call),
            "asked_arguments": request.asked_args,
            "masked_arguments": decision.replacement,
            "confirmation": call.confirmation,
            "reason": response.decision.reason or None,
        }
        contents = {name: content for name, content in contents.items() if content is not None}
        record_id = f"ask {response.approval_id}" if verdict == Verdict.ASK else None
        self.log.append(db, call.run_id, "decision", fields, contents, record_id)
        return response

    def _ask(self, db: Transaction, request: DecisionRequest, ask: Decision) -> DecisionResponse:
        call = request.call
        arguments = values.fingerprint([call.kind, call.name, request.given_args or _arguments(call)])
        terms = values.fingerprint([self.policy.digest, self.requester, call.confirmation])
        earlier = approvals.of_call(db, call.key, _resumption_key(call))
        record = next((record for record in reversed(earlier) if record.terms == terms), None)
        if record and record.arguments != arguments and not record.uses:
            approvals.put(db, dataclasses.replace(record, status=WaitStatus.WITHDRAWN))
            reason = f"The arguments differ from those of approval {record.approval_id}, so the call was not run."
            return DecisionResponse(decision=Decision(Verdict.DENY, reason), approval_id=record.approval_id)
        is_spent = record and record.uses and not (request.keeps_approval and record.arguments == arguments)
        if record is None or is_spent or record.status == WaitStatus.WITHDRAWN:
            record = self._open(db, request, ask, arguments, terms)
        approval = view(self.store, record)
        response = functools.partial(DecisionResponse, approval_id=record.approval_id, approval_status=approval.status)
        if approval.status == "pending":
            return response(decision=ask, opened_at=record.opened_at, expires_at=record.expires_at)
        self._note_approval(db, record)
        if approval.status == "approved":
            approvals.put(db, dataclasses.replace(record, call_key=call.key, uses=record.uses + 1))
            return response(decision=dataclasses.replace(ask, verdict=Verdict.ALLOW))
        if approval.status == "expired":
            approvals.put(db, dataclasses.replace(record, status=WaitStatus.EXPIRED))
        outcome = "The request was rejected" if approval.status == "rejected" else "The request expired unanswered"
        reason = f"{ask.reason.rstrip('.')}. {outcome}{f': {approval.comment}' if approval.comment else '.'}"
        return response(decision=Decision(Verdict.DENY, reason.removeprefix(". ")))

    def _open(
        self, db: Transaction, request: DecisionRequest, ask: Decision, arguments: str, terms: str
    ) -> ApprovalRecord:
        call, now = request.call, self.store.database.now()
        shown = _arguments(call) if ask.replacement is None else ask.replacement
        asked: dict[str, Any] = {"kind": call.kind, "name": call.name, "args": shown, "agent": call.agent}
        asked |= {"user_id": call.user_id, "reason": ask.reason, "rule": ask.rule, "requester": self.requester}
        packed = values.pack(asked, self.store.sealer, envelope=True)
        seconds = ask.expires_in or request.hold_seconds or PARKED_SECONDS
        record = ApprovalRecord(
            approval_id=secrets.token_hex(6),
            run_id=call.run_id,
            execution=self.lease.number if self.lease else None,
            call_key=call.key,
            arguments=arguments,
            terms=terms,
            opened_at=now,
            expires_at=now + min(seconds, request.hold_seconds or seconds),
            request=packed.text,
        )
        blobs.write(db, approvals.holder(db, record), packed.blobs)
        approvals.put(db, record)
        return record

    def _note_approval(self, db: Transaction, record: ApprovalRecord) -> None:
        approval = view(self.store, record)
        fields = {name: getattr(approval, name) for name in ("approval_id", "status", "approver", "settled_at")}
        contents = {"comment": approval.comment} if approval.comment else {}
        self.log.append(db, record.run_id, "approval", fields, contents, f"approval {record.approval_id}")


def _arguments(call: GatedCall) -> dict[str, Any]:
    return call.args if call.kind == "tool" else {"prompt": call.prompt}


def _subject(call: GatedCall) -> dict[str, Any]:
    names = ("name", "agent", "invocation_id", "call_id", "key", "attempt")
    return {"call": call.kind, **{name: getattr(call, name) for name in names}}


def _rules(decisions: list[Decision]) -> list[dict[str, Any]]:
    return [
        {"rule": decision.rule, "verdict": str(decision.verdict), "masked": decision.replacement is not None}
        for decision in decisions
    ]


def _resumption_key(call: GatedCall) -> str:
    """Where an approval waits while ADK has paused its call for a confirmation or a credential."""
    return values.hash_of(call.app, call.user_id, call.session_id, call.call_id, call.name)

"""What a signer does with a request, once it knows who sent it."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, TypeVar, assert_never, cast

import pydantic

from kitaru_adk.errors import KitaruStateError
from kitaru_adk.governance import os_users
from kitaru_adk.governance.approvals import Approval, Approvals
from kitaru_adk.governance.authority import DecisionResponse, LocalAuthority
from kitaru_adk.governance.decisions import GatedCall
from kitaru_adk.governance.evidence.log import EvidenceLog
from kitaru_adk.governance.policy import Policy
from kitaru_adk.governance.signer import messages
from kitaru_adk.store import Store
from kitaru_adk.store.database import Transaction
from kitaru_adk.store.governance import signer

T = TypeVar("T")

_REPLY_KEPT_SECONDS: Final = 600.0
_RULING: Final[pydantic.TypeAdapter[DecisionResponse | None]] = pydantic.TypeAdapter(DecisionResponse | None)


@dataclass(frozen=True, kw_only=True)
class _RequestAuthority(LocalAuthority):
    """Serves one request. Its write, the check of its run's owner and its reply are one transaction."""

    request: str
    run_id: str | None

    async def _write(self, operation: Callable[[Transaction], T]) -> T:
        def once(db: Transaction) -> T:
            if (reply := signer.reply_to(db, self.request)) is not None:
                return cast(T, _RULING.validate_python(json.loads(self.store.sealer.unseal(reply))))
            if self.run_id is not None and signer.claim_run(db, self.run_id, self.requester or "") != self.requester:
                raise KitaruStateError(f"The run {self.run_id!r} belongs to another user. Choose another id.")
            result, now = operation(db), self.store.database.now()
            # Sealed, because a response may hold masked arguments.
            reply = self.store.sealer.seal(messages.encode(result if isinstance(result, DecisionResponse) else None))
            signer.keep_reply(db, self.request, reply, now, forget_before=now - _REPLY_KEPT_SECONDS)
            return result

        return await super()._write(once)


class Service:
    def __init__(self, store: Store, policy: Policy, roles: os_users.Roles, *, vault: bool) -> None:
        self.store, self._policy, self._roles = store, policy, roles
        self._log = EvidenceLog(store, vault=vault, assurance="signer")
        self._approvals = Approvals(store)
        store.sealer.seal(b"start")  # a key that cannot be made or read fails here, not at an agent's first call

    def admit(self, uid: int) -> None:
        if uid not in self._roles.agents | self._roles.approvers:
            raise KitaruStateError(
                f"The user {os_users.name_of(uid)} is not known to it. Name the user with --agent or --approver."
            )

    async def handle(self, uid: int, line: bytes) -> Any:
        action, user = messages.parse_request(line).action, os_users.name_of(uid)
        if not isinstance(action, messages.AgentAction):
            return await asyncio.to_thread(self._serve_person, action, user, uid in self._roles.approvers)
        if uid not in self._roles.agents:
            raise KitaruStateError(f"The user {user} may not act as an agent. Name the user with --agent.")
        # The line holds the request's id, so only that very request, from that user, finds its reply.
        return await self._serve_agent(action, user, f"{uid}:{hashlib.sha256(line).hexdigest()}")

    async def _serve_agent(self, action: messages.AgentAction, user: str, request: str) -> Any:
        def authority(run_id: str | None = None) -> LocalAuthority:
            return _RequestAuthority(self.store, self._policy, self._log, user, request=request, run_id=run_id)

        def own(call: GatedCall) -> GatedCall:
            """Approvals and tallies are found by a call's key, which must not reach those of another user."""
            return dataclasses.replace(call, key=f"{user}:{call.key}")

        match action:
            case messages.UntrustedTools():
                return await authority().untrusted_tools()
            case messages.Judge(call=call):
                return await authority().judge(own(call))
            case messages.Decide(request=asked):
                asked = dataclasses.replace(asked, call=own(asked.call))
                return await authority(asked.call.run_id).decide(asked)
            case messages.Screen(call=call, result=result):  # a long result must not hold up other clients
                return await asyncio.to_thread(self._policy.screen, call, result)
            case messages.Record(report=report):
                return await authority(report.call.run_id).record(dataclasses.replace(report, call=own(report.call)))
            case messages.Close(run_id=run_id):
                return await authority(run_id).close(run_id)
            case messages.IsPending(approval_id=approval_id):
                return (await asyncio.to_thread(self._approval, approval_id, user)).status == "pending"
            case messages.Withdraw(approval_id=approval_id):
                await asyncio.to_thread(self._approval, approval_id, user)
                return await authority().withdraw(approval_id)
            case _:
                assert_never(action)

    def _serve_person(
        self, action: messages.ListApprovals | messages.GetApproval | messages.Answer, user: str, is_approver: bool
    ) -> Approval | list[Approval]:
        if isinstance(action, messages.ListApprovals):
            found = self._approvals.list(pending_only=action.pending_only)
            return [approval for approval in found if is_approver or approval.requester == user]
        approval = self._approvals.get(action.approval_id) if is_approver else self._approval(action.approval_id, user)
        if isinstance(action, messages.GetApproval):
            return approval
        if action.is_approved and approval.requester == user:
            raise KitaruStateError(
                f"The user {user} asked for approval {approval.approval_id}, and so cannot give it. "
                "Another user, named with --approver, must."
            )
        return self._approvals.answer(approval.approval_id, action.is_approved, by=user, comment=action.comment)

    def _approval(self, approval_id: str, requester: str) -> Approval:
        approval = self._approvals.get(approval_id)
        if approval.requester != requester:
            raise KitaruStateError(f"Approval {approval_id} was asked for by another user than {requester}.")
        return approval

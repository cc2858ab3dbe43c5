"""Approvals as people see and answer them."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast

from kitaru_adk import values
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import wake
from kitaru_adk.store import Store, waits
from kitaru_adk.store.governance import approvals
from kitaru_adk.store.records import ApprovalRecord, WaitStatus
from kitaru_adk.values import View

Status: TypeAlias = Literal["pending", "approved", "rejected", "expired", "withdrawn"]


@dataclass(frozen=True, kw_only=True)
class Approval:
    """One request for a person's yes or no to a call, with its answer if it has one."""

    approval_id: str
    status: Status
    used: bool
    run_id: str
    kind: str
    name: str
    args: dict[str, Any]
    """A tool's arguments, or a model call's `{"prompt": ...}`. Secrets are hidden."""
    agent: str
    user_id: str
    reason: str
    rule: str | None
    requester: str | None
    """The OS user whose process asked, where a signer knows that."""
    opened_at: float
    expires_at: float
    settled_at: float | None
    approver: str | None
    comment: str | None


def view(store: Store, record: ApprovalRecord) -> Approval:
    """A stored approval as people see it. One that is past its time shows as expired."""
    answer, status = store.load(record.answer) or {}, record.status
    if status == WaitStatus.ANSWERED:
        status = "approved" if answer["value"] is True else "rejected"
    elif status == WaitStatus.PENDING and record.expires_at <= store.database.now():
        status = WaitStatus.EXPIRED
    return Approval(
        approval_id=record.approval_id,
        status=cast(Status, str(status)),
        used=bool(record.uses),
        run_id=record.run_id,
        **store.load(record.request, View.JSON),
        opened_at=record.opened_at,
        expires_at=record.expires_at,
        settled_at=record.settled_at,
        approver=answer.get("by"),
        comment=answer.get("comment"),
    )


class Approvals:
    """Lists and answers the approvals in a store."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def list(self, *, pending_only: bool = True) -> list[Approval]:
        """Newest first."""
        database = self._store.database
        pending_at = database.now() if pending_only else None
        records = database.read(lambda db: approvals.newest(db, pending_at=pending_at))
        return [view(self._store, record) for record in records]

    def get(self, approval_id: str) -> Approval:
        record = self._store.database.read(lambda db: approvals.by_id(db, approval_id))
        if record is None:
            raise KitaruStateError(
                f"There is no approval {approval_id!r} in {self._store.database.location}. "
                "See `kitaru-adk approvals list`."
            )
        return view(self._store, record)

    def answer(self, approval_id: str, is_approved: bool, *, by: str, comment: str | None = None) -> Approval:
        """The first answer wins. The same one again changes nothing, and a different one is an error."""
        if not isinstance(is_approved, bool):
            raise KitaruUsageError(f"The answer to approval {approval_id} must be True or False; got {is_approved!r}.")
        answer = values.pack({"value": is_approved, "by": by, "comment": comment}, self._store.sealer)
        waits.answer_approval(self._store.database, approval_id, answer)
        approval = self.get(approval_id)
        if approval.status in ("expired", "withdrawn"):
            raise KitaruStateError(f"Approval {approval_id} is {approval.status}, so its call did not run.")
        if execution := self._store.executions.get(approval.run_id):
            wake(self._store, execution)
        if (approval.status == "approved") != is_approved:
            raise KitaruStateError(
                f"Approval {approval_id} was already {approval.status} by {approval.approver}. The first answer stands."
            )
        return approval

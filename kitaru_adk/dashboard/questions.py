"""Waits and approvals in one shape, and answering each in its own way."""

from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk.client.executions import Executions
from kitaru_adk.dashboard.forms import Form
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.governance import os_users
from kitaru_adk.governance.approvals import Approval, Approvals
from kitaru_adk.runtime import find_execution, read_question
from kitaru_adk.store import Store, approvals, inbox
from kitaru_adk.store.records import ExecutionRecord, WaitRecord, WaitStatus
from kitaru_adk.values import View

ON_A_PAGE: Final = 20
_SHOWN_ELSEWHERE: Final = ("tool_name", "tool_args", "handoff_kind", "message", "approval_id")


@dataclass(frozen=True, kw_only=True)
class Question:
    question_id: str
    """A wait's id or an approval's. An approval that has parked an execution shares that wait's."""
    execution: ExecutionRecord | None
    name: str
    text: str | None
    tool: str | None
    arguments: Any
    details: dict[str, Any]
    schema: dict[str, Any] | None = None
    form: Form
    opened_at: float
    expires_at: float | None
    is_approval: bool = False
    command: str | None = None
    """What answers it, if this store cannot."""
    rejection: str | None = None

    @property
    def exec_id(self) -> str | None:
        return self.execution.exec_id if self.execution else None

    def answer(self, store: Store, value: Any, comment: str | None) -> None:
        by = os_users.own_name()
        if self.execution is None or self.is_approval:
            Approvals(store).answer(self.question_id, value, by=by, comment=comment)
        else:
            Executions(store).input(self.execution.exec_id, wait=self.question_id, value=value, by=by, comment=comment)


def page(store: Store, number: int) -> tuple[list[Question], bool]:
    """A page of the inbox, and whether there is another. Held calls come first: they have minutes, not days."""
    window = {"skip": (number - 1) * ON_A_PAGE, "limit": ON_A_PAGE + 1}
    held, waits = inbox.held_approvals(store.database, **window), inbox.open_waits(store.database, **window)
    found = [_of_approval(Approvals(store).get(approval_id), None) for approval_id in held[:ON_A_PAGE]]
    found += (of_wait(store, execution, wait) for execution, wait in waits[:ON_A_PAGE])
    return found, max(len(held), len(waits)) > ON_A_PAGE


def find(store: Store, exec_id: str | None, question_id: str) -> Question:
    """Also one that is settled: answering it says how."""
    if not exec_id:
        return _of_approval(Approvals(store).get(question_id), None)
    execution = find_execution(store, exec_id)
    for wait in store.executions.waits(execution.number):
        if wait.wait_id == question_id and not wait.timer:
            return of_wait(store, execution, wait)
    raise KitaruStateError(f"Execution {execution.exec_id} has no wait {question_id!r}. See the inbox for its waits.")


def is_open(wait: WaitRecord, now: float) -> bool:
    return wait.status == WaitStatus.PENDING and not wait.timer and (wait.expires_at is None or wait.expires_at > now)


def of_wait(store: Store, execution: ExecutionRecord, wait: WaitRecord) -> Question:
    content = read_question(store, wait, View.JSON)
    metadata = content["metadata"] or {}
    if "approval_id" in metadata and not content["command"]:
        linked = store.database.read(lambda db: approvals.by_id(db, wait.wait_id))
        if linked is not None:
            return _of_approval(Approvals(store).get(wait.wait_id), execution)
    is_about_a_call = isinstance(metadata.get("tool_name"), str) and "tool_args" in metadata
    return Question(
        question_id=wait.wait_id,
        execution=execution,
        name=wait.name,
        text=content["question"],
        tool=metadata["tool_name"] if is_about_a_call else None,
        arguments=metadata["tool_args"] if is_about_a_call else None,
        details={key: item for key, item in metadata.items() if not (is_about_a_call and key in _SHOWN_ELSEWHERE)},
        schema=content["schema"],
        form=Form.of(content["schema"], is_secret=bool(wait.secret), secret_names=content["secret_names"]),
        opened_at=wait.opened_at,
        expires_at=wait.expires_at,
        command=content["command"],
        rejection=(store.load(wait.answer, View.JSON) or {}).get("rejection"),
    )


def _of_approval(approval: Approval, execution: ExecutionRecord | None) -> Question:
    details = {"rule": approval.rule, "agent": approval.agent, "user": approval.user_id, "OS user": approval.requester}
    details["run"] = None if execution else approval.run_id
    return Question(
        question_id=approval.approval_id,
        execution=execution,
        name=f"Approve {approval.name}",
        text=approval.reason,
        tool=approval.name,
        arguments=approval.args,
        details={name: detail for name, detail in details.items() if detail},
        form=Form.of({"type": "boolean"}),
        opened_at=approval.opened_at,
        expires_at=approval.expires_at,
        is_approval=True,
    )

"""Waits and approvals in one shape, and answering each in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from kitaru_adk.client.executions import Executions
from kitaru_adk.dashboard import messages, standing
from kitaru_adk.dashboard.forms import Form
from kitaru_adk.dashboard.standing import Handover
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.governance import os_users
from kitaru_adk.governance.approvals import Approval, Approvals
from kitaru_adk.runtime import choices_in, find_execution, read_question, without_answers
from kitaru_adk.store import Store, inbox
from kitaru_adk.store.governance import approvals
from kitaru_adk.store.messages import unserved_waits
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus, WaitRecord, WaitStatus
from kitaru_adk.values import View

ON_A_PAGE: Final = 20
_SHOWN_ELSEWHERE: Final = ("tool_name", "tool_args", "handoff_kind", "message", "approval_id")


@dataclass(frozen=True, kw_only=True)
class Settlement:
    """How a question came to be no longer open."""

    word: str
    """"approved", "denied", "answered", "expired" or "withdrawn"."""
    at: float | None
    by: str | None = None
    comment: str | None = None
    value: Any = None
    is_carried: bool = False
    """The answer was given in the source of this replay."""
    handover: Handover | None = None

    def __str__(self) -> str:
        return f"{self.word} by {self.by}" if self.by else self.word


@dataclass(frozen=True, kw_only=True)
class Question:
    """Something that waits, or waited, for a person."""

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
    is_from_turn: bool = False
    """An agent's turn has asked it, so there is a conversation that led to it."""
    command: str | None = None
    """What answers it, if this store cannot."""
    choices: dict[str, str] = field(default_factory=dict)
    """For a question about a call that may have taken effect, the words for each action."""
    rejection: str | None = None
    refused: dict[str, str] | None = None
    """What was typed for the answer that the flow rejected."""
    settlement: Settlement | None = None

    @property
    def exec_id(self) -> str | None:
        return self.execution.exec_id if self.execution else None

    @property
    def is_final(self) -> bool:
        """Whether it can no longer change. Until its flow has taken an answer, the flow may refuse it."""
        is_over = self.execution is None or ExecutionStatus(self.execution.status).is_finished
        return self.settlement is not None and is_over

    def answer(self, store: Store, typed: Mapping[str, str]) -> None:
        """Raises unless it is this very answer that stands, with its name and its comment."""
        self._refuse_if_settled()
        value, by, comment = self._read(typed), os_users.own_name(), typed.get("comment", "").strip() or None
        if self.execution is None or self.is_approval:
            Approvals(store).answer(self.question_id, value, by=by, comment=comment)
        else:
            Executions(store).input(self.execution.exec_id, wait=self.question_id, value=value, by=by, comment=comment)
        now = find(store, self.exec_id, self.question_id)
        if now.settlement and (now.settlement.by, now.settlement.comment) != (by, comment):
            now._refuse_if_settled()  # an equal answer came just before it

    def _read(self, typed: Mapping[str, str]) -> Any:
        if self.choices and typed.get("field0") != '"use"':  # no other action takes a result
            return self.form.read({"field0": typed.get("field0", "")})
        return self.form.read(typed)

    def _refuse_if_settled(self) -> None:
        if self.settlement is not None:
            raise KitaruStateError(f"It was already {self.settlement}. Your answer and comment were not recorded.")


def page(store: Store, number: int) -> tuple[list[Question], bool]:
    """A page of the inbox, and whether there is another. Held calls come first: they have minutes, not days."""
    window = {"skip": (number - 1) * ON_A_PAGE, "limit": ON_A_PAGE + 1}
    held, waits = inbox.held_approvals(store.database, **window), inbox.open_waits(store.database, **window)
    found = [_of_approval(Approvals(store).get(approval_id), None) for approval_id in held[:ON_A_PAGE]]
    found += (of_wait(store, execution, wait) for execution, wait in waits[:ON_A_PAGE])
    return found, max(len(held), len(waits)) > ON_A_PAGE


def find(store: Store, exec_id: str | None, question_id: str) -> Question:
    """Also one that is settled."""
    if not exec_id:
        return _of_approval(Approvals(store).get(question_id), None)
    execution = find_execution(store, exec_id)
    for wait in store.executions.waits(execution.number):
        if wait.wait_id == question_id and not wait.timer:
            return of_wait(store, execution, wait)
    raise KitaruStateError(f"Execution {execution.exec_id} has no wait {question_id!r}. See the inbox for its waits.")


def open_waits(store: Store, execution: ExecutionRecord) -> list[WaitRecord]:
    """Those that a person can answer now."""
    now = store.database.now()
    return [wait for wait in unserved_waits(store.database, execution.number) if _is_open(wait, now)]


def _is_open(wait: WaitRecord, now: float) -> bool:
    return wait.status == WaitStatus.PENDING and not wait.timer and (wait.expires_at is None or wait.expires_at > now)


def of_wait(store: Store, execution: ExecutionRecord, wait: WaitRecord) -> Question:
    content = read_question(store, wait, View.JSON)
    metadata = content["metadata"] or {}
    if "approval_id" in metadata and not content["command"]:
        linked = store.database.read(lambda db: approvals.by_id(db, wait.wait_id))
        if linked is not None:
            return _of_approval(Approvals(store).get(wait.wait_id), execution, _handover(store, execution))
    is_about_a_call = isinstance(metadata.get("tool_name"), str) and "tool_args" in metadata
    form = Form.of(content["schema"], is_secret=bool(wait.secret), secret_names=content["secret_names"])
    choices, answer = choices_in(content["schema"]), store.load(wait.answer, View.JSON) or {}
    refused = answer.get("refused")
    return Question(
        question_id=wait.wait_id,
        execution=execution,
        name=wait.name,
        text=without_answers(content["question"] or "") if choices else content["question"],
        tool=metadata["tool_name"] if is_about_a_call else None,
        arguments=metadata["tool_args"] if is_about_a_call else None,
        details={key: item for key, item in metadata.items() if not (is_about_a_call and key in _SHOWN_ELSEWHERE)},
        schema=content["schema"],
        form=form,
        opened_at=wait.opened_at,
        expires_at=wait.expires_at,
        is_from_turn="handoff_kind" in metadata or "approval_id" in metadata,
        command=content["command"],
        choices=choices,
        rejection=answer.get("rejection"),
        refused=refused and form.texts_of(refused["value"]) | {"comment": refused["comment"] or ""},
        settlement=_settlement(store, execution, wait, form, answer),
    )


def _settlement(
    store: Store, execution: ExecutionRecord, wait: WaitRecord, form: Form, answer: dict[str, Any]
) -> Settlement | None:
    if message := messages.answering(store, execution, wait):
        handover = _handover(store, execution) if wait.status == WaitStatus.PENDING else None
        return Settlement(word="answered", at=message.sent_at, by="a message", value=message.value, handover=handover)
    if _is_open(wait, store.database.now()):
        return None
    if wait.status != WaitStatus.ANSWERED:
        is_withdrawn = wait.status == WaitStatus.WITHDRAWN
        return Settlement(word="withdrawn" if is_withdrawn else "expired", at=None if is_withdrawn else wait.expires_at)
    return Settlement(
        word=("approved" if answer["value"] else "denied") if form.is_yes_or_no else "answered",
        at=wait.settled_at,
        by=answer.get("by") and str(answer["by"]),
        comment=answer.get("comment") and str(answer["comment"]),
        value=answer["value"],
        is_carried=bool(wait.carried),
        handover=_handover(store, execution),
    )


def _handover(store: Store, execution: ExecutionRecord) -> Handover | None:
    return standing.handover(store, execution) if execution.status == ExecutionStatus.WAITING else None


def _of_approval(approval: Approval, execution: ExecutionRecord | None, handover: Handover | None = None) -> Question:
    settlement = Settlement(
        word="denied" if approval.status == "rejected" else approval.status,
        at=approval.settled_at,
        by=approval.approver,
        comment=approval.comment,
        handover=handover,
    )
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
        is_from_turn=execution is not None,
        settlement=None if approval.status == "pending" else settlement,
    )

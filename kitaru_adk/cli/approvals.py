"""`kitaru-adk approvals`."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Final

import click
from rich.text import Text, TextType

from kitaru_adk.cli.display import layout
from kitaru_adk.cli.display.execution_report import Report, unless_well
from kitaru_adk.cli.display.layout import joined, styled
from kitaru_adk.cli.options import Group, checked_name, pass_output, store_to_list
from kitaru_adk.cli.output import Output
from kitaru_adk.cli.resuming import resume_answered
from kitaru_adk.client.executions import Executions
from kitaru_adk.errors import KitaruExecutionError
from kitaru_adk.governance import os_users
from kitaru_adk.governance.approvals import Approval, Approvals
from kitaru_adk.store import Store, open_existing_store
from kitaru_adk.store.governance import approvals
from kitaru_adk.store.records import ExecutionStatus

if TYPE_CHECKING:
    from kitaru_adk.governance.signer.client import SignerApprovals

_STYLES: Final = {"pending": "yellow", "approved": "green", "rejected": "red"}

_approval_id: Final = click.argument("approval_id", metavar="ID", callback=checked_name)
_signer: Final = click.option("--signer", metavar="SOCKET", help="Use this signer's approvals, not a store's.")


@click.group("approvals", cls=Group)
def command() -> None:
    """See and answer the calls that a policy has put to a person."""


@command.command("list")
@click.option("--all", "settled_too", is_flag=True, help="Also those that are answered, expired or withdrawn.")
@_signer
@pass_output
def list_(output: Output, settled_too: bool, signer: str | None) -> None:
    """List the pending approvals, newest first."""
    if signer is None and store_to_list(output) is None:
        return None
    found = _source(output, signer).list(pending_only=not settled_too)
    nothing = f"There are no {'' if settled_too else 'pending '}approvals."
    return output.items(lambda: list(map(_shape, found)), lambda: _listing(found) if found else nothing)


@command.command()
@_approval_id
@_signer
@pass_output
def show(output: Output, approval_id: str, signer: str | None) -> None:
    """Show an approval, with its call's arguments in full."""
    approval = _source(output, signer).get(approval_id)
    output.item(lambda: _shape(approval), lambda: _details(approval))


def _add_answer(name: str, is_approved: bool, summary: str) -> None:
    @command.command(name, help=summary)
    @_approval_id
    @click.option("--comment", metavar="TEXT", help="Why, for the record. The model reads that of a rejection.")
    @click.option(
        "--by", metavar="NAME", callback=checked_name, help="Who answers, for the record. By default this OS user."
    )
    @click.option("--resume", "then_resume", is_flag=True, help="Then continue the parked execution in this process.")
    @_signer
    @pass_output
    def answer(
        output: Output, approval_id: str, comment: str | None, by: str | None, then_resume: bool, signer: str | None
    ) -> None:
        if signer is None:
            store = open_existing_store()
            approval = Approvals(store).answer(approval_id, is_approved, by=by or os_users.own_name(), comment=comment)
            return _follow_up(output, store, approval, then_resume)
        if by is not None:
            raise click.UsageError("--by cannot be used with --signer, which records the OS user who connects.")
        if then_resume:
            raise click.UsageError("--resume cannot be used with --signer. The agent's user resumes its execution.")
        approval = _at_signer(output, signer).answer(approval_id, is_approved, comment=comment)
        return _report_answer(output, approval)


_add_answer("approve", True, "Let a call run, once and with exactly these arguments. The first answer stands.")
_add_answer("reject", False, "Refuse a call; its run goes on without it. The first answer stands.")


def _source(output: Output, signer: str | None) -> "Approvals | SignerApprovals":
    return Approvals(open_existing_store()) if signer is None else _at_signer(output, signer)


def _at_signer(output: Output, socket_path: str) -> "SignerApprovals":
    from kitaru_adk.governance.signer.client import SignerApprovals  # an answer on a store does without it

    if output.named_store is not None:
        raise click.UsageError("--store cannot be used with --signer, which has a store of its own.")
    return SignerApprovals(socket_path)


def _report_answer(output: Output, approval: Approval) -> None:
    output.item(lambda: _shape(approval) | {"execution": None}, lambda: _details(approval))


def _follow_up(output: Output, store: Store, approval: Approval, then_resume: bool) -> None:
    """Report an answer with the execution that waited for it, which is continued if that was asked."""
    record = store.database.read(lambda db: approvals.by_id(db, approval.approval_id))
    if record is None or record.execution is None:
        if then_resume:
            output.note("No execution of this store is parked on this approval. Its caller finds the answer itself.")
        return _report_answer(output, approval)
    executions, error = Executions(store), None
    execution = executions.get(approval.run_id)
    if then_resume and (execution.status is ExecutionStatus.WAITING or execution.crashed):
        try:
            with output.users_code():
                execution = resume_answered(executions, execution.exec_id)
        except KitaruExecutionError as failure:
            execution, error = executions.get(execution.exec_id), failure
        approval = Approvals(store).get(approval.approval_id)
    report = Report(store, execution)
    return output.item(
        lambda: _shape(approval) | {"execution": report.shape()},
        lambda: [*_details(approval), "", *report.drawing()],
        error or (unless_well(execution) if then_resume else None),
    )


def _shape(approval: Approval) -> dict[str, Any]:
    times = {name: getattr(approval, name) for name in ("opened_at", "expires_at", "settled_at")}
    return vars(approval) | {name: seconds and _moment(seconds) for name, seconds in times.items()}


def _listing(found: list[Approval]) -> Iterator[TextType]:
    rows: list[list[TextType]] = [
        [
            styled(approval.approval_id, "bold"),
            _status(approval),
            layout.local_time(_moment(approval.opened_at)),
            approval.run_id,
            f"{approval.name} {layout.brief(approval.args, 80)}",
        ]
        for approval in found
    ]
    return layout.table([[styled(title, "dim") for title in ("ID", "STATUS", "ASKED", "RUN", "CALL")], *rows])


def _details(approval: Approval) -> Iterator[TextType]:
    yield joined(styled(approval.approval_id, "bold"), "  ", _status(approval))
    is_pending = approval.status == "pending"
    facts = [
        (approval.kind, approval.name),
        ("reason", approval.reason),
        ("rule", approval.rule),
        ("agent", approval.agent),
        ("user", approval.user_id),
        ("run", approval.run_id),
        ("OS user", approval.requester),
        ("asked", layout.time_and_distance(_moment(approval.opened_at))),
        ("expires", layout.time_and_distance(_moment(approval.expires_at)) if is_pending else None),
        ("answered by", approval.approver),
        ("comment", approval.comment),
    ]
    yield from layout.indented(layout.facts(facts))
    # Never cut short: what an approver is not shown is where the harm would be.
    arguments = json.dumps(approval.args, ensure_ascii=False, indent=2)
    yield from layout.section("Arguments", arguments.split("\n"))


def _status(approval: Approval) -> Text:
    return styled(f"{approval.status}{', used' if approval.used else ''}", _STYLES.get(approval.status, "dim"))


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, 2.5e11), UTC)  # a rule's expiry may lie past the calendar's end

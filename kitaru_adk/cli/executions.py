"""`kitaru-adk executions`."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, Final

import click
from rich.text import TextType

from kitaru_adk import settings
from kitaru_adk.cli import cleanup, diff, exports
from kitaru_adk.cli.display import execution_json, execution_text
from kitaru_adk.cli.display.execution_report import Report, unless_well
from kitaru_adk.cli.display.layout import styled
from kitaru_adk.cli.options import Group, checked_name, json_object, json_value, pass_output, store_to_list
from kitaru_adk.cli.output import Output
from kitaru_adk.cli.resuming import resume_answered
from kitaru_adk.client.executions import Executions
from kitaru_adk.errors import KitaruExecutionError, KitaruStateError, KitaruUsageError, KitaruWaitValidationError
from kitaru_adk.governance import os_users
from kitaru_adk.runtime import Execution
from kitaru_adk.store import Store, open_existing_store
from kitaru_adk.store.records import ExecutionStatus
from kitaru_adk.workers.loading import flows_of

_PAGE: Final = 50

_exec_id: Final = click.argument("exec_id", metavar="ID")
_flow: Final = click.option("--flow", metavar="NAME", callback=checked_name, help="Only this flow's executions.")
_code: Final = click.option(
    "--code",
    metavar="MODULE_OR_FILE",
    help="Take the flow from here. An imported execution needs it, and so does a served turn of no agent folder.",
)


@click.group("executions", cls=Group)
def command() -> None:
    """Look at executions, answer them and run them again.

    Where a command takes an ID, a unique prefix will do for a generated one.
    """


command.add_command(diff.diff)
command.add_command(exports.export)
command.add_command(exports.import_)
command.add_command(exports.evalset)
command.add_command(cleanup.delete)
command.add_command(cleanup.prune)


@command.command("list")
@_flow
@click.option(
    "--status", type=click.Choice([status.value for status in ExecutionStatus]), help="Only with this status."
)
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only with this tag. Repeat it to require several.")
@click.option("--since", metavar="WHEN", help="Only started since then: an age such as 7d, or a date and time.")
@click.option("--until", metavar="WHEN", help="Only started before then.")
@click.option("--user", "user_id", metavar="ID", help="Only with a turn of this user.")
@click.option("--session", "session_id", metavar="ID", help="Only with a turn in this session.")
@click.option("--parent", metavar="ID", help="Only the children of this execution.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help=f"By default {_PAGE} as text, and all as JSON.")
@click.option("--after", metavar="ID", help="Start after this execution, the last of the page before.")
@pass_output
def list_(
    output: Output,
    /,
    flow: str | None,
    status: str | None,
    tags: tuple[str, ...],
    limit: int | None,
    after: str | None,
    **filters: str | None,
) -> None:
    """List executions, newest first."""
    for tag in tags:
        settings.checked_name(tag, "--tag")
    if (store := store_to_list(output) if after is None else open_existing_store()) is None:
        return None
    limit = limit or (None if output.as_json else _PAGE)
    found = Executions(store).list(
        flow=flow, status=status, tags=tags, limit=limit and limit + 1, after=after, **filters
    )
    page = found[:limit]

    def draw() -> Iterator[TextType]:
        if not page:
            which = "matching executions" if flow or status or tags or after or any(filters.values()) else "executions"
            yield f"There are no {which} in {store.database.location}."
            return
        yield from execution_text.listing(page)
        if len(found) > len(page):
            yield styled(f"There are more. For the next page, add --after {page[-1].exec_id}", "dim")

    return output.items(lambda: [execution_json.summary(execution) for execution in page], draw)


@command.command()
@_exec_id
@pass_output
def get(output: Output, exec_id: str) -> None:
    """Show an execution's checkpoints, waits and outcome."""
    store = open_existing_store()
    _report(output, store, Executions(store).get(exec_id))


@command.command("input")
@_exec_id
@click.option("--wait", metavar="WAIT", help="The wait's id or name. Optional when only one is pending.")
@click.option("--value", metavar="JSON", required=True, callback=json_value, help="The answer; - reads standard input.")
@click.option("--resume", "then_resume", is_flag=True, help="Then continue the execution in this process.")
@click.option(
    "--by", metavar="NAME", callback=checked_name, help="Who answers, for the record. By default this OS user."
)
@click.option("--comment", metavar="TEXT", help="Why, for the record.")
@pass_output
def input_(
    output: Output, exec_id: str, wait: str | None, value: Any, then_resume: bool, by: str | None, comment: str | None
) -> None:
    """Answer a wait. The first answer stands."""
    store = open_existing_store()
    executions = Executions(store)
    wait = _only_wait(executions, exec_id) if wait is None else wait
    execution = executions.input(exec_id, wait=wait, value=value, by=by or os_users.own_name(), comment=comment)
    if not then_resume:
        return _report(output, store, execution, "The answer is recorded.")
    if execution.status is not ExecutionStatus.WAITING and not execution.crashed:
        # The same answer was given before, or a process that was waiting for it has taken the execution on.
        return _report(output, store, execution, "The answer is recorded.", unless_well(execution))
    return _run(output, store, lambda: resume_answered(executions, execution.exec_id))


@command.command()
@_exec_id
@_code
@pass_output
def resume(output: Output, exec_id: str, code: str | None) -> None:
    """Continue a queued, waiting or crashed execution."""
    store = open_existing_store()
    _run(output, store, lambda: _with_code(store, exec_id, code).resume(exec_id))


@command.command()
@_exec_id
@_code
@pass_output
def retry(output: Output, exec_id: str, code: str | None) -> None:
    """Continue a failed execution from the calls that failed it."""
    store = open_existing_store()
    _run(output, store, lambda: _with_code(store, exec_id, code).retry(exec_id))


@command.command()
@_exec_id
@click.option("--at", metavar="CHECKPOINT", help="Run this checkpoint (a name or an id) and all that started after it.")
@click.option("--flow-overrides", metavar="JSON", callback=json_object, help="New flow arguments, by name.")
@click.option("--outputs", metavar="JSON", callback=json_object, help="Substitute results, by checkpoint name or id.")
@click.option("--live", metavar="NAME", multiple=True, help="Run calls of this name without asking. Repeatable.")
@click.option("--live-all", is_flag=True, help="Run every call without asking.")
@click.option("--dry-run", is_flag=True, help="Stop at the first call that would run, and say why it would.")
@_code
@pass_output
def replay(
    output: Output,
    exec_id: str,
    at: str | None,
    flow_overrides: dict[str, Any] | None,
    outputs: dict[str, Any] | None,
    live: tuple[str, ...],
    live_all: bool,
    dry_run: bool,
    code: str | None,
) -> None:
    """Start a new execution that reuses an old one's unchanged calls."""
    store = open_existing_store()

    def start() -> Execution:
        return _with_code(store, exec_id, code).replay(
            exec_id, at=at, flow_overrides=flow_overrides, outputs=outputs, live=live_all or live, dry_run=dry_run
        )

    _run(output, store, start, dry_run=dry_run)


@command.command()
@_exec_id
@click.argument("name")
@click.option("--value", metavar="JSON", required=True, callback=json_value, help="The value; - reads standard input.")
@click.option(
    "--key", metavar="KEY", callback=checked_name, help="Keep it once, however often it is sent with this key."
)
@pass_output
def send(output: Output, exec_id: str, name: str, value: Any, key: str | None) -> None:
    """Keep a message until a wait of this NAME takes it."""
    executions = Executions(open_existing_store())
    message = executions.send(exec_id, name, value, key=key)
    error = None
    if message.status == "set_aside":
        error = KitaruWaitValidationError(
            f"Wait {name!r} of execution {message.exec_id} cannot take this message: {message.rejection}. "
            f"Send one that fits its schema{', under a new key' if key else ''}."
        )
    headline = f"Message {name!r} to execution {message.exec_id} is {message.status.replace('_', ' ')}."
    asked = {wait.name for wait in executions.pending_waits(message.exec_id)} if message.status == "kept" else set()
    if asked and name not in asked:
        headline += f" No wait of that name is open: it waits for {', '.join(map(repr, sorted(asked)))}."
    output.item(lambda: execution_json.message(message), lambda: [headline], error)


@command.command()
@_exec_id
@pass_output
def cancel(output: Output, exec_id: str) -> None:
    """Stop an execution for good; calls in flight finish."""
    store = open_existing_store()
    _report(output, store, Executions(store).cancel(exec_id))


@command.command()
@_flow
@_code
@pass_output
def recover(output: Output, flow: str | None, code: str | None) -> None:
    """Continue all executions that are queued, that crashed or whose wait is over."""
    if (store := store_to_list(output)) is None:
        return None
    began = datetime.now(UTC)
    with output.users_code():
        if code is not None:
            flows_of([code])
        recovered = Executions(store).recover(flow=flow)

    def needs_help(execution: Execution) -> bool:
        is_still_due = execution.wake_at is not None and execution.wake_at <= began
        return execution.status is ExecutionStatus.FAILED or execution.crashed or is_still_due

    error = None
    if ids := [execution.exec_id for execution in recovered if needs_help(execution)]:
        error = KitaruExecutionError(f"These executions failed or could not be continued: {', '.join(ids)}.")
    return output.items(
        lambda: [execution_json.summary(execution) for execution in recovered],
        lambda: execution_text.listing(recovered) if recovered else "There is nothing to recover.",
        error,
    )


def _with_code(store: Store, exec_id: str, code: str | None) -> Executions:
    """The store's executions, once this one's flow has been loaded from where `--code` says."""
    executions = Executions(store)
    if code is not None:
        name = executions.get(exec_id).flow_name
        if not any(name in found.names for found in flows_of([code])):
            raise KitaruUsageError(f"{code} has no flow {name!r}. If it was renamed, add @flow(aliases=[{name!r}]).")
    return executions


def _only_wait(executions: Executions, exec_id: str) -> str:
    waits = executions.pending_waits(exec_id)
    if len(waits) == 1:
        return waits[0].wait_id
    execution = executions.get(exec_id)
    if waits:
        listed = ", ".join(f"{wait.name} ({wait.wait_id})" for wait in waits)
        raise KitaruUsageError(
            f"Execution {execution.exec_id} has {len(waits)} pending waits: {listed}. Choose one with --wait."
        )
    raise KitaruStateError(
        f"Execution {execution.exec_id} is {execution.status} and has no pending wait, so nothing was recorded. "
        "`kitaru-adk executions get` shows what it needs."
    )


def _run(output: Output, store: Store, work: Callable[[], Execution], *, dry_run: bool = False) -> None:
    """Run a flow in this process, and report where that left its execution."""
    try:
        with output.users_code():
            execution = work()
    except KitaruExecutionError as error:
        if error.exec_id is None:
            raise
        return _report(output, store, Executions(store).get(error.exec_id), error=error)
    if not dry_run:
        return _report(output, store, execution, error=unless_well(execution))
    is_complete = execution.status is ExecutionStatus.COMPLETED
    return _report(output, store, execution, "The dry run found no call that would run." if is_complete else None)


def _report(
    output: Output,
    store: Store,
    execution: Execution,
    headline: str | None = None,
    error: KitaruExecutionError | None = None,
) -> None:
    report = Report(store, execution)
    opening = [headline, ""] if headline else []
    output.item(report.shape, lambda: [*opening, *report.drawing()], error)

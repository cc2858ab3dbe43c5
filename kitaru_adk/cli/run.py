"""`kitaru-adk run`."""

import contextlib
import logging
from pathlib import Path
from typing import Final

import click
from rich.text import TextType

from kitaru_adk import settings
from kitaru_adk.cli.display.execution_report import Report, unless_well
from kitaru_adk.cli.options import Command, checked_name, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.client.executions import Executions
from kitaru_adk.errors import KitaruExecutionError, KitaruTimeoutError, KitaruUsageError
from kitaru_adk.runtime import FlowHandle, ask_on_terminal, find_execution, has_terminal
from kitaru_adk.store import Store, open_store
from kitaru_adk.store.records import ExecutionStatus

_ADK_RUN_USER: Final = "test_user"


@click.command("run", cls=Command)
@click.argument("agent_dir", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.argument("message")
@click.option(
    "--exec-id", metavar="ID", callback=checked_name, help="Name the execution. The same command then continues it."
)
@click.option(
    "--user-id",
    metavar="USER",
    callback=checked_name,
    default=_ADK_RUN_USER,
    help=f"By default {_ADK_RUN_USER}, as in `adk run`.",
)
@click.option(
    "--session-id",
    metavar="SESSION",
    callback=checked_name,
    help="Continue this session, or create it. By default a new one.",
)
@pass_output
def command(
    output: Output, agent_dir: Path, message: str, exec_id: str | None, user_id: str, session_id: str | None
) -> None:
    """Send a message to an ADK agent folder, durably.

    AGENT_DIR is a folder that `adk run` loads. Prints the agent's final text. What the agent needs from a person is
    asked on the terminal; without one, the execution waits for `kitaru-adk executions input`.
    """
    if not message.strip():
        raise KitaruUsageError("MESSAGE is blank. Give the text to send to the agent.")

    from kitaru_adk.adk import agent_folder  # imports ADK, which --help does without

    location, error = settings.store_location(), None  # before the agent's code can choose another
    logging.getLogger("kitaru_adk").addFilter(_is_no_call_for_an_answer)
    with output.users_code():
        agent_folder.check(agent_dir)
        store = open_store(location)
        try:
            chosen = agent_folder.agent_folder.with_options(exec_id=exec_id, store=location, tags=[agent_dir.name])
            handle = chosen.run(str(agent_dir), message, user_id, session_id)
            exec_id = handle.exec_id
            _ask_on_terminal(store, handle)
        except KitaruExecutionError as failure:
            if failure.exec_id is None:
                raise
            exec_id, error = failure.exec_id, failure
    _report(output, store, exec_id, error)


def _is_no_call_for_an_answer(record: logging.LogRecord) -> bool:
    """The question is asked here, or else the report ends with the command that answers it."""
    return "kitaru-adk executions input" not in record.getMessage()


def _ask_on_terminal(store: Store, handle: FlowHandle) -> None:
    """Unlike `handle.wait()`, this gives up at the end of input and leaves the execution waiting."""
    if not has_terminal():
        return
    while handle.status is ExecutionStatus.WAITING and ask_on_terminal(store, find_execution(store, handle.exec_id)):
        with contextlib.suppress(KitaruTimeoutError):  # it has parked again
            handle.wait(timeout=0)


def _report(output: Output, store: Store, exec_id: str, error: KitaruExecutionError | None) -> None:
    execution = Executions(store).get(exec_id)
    report = Report(store, execution)

    def draw() -> list[TextType]:
        if execution.status is not ExecutionStatus.COMPLETED:
            return list(report.drawing())
        output.note(f"Execution {exec_id} completed in session {execution.metadata['session_id']}.")
        return [line.expandtabs(4) for line in execution.result.rstrip("\n").split("\n")]

    output.item(report.shape, draw, error or unless_well(execution))

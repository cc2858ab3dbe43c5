"""`kitaru-adk executions export` and `import`."""

from pathlib import Path

import click

from kitaru_adk.cli.display import execution_json
from kitaru_adk.cli.options import Command, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.client import exports
from kitaru_adk.client.executions import Executions
from kitaru_adk.store import open_existing_store, open_store


@click.command(cls=Command)
@click.argument("exec_id", metavar="ID")
@click.option("--to", metavar="FILE", required=True, help="The file. An earlier export there is replaced.")
@pass_output
def export(output: Output, exec_id: str, to: str) -> None:
    """Write an execution to one file, without its secrets."""
    execution = Executions(open_existing_store()).export(exec_id, to=to)
    output.item(
        lambda: execution_json.summary(execution) | {"path": to},
        lambda: f"Exported execution {execution.exec_id} to {to}.",
    )


@click.command("import", cls=Command)
@click.argument("file")
@pass_output
def import_(output: Output, file: str) -> None:
    """Add an exported execution, to look at, compare and replay."""
    checked = exports.read(Path(file))  # first, so that a bad file leaves no empty store behind
    store = open_store()
    is_new = exports.add(store, checked)
    execution = Executions(store).get(checked.contents.execution.exec_id)
    message = "Imported execution {}." if is_new else "The store already holds execution {}."
    output.item(
        lambda: execution_json.summary(execution) | {"path": file, "added": is_new},
        lambda: message.format(execution.exec_id),
    )

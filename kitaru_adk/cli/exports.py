"""`kitaru-adk executions export`, `import` and `evalset`."""

from pathlib import Path
from typing import Any

import click

from kitaru_adk.cli.display import execution_json
from kitaru_adk.cli.options import Command, checked_name, pass_output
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


@click.command(cls=Command)
@click.option("--flow", metavar="NAME", required=True, callback=checked_name, help="The flow, or the served app.")
@click.option("--since", metavar="WHEN", help="Only started since then: an age such as 7d, or a date and time.")
@click.option("--until", metavar="WHEN", help="Only started before then.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only with this tag. Repeat it to require several.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N executions.")
@click.option("--to", metavar="FILE", required=True, help="The file. An earlier eval set there is replaced.")
@pass_output
def evalset(output: Output, /, flow: str, to: str, **choice: Any) -> None:
    """Write recorded conversations as an eval set for `adk eval`."""
    from kitaru_adk.backtests import evalsets, selection  # they import ADK, which no other command here needs

    cases = evalsets.write(open_existing_store(), flow, selection.Selection(**choice), Path(to)).eval_cases
    turns = sum(len(case.conversation or ()) for case in cases)
    output.item(
        lambda: {"path": to, "cases": len(cases), "turns": turns},
        lambda: f"Wrote {to}. Conversations: {len(cases):,}. Turns: {turns:,}.",
    )

"""`kitaru-adk executions delete` and `prune`."""

import shlex
import sys
from collections.abc import Iterator
from typing import Any

import click
from rich import filesize
from rich.text import TextType

from kitaru_adk import hints
from kitaru_adk.cli.display import layout
from kitaru_adk.cli.display.layout import counted, joined, some_of, styled
from kitaru_adk.cli.options import Command, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.client import progress
from kitaru_adk.client.retention import Cleanup, Deletion, age_in_seconds, tidy_command
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import has_terminal
from kitaru_adk.store import Store, open_existing_store


@click.command(cls=Command)
@click.argument("exec_id", metavar="ID")
@pass_output
def delete(output: Output, exec_id: str) -> None:
    """Delete a finished execution for good, with the values that nothing else uses."""
    store = open_existing_store()
    with progress.bar() as show:
        deletion = Cleanup(store, show).delete(exec_id)
    (deleted,) = deletion.exec_ids
    output.item(
        lambda: {"exec_id": deleted, **_shape(deletion)},
        lambda: [f"Deleted execution {deleted}.", *_aftermath(store, deletion)],
    )


@click.command(cls=Command)
@click.option("--older-than", metavar="AGE", required=True, help="How long ago they ended, such as 30d, 12h or 2w.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@pass_output
def prune(output: Output, older_than: str, yes: bool) -> None:
    """Delete old finished executions for good. It shows which, and asks."""
    age, store = age_in_seconds(older_than, "--older-than"), open_existing_store()
    cutoff = store.database.now() - age  # once, so that nothing grows old while the person thinks
    which = f"ended more than {older_than.strip()} ago"
    planned = Deletion()
    if not yes:
        with progress.bar() as show:
            planned = Cleanup(store, show).preview(cutoff)
        if not planned.exec_ids:
            nothing = f"There is nothing to delete that {which}."
            return output.item(lambda: _shape(planned), lambda: [nothing, *_spared(planned)])
        heading = f"This would delete {counted(len(planned.exec_ids), 'execution')} that {which}:"
        for line in (heading, *_listing(planned), *_spared(planned)):
            output.note(joined(line).plain)
        if not _is_confirmed(planned):
            return output.item(lambda: _shape(Deletion()), lambda: "Nothing was deleted.")
    with progress.bar() as show:
        deletion = Cleanup(store, show).prune(cutoff, only=None if yes else set(planned.exec_ids))
    deletion.spared += planned.spared
    done = f"Deleted {counted(len(deletion.exec_ids), 'execution')} that {which}."
    return output.item(
        lambda: _shape(deletion),
        lambda: [done, *(_listing(deletion) if yes else ()), *_spared(deletion), *_aftermath(store, deletion)],
    )


def _is_confirmed(planned: Deletion) -> bool:
    if not has_terminal():
        raise KitaruUsageError(
            "Nothing was deleted: there is no terminal to ask on. "
            f"Add --yes to delete {counted(len(planned.exec_ids), 'execution')}."
        )
    # Not click's prompt, which writes to standard output.
    print("Delete for good? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _shape(deletion: Deletion) -> dict[str, Any]:
    return {"deleted": len(deletion.exec_ids), **vars(deletion)}


def _listing(deletion: Deletion) -> list[TextType]:
    rows = [
        [f"{count:,}", flow, status]
        for flow, counts in sorted(deletion.by_flow.items())
        for status, count in sorted(counts.items())
    ]
    ids: list[TextType] = [styled(some_of(deletion.exec_ids), "dim")] if rows else []
    return layout.indented([*layout.table(rows, right={0}), *ids])


def _spared(deletion: Deletion) -> Iterator[TextType]:
    if deletion.spared:
        yield f"Spared, since a process or a replay still needs them: {some_of(deletion.spared)}"


def _aftermath(store: Store, deletion: Deletion) -> Iterator[TextType]:
    if deletion.freed_values:
        yield f"Freed {counted(deletion.freed_values, 'value')}, {filesize.decimal(deletion.freed_bytes)}."
    if deletion.deferred:
        kept = f"The contents of {counted(deletion.deferred, 'deleted execution')} stay for now"
        yield styled(f"{kept}: a running flow may be reusing cached results. Once it has ended:", "yellow")
        yield f"  {tidy_command(store)}"
    if deletion.vaults:
        exec_id = deletion.vaults[0] if len(deletion.vaults) == 1 else "ID"
        words = [*hints.store_options(store), *(["--"] if exec_id.startswith("-") else []), exec_id]
        yield styled(f"The evidence vault still holds the contents of {some_of(deletion.vaults)}. To erase:", "yellow")
        yield f"  kitaru-adk evidence erase {shlex.join(words)}"

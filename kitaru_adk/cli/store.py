"""`kitaru-adk store`."""

import dataclasses
from collections.abc import Iterator
from typing import Final

import click
from rich import filesize
from rich.text import TextType

from kitaru_adk.cli.display import layout
from kitaru_adk.cli.display.layout import counted, some_of, styled
from kitaru_adk.cli.options import Group, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.client import progress
from kitaru_adk.client.retention import tidy_command
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import Store, open_existing_store
from kitaru_adk.store.cleanup import checkup
from kitaru_adk.store.cleanup.checkup import Fault, Findings

_FAULTS_SHOWN: Final = 20
_INTEGRITY: Final = {"ok": "ok", "failed": "failed", "unavailable": "not checked: PostgreSQL has no built-in check"}


@click.group("store", cls=Group)
def command() -> None:
    """Look after the store."""


@command.command()
@pass_output
def check(output: Output) -> None:
    """Look for damage in the store. It changes nothing, and exits with 1 on a fault."""
    store = open_existing_store()
    with progress.bar() as show:
        found = checkup.check(store.database, show)
    error = None
    if found.faults:
        error = KitaruBackendError(f"The store has {counted(len(found.faults), 'fault')}. {_fix(store, found)}")
    output.item(lambda: dataclasses.asdict(found), lambda: _drawing(store, found, error), error)


def _fix(store: Store, found: Findings) -> str:
    if found.integrity == "failed":
        return "Restore it from a backup."
    remedies = []
    if any(fault.exec_ids for fault in found.faults):
        remedies.append("delete the affected executions with `kitaru-adk executions delete ID`")
    if not all(fault.exec_ids for fault in found.faults):
        remedies.append(f"drop what belongs to no execution with `{tidy_command(store)}`")
    return f"Restore it from a backup, or {' and '.join(remedies)}."


def _drawing(store: Store, found: Findings, error: KitaruBackendError | None) -> Iterator[TextType]:
    unused = f"{counted(found.unused_values, 'value')}, {filesize.decimal(found.unused_bytes)}"
    sizes = (counted(found.executions, "execution"), counted(found.rows, "row"), counted(found.values, "value"))
    yield from layout.facts(
        [
            ("Store", found.store),
            ("Integrity", _INTEGRITY[found.integrity]),
            ("Checked", ", ".join(sizes)),
            ("Unused", unused if found.unused_values else None),
            (
                "Left over",
                f"rows of {counted(found.half_deleted, 'deleted execution')}" if found.half_deleted else None,
            ),
        ]
    )
    more = len(found.faults) - _FAULTS_SHOWN
    rest: list[TextType] = [styled(f"and {more:,} more, which -o json lists", "dim")] if more > 0 else []
    yield from layout.section("Faults", [*map(_fault, found.faults[:_FAULTS_SHOWN]), *rest])
    yield ""
    yield styled(str(error), "red") if error else styled("No faults.", "green")
    if not error and (found.unused_values or found.half_deleted):
        yield styled(f"To free what is unused: {tidy_command(store)}", "dim")


def _fault(fault: Fault) -> str:
    return f"{fault.message}; it affects {some_of(fault.exec_ids)}" if fault.exec_ids else fault.message

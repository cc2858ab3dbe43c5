"""`nox -s bench`. Prints the figures as the table that docs/reference/performance.md holds."""

import asyncio
import contextlib
import importlib
import logging
import os
import tempfile
import warnings
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from kitaru_adk import configure

BENCHMARKS = [
    *("turns", "postgres", "function_calls", "checkpoints", "concurrency", "children"),
    *("resuming", "growth", "lasting", "listing", "deleting", "dashboard", "gate", "backtests"),
    "serving",
]


async def collect(name):
    return [figure async for figure in importlib.import_module(f"tests.benchmarks.{name}").measure()]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(BENCHMARKS))
@click.option("--chart", type=click.Path(path_type=Path, resolve_path=True), help="Draw the turns' times to this file.")
def main(names, chart):
    """Run the benchmarks, or those named, on the disk that holds the current folder."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    figures = []
    click.echo("| Measure | Ratio | From |\n|---|---|---|")
    # Redrawn only between benchmarks: a thread that animates it would disturb them.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(names or BENCHMARKS))
        for name in names or BENCHMARKS:
            progress.update(task, description=name, refresh=True)
            with tempfile.TemporaryDirectory(prefix=".bench-", dir=os.getcwd()) as folder, contextlib.chdir(folder):
                configure(store=Path(folder, "store.db"))
                figures += (found := asyncio.run(collect(name)))
            for figure in found:
                print(f"| {figure.measure} | {figure.shown} | {figure.detail} |", flush=True)
            progress.advance(task)
    if chart:
        from tests.benchmarks.chart import draw

        draw([figure for figure in figures if figure.times], chart)


if __name__ == "__main__":
    main()

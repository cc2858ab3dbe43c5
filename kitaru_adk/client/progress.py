"""A progress bar on standard error, for a person at a terminal."""

import contextlib
import sys
from collections.abc import Iterator

from kitaru_adk.store.cleanup import walk


@contextlib.contextmanager
def bar() -> Iterator[walk.Progress]:
    """One line for the stage that the work is in. It is gone afterwards."""
    if not sys.stderr.isatty():
        yield walk.silently
        return
    from rich.console import Console
    from rich.progress import Progress, TaskID

    tasks: dict[str, TaskID] = {}

    def show(stage: str, done: int, total: int | None) -> None:
        if stage not in tasks:
            if tasks:
                display.remove_task(tasks.popitem()[1])
            tasks[stage] = display.add_task(stage, total=total, completed=done)
        display.update(tasks[stage], completed=done)

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        yield show

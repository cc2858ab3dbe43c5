"""`kitaru-adk worker`."""

import asyncio
import contextlib
import importlib
import logging
import signal
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import click

from kitaru_adk import settings
from kitaru_adk.cli.display import layout
from kitaru_adk.cli.display.layout import one_line
from kitaru_adk.cli.options import Command, checked_name, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.store import open_store
from kitaru_adk.workers import loading, polling
from kitaru_adk.workers.worker import Worker, logger

_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT)


@click.command("worker", cls=Command)
@click.argument("targets", metavar="MODULE_OR_FILE...", nargs=-1, required=True)
@click.option(
    "--temporal",
    metavar="HOST:PORT",
    callback=checked_name,
    help="Take work from Temporal. By default $KITARU_ADK_TEMPORAL, if it is set.",
)
@click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(1, 10_000),
    default=10,
    help="How many executions run at once. By default 10.",
)
@pass_output
def command(output: Output, targets: tuple[str, ...], temporal: str | None, concurrency: int) -> None:
    """Run the executions of these modules' flows, until SIGTERM or Ctrl-C.

    It takes those that were submitted, whose wait or sleep is over, or whose process died. On the first signal the
    calls in flight finish and the executions go back into the queue; a second ends it at once.
    """
    _log_to_stderr()
    with output.users_code():
        definitions = loading.flows_of(targets, starts_schedules=True)
    # The modules may have called configure(). What the command line says outranks that.
    if output.named_store is not None:
        settings.configure(store=output.named_store)
    if temporal is not None:
        settings.configure(temporal=temporal)
    address = settings.temporal()
    through_temporal = address and importlib.import_module("kitaru_adk.workers.temporal")
    with Worker(open_store(), definitions, concurrency) as worker, asyncio.Runner() as runner:
        loop = runner.get_loop()
        # asyncio.to_thread has only a few threads by default, for which the executions would queue.
        loop.set_default_executor(ThreadPoolExecutor(32 + 4 * concurrency))
        _leave_on_signal(worker, loop)
        _announce(output, worker, address)
        _run(loop, through_temporal.serve(worker, address) if through_temporal else polling.serve(worker))
    logger.info("The worker has stopped.")


def _run(loop: asyncio.AbstractEventLoop, serving: Coroutine[Any, Any, None]) -> None:
    task = loop.create_task(serving)
    while not task.done():
        # sys.exit() in any task stops the whole loop. Run again, the loop hands it to the flow that awaits that task.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_until_complete(task)
    task.result()


def _leave_on_signal(worker: Worker, loop: asyncio.AbstractEventLoop) -> None:
    """Not through the loop's own handlers, which a blocking tool would hold up."""

    def leave(*details: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        worker.leaving.set()
        if not loop.is_closed():
            message = "Stopping once the calls in flight have finished. A second signal ends the worker at once."
            loop.call_soon_threadsafe(logger.info, message)

    for number in _SIGNALS:
        signal.signal(number, leave)


def _announce(output: Output, worker: Worker, address: str | None) -> None:
    facts = {"store": worker.store.database.location, "temporal": address, "concurrency": worker.concurrency}
    rows = [("flows", ", ".join(worker.flow_names)), *((name, str(fact)) for name, fact in facts.items() if fact)]
    output.item(
        lambda: {"flows": worker.flow_names, **facts},
        lambda: ["The worker has started.", *layout.indented(layout.facts(rows))],
    )


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))


def _log_to_stderr() -> None:
    """In place of the command line's handler, which holds some warnings back until the end."""
    handler, library = logging.StreamHandler(), logging.getLogger("kitaru_adk")
    handler.setFormatter(_Lines("%(asctime)s %(levelname)s %(message)s"))
    library.handlers = [handler]
    logger.setLevel(logging.INFO)

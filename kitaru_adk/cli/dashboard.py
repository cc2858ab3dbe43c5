"""`kitaru-adk dashboard`."""

import click

from kitaru_adk import extras
from kitaru_adk.cli.display.layout import joined, styled
from kitaru_adk.cli.options import Command, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.store import store_exists


@click.command("dashboard", cls=Command)
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    default=8410,
    help="The port on 127.0.0.1, or 0 for any that is free. By default 8410.",
)
@pass_output
def command(output: Output, port: int) -> None:
    """See and steer executions in a browser, until SIGTERM or Ctrl-C.

    It prints a link with a token, which is new at each start. It runs no flow: what it queues is left to a worker.
    """
    with extras.needed("dashboard", "The dashboard"):
        from kitaru_adk.dashboard.server import serve

    store_exists()  # one that cannot be used is refused now, and not on every page

    def announce(url: str) -> None:
        output.item(
            lambda: {"url": url},
            lambda: [joined("The dashboard is at ", styled(url, "cyan")), styled("Ctrl-C stops it.", "dim")],
        )

    serve(port, announce)

"""`kitaru-adk serve`."""

import logging
import signal
from collections.abc import Callable
from typing import Any

import click

from kitaru_adk.cli.options import Command, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.store import store_exists


class _WithAdksOptions(Command):
    """They are those of the installed ADK, which is imported only when they are needed."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        from google.adk.cli.cli_tools_click import cli_api_server

        return [*(each for each in cli_api_server.params if isinstance(each, click.Option)), *super().get_params(ctx)]


@click.command("serve", cls=_WithAdksOptions)
@click.argument("agents_dir", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@click.option("--web", is_flag=True, help="Also serve ADK's browser UI.")
@pass_output
def command(output: Output, /, web: bool, **options: Any) -> None:
    """Serve agent folders as `adk api_server` does, with durable turns.

    It continues turns that crashed or whose wait is over. On SIGTERM or Ctrl-C the calls in flight finish and the turns
    are handed back; a second signal ends it at once. It has no accounts: put your own in front of it.
    """
    from google.adk.cli.cli_tools_click import cli_api_server

    from kitaru_adk.adk import patches
    from kitaru_adk.serving import get_fast_api_app

    store_exists()  # one that cannot be used is refused now, and not in every request
    library = logging.getLogger("kitaru_adk")
    library.handlers, library.propagate = [], True  # into ADK's log, as they happen
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has stopped
        signal.signal(number, _stop)
    with output.users_code(), patches.adks_command_serving(_explained(get_fast_api_app)):
        try:
            assert cli_api_server.callback is not None
            cli_api_server.callback(**options | {"with_ui": web or options["with_ui"]})
        except SystemExit as stop:
            if stop.code:
                address = f"{options['host']}:{options['port']}"
                raise KitaruStateError(f"The server could not start on {address}. Its log says why.") from None
    output.item(lambda: {"agents_dir": options["agents_dir"]}, lambda: "The server has stopped.")


def _stop(*details: object) -> None:
    raise SystemExit(0)


def _explained(make_app: Callable[..., Any]) -> Callable[..., Any]:
    def make(**arguments: Any) -> Any:
        try:
            return make_app(**arguments)
        except (click.ClickException, ValueError) as error:  # ADK's, about a service's URI
            raise KitaruUsageError(str(error)) from error

    return make

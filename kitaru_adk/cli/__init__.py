"""`kitaru-adk`: a thin face over the client.

To add a command or a group of them, write a module with a `command` made from `options.Command` or
`options.Group`, and name it in `_MODULES`. It reports through `output.Output`, and fails by raising a `KitaruError`.
"""

import importlib
import sys
from collections.abc import Sequence
from typing import Final, NoReturn

import click

from kitaru_adk.cli.options import Group
from kitaru_adk.cli.output import Output
from kitaru_adk.errors import KitaruError

_MODULES: Final = (
    "run",
    "serve",
    "executions",
    "backtest",
    "worker",
    "schedules",
    "approvals",
    "policy",
    "evidence",
    "signer",
    "dashboard",
    "store",
)


class _Root(Group):
    """Imports a command's module only when it is asked for, so that no command pays for another's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in _MODULES else None


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kitaru-adk", message="kitaru-adk %(version)s")
def _root() -> None:
    """Durable execution for Google ADK agents.

    Exits with 0 on success, 1 for a failure and 2 for bad usage.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command and end the process."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    output = Output(as_json=_asks_for_json(words))
    with output.showing_warnings():
        try:
            _root.main(words, prog_name="kitaru-adk", standalone_mode=False, obj=output)
        except (KitaruError, click.UsageError) as error:
            output.fail(error)
        except click.Abort:
            output.fail(KeyboardInterrupt("Interrupted. Every call that had finished is recorded."))
    sys.exit(output.exit_code)


def _asks_for_json(words: list[str]) -> bool:
    """Parsing may fail before it comes to `-o json`, and that error must be JSON too."""
    options = words[: words.index("--")] if "--" in words else words
    return any(
        word in ("-ojson", "--output=json") or (word == "json" and before in ("-o", "--output"))
        for before, word in zip(["", *options], options, strict=False)
    )

"""What all commands share: the store, `-o`, and the types of their arguments."""

import json
import sys
from typing import Any, Final, NoReturn

import click

from kitaru_adk import settings
from kitaru_adk.cli.output import Output
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.store import Store, open_existing_store

pass_output: Final = click.make_pass_decorator(Output)


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += [
            click.Option(
                ["--store"],
                metavar="STORE",
                expose_value=False,
                callback=_choose_store,
                help=f"A path or a postgresql:// URL. By default $KITARU_ADK_STORE, else {settings.DEFAULT_STORE}.",
            ),
            click.Option(
                ["-o", "--output"],
                type=click.Choice(["text", "json"]),
                expose_value=False,
                callback=_choose_format,
                help="The format. By default text.",
            ),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.obj.command = ".".join(ctx.command_path.split()[1:]) or None
        return super().parse_args(ctx, args)


class Group(Command, click.Group):
    command_class = Command
    group_class = type


def _choose_store(context: click.Context, option: click.Parameter, location: str | None) -> None:
    if location is not None:
        if not location.strip():  # most likely an unset shell variable, which must not mean the default store
            raise click.BadParameter("it is blank. Give the store's path.")
        settings.configure(store=location)
        context.obj.named_store = settings.store_location()


def _choose_format(context: click.Context, option: click.Parameter, name: str | None) -> None:
    if name is not None:
        context.obj.as_json = name == "json"


def store_to_list(output: Output) -> Store | None:
    """None, with an empty list reported, if there is no store yet."""
    try:
        return open_existing_store()
    except KitaruStateError as absence:
        output.note(str(absence))
        output.items(list, list)
        return None


def json_value(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    """The callback of an option that takes JSON, or `-` for standard input."""
    if text is None:
        return None
    try:
        return json.loads(sys.stdin.read() if text == "-" else text, parse_constant=_refuse_constant)
    except ValueError as error:  # the text is not quoted back: it may be a secret
        raise click.BadParameter(
            f"""it is not JSON ({error}). Write it like true, 42, '"some text"' or '{{"name": "value"}}'."""
        ) from None
    except RecursionError:
        raise click.BadParameter("it is nested too deep. The limit is 200 levels.") from None


def json_object(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    value = json_value(context, option, text)
    if text is not None and not isinstance(value, dict):
        raise click.BadParameter("""it must be a JSON object, like '{"name": "value"}'.""")
    return value if isinstance(value, dict) else None


def checked_name(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """The callback of a parameter that takes a name or an id."""
    label = option.opts[0] if isinstance(option, click.Option) else option.human_readable_name
    return None if text is None else settings.checked_name(text, label)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")

"""`kitaru-adk backtest`."""

import math
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any, Final

import click

from kitaru_adk import backtests
from kitaru_adk.backtests.report import checked_criteria, is_page_path
from kitaru_adk.backtests.scoring import named_scorers
from kitaru_adk.cli.options import Command, checked_name, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.errors import KitaruExecutionError, KitaruUsageError
from kitaru_adk.runtime import Flow, Options, load_module, only_importing
from kitaru_adk.workers.loading import flows_of

_AGENT_FILES: Final = ("agent.py", "root_agent.yaml")


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all(name and value for name, _, value in (text.partition("=") for text in given)):
        raise click.BadParameter(f"write it as {option.metavar}.")
    return dict(text.split("=", 1) for text in given)


def _bounds(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, float]:
    return {name: click.FLOAT(text, option, context) for name, text in _pairs(context, option, given).items()}


def _count_or_share(context: click.Context, option: click.Parameter, number: float | None) -> float | None:
    return int(number) if number is not None and math.isfinite(number) and number.is_integer() else number


@click.command("backtest", cls=Command)
@click.argument("code")
@click.option("--flow", metavar="NAME", callback=checked_name, help="The flow or the app, if CODE has several.")
@click.option("--since", metavar="WHEN", help="Only started since then: an age such as 7d, or a date and time.")
@click.option("--until", metavar="WHEN", help="Only started before then.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only with this tag. Repeat it to require several.")
@click.option(
    "--execution", "executions", metavar="ID|FILE", multiple=True, help="This execution or export. Repeatable."
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@click.option("--sample", type=float, metavar="N", callback=_count_or_share, help="N of them, or a share such as 0.1.")
@click.option("--model", metavar="NAME", callback=checked_name, help="Have every agent call this model.")
@click.option(
    "--stub",
    "stubs",
    metavar="NAME=MODULE:FUNCTION",
    multiple=True,
    callback=_pairs,
    help="Answer a call that has no record.",
)
@click.option(
    "--live", metavar="NAME", multiple=True, help="Really run this tool or checkpoint if it has no exact record."
)
@click.option("--ignore-arg", "ignore_args", metavar="[TOOL.]NAME", multiple=True, help="Do not compare this argument.")
@click.option(
    "--scorer", "scorers", metavar="MODULE:NAME", multiple=True, help="A function of a case, or an ADK Evaluator."
)
@click.option("--repeats", type=click.IntRange(1), metavar="N", default=1, help="Run each case N times.")
@click.option("--control", is_flag=True, help="Also see how much the old agent differs from itself.")
@click.option("--max-cost", "max_cost_usd", type=float, metavar="USD", help="Start no model call once this is spent.")
@click.option("--concurrency", type=click.IntRange(1), metavar="N", default=8, help="Cases at once. By default 8.")
@click.option("--workdir", metavar="FOLDER", help="Where progress is kept. By default in the temporary folder.")
@click.option(
    "--report",
    "reports",
    type=click.Path(dir_okay=False, resolve_path=True, path_type=Path),
    metavar="FILE",
    multiple=True,
    help="Write the report to a .html or .json file.",
)
@click.option(
    "--fail-on", metavar="OUTCOMES", default="", help="Exit with 1 if a case has one, as in new_calls,stopped,failed."
)
@click.option(
    "--min-score", metavar="NAME=X", multiple=True, callback=_bounds, help="Exit with 1 if this mean is lower."
)
@pass_output
def command(
    output: Output,
    /,
    code: str,
    flow: str | None,
    stubs: dict[str, str],
    scorers: tuple[str, ...],
    executions: tuple[str, ...],
    reports: tuple[Path, ...],
    fail_on: str,
    min_score: dict[str, float],
    **terms: Any,
) -> None:
    """Try today's code on recorded executions. Only models run.

    CODE is a file or module that has the flow, or an agent folder. The store is only read. If it is interrupted, the
    same command goes on without paying again.
    """
    for path in reports:  # before anything is paid for
        is_page_path(path)
        if not os.access(path.parent, os.W_OK):
            raise KitaruUsageError(f"{path} cannot be written: its folder is missing or read-only. Choose another.")
    with output.users_code():
        target = _target(code, flow)
        named = {reference.rpartition(":")[2]: _imported(reference, "--scorer") for reference in scorers}
        checked_criteria(fail_on, min_score, named_scorers(named))
        functions = {name: _imported(reference, "--stub") for name, reference in stubs.items()}
        report = backtests.backtest(target, executions=executions or None, stubs=functions, scorers=named, **terms)
    for path in reports:
        report.save(path)
    problems = report.problems(fail_on, min_score)
    closing = [*(f"Wrote {path}." for path in reports), *(f"Failed: {problem}" for problem in problems)]
    error = KitaruExecutionError(" ".join(problems)) if problems else None
    output.item(report.to_json, lambda: [*str(report).split("\n"), *closing], error)


def _target(code: str, name: str | None) -> Flow[...] | Path:
    folder = Path(code).expanduser()
    for place in (folder, folder / name) if name else (folder,):
        is_named = name is None or name.removeprefix("served:") == place.resolve().name
        if is_named and any((place / file).is_file() for file in _AGENT_FILES):
            return place
    found = flows_of([code])
    chosen = [each for each in found if name is None or not {name, f"served:{name}"}.isdisjoint(each.names)]
    if len(chosen) != 1:
        problem = f"has no flow {name!r}" if not chosen else "has several flows"
        raise KitaruUsageError(f"{code} {problem}. Add --flow with one of: {', '.join(each.name for each in found)}.")
    return Flow(chosen[0], Options())


def _imported(reference: str, option: str) -> Any:
    """What `module:name` or `file.py:name` stands for."""
    module, _, name = reference.rpartition(":")
    if not module:
        raise KitaruUsageError(f"{option} {reference!r} names no module. Write it like checks:{name}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        with only_importing():
            if module.endswith(".py"):
                return getattr(load_module(Path(module).stem, Path(module).resolve())[0], name)
            return pkgutil.resolve_name(reference)
    except Exception as error:
        raise KitaruUsageError(f"{option} {reference} cannot be loaded: {type(error).__name__}: {error}") from None
    raise KitaruUsageError(f"{option} {reference} cannot be loaded: importing its module starts a flow.")

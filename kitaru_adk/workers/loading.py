"""From the modules and files named on the command line to their flows."""

import importlib.util
import logging
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Final

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import Definition, Flow, load_module, only_importing

logger = logging.getLogger("kitaru_adk.worker")

_AGENT_FILES: Final = ("agent.py", "root_agent.yaml")


def flows_of(targets: Iterable[str], *, starts_schedules: bool = False) -> list[Definition]:
    """The flows that these modules define or import at their top level, and those of served apps.

    An app is named by its agent folder, by a folder of those, or by a module that has its `Runner`.
    With `starts_schedules`, a scheduled flow is refused if it is there only with options that its ticks would lack.
    """
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    found: list[Definition] = []
    for target in targets:
        flows = _flows_in(target, starts_schedules)
        if not flows:
            raise KitaruUsageError(
                f"{target} has no flow. A worker runs the @flow functions that a module defines or imports at its top "
                "level, before any line that starts one. For served turns, name the agent folder, or a module "
                "that has a Runner with the Durable plugin."
            )
        found += flows
    return list(dict.fromkeys(found))


def _flows_in(target: str, starts_schedules: bool) -> list[Definition]:
    path = Path(target).expanduser().resolve()
    has_agents = any(any(path.glob(f"{depth}{name}")) for depth in ("", "*/") for name in _AGENT_FILES)
    package = path / "__init__.py"
    # An agent's package is left to ADK, which first reads its .env. One that may have flows of its own is not.
    is_module = not has_agents or (package.is_file() and any(map(_may_define_flows, path.glob("*.py"))))
    members = list(vars(_load(target)).values()) if is_module else []
    # By type, since isinstance() would wake a lazy proxy among the module's names.
    named = [member for member in members if issubclass(type(member), Flow)]
    if starts_schedules:
        _refuse_options_of_schedules(named)
    flows = [member._definition for member in named]
    if has_agents or "kitaru_adk.adk" in sys.modules:
        from kitaru_adk.adk.served import folders  # imports ADK, which other flows do without

        flows += folders.flows_of_runners(members)
        if has_agents and not flows:
            flows = folders.flows_of_folder(path)
    return flows


def _refuse_options_of_schedules(flows: list[Flow[...]]) -> None:
    """Beside the plain flow, one with options is for starting by hand. In its place, it was meant for the ticks."""
    chosen = [(flow, [name for name, value in vars(flow._options).items() if value is not None]) for flow in flows]
    plain = {flow._definition for flow, options in chosen if not options}
    for flow, options in chosen:
        if flow._definition.schedule is not None and flow._definition not in plain:
            raise KitaruUsageError(
                f"Flow {flow.name}() has a schedule, whose runs would not get the {', '.join(options)} of its "
                "with_options(). Give a deadline to Schedule(...), retries and cache to @flow(...), and a store to "
                f"the worker. For runs that you start yourself, keep the result under another name than {flow.name}."
            )


def _may_define_flows(file: Path) -> bool:
    return b"flow" in file.read_bytes()


def _load(target: str) -> ModuleType:
    try:
        with only_importing():
            place = _file(target) if target.endswith(".py") or os.sep in target else _module(target)
            loaded, is_whole = load_module(*place) if place else (None, False)
            if loaded is None:
                raise _Missing
            if not is_whole:
                logger.warning(
                    "%s starts a flow when it is imported. That flow was not started, and the lines after it were not "
                    'run. Put them under `if __name__ == "__main__":`.',
                    target,
                )
            return loaded
    except _Missing:
        raise KitaruUsageError(
            f"{target!r} is neither a Python file nor a module that can be imported from {os.getcwd()}. "
            "Give a path such as app/flows.py, or a name such as app.flows."
        ) from None
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise KitaruUsageError(f"Importing {target} failed{where}: {type(error).__name__}: {error}") from error
    raise KitaruUsageError(
        f"The package of {target} starts a flow when it is imported. Move that line to a script of its own."
    )


class _Missing(Exception):
    pass


def _file(target: str) -> tuple[str, Path] | None:
    """A file in a package is imported under its full name, so that its relative imports work."""
    file = Path(target).expanduser().resolve()
    file = file / "__init__.py" if file.is_dir() else file
    if not file.is_file() or file.suffix != ".py":
        return None
    names = [] if file.stem == "__init__" else [file.stem]
    for folder in file.parents:
        if not (folder / "__init__.py").is_file():
            break
        names.insert(0, folder.name)
    return ".".join(names), file


def _module(target: str) -> tuple[str, Path] | None:
    if not all(target.split(".")):
        return None
    try:
        spec = importlib.util.find_spec(target)
    except ModuleNotFoundError as error:
        if not f"{target}.".startswith(f"{error.name}."):  # its package is there, and lacks something else
            raise
        return None
    return (target, Path(spec.origin).resolve()) if spec and spec.origin and spec.has_location else None

"""From the modules and files named on the command line to their flows."""

import importlib.util
import logging
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import Definition, Flow, load_module, only_importing

logger = logging.getLogger("kitaru_adk.worker")


def flows_of(targets: Iterable[str]) -> list[Definition]:
    """The flows that these modules define or import at their top level."""
    if os.getcwd() not in sys.path:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    found: list[Definition] = []
    for target in targets:
        # By type, since isinstance() would wake a lazy proxy among the module's names.
        flows = [value for value in vars(_load(target)).values() if issubclass(type(value), Flow)]
        if not flows:
            raise KitaruUsageError(
                f"{target} has no flow. A worker runs the @flow functions that a module defines or imports at its top "
                "level, before any line that starts one."
            )
        found += [flow._definition for flow in flows]
    return list(dict.fromkeys(found))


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

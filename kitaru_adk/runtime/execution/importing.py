"""Importing the file that defines a flow, without letting it start one."""

import contextlib
import contextvars
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_importing = contextvars.ContextVar("kitaru_adk.importing", default=False)
is_importing = _importing.get


class _ScriptStartsAFlow(BaseException):
    """Ends the import of a script that has no `if __name__ == "__main__"`, before it starts another execution."""


def stop_if_importing() -> None:
    if _importing.get():
        raise _ScriptStartsAFlow


@contextlib.contextmanager
def only_importing() -> Iterator[None]:
    """Code that starts a flow in here is ended at that line."""
    token = _importing.set(True)
    try:
        with contextlib.suppress(_ScriptStartsAFlow):
            yield
    finally:
        _importing.reset(token)


def load(module: str, file: Path) -> tuple[ModuleType, bool]:
    """The module in this file, and whether it ran to its end. Call it inside `only_importing`."""
    # The folder that holds its top package goes on the path, as it was when the execution started.
    root = file.parents[_depth(module, file)] if file.exists() else Path.cwd()
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    package = module.rpartition(".")[0]
    if package and (root / package.replace(".", "/")).is_dir():
        importlib.import_module(package)  # first, since it may import the module itself
    known = getattr(sys.modules.get(module), "__file__", None)
    if known is not None and Path(known).resolve() == file:
        return sys.modules[module], True
    return _execute(module, file)


def _execute(module: str, file: Path) -> tuple[ModuleType, bool]:
    spec = importlib.util.spec_from_file_location(module, file) if file.exists() else importlib.util.find_spec(module)
    if spec is None or spec.loader is None:
        raise FileNotFoundError(f"the file is gone, and no module {module!r} can be imported from here")
    loaded = importlib.util.module_from_spec(spec)
    is_registered = sys.modules.setdefault(module, loaded) is loaded
    try:
        spec.loader.exec_module(loaded)
    except _ScriptStartsAFlow:
        return loaded, False
    except (Exception, SystemExit):
        if is_registered:
            del sys.modules[module]
        raise
    return loaded, True


def present_copy(flow: str, module: str, file: Path) -> Path:
    """The working directory's copy of a flow's file, else the file itself: a deploy leaves the old release in place."""
    for start in range(1, len(file.parts) - _depth(module, file)):
        copy = Path.cwd().joinpath(*file.parts[start:])
        with contextlib.suppress(OSError):
            # Importing a file runs it, so another program's `main.py` must not pass for a copy.
            if {flow, "kitaru_adk"} <= set(re.findall(rf"{re.escape(flow)}\b|\w+", copy.read_text(errors="replace"))):
                return copy.resolve()
    return file


def _depth(module: str, file: Path) -> int:
    """How many packages the file is in."""
    return min(module.count(".") + (file.name == "__init__.py"), len(file.parents) - 1)

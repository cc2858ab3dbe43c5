"""A flow's function and settings, and finding or importing them again in another process."""

import asyncio
import contextlib
import contextvars
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime.execution.signature import Signature
from kitaru_adk.runtime.options import Cache, Retries
from kitaru_adk.runtime.sync_async import ASYNC, BLOCKING, complete, in_thread, on_new_loop
from kitaru_adk.settings import StoreLocation
from kitaru_adk.store import Store
from kitaru_adk.store.records import Value
from kitaru_adk.values.classes import module_name

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Options:
    """None is "not chosen here"."""

    exec_id: str | None = None
    store: StoreLocation | None = None
    cache: Cache | None = None
    retries: Retries | None = None
    tags: tuple[str, ...] | None = None

    def over(self, others: "Options") -> "Options":
        return Options(**vars(others) | {name: value for name, value in vars(self).items() if value is not None})


class Definition:
    def __init__(self, function: Callable[..., Any], name: str, aliases: tuple[str, ...], options: Options) -> None:
        self.function, self.name, self.names, self.options = function, name, (name, *aliases), options
        self.label = f"flow {name}()"
        self.signature = Signature(function, self.label)
        self.io = ASYNC if inspect.iscoroutinefunction(function) else BLOCKING
        self.was_looked_up = is_importing()
        """It was loaded only to continue an execution."""
        file = getattr(inspect.unwrap(function), "__globals__", {}).get("__file__")
        self.reference = {"module": module_name(function.__module__), "file": file and str(Path(file).resolve())}
        for known_as in self.names:
            _loaded.setdefault(known_as, {})[self.reference["file"]] = self

    def load(self, store: Store, stored: Value | None) -> Any:
        """This flow's stored inputs or result."""
        self.signature.introduce_classes()
        return store.load(stored)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run work that is written for this flow's I/O mode, from sync code."""
        return complete(work) if self.io.blocking else on_new_loop(work)

    async def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        return await (asyncio.wrap_future(in_thread(lambda: complete(work))) if self.io.blocking else work)


_loaded: dict[str, dict[str | None, Definition]] = {}
"""By name or alias, then by file: two modules may each have a flow called `main`."""


def find_flow(name: str, reference: dict[str, Any], exec_id: str) -> Definition:
    """The flow of this name among those loaded, else in the module that defined it when the execution started."""
    file = reference["file"]
    found = _among_loaded(name, file)
    if found is None and file:
        file = str(present_copy(name, reference["module"], Path(file)))
        found = _among_loaded(name, file) or _imported(name, reference["module"], file, exec_id)
    if found is not None:
        return found
    raise KitaruStateError(
        f"Execution {exec_id} runs flow {name!r}, which is not loaded and is not defined at the top level of "
        f"{file or 'any file'}. Define it first; if it was renamed, add @flow(aliases=[{name!r}])."
    )


def _imported(name: str, module: str, file: str, exec_id: str) -> Definition | None:
    before = set(_loaded.get(name, ()))
    try:
        with only_importing():
            load_module(module, Path(file))
    except (Exception, SystemExit) as error:
        raise KitaruStateError(
            f"Execution {exec_id} runs flow {name!r}, and importing it from {file} failed: "
            f"{type(error).__name__}: {error}. Mend that, or import the flow yourself before continuing it."
        ) from error
    # The module may by now import the flow from another.
    for other in _loaded.get(name, {}).keys() - before:
        _loaded[name].setdefault(file, _loaded[name][other])
    return _among_loaded(name, file)


def is_flow_loaded(name: str) -> bool:
    return name in _loaded


def _among_loaded(name: str, file: str | None) -> Definition | None:
    """The one from this file, else the latest: it may have moved. But never another execution's own namesake."""
    namesakes = _loaded.get(name, {})
    is_gone = file is None or not Path(file).exists()
    others = (found for found in reversed(namesakes.values()) if is_gone or not found.was_looked_up)
    return namesakes.get(file) or next(others, None)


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


def load_module(module: str, file: Path) -> tuple[ModuleType, bool]:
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

"""A flow's function and settings, and finding or importing them again in another process."""

import asyncio
import contextlib
import contextvars
import importlib.util
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Final, TypeVar

from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime.execution.projects import Origin, mentions, package_depth
from kitaru_adk.runtime.execution.signature import Signature
from kitaru_adk.runtime.options import Cache, Retries
from kitaru_adk.runtime.sync_async import ASYNC, BLOCKING, complete, in_thread, on_new_loop
from kitaru_adk.runtime.timing import Schedule, When
from kitaru_adk.settings import StoreLocation
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord, Value
from kitaru_adk.values.classes import module_name

logger = logging.getLogger("kitaru_adk")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Options:
    """None is "not chosen here"."""

    exec_id: str | None = None
    store: StoreLocation | None = None
    cache: Cache | None = None
    retries: Retries | None = None
    tags: tuple[str, ...] | None = None
    start_at: When | None = None
    deadline: When | None = None
    schedule: Schedule | None = None
    session_key: str | None = None

    def over(self, others: "Options") -> "Options":
        return Options(**vars(others) | {name: value for name, value in vars(self).items() if value is not None})


class Definition:
    """A flow's function and settings.

    One that is made at run time has a `maker`: the "module:name" of a function, and a value. Given the flow's name and
    that value, the function makes the flow again in another process.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        aliases: tuple[str, ...],
        options: Options,
        maker: tuple[str, Any] | None = None,
    ) -> None:
        self.function, self.name, self.names, self.options = function, name, (name, *aliases), options
        self.schedule = options.schedule
        self.label = f"flow {name}()"
        self.signature = Signature(function, self.label)
        self.io = ASYNC if inspect.iscoroutinefunction(function) else BLOCKING
        self.was_looked_up = is_importing()
        """It was loaded only to continue an execution."""
        file = getattr(inspect.unwrap(function), "__globals__", {}).get("__file__")
        self.origin = Origin.of(module_name(function.__module__), Path(file).resolve() if file else None)
        self.reference = self.origin.stored() | ({"maker": list(maker)} if maker else {})
        for known_as in self.names:
            _loaded.setdefault(known_as, {})[str(self.origin.file) if self.origin.file else None] = self

    def load(self, store: Store, stored: Value | None) -> Any:
        """This flow's stored inputs or result."""
        self.signature.introduce_classes()
        return store.load(stored)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run work that is written for this flow's I/O mode, from sync code."""
        return complete(work) if self.io.blocking else on_new_loop(work)

    async def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        return await (asyncio.wrap_future(in_thread(lambda: complete(work))) if self.io.blocking else work)


_NAME_THE_PROJECT: Final = "If it is a new release, give both the same [project] name in a pyproject.toml."

_loaded: dict[str, dict[str | None, Definition]] = {}
"""By name or alias, then by file: two modules may each have a flow called `main`."""


def find_flow(store: Store, execution: ExecutionRecord) -> Definition:
    """An execution's flow, and never another project's flow of that name.

    It is looked for among those loaded, then in the working directory, then in the file that the execution recorded.
    """
    name, reference = execution.flow, store.load(execution.reference)
    if "maker" in reference:
        function, value = reference["maker"]
        made: Definition = pkgutil.resolve_name(function)(name, value)
        return made
    origin = Origin.from_stored(reference)
    passed_over: list[Origin] = []

    def is_own(other: Origin) -> bool:
        if not (is_same := origin.lives_on_in(other, name, store.database.location)):
            passed_over.append(other)
        return is_same

    found = _among_loaded(name, origin, is_own)
    if found is None and origin.file is not None:
        place = next(filter(is_own, _places(name, origin)), None)
        if place is not None:
            file = str(place.file)
            found = _loaded.get(name, {}).get(file) or _imported(name, origin.module, file, execution.exec_id)
    if found is not None:
        if passed_over and found.origin.file == origin.file and not origin.names_another_project(passed_over[0]):
            logger.warning(
                "Execution %s goes on with the code in %s. The flow %r in %s is taken for another project's. %s",
                *(execution.exec_id, origin.file, name, passed_over[0].file, _NAME_THE_PROJECT),
            )
        return found
    if passed_over:
        raise _another_project(execution, origin, passed_over[0])
    raise KitaruStateError(
        f"Execution {execution.exec_id} runs flow {name!r}, which is not loaded and is not defined at the top level "
        f"of {origin.file or 'any file'}. Define it first; if it was renamed, add @flow(aliases=[{name!r}])."
    )


def refuse_another_project(store: Store, execution: ExecutionRecord, definition: Definition) -> None:
    """For a flow that the caller has chosen, which is refused only if the two projects' names differ."""
    origin = Origin.from_stored(store.load(execution.reference))
    if origin.names_another_project(definition.origin):
        raise _another_project(execution, origin, definition.origin)


def _another_project(execution: ExecutionRecord, origin: Origin, other: Origin) -> KitaruStateError:
    def described(place: Origin) -> str:
        return f"{place.file or 'this process'}{f' (project {place.project.name})' if place.project else ''}"

    return KitaruStateError(
        f"Execution {execution.exec_id} runs flow {execution.flow!r} of {described(origin)}, and the one in "
        f"{described(other)} is not known to be the same project's. Continue it in its own project's folder. If this "
        "is that project, start a worker for the flow, or run the flow again with the same exec_id and arguments."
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
    return _loaded.get(name, {}).get(file)


def is_flow_loaded(name: str) -> bool:
    return name in _loaded


def _among_loaded(name: str, origin: Origin, is_own: Callable[[Origin], bool]) -> Definition | None:
    """The one from this file, else its project's latest: it may have moved. But never another execution's namesake."""
    namesakes = _loaded.get(name, {})
    exact = namesakes.get(str(origin.file) if origin.file else None)
    if exact is not None and not origin.names_another_project(exact.origin):
        return exact
    others = (found for found in reversed(namesakes.values()) if origin.is_gone or not found.was_looked_up)
    return next((found for found in others if is_own(found.origin)), None)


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
    root = file.parents[package_depth(module, file)] if file.exists() else Path.cwd()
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


def _places(flow: str, origin: Origin) -> Iterator[Origin]:
    """The files that may define the flow now. A deploy leaves the old release in place, so copies come first."""
    file, module = origin.file, origin.module
    assert file is not None
    for start in range(1, len(file.parts) - package_depth(module, file)):
        if mentions(copy := Path.cwd().joinpath(*file.parts[start:]), flow):
            yield Origin.of(module, copy.resolve())
    if file.exists():
        yield Origin.of(module, file)  # two containers may keep different projects at one path
        return
    below_root = Path(*file.parts[-1 - package_depth(module, file) :])
    yield from (
        Origin.of(module, (root / below_root).resolve()) for root in _roots(module) if (root / below_root).exists()
    )


def _roots(module: str) -> Iterator[Path]:
    """The folders that this module could be imported from, found without running anything."""
    yield Path.cwd()
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(module.partition(".")[0]):
            yield from (Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""])

"""Names for classes, and the way back from a name to a class that is already loaded. Nothing here imports."""

import contextlib
import dataclasses
import functools
import sys
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Final

_MOVED: Final = {
    "kitaru_adk.runtime.cleanup:": "kitaru_adk.client.retention:",
    "kitaru_adk.runtime.comparison.": "kitaru_adk.client.comparison.",
    "kitaru_adk.runtime.views:Usage": "kitaru_adk.runtime.execution.usage:Usage",
    "kitaru_adk.runtime.views:": "kitaru_adk.runtime.execution.views:",
}
"""How the names of our own classes begin in format 1, and how they begin now."""

known: dict[str, type] = {}
"""By name, the class that was last written or found under it."""


def module_name(name: str) -> str:
    """The name under which another process would import this module; a script is not `__main__` there."""
    if name not in ("__main__", "__mp_main__"):
        return name
    script = sys.modules.get(name)
    if spec := getattr(script, "__spec__", None):
        return str(spec.name)
    file = getattr(script, "__file__", None)
    return Path(file).stem if file else name


@functools.lru_cache(maxsize=4096)
def _name(cls: type) -> str:
    return f"{module_name(cls.__module__)}:{cls.__qualname__}"


def class_name(cls: type) -> str:
    name = _name(cls)
    known[name] = cls
    return name


def find_class(name: str) -> type | None:
    """The class of this name; failing that, one that the code is known to use and that has only changed module."""
    if found := known.get(name):
        return found
    if old := next(filter(name.startswith, _MOVED), None):
        return find_class(name.replace(old, _MOVED[old], 1))
    module, _, qualname = name.partition(":")
    namesakes = [cls for cls in _loaded_classes() if cls.__qualname__ == qualname]
    found = next((cls for cls in reversed(namesakes) if _name(cls) == name), None)
    if found is None:  # its old module may import it from the new one
        exported = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
        found = next((cls for cls in namesakes if cls is exported), None)
    if found is None:
        package = name.split(".")[:2]
        moved = {cls for cls in namesakes if _name(cls) in known or _name(cls).split(".")[:2] == package}
        found = moved.pop() if len(moved) == 1 else None
    if found is not None:
        known[name] = found
    return found


def _loaded_classes() -> Iterator[type]:
    # Unlike a look-up in a module, this also finds local classes and parametrised models.
    seen: set[int] = set()
    waiting: list[type] = [object]
    for parent in waiting:
        children: list[type] = type.__subclasses__(parent)
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                waiting.append(cls)
                yield cls


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The function's resolved annotations. The classes that they mention become known."""
    hints = _hints(function)
    waiting, seen = list(hints.values()), set()
    for hint in waiting:
        waiting.extend(typing.get_args(hint))
        if isinstance(hint, type) and hint not in seen:
            seen.add(hint)
            class_name(hint)
            if dataclasses.is_dataclass(hint):
                waiting.extend(_hints(hint).values())
            waiting.extend(field.annotation for field in getattr(hint, "__pydantic_fields__", {}).values())
    return hints


def _hints(owner: Any) -> dict[str, Any]:
    with contextlib.suppress(NameError, TypeError):  # a name that exists only for type checkers, or only locally
        return typing.get_type_hints(owner, include_extras=True)
    return {}

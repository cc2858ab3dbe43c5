"""Putting a pass-through on a method, once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


_covering: set[Any] = set()


def covers(method: F) -> F:
    """Mark a method as one that already leads to the recording functions."""
    _covering.add(method)
    return method


def patch(cls: type, name: str, around: Callable[[Any], Any]) -> None:
    if getattr(cls, name) not in _covering:
        owner = next(base for base in cls.__mro__ if name in vars(base))
        original = vars(owner)[name]
        setattr(owner, name, covers(functools.wraps(original)(around(original))))


def cover_subclasses(base: Any, hook: str, cover: Callable[[type], None]) -> None:
    """Those that exist, and through this hook those that are imported later."""

    def on_subclass(cls: Any, /, **options: Any) -> None:
        getattr(super(base, cls), hook)(**options)
        cover(cls)

    setattr(base, hook, classmethod(on_subclass))
    waiting = base.__subclasses__()
    while waiting:
        cover(cls := waiting.pop())
        waiting += cls.__subclasses__()

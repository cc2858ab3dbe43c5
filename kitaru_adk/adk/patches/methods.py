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

"""Between a Python value and the JSON that is checked: carrying a mask back, and telling what a mask hides."""

import collections
import copy
import dataclasses
import operator
import re
from collections.abc import Iterator
from typing import Any, Final

from pydantic import BaseModel

_MARK: Final = re.compile(r"\[[A-Z_]+\]")


def rereadable(value: Any) -> Any:
    """The value itself or, since a check would use an iterator up, a copy with a list in place of each."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Iterator):
        return list(map(rereadable, value))
    if isinstance(value, list | tuple | collections.deque):
        items = list(map(rereadable, value))
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(items) if type(value) in (tuple, collections.deque) else items
    if isinstance(value, dict):
        return value | lists if (lists := _reread(value)) else value
    if isinstance(value, BaseModel):
        return value.model_copy(update=lists) if (lists := _reread(dict(value))) else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        for name, items in _reread(fields).items():
            value = copy.copy(value)
            object.__setattr__(value, name, items)  # it may be frozen
    return value


def _reread(members: dict[Any, Any]) -> dict[Any, Any]:
    """Those members that `rereadable` replaces."""
    return {key: new for key, old in members.items() if (new := rereadable(old)) is not old}


def with_changes(value: Any, before: Any, after: Any) -> Any:
    """`value`, whose JSON is `before`, with only those parts replaced in which `after` differs."""
    if before is after or repr(before) == repr(after):  # unlike ==, it tells True from 1, and NaN equals itself
        return value
    if all(isinstance(each, dict) for each in (value, before, after)):
        return {
            key: with_changes(value[key], before[key], item) if key in value and key in before else item
            for key, item in after.items()
        }
    if all(isinstance(each, list | tuple) for each in (value, before, after)) and len(value) == len(before) == len(
        after
    ):
        return list(map(with_changes, value, before, after))
    return after


def hidden_texts(before: Any, after: Any) -> Iterator[str]:
    """The texts of a JSON value that its masked copy lacks."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() & after.keys():
            yield from hidden_texts(before[key], after[key])
    elif isinstance(before, list) and isinstance(after, list):
        for pair in zip(before, after, strict=False):
            yield from hidden_texts(*pair)
    elif isinstance(before, str | int) and isinstance(after, str) and before != after:
        yield from _between(str(before), _MARK.split(after))


def _between(text: str, kept: list[str]) -> Iterator[str]:
    """What lies between the pieces of a text that were kept. A mask of another form hides all of it."""
    if len(kept) == 1 or not (text.startswith(kept[0]) and text.endswith(kept[-1])):
        yield text
        return
    rest = text[len(kept[0]) : len(text) - len(kept[-1])]
    yield rest  # a short piece, such as a space, may also stand inside what is hidden
    for piece in filter(None, kept[1:-1]):
        hidden, _, rest = rest.partition(piece)
        yield hidden
    if len(kept) > 2:
        yield rest

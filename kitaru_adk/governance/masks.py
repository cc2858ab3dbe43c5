"""Between a Python value and the JSON that is checked: carrying a mask back, and telling what a mask hides."""

import re
from collections.abc import Iterator
from typing import Any, Final

from kitaru_adk.adk.serialization import json_form

_MARK: Final = re.compile(r"\[[A-Z_]+\]")


def read_once(value: Any) -> tuple[Any, Any]:
    """A value that can still be read, and its JSON. Reading uses an iterator up, so each is replaced by its items."""
    first = json_form(value)
    return with_changes(value, json_form(value), first), first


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

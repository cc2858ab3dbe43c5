"""The one JSON text of a value, with its secrets left out."""

import json
import math
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.values import scalars, sealing

_EXACT_IN_A_DOUBLE: Final = 2**53
_CONTENT: Final = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), sort_keys=True)
_LINE: Final = json.JSONEncoder(check_circular=False, separators=(",", ":"))


def content(value: Any) -> bytes:
    return _CONTENT.encode(plain(value)).encode()


def line(plain_object: dict[str, Any]) -> bytes:
    """In its own order, and in ASCII, so that it is one line to every reader."""
    return _LINE.encode(plain_object).encode()


def plain(value: Any) -> Any:
    """What any JSON parser reads exactly. The rest is a tagged list, such as `["$float", "nan"]`."""
    try:
        return _plain(value, sealing.telltale_names())
    except RecursionError:
        raise KitaruUsageError(
            "A value cannot go into the evidence: it contains itself, or is nested too deep for Python's stack."
        ) from None


def _plain(value: Any, telltales: frozenset[str]) -> Any:
    kind = type(value)
    if (
        (kind is str and _is_text(value))
        or value is None
        or kind is bool
        or (kind is int and abs(value) < _EXACT_IN_A_DOUBLE)
        or (kind is float and math.isfinite(value))
    ):
        return value
    if isinstance(value, dict):
        if not telltales.isdisjoint(value):
            value = sealing.with_secrets_marked(value)
        if {str}.issuperset(map(type, value)) and _is_text("".join(value)):
            return {
                name: item if item is None or (type(item) is str and item.isascii()) else _plain(item, telltales)
                for name, item in value.items()
            }
        pairs = ([_plain(name, telltales), _plain(item, telltales)] for name, item in value.items())
        return ["$dict", *sorted(pairs, key=_CONTENT.encode)]
    if kind is list or kind is tuple:
        items = [_plain(item, telltales) for item in value]
        return ["$list", *items] if items and type(items[0]) is str and items[0].startswith("$") else items
    if kind is values.Secret:
        return ["$secret"]
    if kind in scalars.WRITERS:
        tag, write = scalars.WRITERS[kind]
        return [tag, *write(value)]
    return _plain(values.as_json(value), telltales)


def _is_text(value: Any) -> bool:
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode()))
    except UnicodeEncodeError:
        return False

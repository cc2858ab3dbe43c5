"""The objects that an error holds and that cannot be stored as values: other errors, HTTP messages, connections.

Each is described as a list that starts with its kind. One that cannot be made again comes back as an `Unrestored`.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime.failures import http

_DEEPEST: Final = 6
_MOST_ITEMS: Final = 100
_LONGEST_TEXT: Final = 2000
_TELLING_FIELDS: Final = (
    *("status", "status_code", "reason", "ok", "headers", "content_type"),
    *("url", "real_url", "method", "host", "port", "ssl", "is_ssl"),
)
"""What handlers, and errors' own `__str__`, ask of a response, a request or a connection of any library."""


class Unrestored:
    """Stands for an object that a recorded error held. It prints as that did, and has its most telling fields."""

    def __init__(self, kind: str, texts: list[str], is_true: bool, fields: dict[str, Any]) -> None:
        self._kind = kind
        self._texts = texts
        self._is_true = is_true
        vars(self).update(fields)

    def __repr__(self) -> str:
        return self._texts[0]

    def __str__(self) -> str:
        return self._texts[1]

    def __bool__(self) -> bool:
        return self._is_true

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise KitaruStateError(
            f"This error is raised again from its record, and the {self._kind} that it held could not be stored, so "
            f"it has no {name!r}. Catch the error inside the checkpoint or tool, and return what the handler needs."
        )


def is_storable(value: Any) -> bool:
    """Whether a value can be stored exactly."""
    try:
        values.fingerprint(value, envelope=False)
    except values.UnstorableError:
        return False
    return True


def printed(printer: Callable[[Any], str], value: Any) -> str:
    """`str` or `repr` of a value, whose own code may fail."""
    try:
        return printer(value)
    except Exception:
        return f"<{type(value).__qualname__}>"


def describe(value: Any, index_of: Callable[[BaseException], int | None], depth: int = 0) -> list[Any]:
    """A storable description of any object. `index_of` describes an error elsewhere, and says where."""

    def inner(part: Any) -> list[Any]:
        return describe(part, index_of, depth + 1)

    kind = type(value)
    if is_storable(value):
        return ["value", value]
    if isinstance(value, BaseException) and (index := index_of(value)) is not None:
        return ["error", index]
    fields: dict[str, list[Any]] = {}
    if depth < _DEEPEST:
        if kind in (list, tuple) and len(value) <= _MOST_ITEMS:
            return [kind.__name__, [inner(item) for item in value]]
        if kind is dict and len(value) <= _MOST_ITEMS and is_storable(list(value)):
            return ["dict", [[key, inner(item)] for key, item in value.items()]]
        with contextlib.suppress(Exception):  # a half-made object must not hide the error that holds it
            if message := http.describe(value):
                return ["http", *message]
        fields = {name: inner(field) for name, field in _telling_fields(value).items()}
    texts = [printed(printer, value)[:_LONGEST_TEXT] for printer in (repr, str)]
    return ["other", kind.__qualname__, texts, _is_true(value), fields, http.body_of(value)]


def rebuild(description: list[Any], error_at: Callable[[int], BaseException | None]) -> Any:
    """The object that `describe` was given, or an `Unrestored`."""
    match description:
        case ["value", value]:
            return value
        case ["error", index]:
            error = error_at(index)
            return Unrestored("error", ["...", "..."], True, {}) if error is None else error
        case ["list" | "tuple" as kind, items]:
            rebuilt = [rebuild(item, error_at) for item in items]
            return rebuilt if kind == "list" else tuple(rebuilt)
        case ["dict", pairs]:
            return {key: rebuild(item, error_at) for key, item in pairs}
        case ["http", library, kind, fields]:
            try:
                return http.rebuild(library, kind, fields)
            except ImportError:
                return Unrestored(kind, [f"<{library}.{kind}>"] * 2, True, {})
    _, kind, texts, is_true, fields, body = description
    known = {name: rebuild(field, error_at) for name, field in fields.items()}
    return Unrestored(kind, texts, is_true, known | http.body_readers(body))


def _telling_fields(value: Any) -> dict[str, Any]:
    fields = {}
    for name in _TELLING_FIELDS:
        with contextlib.suppress(Exception):
            inspect.getattr_static(value, name)  # a proxy or a mock would make one up
            if not callable(field := getattr(value, name)):
                fields[name] = field
    return fields


def _is_true(value: Any) -> bool:
    try:
        return bool(value)
    except Exception:
        return True

"""Saying where two outcomes differ."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Final

from pydantic import BaseModel

_SHOWN: Final = 600


def differences(expected: Any, actual: Any, path: str = "outcome") -> Iterator[str]:
    if type(expected) is type(actual):
        if isinstance(expected, BaseModel) or (dataclasses.is_dataclass(expected) and not isinstance(expected, type)):
            fields = _fields(expected), _fields(actual)
            yield from _among({f"{path}.{name}": value for name, value in side.items()} for side in fields)
            return
        if isinstance(expected, Mapping):
            yield from _among({f"{path}[{key!r}]": value for key, value in side.items()} for side in (expected, actual))
            return
        if isinstance(expected, list | tuple):
            yield from _among({f"{path}[{i}]": item for i, item in enumerate(side)} for side in (expected, actual))
            return
        if expected == actual or (isinstance(expected, float) and repr(expected) == repr(actual)):  # NaN
            return
    yield f"{path} is {_shown(actual)} instead of {_shown(expected)}"


def _among(sides: Iterator[dict[str, Any]]) -> Iterator[str]:
    expected, actual = sides
    for path in expected | actual:
        if path not in actual:
            yield f"{path} is missing; it should be {_shown(expected[path])}"
        elif path not in expected:
            yield f"{path} should not be there; it is {_shown(actual[path])}"
        else:
            yield from differences(expected[path], actual[path], path)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return dict(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."

"""Noticing that a call changed an object in place, and making the same change to it in a later attempt."""

import collections
import dataclasses
from typing import Any, Final

import orjson

from kitaru_adk.values import natives, objects, scalars
from kitaru_adk.values.encoding import UnstorableError
from kitaru_adk.values.packing import exact_fingerprint

_OPTIONS: Final = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME


def is_mutable(value: Any) -> bool:
    """Whether it is data that can change in place, or holds such."""
    if isinstance(value, tuple):
        return any(map(is_mutable, value))
    return (
        isinstance(value, dict | list | set | bytearray | collections.deque) or _has_fields(value) or _is_array(value)
    )


def checksum(value: Any) -> int:
    """Differs once the value has changed. It is quicker than a fingerprint, and means nothing in another process."""
    try:
        return hash(orjson.dumps(value, default=_visible_part, option=_OPTIONS))
    except orjson.JSONEncodeError:  # such as a tuple for a key, or a very large number
        try:
            return hash(exact_fingerprint(value, id))
        except UnstorableError:
            return 0


def refill(target: Any, source: Any, *, keeps_equal_parts: bool = True) -> None:
    """Make an object equal to another of its type, so that all who hold it see the change."""
    if type(target) is not type(source):
        return
    choose = either if keeps_equal_parts else lambda old, new: new
    if isinstance(target, tuple):
        for old, new in zip(target, source, strict=False):
            refill(old, new)
    elif isinstance(target, dict):
        merged = {key: choose(target.get(key), item) for key, item in source.items()}
        target.clear()
        for key, item in merged.items():
            target[key] = item
    elif isinstance(target, list):
        target[:] = [*map(choose, target, source), *source[len(target) :]]
    elif isinstance(target, set):
        target.clear()
        target.update(source)
    elif isinstance(target, bytearray | collections.deque):
        target.clear()
        target.extend(source)
    elif _is_array(target):
        target[...] = source
    elif _has_fields(target):
        for name, item in _fields(source).items():
            object.__setattr__(target, name, choose(getattr(target, name, None), item))


def either(old: Any, new: Any) -> Any:
    """The old object if it is mutable and equal to the new, since others may hold it."""
    return old if type(old) is type(new) and is_mutable(old) and checksum(old) == checksum(new) else new


def public_fields(value: Any) -> dict[str, Any]:
    """Those of a dataclass or a pydantic model. Nothing else has any."""
    if not _has_fields(value):
        return {}
    return objects.dataclass_fields(value) if dataclasses.is_dataclass(type(value)) else vars(value)


def _is_array(value: Any) -> bool:
    return natives.is_numpy(value) and type(value).__name__ == "ndarray"


def _has_fields(value: Any) -> bool:
    kind: type = type(value)
    return objects.is_model(kind) or dataclasses.is_dataclass(kind)


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(type(value)):
        return objects.dataclass_fields(value)
    slots = ("__pydantic_extra__", "__pydantic_private__", "__pydantic_fields_set__")
    return dict(vars(value)) | {name: held for name in slots if (held := getattr(value, name, None))}


def _visible_part(value: Any) -> Any:
    if _has_fields(value):
        return _fields(value)
    if isinstance(value, tuple | set | frozenset | collections.deque):
        return list(value)
    if natives.is_numpy(value):
        return value.tolist()
    return repr(value) if type(value) in scalars.WRITERS else id(value)

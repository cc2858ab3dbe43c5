"""A shortcut for plain values, which nearly all are: JSON's types, bytes, enums and pydantic models, with no secret.

`Encoder` defines the format. This writes the same bytes in one step for each container or model, and gives up at
the first thing that needs more: a secret, another type, a cycle, a great size. `Encoder` then takes the whole value.
"""

import enum
import functools
import hashlib
import math
from typing import Any, Final, NamedTuple

import orjson

from kitaru_adk.values import classes, objects, scalars, sealing
from kitaru_adk.values.encoding import BLOB_BYTES, REF_BYTES, TAGGED_BYTES, is_small_scalar
from kitaru_adk.values.limits import CONTAINER_BYTES, NUMBER_BYTES
from kitaru_adk.values.markers import Digest, Link, Packed
from kitaru_adk.values.sections import SECTION_BYTES, Sectioned

# These bound the work that is lost on a value that turns out not to be plain.
_MOST_BYTES: Final = 2**20
_MOST_ITEMS: Final = 2**14
_DEEPEST: Final = 32

_IMMUTABLE: Final = frozenset({str, int, float, bool, bytes, type(None)})
_CONTAINERS: Final = frozenset({dict, list, Sectioned})
_MARKERS: Final = frozenset({Packed, Digest, Link})


class _NotPlain(Exception):
    pass


class _Shape(NamedTuple):
    """What is the same for all models of a class that have the same fields stored, and the same fields set."""

    name: str
    size: int
    """Of all but its values."""
    extras: tuple[dict[str, list[str]], ...]


class PlainEncoder:
    """One pass over one value, for the store or `for_key`. Its sizes are `Encoder`'s, since they decide what is cut."""

    __slots__ = ("binary", "blobs", "cut_size", "for_key", "has_markers", "is_also_key", "size", "telltales", "written")

    def __init__(self, *, for_key: bool) -> None:
        self.for_key = for_key
        self.telltales = sealing.telltale_names()
        self.blobs: dict[str, bytes] = {}
        self.binary: list[bytes] = []
        self.size = self.cut_size = 0
        self.has_markers = False
        self.is_also_key = True
        """Whether the tree that is `written` for the store is also the one that is fingerprinted."""

    def document(self, value: Any) -> bytes | None:
        """None if the value is not plain."""
        kind: type = type(value)
        try:
            self.written = (
                self.container(value, 0) if kind in _CONTAINERS or objects.is_model(kind) else self.leaf(value)
            )
            return orjson.dumps(self.written, option=orjson.OPT_SORT_KEYS if self.for_key else None)
        except (_NotPlain, TypeError, UnicodeEncodeError, RecursionError):  # such as a key that is no text
            return None

    def container(self, value: Any, depth: int) -> Any:
        """A list, a dict or a model. Its items are copied, and those that JSON cannot take as they are, replaced."""
        kind: type = type(value)
        start, is_model = self.size, kind not in _CONTAINERS
        items: Any = objects.model_fields(value) if is_model else value
        if depth > _DEEPEST or len(items) > _MOST_ITEMS or start + self.cut_size > _MOST_BYTES:
            raise _NotPlain
        if kind is list:
            size = CONTAINER_BYTES
        elif not self.telltales.isdisjoint(items) and not sealing.secret_names(items).isdisjoint(items):
            raise _NotPlain
        elif is_model:
            shape = _shape(kind, tuple(items), frozenset(value.__pydantic_fields_set__), self.for_key)
            size = shape.size
        elif sealing.TEMP_PREFIX in (names := "".join(items)):
            raise _NotPlain
        else:
            size = CONTAINER_BYTES + len(names) + 4 * len(items)

        tree = items.copy()
        for place, item in enumerate(items) if kind is list else items.items():
            item_kind: type = type(item)
            if item_kind is str and len(item) < BLOB_BYTES and item.isascii():
                size += len(item) + 3
            elif item is None or item_kind is bool or (item_kind is int and -(2**63) <= item < 2**63):
                size += NUMBER_BYTES
            elif item_kind in _CONTAINERS or objects.is_model(item_kind):
                tree[place] = self.container(item, depth + 1)
            else:
                tree[place] = self.leaf(item)
        self.size += size

        if is_model:
            self.is_also_key = False
            if not self.for_key:
                classes.known[shape.name] = kind
            has_more = value.__pydantic_extra__ or getattr(value, "__pydantic_private__", None)
            tree = ["$model", shape.name, tree, *([self.extras(value, shape, depth)] if has_more else shape.extras)]
        elif kind is list and tree:
            if type(items[0]) is Packed:
                raise _NotPlain  # its text could pass for a tag
            if type(tree[0]) is str and tree[0].startswith("$"):
                tree.insert(0, "$list")
        elif kind is Sectioned and self.size - start > SECTION_BYTES and not self.for_key:
            raise _NotPlain
        if self.size - start < BLOB_BYTES:
            return tree
        self.is_also_key = False
        return self.cut(tree, start)

    def extras(self, model: Any, shape: _Shape, depth: int) -> dict[str, Any]:
        if model.__pydantic_extra__:
            raise _NotPlain
        self.size += len("private") + 4
        return {"private": self.container(model.__pydantic_private__, depth + 1), **next(iter(shape.extras), {})}

    def leaf(self, value: Any) -> Any:
        kind, start = type(value), self.size
        tree: Any
        if kind in _IMMUTABLE:
            if kind is str and len(value) < BLOB_BYTES and value.isascii():
                self.size += len(value) + 3
                return value  # never cut, although its quotes may take it to that size
            tree = self.scalar(value)
        else:
            self.size += CONTAINER_BYTES
            self.is_also_key = False
            self.has_markers |= kind in _MARKERS
            if kind is Packed and not self.for_key:
                self.blobs.update(value.blobs)
                self.size += len(value.text)
                tree = orjson.Fragment(value.text)
            elif kind is Packed and value.digest:
                return ["$digest", value.digest]
            elif kind is Digest:
                return ["$digest", value.value]
            elif kind is Link:
                return ["$link"] if self.for_key else ["$link", value.address]
            elif kind is set and not value:
                return ["$set"]
            elif isinstance(value, enum.Enum) and type(value.value) in _IMMUTABLE:
                tree = [
                    "$enum",
                    kind.__qualname__ if self.for_key else classes.class_name(kind),
                    self.leaf(value.value),
                ]
            else:
                raise _NotPlain
        return tree if self.size - start < BLOB_BYTES else self.cut(tree, start)

    def scalar(self, value: Any) -> Any:
        kind = type(value)
        if kind in (str, bytes) and len(value) > _MOST_BYTES:
            raise _NotPlain
        if kind is str:
            self.size += len(value) if value.isascii() else len(value.encode())
            return value
        if kind is bytes:
            self.size += max(TAGGED_BYTES, len(value))
            self.binary.append(value)
            tag, write = scalars.WRITERS[bytes]
            return [tag, *write(value)]
        if (kind is int and not -(2**63) <= value < 2**63) or (kind is float and not math.isfinite(value)):
            raise _NotPlain
        self.size += NUMBER_BYTES
        return orjson.Fragment(repr(value)) if kind is float and not is_small_scalar(value) else value

    def cut(self, tree: Any, start: int) -> list[str]:
        if self.size + self.cut_size > _MOST_BYTES:
            raise _NotPlain
        data = orjson.dumps(tree, option=orjson.OPT_SORT_KEYS if self.for_key else None)
        address = hashlib.sha256(data).hexdigest()
        if not self.for_key:
            self.blobs[address] = data
        self.cut_size += self.size - start - REF_BYTES
        self.size = start + REF_BYTES
        return ["$ref", address]


@functools.lru_cache(maxsize=1024)
def _shape(kind: type, stored: tuple[str, ...], were_set: frozenset[str], for_key: bool) -> _Shape:
    if "error_message" in stored or (for_key and hasattr(kind, "__unkeyed_fields__")):
        raise _NotPlain
    size = CONTAINER_BYTES + sum(map(len, stored)) + 4 * len(stored)
    if for_key:
        return _Shape(kind.__qualname__, size, ())
    if not (flipped := sorted(were_set.symmetric_difference(stored))):
        return _Shape(classes.class_name(kind), size, ())
    encoder = PlainEncoder(for_key=False)
    extras = encoder.container({"flipped": flipped}, 0)
    if encoder.blobs:
        raise _NotPlain
    size += encoder.size - CONTAINER_BYTES  # they count as more fields
    return _Shape(classes.class_name(kind), size, (extras,))


def plain_copy(value: Any) -> Any:
    """What decoding gives for a value that was packed as `is_plain`. It shares only what cannot change."""
    kind: Any = type(value)
    copy: Any
    if kind in _CONTAINERS or kind is set:
        copy = items = value.copy()
    elif not objects.is_model(kind):
        return value
    elif value.__dict__.keys() != objects.model_layout(kind)[0].keys() or kind.__pydantic_root_model__:
        fields = objects.model_fields(value)  # without what a cached property has left on it
        return objects.build_model(kind, *plain_copy([fields, objects.model_extras(value, fields, for_key=False)]))
    else:
        copy, items, put = object.__new__(kind), value.__dict__.copy(), object.__setattr__
        private = plain_copy(value.__pydantic_private__ or {}) if kind.__private_attributes__ else None
        put(copy, "__dict__", items)
        put(copy, "__pydantic_fields_set__", value.__pydantic_fields_set__.copy())
        put(copy, "__pydantic_extra__", None if value.__pydantic_extra__ is None else {})
        put(copy, "__pydantic_private__", private)
    for place, item in items.items() if type(items) is dict else enumerate(items):
        if type(item) not in _IMMUTABLE:
            items[place] = item.copy() if type(item) in (dict, list, set) and not item else plain_copy(item)
    return copy

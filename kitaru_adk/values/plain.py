"""A shortcut for plain values, which nearly all are: JSON's types, bytes, enums and pydantic models, with no secret.

`Encoder` defines the format. This writes the same bytes in one step for each container, and gives up at the first
thing that needs more: a secret, another type, a cycle, a great size. `Encoder` then takes the whole value.
"""

import enum
import hashlib
import math
from typing import Any, Final

import orjson

from kitaru_adk.values import objects, scalars, sealing
from kitaru_adk.values.classes import class_name
from kitaru_adk.values.encoding import BLOB_BYTES, REF_BYTES, TAGGED_BYTES, is_small_scalar
from kitaru_adk.values.limits import CONTAINER_BYTES, NUMBER_BYTES
from kitaru_adk.values.markers import Digest, Link, Packed
from kitaru_adk.values.sections import SECTION_BYTES, Sectioned

# These bound the work that is lost on a value that turns out not to be plain.
_MOST_BYTES: Final = 2**20
_MOST_ITEMS: Final = 2**14
_DEEPEST: Final = 32

_IMMUTABLE: Final = frozenset({str, int, float, bool, bytes, type(None)})


class _NotPlain(Exception):
    pass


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
        try:
            self.written = self.tree(value, 0)
            return orjson.dumps(self.written, option=orjson.OPT_SORT_KEYS if self.for_key else None)
        except (_NotPlain, TypeError, UnicodeEncodeError, RecursionError):  # such as a key that is no text
            return None

    def tree(self, value: Any, depth: int) -> Any:
        kind: type = type(value)
        start = self.size
        tree: Any
        if depth > _DEEPEST or start + self.cut_size > _MOST_BYTES:
            raise _NotPlain
        if kind is dict or kind is Sectioned:
            tree = self.mapping(value, depth + 1)
            if kind is Sectioned and self.size - start > SECTION_BYTES and not self.for_key:
                raise _NotPlain
        elif kind is list:
            tree = self.items(value, depth + 1)
        elif kind is str and len(value) < BLOB_BYTES and value.isascii():
            self.size += len(value) + 3
            return value  # never cut, although its quotes may take it to that size
        elif kind in _IMMUTABLE:
            tree = self.scalar(value)
        elif objects.is_model(kind):
            tree = self.model(value, depth + 1)
        else:
            tree = self.tagged(value, depth + 1)
        if self.size - start < BLOB_BYTES:
            return tree
        if self.size + self.cut_size > _MOST_BYTES:
            raise _NotPlain
        data = orjson.dumps(tree, option=orjson.OPT_SORT_KEYS if self.for_key else None)
        address = hashlib.sha256(data).hexdigest()
        if not self.for_key:
            self.blobs[address] = data
        self.is_also_key &= kind in _IMMUTABLE
        self.cut_size += self.size - start - REF_BYTES
        self.size = start + REF_BYTES
        return ["$ref", address]

    def mapping(self, values: dict[str, Any], depth: int) -> dict[str, Any]:
        if len(values) > _MOST_ITEMS or sealing.TEMP_PREFIX in (names := "".join(values)):
            raise _NotPlain
        if not self.telltales.isdisjoint(values) and not sealing.secret_names(values).isdisjoint(values):
            raise _NotPlain
        trees = values.copy()
        size = CONTAINER_BYTES + len(names) + 4 * len(values)
        for name, value in values.items():
            kind = type(value)
            if kind is str and len(value) < BLOB_BYTES and value.isascii():
                size += len(value) + 3
            elif value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63):
                size += NUMBER_BYTES
            else:
                trees[name] = self.tree(value, depth)
        self.size += size
        return trees

    def items(self, values: list[Any], depth: int) -> list[Any]:
        if len(values) > _MOST_ITEMS:
            raise _NotPlain
        trees = []
        size = CONTAINER_BYTES
        for value in values:
            if type(value) is str and len(value) < BLOB_BYTES and value.isascii():
                size += len(value) + 3
                trees.append(value)
            else:
                trees.append(self.tree(value, depth))
        self.size += size
        if trees and type(values[0]) is Packed:
            raise _NotPlain  # its text could pass for a tag
        return ["$list", *trees] if trees and type(trees[0]) is str and trees[0].startswith("$") else trees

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

    def model(self, model: Any, depth: int) -> list[Any]:
        kind = type(model)
        fields = objects.model_fields(model)
        if (
            model.__pydantic_extra__
            or "error_message" in fields
            or (self.for_key and hasattr(kind, "__unkeyed_fields__"))
        ):
            raise _NotPlain
        self.is_also_key = False
        tree = ["$model", kind.__qualname__ if self.for_key else class_name(kind), self.mapping(fields, depth)]
        if extras := objects.model_extras(model, fields, for_key=self.for_key):
            self.size -= CONTAINER_BYTES  # they count as more fields
            tree.append(self.mapping(extras, depth - 1))
        return tree

    def tagged(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.size += CONTAINER_BYTES
        self.is_also_key = False
        if kind is set and not value:
            return ["$set"]
        if isinstance(value, enum.Enum) and type(value.value) in _IMMUTABLE:
            return ["$enum", kind.__qualname__ if self.for_key else class_name(kind), self.tree(value.value, depth)]
        self.has_markers = True
        if kind is Digest:
            return ["$digest", value.value]
        if kind is Link:
            return ["$link"] if self.for_key else ["$link", value.address]
        if kind is not Packed or (self.for_key and not value.digest):
            raise _NotPlain
        if self.for_key:
            return ["$digest", value.digest]
        self.blobs.update(value.blobs)
        self.size += len(value.text)
        return orjson.Fragment(value.text)


def plain_copy(value: Any) -> Any:
    """What decoding gives for a value that was packed as `is_plain`. It shares only what cannot change."""
    kind: type = type(value)
    if kind is list:
        return list(map(plain_copy, value))
    if kind is set:
        return set()
    if kind is dict or kind is Sectioned:
        copy = fields = dict(value)
    elif objects.is_model(kind):
        copy = objects.shallow_copy(value)
        fields = copy.__dict__
        if private := getattr(value, "__pydantic_private__", None):
            object.__setattr__(copy, "__pydantic_private__", plain_copy(private))
    else:
        return value
    for name, item in fields.items():
        if item is not None and type(item) not in _IMMUTABLE:
            fields[name] = plain_copy(item)
    return copy

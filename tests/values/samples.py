"""Classes to store, and a strict notion of "the same"."""

import dataclasses
import enum
import typing

import pydantic

from kitaru_adk import values

SEALER = values.Sealer(lambda create: b"a key for tests")


class Colour(enum.Enum):
    RED = 1
    BLUE = "blue"


@dataclasses.dataclass(frozen=True)
class Box:
    content: typing.Any


class Pair(typing.NamedTuple):
    left: typing.Any
    right: typing.Any = None


class Order(pydantic.BaseModel, extra="allow"):
    item: typing.Any
    note: str | None = None
    count: int = 1


def read(packed, view=values.View.EXACT):
    return values.decode(packed.text, packed.blobs.__getitem__, SEALER, view)


def round_trip(value):
    return read(values.pack(value, SEALER))


def anatomy(value, ordered=True):
    """Equal only if types, key order and every digit are; unlike ==, it also holds for NaN.

    Unless it is `ordered`, it leaves out what a fingerprint does: key order, and which of a model's fields were set.
    """
    if isinstance(value, pydantic.BaseModel):
        parts = anatomy([vars(value), value.model_extra], ordered), ordered and sorted(value.model_fields_set)
    elif dataclasses.is_dataclass(value):
        parts = anatomy(vars(value), ordered)
    elif isinstance(value, dict):
        parts = [anatomy(pair, ordered) for pair in value.items()]
        parts = parts if ordered else sorted(map(repr, parts))
    elif isinstance(value, list | tuple):
        parts = [anatomy(item, ordered) for item in value]
    elif isinstance(value, set | frozenset):
        parts = sorted(repr(anatomy(item)) for item in value)
    else:
        parts = repr(value)
    return type(value), parts

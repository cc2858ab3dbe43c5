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


def anatomy(value):
    """Equal only if types, key order and every digit are; unlike ==, it also holds for NaN."""
    if isinstance(value, pydantic.BaseModel):
        parts = anatomy(vars(value)), anatomy(value.model_extra), sorted(value.model_fields_set)
    elif dataclasses.is_dataclass(value):
        parts = anatomy(vars(value))
    elif isinstance(value, dict):
        parts = [(anatomy(key), anatomy(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [anatomy(item) for item in value]
    elif isinstance(value, set | frozenset):
        parts = sorted(repr(anatomy(item)) for item in value)
    else:
        parts = repr(value)
    return type(value), parts

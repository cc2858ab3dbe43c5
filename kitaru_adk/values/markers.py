"""Values that tell the encoder how to treat what they hold."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Packed:
    """An encoded value, with the blobs that it refers to. It can be part of another value at no further cost."""

    text: str
    blobs: dict[str, bytes]
    digest: str | None = None
    """The fingerprint, which a packed value needs in order to be part of a key."""


@dataclass(frozen=True, slots=True)
class Digest:
    """Stands for a value of which only the fingerprint is kept."""

    value: str


@dataclass(frozen=True, slots=True)
class Link:
    """Names a blob without loading it."""

    address: str


@dataclass(frozen=True, slots=True)
class Secret:
    """A value that is stored sealed."""

    value: Any = field(repr=False)

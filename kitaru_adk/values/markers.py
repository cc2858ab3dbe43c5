"""Values that tell the encoder how to treat what they hold, and the tags under which other values are nested."""

from dataclasses import dataclass, field
from typing import Any, Final

COLLECTION_TAGS: Final[dict[str, type]] = {"$list": list, "$tuple": tuple, "$set": set, "$frozenset": frozenset}
OBJECT_TAGS: Final = frozenset({"$model", "$dataclass", "$namedtuple", "$enum", "$url"})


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

"""Values that tell the encoder how to treat what they hold, and the tags under which other values are nested."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, NoReturn

from kitaru_adk.errors import KitaruStateError

COLLECTION_TAGS: Final[dict[str, type]] = {"$list": list, "$tuple": tuple, "$set": set, "$frozenset": frozenset}
OBJECT_TAGS: Final = frozenset({"$model", "$dataclass", "$namedtuple", "$enum", "$url", "$native"})


@dataclass(slots=True)
class Packed:
    """An encoded value, with the blobs that it refers to. It can be part of another value at no further cost."""

    text: str
    blobs: dict[str, bytes]
    digest: str | None = None
    """The fingerprint, which a packed value needs in order to be part of a key."""
    exact_digest: str | None = None
    """Set if it holds one of the `natives`, which format 1 left out of a key or reduced to their JSON form."""
    is_plain: bool = field(default=False, compare=False)
    """Whether `plain_copy` of the value gives what decoding this would."""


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


@dataclass(frozen=True, slots=True)
class Private:
    """A value that is stored sealed if the store has a key. If not, and in an export, only its fingerprint is kept."""

    value: Any = field(repr=False)


@dataclass(frozen=True, slots=True)
class Sensitive:
    """Part of an error, or a logged value. Text that quotes a secret is stored without it, and whole but sealed."""

    value: Any = field(repr=False)


class Withheld:
    """What a `Private` value is read as where only its fingerprint was kept. It can be passed on, and not used."""

    def __init__(self, digest: str) -> None:
        self.digest = digest
        self.name = "A value under a temp: key"
        self.stop: Callable[[KitaruStateError], BaseException] = lambda error: error
        """Gives what to raise when it is used."""

    def refuse(self, *_: Any) -> NoReturn:
        """Raise the error that says why there is no value."""
        raise self.stop(
            KitaruStateError(
                f"{self.name} is needed, and only its fingerprint was kept: it comes from an export, or from a store "
                "that had no key to seal it with. Set $KITARU_ADK_KEY so that such values are kept from now on, "
                "and replay from the call that wrote it."
            )
        )

    __bool__ = __str__ = __format__ = __eq__ = __lt__ = __gt__ = __add__ = __radd__ = refuse
    __len__ = __iter__ = __getitem__ = __int__ = __float__ = refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def __deepcopy__(self, memo: object) -> "Withheld":
        return self

    def __repr__(self) -> str:
        return "<withheld>"

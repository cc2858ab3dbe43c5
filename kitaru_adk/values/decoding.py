"""From exact JSON to Python values."""

import dataclasses
import enum
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Final

import orjson

from kitaru_adk.errors import KitaruBackendError, KitaruError, KitaruStateError
from kitaru_adk.values import known_secrets, natives, objects, scalars, sealing, sections
from kitaru_adk.values.classes import find_class
from kitaru_adk.values.markers import COLLECTION_TAGS, OBJECT_TAGS, Digest, Link, Withheld
from kitaru_adk.values.sealing import HIDDEN, Sealer

_HASH: Final = re.compile("[0-9a-f]{64}")
_MALFORMED: Final = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class View(enum.Enum):
    EXACT = enum.auto()
    """The value as it was stored, or an error."""
    LENIENT = enum.auto()
    """For inspection: an object whose class is not loaded becomes its fields, and secrets are hidden."""
    JSON = enum.auto()
    """For display: only what JSON can hold, and secrets are hidden."""


def decode(
    text: str | bytes,
    read_blob: Callable[[str], bytes],
    sealer: Sealer,
    view: View = View.EXACT,
    *,
    adapt: Callable[[str, Any], Any] | None = None,
) -> Any:
    """`adapt` is given the class name and the fields of each object that stays fields, and returns what to show."""
    try:
        return _Decoder(read_blob, sealer, view, adapt).value(orjson.loads(text))
    except KitaruError:
        raise
    except _MALFORMED as error:
        raise _corrupt(error) from error


def members(text: str | bytes, read_blob: Callable[[str], bytes]) -> dict[str, bytes]:
    """A stored mapping or model, with its values still in stored form, so that a large one need not be loaded."""
    try:
        tree = orjson.loads(text)
        while type(tree) is list and tree[0] not in ("$dict", sections.TAG):
            tree = orjson.loads(read_blob(tree[1])) if tree[0] == "$ref" else tree[2]
        if type(tree) is list and tree[0] == sections.TAG:
            return {name: item for part in tree[1:] for name, item in members(orjson.dumps(part), read_blob).items()}
        pairs = tree.items() if type(tree) is dict else _pairs(tree[1:])
        return {str(key): orjson.dumps(item) for key, item in pairs}
    except KitaruError:
        raise
    except _MALFORMED as error:
        raise _corrupt(error) from error


def _pairs(fields: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(fields[::2], fields[1::2], strict=True)


def _corrupt(error: Exception) -> KitaruBackendError:
    return KitaruBackendError(f"A stored value is corrupt ({error}). Restore the store from a backup.")


@dataclasses.dataclass(slots=True)
class _Decoder:
    read_blob: Callable[[str], bytes]
    sealer: Sealer
    view: View
    adapt: Callable[[str, Any], Any] | None = None
    classes: dict[str, type | None] = dataclasses.field(default_factory=dict)
    """Looking for a class that is not loaded is slow, so it is done once."""
    blobs: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """A value may name one blob thousands of times, and each read may be a round trip."""
    has_unsealed: bool = False

    def value(self, tree: Any) -> Any:
        # Loops, not comprehensions: the deepest value allowed must fit on Python's stack.
        while type(tree) is list and len(tree) == 2 and tree[0] == "$ref":
            if tree[1] not in self.blobs:
                self.blobs[tree[1]] = self.read_blob(tree[1])
            tree = orjson.loads(self.blobs[tree[1]])
        if type(tree) is dict:
            for name, item in tree.items():
                if type(item) is dict or type(item) is list:
                    tree[name] = self.value(item)
            if self.has_unsealed:
                sealing.with_temp_state_marked(sealing.with_secrets_marked(tree))  # their names say how secret they are
            return tree
        if type(tree) is not list:
            return tree
        if tree and type(tree[0]) is str and tree[0].startswith("$"):
            return self.tagged(tree[0], tree[1:])
        return list(map(self.value, tree))

    def tagged(self, tag: str, fields: list[Any]) -> Any:
        as_json = self.view is View.JSON
        if tag == "$native":
            return self.native(fields[0], self.value(fields[1]), self.value(fields[2]))
        if tag in OBJECT_TAGS:
            return self.instance(tag, fields[0], *map(self.value, fields[1:]))
        if tag in COLLECTION_TAGS:
            items = list(map(self.value, fields))
            is_set = tag in ("$set", "$frozenset")
            return items if as_json or (is_set and not all(map(self.is_key, items))) else COLLECTION_TAGS[tag](items)
        if tag == "$dict":
            pairs = {}
            for key, item in _pairs(fields):
                name = self.value(key)
                pairs[name if self.is_key(name) else str(name)] = self.value(item)
            return pairs
        if tag == sections.TAG:
            return {name: item for section in fields for name, item in self.value(section).items()}
        if tag == "$sealed":
            known_secrets.note_declared(secret := self.unsealed(fields[0]))
            return secret
        if tag in ("$private", "$masked"):
            return self.protected(tag, *fields)
        if tag in ("$link", "$digest"):
            if not _HASH.fullmatch(fields[0]):
                raise ValueError(f"a {tag[1:]} holds no SHA-256")
            return f"sha256:{fields[0]}" if as_json else (Link if tag == "$link" else Digest)(fields[0])
        scalar = scalars.READERS[tag](*fields)
        return _scalar_as_json(scalar, fields[0]) if as_json else scalar

    def unsealed(self, text: str) -> Any:
        if self.view is not View.EXACT:
            return HIDDEN
        self.has_unsealed = True
        return self.value(orjson.loads(self.sealer.unseal(text)))

    def protected(self, tag: str, public: Any, whole: Any) -> Any:
        """What was sealed, if that was kept and may be seen. Otherwise what anyone may see of it."""
        is_scalar = type(public) is str or (tag == "$masked" and public[0] in ("$str", "$bytes"))
        if not (is_scalar and (whole == HIDDEN or whole[0] == "$sealed")):
            raise ValueError(f"a {tag[1:]} value is malformed")
        if self.view is View.EXACT and whole != HIDDEN:
            return self.unsealed(whole[1])
        if tag == "$masked":
            return self.value(public)
        return Withheld(public) if self.view is View.EXACT else HIDDEN

    def native(self, name: str, content: Any, extras: dict[str, Any]) -> Any:
        if self.view is View.JSON:
            return content
        try:
            return natives.build(name, content, extras)
        except (TypeError, OSError) as error:
            if self.view is View.EXACT:
                raise KitaruStateError(f"A stored {name} value cannot be restored: {error}.") from None
        return content

    def is_key(self, value: Any) -> bool:
        if self.view is not View.LENIENT:
            return self.view is View.EXACT
        try:
            hash(value)
        except TypeError:  # an object whose class is not loaded has become a dict
            return False
        return True

    def instance(self, tag: str, name: str, content: Any, extras: dict[str, Any] | None = None) -> Any:
        if extras is not None and not objects.are_extras(extras):
            raise ValueError("an object has malformed extras")
        if self.view is not View.JSON:
            if name not in self.classes:
                self.classes[name] = find_class(name)
            try:
                return _build(tag, self.classes[name], content, extras or {})
            except (TypeError, ValueError, AttributeError) as error:
                if self.view is View.EXACT:
                    raise KitaruStateError(
                        f"A stored value of class {name} cannot be restored: {error}. "
                        "Import the class as it was, or give its new fields defaults, and try again."
                    ) from None
        fields = content | extras["extra"] if extras and "extra" in extras else content
        return self.adapt(name, fields) if self.adapt else fields


def _build(tag: str, cls: Any, content: Any, extras: dict[str, Any]) -> Any:
    if cls is None:
        raise TypeError("that class is not loaded in this process")
    if tag == "$model" and objects.is_model(cls):
        return objects.build_model(cls, content, extras)
    if (tag == "$enum" and issubclass(cls, enum.Enum)) or (tag == "$url" and objects.is_url(cls)):
        return cls(content)
    if tag == "$dataclass" and dataclasses.is_dataclass(cls):
        return objects.build_dataclass(cls, content)
    if tag == "$namedtuple" and issubclass(cls, tuple) and hasattr(cls, "_asdict"):
        # A subclass's own `__new__` has had its say once already.
        is_unchanged = tuple(content) == getattr(cls, "_fields", None)
        return tuple.__new__(cls, content.values()) if is_unchanged else cls(**content)
    raise TypeError(f"it is no longer a {tag[1:]}")


def _scalar_as_json(scalar: Any, stored: Any) -> Any:
    if isinstance(scalar, int):
        return scalar if math.log10(abs(scalar) + 1) < 4000 else stored  # Python refuses to print longer ones
    if isinstance(scalar, str):
        return scalar.encode(errors="backslashreplace").decode()
    return stored if isinstance(stored, str) else str(scalar)

"""From Python values to exact JSON."""

import dataclasses
import enum
import hashlib
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, Final, TypeAlias

import orjson

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.values import known_secrets, limits, natives, objects, scalars, sealing, sections
from kitaru_adk.values.classes import class_name
from kitaru_adk.values.limits import CONTAINER_BYTES, MAX_BYTES, MAX_DEPTH, NUMBER_BYTES
from kitaru_adk.values.markers import Digest, Link, Packed, Private, Secret, Sensitive, Withheld
from kitaru_adk.values.sections import SECTION_BYTES, Sectioned

BLOB_BYTES: Final = 1024
_REMEMBERED_BYTES: Final = 256
REF_BYTES: Final = 76
TAGGED_BYTES: Final = 32
_DIGEST_BYTES: Final = 64
_MARKERS: Final = (Packed, Digest, Link, Secret, Private, Sensitive, Withheld)
_JSON_SCALARS: Final = frozenset({int, float, bool, type(None)})
_DICTS: Final = (dict, Sectioned)
_STR: Final = frozenset({str})
_HOLD_MORE_THAN_FIELDS: Final = (dict, list, set, frozenset, tuple, str, bytes, int, float, BaseException)

Fallback: TypeAlias = Callable[[Any], Any]
"""Gives a storable stand-in for an object that cannot be stored exactly."""


class UnstorableError(KitaruUsageError):
    """A value cannot be stored exactly."""

    past_limit = False


class _Refusal(Exception):
    def __init__(self, cause: str, *, past_limit: bool = False) -> None:
        self.cause, self.past_limit = cause, past_limit
        self.steps: list[str] = []  # innermost first


def is_small_scalar(value: Any) -> bool:
    """Whether plain JSON is both its stored and its fingerprinted form."""
    kind = type(value)
    if kind is str:
        return len(value) < BLOB_BYTES and bool(value.isascii())
    if kind is int:
        return bool(-(2**63) <= value < 2**63)
    if kind is float:  # releases of orjson differ in how they write an exponent
        return bool(1e-4 <= abs(value) < 1e16 or value == 0)
    return value is None or kind is bool


class Encoder:
    """One pass over one value. Without a sealer it writes the form that is fingerprinted."""

    def __init__(self, sealer: sealing.Sealer | None, fallback: Fallback | None, *, envelope: bool) -> None:
        self.sealer, self.fallback = sealer, fallback
        self.for_key = sealer is None
        self.max_bytes, self.max_depth = limits.ENVELOPE if envelope else limits.VALUE
        self.telltales = sealing.telltale_names()
        self.blobs: dict[str, bytes] = {}
        self.size = 0  # an estimate of what has been written and not cut out
        self.cut_size = 0
        self.in_secret = False
        self.takes_natives = not self.for_key or fallback is None
        self.has_natives = False
        self.hide: Callable[[str], str] | None = None
        """If it is set, text that it changes is stored in that form, with the original sealed beside it."""
        self.binary: list[bytes] = []
        """The bytes that were written, in which no search of the JSON would find a secret."""
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        """By id, each object that the fallback was given, and what it gave."""
        self.enclosing: set[int] = set()
        self.repeats: dict[tuple[Any, ...], tuple[Any, Any, int, int]] = {}
        """By id, depth and secrecy, each large part: itself (which keeps the id its own), its tree and both sizes."""

    def document(self, value: Any, what: str) -> bytes:
        try:
            tree = self.tree(value, 0)
            self.check_size(0)
            return self.dump(tree)
        except _Refusal as refusal:
            raise _explained(refusal, what) from None
        except RecursionError:
            refusal_here = _Refusal("is nested too deep for what is left of Python's stack", past_limit=True)
            raise _explained(refusal_here, what) from None

    def remembered_fallback(self, value: Any) -> Any:
        """For a second pass: the fallback may have used up an iterator."""
        assert self.fallback is not None
        return self.stand_ins[id(value)][1] if id(value) in self.stand_ins else self.fallback(value)

    def dump(self, tree: Any) -> bytes:
        return orjson.dumps(tree, option=orjson.OPT_SORT_KEYS if self.for_key else None)

    def tree(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            if len(value) < BLOB_BYTES and value.isascii() and self.hide is None:
                self.size += len(value) + 3
                return value
        elif kind in _JSON_SCALARS:
            if is_small_scalar(value):
                self.size += NUMBER_BYTES
                return value
            if kind is float and math.isfinite(value):
                self.size += NUMBER_BYTES
                return orjson.Fragment(repr(value))
        elif (kind is dict or kind is list) and not value and depth < self.max_depth:
            self.size += CONTAINER_BYTES
            return value

        start, cut_before, identity = self.size, self.cut_size, id(value)
        if self.repeats and (repeat := self.repeats.get((identity, depth, self.in_secret, self.hide))):
            self.size += repeat[2]
            self.cut_size += repeat[3]
            self.check_size(0)
            return repeat[1]
        if kind in scalars.WRITERS:
            tree = self.scalar(value) if self.for_key else self.stored_scalar(value, depth)
        elif depth >= self.max_depth and not isinstance(value, enum.Enum):
            raise _Refusal(f"is nested over {MAX_DEPTH} levels deep", past_limit=True)
        elif identity in self.enclosing:
            raise _Refusal("contains itself", past_limit=True)
        else:
            self.enclosing.add(identity)
            self.size += CONTAINER_BYTES
            if kind in _DICTS and _STR.issuperset(map(type, value)) and self.are_plain(names := "".join(value)):
                marked = self.with_temp_state_marked(value) if sealing.TEMP_PREFIX in names else value
                tree = self.mapping(marked, depth + 1, "[{!r}]")
                if kind is Sectioned and self.size - start > SECTION_BYTES and not (self.for_key or self.in_secret):
                    tree = sections.split(tree, self.blobs)
            elif kind is list:
                tree = self.items(value, depth + 1)
                if tree and _looks_like_a_tag(value[0], tree[0]):
                    tree.insert(0, "$list")
            else:
                tree = self.tagged(value, depth + 1)
            self.enclosing.remove(identity)
        if self.size - start < _REMEMBERED_BYTES:
            return tree
        self.check_size(0)
        if self.size - start >= BLOB_BYTES and not self.in_secret:
            tree = self.cut(tree, start)
        sizes = self.size - start, self.cut_size - cut_before
        self.repeats[identity, depth, self.in_secret, self.hide] = value, tree, *sizes
        return tree

    def are_plain(self, names: str) -> bool:
        """Whether the keys of a dict, joined, can be those of a JSON object."""
        return _is_utf8(names) and (self.hide is None or self.hide(names) == names)

    def with_temp_state_marked(self, values: dict[Any, Any]) -> dict[Any, Any]:
        """Without a key, only what its writer marked is withheld: a flow must get the arguments that it was given."""
        marked = sealing.with_temp_state_marked(sealing.with_secrets_marked(values))
        return marked if self.sealer is not None and not self.in_secret and self.sealer.has_key() else values

    def cut(self, tree: Any, start: int) -> Any:
        data = self.dump(tree)
        address = hashlib.sha256(data).hexdigest()
        if not self.for_key:
            self.blobs[address] = data
        self.cut_size += self.size - start - REF_BYTES
        self.size = start + REF_BYTES
        return ["$ref", address]

    def check_size(self, more: int) -> None:
        if self.size + self.cut_size + more > self.max_bytes:
            raise _Refusal(f"is larger than the limit of {MAX_BYTES // 2**20} MiB", past_limit=True)

    def stored_scalar(self, value: Any, depth: int) -> Any:
        tree = self.scalar(value)
        if isinstance(value, bytes | bytearray) and not self.in_secret:
            self.binary.append(bytes(value))
        if self.hide is not None and isinstance(value, str | bytes | bytearray):
            return self.masked(value, tree, self.hide)
        if (zone := natives.odd_zone(value)) is not None and depth + 3 < self.max_depth:
            parts = natives.take_apart(zone)
            assert parts is not None
            return ["$native", "zoned", tree, {"zone": self.native(parts, depth + 1)}]
        return tree

    def masked(self, value: str | bytes | bytearray, tree: Any, hide: Callable[[str], str]) -> Any:
        text = value if isinstance(value, str) else value.decode(errors="surrogateescape")
        if self.in_secret or (shown := hide(text)) == text:
            return tree
        assert self.sealer is not None
        shown_tree = self.scalar(shown if isinstance(value, str) else shown.encode(errors="surrogateescape"))
        whole = ["$sealed", self.sealer.seal(self.dump(tree))] if self.sealer.has_key() else sealing.HIDDEN
        return ["$masked", shown_tree, whole]

    def scalar(self, value: Any) -> Any:
        size = len(value) if isinstance(value, str | bytes | bytearray) else 0
        self.check_size(value.bit_length() // 4 if type(value) is int else size)  # before a copy is made
        if type(value) is str and _is_utf8(value):
            self.size += size if value.isascii() else len(value.encode())
            return value
        tag, write = scalars.WRITERS[type(value)]
        fields = write(value)
        self.size += max(TAGGED_BYTES, size if isinstance(value, bytes | bytearray) else len(str(fields[0])))
        return [tag, *fields]

    def items(self, values: Collection[Any], depth: int) -> list[Any]:
        self.check_size(2 * len(values))  # the least that an item counts for
        trees: list[Any] = []
        try:
            for value in values:
                trees.append(self.tree(value, depth))
                if self.size > self.max_bytes:
                    self.check_size(0)
        except _Refusal as refusal:
            refusal.steps.append(f"[{len(trees)}]")
            raise
        return trees

    def mapping(
        self, values: dict[str, Any], depth: int, step: str, *, may_hold_secrets: bool = True
    ) -> dict[str, Any]:
        if may_hold_secrets and not self.telltales.isdisjoint(values):
            values = sealing.with_secrets_marked(values)
        trees = values.copy()
        try:
            for name, value in values.items():
                if type(value) is str and len(value) < BLOB_BYTES and value.isascii() and self.hide is None:
                    self.size += len(name) + len(value) + 7  # most are such, so spare the call
                else:
                    self.size += len(name) + 4
                    trees[name] = self.tree(value, depth)
                    if self.size > self.max_bytes:
                        self.check_size(0)
        except _Refusal as refusal:
            refusal.steps.append(step.format(name))
            raise
        return trees

    def tagged(self, value: Any, depth: int) -> Any:
        kind: type = type(value)
        if objects.is_model(kind):
            fields = objects.model_fields(value)
            for name in getattr(kind, "__unkeyed_fields__", ()) if self.for_key else ():
                fields.pop(name, None)
            if not self.for_key:
                _mark_fields_of_events(fields)
            tree = ["$model", self.name(kind), self.mapping(fields, depth, ".{}")]
            if extras := objects.model_extras(value, fields, for_key=self.for_key):
                tree.append(self.mapping(extras, depth - 1, ".{}", may_hold_secrets=False))
            return tree
        if kind is tuple:
            return ["$tuple", *self.items(value, depth)]
        if kind is set or kind is frozenset:
            items = self.items(value, depth)  # filled in its own order, a set is likeliest to print as it did
            return [f"${kind.__name__}", *(sorted(items, key=self.dump) if self.for_key else items)]
        if kind in _DICTS:
            return self.pairs(value, depth)
        if kind in _MARKERS:
            return self.marker(value, depth - 1)
        if isinstance(value, enum.Enum):
            return ["$enum", self.name(kind), self.tree(value.value, depth)]
        if dataclasses.is_dataclass(kind) and not isinstance(value, _HOLD_MORE_THAN_FIELDS):
            fields = objects.dataclass_fields(value)
            for name in getattr(kind, "__unkeyed_fields__", ()) if self.for_key else ():
                fields.pop(name, None)
            return ["$dataclass", self.name(kind), self.mapping(fields, depth, ".{}")]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["$namedtuple", self.name(kind), self.mapping(value._asdict(), depth, ".{}")]
        if objects.is_url(kind):
            return ["$url", self.name(kind), self.tree(str(value), depth)]
        if self.takes_natives and (parts := natives.take_apart(value)):
            self.has_natives = True
            return self.native(parts, depth)
        if self.fallback is not None:
            self.stand_ins[id(value)] = value, (stand_in := self.fallback(value))
            return self.tree(stand_in, depth)
        raise _Refusal(f"is of type {kind.__qualname__}")

    def native(self, parts: natives.Parts, depth: int) -> list[Any]:
        content = self.tree(parts.content, depth - 1)
        return ["$native", parts.name, content, self.mapping(parts.extras, depth - 1, ".{}", may_hold_secrets=False)]

    def pairs(self, values: dict[Any, Any], depth: int) -> list[Any]:
        pairs = []
        if any(type(key) is str and key.startswith(sealing.TEMP_PREFIX) for key in values):
            values = self.with_temp_state_marked(values)
        for key, value in sealing.with_secrets_marked(values).items():
            try:
                pairs.append([self.tree(key, depth), self.tree(value, depth)])
                self.check_size(0)
            except _Refusal as refusal:
                if not refusal.past_limit:  # then no path is shown, and the key itself may be too large to print
                    refusal.steps.append(f"[{key!r}]")
                raise
        # Flat, since a pair such as ["$ref", "..."] would pass for a reference with all who search stored text.
        return ["$dict", *itertools.chain.from_iterable(sorted(pairs, key=self.dump) if self.for_key else pairs)]

    def marker(self, value: Packed | Digest | Link | Secret | Private | Sensitive | Withheld, depth: int) -> Any:
        if isinstance(value, Secret):
            known_secrets.note_declared(value.value)
            if self.hide is known_secrets.hide_secrets and self.sealer is not None and not self.sealer.has_key():
                return sealing.HIDDEN  # an error is recorded also where there is no key
            return self.sealed(value.value, depth)
        if isinstance(value, Private | Withheld):
            return self.private(value, depth)
        if isinstance(value, Sensitive):
            return self.sensitive(value.value, depth)
        if isinstance(value, Link):
            return ["$link"] if self.for_key else ["$link", value.address]
        if isinstance(value, Digest):
            return ["$digest", value.value]
        if self.for_key:
            assert value.digest, "a packed value needs its fingerprint to be part of a key"
            return ["$digest", value.digest]
        self.blobs.update(value.blobs)
        self.size += len(value.text)
        return orjson.Fragment(value.text)

    def private(self, marked: Private | Withheld, depth: int) -> Any:
        self.size += _DIGEST_BYTES
        if isinstance(marked, Withheld):
            return ["$digest", marked.digest] if self.for_key else ["$private", marked.digest, sealing.HIDDEN]
        if self.sealer is None:
            return self.tree(marked.value, depth)
        whole = self.sealed(marked.value, depth) if self.sealer.has_key() else sealing.HIDDEN
        for_key = Encoder(None, self.fallback and self.remembered_fallback, envelope=True)
        for_key.takes_natives = True
        return ["$private", hashlib.sha256(for_key.dump(for_key.tree(marked.value, 0))).hexdigest(), whole]

    def sensitive(self, value: Any, depth: int) -> Any:
        outside = self.hide
        self.hide = None if self.for_key else known_secrets.hide_secrets
        try:
            return self.tree(value, depth)
        finally:
            self.hide = outside

    def sealed(self, value: Any, depth: int) -> Any:
        if self.sealer is None:
            return ["$secret"]
        outside, self.in_secret = self.in_secret, True
        try:
            return ["$sealed", self.sealer.seal(self.dump(self.tree(value, depth)))]
        except orjson.JSONEncodeError:
            raise _Refusal("is a secret that is nested too deep", past_limit=True) from None
        finally:
            self.in_secret = outside

    def name(self, kind: type) -> str:
        # A key leaves the module out: moving a class to another file must not orphan the calls that took it.
        return kind.__qualname__ if self.for_key else class_name(kind)


def _mark_fields_of_events(fields: dict[str, Any]) -> None:
    """ADK's events carry `temp:` state, and the text of errors."""
    if type(delta := fields.get("state_delta")) is dict:
        fields["state_delta"] = sealing.with_temp_state_marked(sealing.with_secrets_marked(delta))
    if type(message := fields.get("error_message")) is str:
        fields["error_message"] = Sensitive(message)


def _looks_like_a_tag(value: Any, tree: Any) -> bool:
    if type(tree) is str:
        return tree.startswith("$")
    return type(value) is Packed and type(tree) is not list and value.text.startswith('"$')


def _is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _explained(refusal: _Refusal, what: str) -> UnstorableError:
    if refusal.past_limit:
        error = UnstorableError(
            f"{what} cannot be stored: it {refusal.cause}. Keep such data elsewhere and pass a path or an id."
        )
        error.past_limit = True
        return error
    path = "".join(reversed(refusal.steps))
    return UnstorableError(
        f"{what} cannot be stored exactly: {f'value{path}' if path else 'it'} {refusal.cause}. "
        "Use plain data, a dataclass or a pydantic model in its place."
    )

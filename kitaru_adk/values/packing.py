"""The forms in which a value is kept: packed for the store, or as a fingerprint for a key."""

import hashlib
from typing import Any

import orjson

from kitaru_adk.values import known_secrets, sealing
from kitaru_adk.values.encoding import REF_BYTES, Encoder, Fallback, is_small_scalar
from kitaru_adk.values.markers import Digest, Packed, Withheld
from kitaru_adk.values.plain import PlainEncoder


def pack(
    value: Any,
    sealer: sealing.Sealer,
    what: str = "A value",
    *,
    envelope: bool = False,
    fallback: Fallback | None = None,
) -> Packed:
    """Encode a value for the store. `what` names it in the error if that cannot be done."""
    return _pack_plain(value, PlainEncoder(for_key=False)) or _pack(value, sealer, what, envelope, fallback)[0]


def _pack_plain(value: Any, encoder: PlainEncoder) -> Packed | None:
    """None if the value is not plain, or quotes a secret."""
    data = encoder.document(value)
    if data is None or known_secrets.quotes_declared(data, *encoder.blobs.values(), *encoder.binary):
        return None
    return Packed(data.decode(), encoder.blobs, is_plain=not encoder.has_markers)


def _pack(
    value: Any, sealer: sealing.Sealer, what: str, envelope: bool, fallback: Fallback | None
) -> tuple[Packed, bool]:
    """The packed value, and whether it holds one of the `natives`."""
    encoder = Encoder(sealer, fallback, envelope=envelope)
    data = encoder.document(value, what)
    # Searching each string would be slow, and few values quote a secret: those are written a second time.
    if known_secrets.quotes_declared(data, *encoder.blobs.values(), *encoder.binary) and sealer.has_key():
        encoder = Encoder(sealer, fallback and encoder.remembered_fallback, envelope=envelope)
        encoder.hide = known_secrets.hide_declared
        data = encoder.document(value, what)
    return Packed(data.decode(), encoder.blobs), encoder.has_natives


def fingerprint(value: Any, what: str = "A value", *, envelope: bool = True, fallback: Fallback | None = None) -> str:
    """A SHA-256 that is equal for equal values of equal types, in any process."""
    if type(value) is Digest:
        return value.value
    if type(value) in (Packed, Withheld) and value.digest:
        return str(value.digest)
    data = PlainEncoder(for_key=True).document(value)
    return hashlib.sha256(data or Encoder(None, fallback, envelope=envelope).document(value, what)).hexdigest()


def exact_fingerprint(value: Any, fallback: Fallback) -> str:
    """`fingerprint`, in which the `natives` count as what they are. There, a fallback takes them, as in format 1."""
    encoder = Encoder(None, fallback, envelope=True)
    encoder.takes_natives = True
    return hashlib.sha256(encoder.document(value, "A value")).hexdigest()


def freeze(
    value: Any, sealer: sealing.Sealer, what: str, *, envelope: bool = False, fallback: Fallback | None = None
) -> Packed:
    """Pack a value together with its fingerprint."""
    if is_small_scalar(value) and not known_secrets.quotes_declared(data := orjson.dumps(value)):
        return Packed(data.decode(), {}, hashlib.sha256(data).hexdigest())
    encoder = PlainEncoder(for_key=False)
    packed = _pack_plain(value, encoder)
    if packed is not None and encoder.is_also_key:
        packed.digest = hashlib.sha256(orjson.dumps(encoder.written, option=orjson.OPT_SORT_KEYS)).hexdigest()
        return packed
    packed, has_natives = (packed, False) if packed else _pack(value, sealer, what, envelope, fallback)
    packed.digest = fingerprint(value, what, fallback=fallback)
    if has_natives:
        packed.exact_digest = exact_fingerprint(value, fallback) if fallback else packed.digest
    return packed


def shared(packed: Packed) -> Packed:
    """For a value that many records hold: a blob of it, although it is small."""
    if len(data := packed.text.encode()) < 2 * REF_BYTES:
        return packed
    address = hashlib.sha256(data).hexdigest()
    return Packed(f'["$ref","{address}"]', packed.blobs | {address: data}, packed.digest, packed.exact_digest)


def hash_of(*parts: str | int | None) -> str:
    """A SHA-256 of a few names and numbers."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()

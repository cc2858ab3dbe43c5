"""Checking a bundle against pinned keys. It needs no store, and believes nothing before its signature is checked."""

import collections
import hashlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, TypeAlias

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from kitaru_adk.client import files
from kitaru_adk.governance.evidence import bundle, keys, records
from kitaru_adk.governance.evidence.bundle import Flaw

Pins: TypeAlias = Mapping[str, Ed25519PublicKey]

_DAMAGE: Final = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OSError)
_MISSHAPEN: Final = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` reports of a bundle that has passed: its run, how far it can be trusted, and what it holds."""

    run_id: str
    integrity: str
    """`verified`, or `verified-open` for a run that has not ended."""
    assurance: str
    """The weakest that any record states."""
    records: int
    kinds: dict[str, int]
    head: str
    key_ids: list[str]
    contents: int
    """How many contents it holds, each of which matches its commitment."""
    exported_at: float


def verify(path: str | os.PathLike[str], *, trust: str | os.PathLike[str], allow_open: bool = False) -> Verification:
    """Check a bundle against the keys in the file `trust`. Raises `EvidenceError`, with the cause, if it fails."""
    return verify_with(Path(path), keys.read_pins(Path(trust)), allow_open=allow_open, label=f"The bundle {path}")


def verify_with(path: Path, pins: Pins, *, allow_open: bool, label: str) -> Verification:
    """`verify`, with keys that are already read. `label` names the bundle in an error."""
    with files.reading(path, "bundle") as file:
        try:
            with bundle.opened(file) as archive:
                passed = _verified(archive, pins, allow_open)
                bundle.refuse_tails(file, archive)  # last, so that only a signed bundle is unpacked twice
                return passed
        except Flaw as flaw:
            cause = str(flaw)
        except _DAMAGE as error:
            cause = f"its zip is damaged ({str(error)[:200] or 'it ends early'})"
        except _MISSHAPEN:
            cause = "it is not in the format of a bundle"
    raise records.EvidenceError(f"{label} fails verification: {cause}.")


def _verified(archive: zipfile.ZipFile, pins: Pins, allow_open: bool) -> Verification:
    manifest = _manifest(archive, pins)
    contents = _contents(archive, manifest["contents"])
    content, opened = next(contents, None), 0
    kinds = collections.Counter[str]()
    key_ids, assurances = {manifest["key_id"]}, set()
    head, seq, is_closed = None, 0, False
    for seq, line in enumerate(_lines(archive, bundle.RECORDS, records.MAX_LINE_BYTES), 1):
        record = _signed_object(line, records.RECORD, pins, f"record {seq}")
        if record["run_id"] != manifest["run_id"]:
            raise Flaw(f"record {seq} belongs to another run")
        if record["seq"] != seq or record["previous"] != head:
            raise Flaw(f"the chain breaks at line {seq}, so records were removed, added or reordered")
        while content is not None and content["seq"] == seq:
            found = records.commitment(bytes.fromhex(content["salt"]), content["text"].encode())
            if found != record["commitments"].get(content["name"]):
                raise Flaw(f"a content of record {seq} does not match its commitment")
            content, opened = next(contents, None), opened + 1
        head, kind = records.line_hash(line), record["kind"]
        is_closed = kind == "close" or (is_closed and kind in records.CUSTODY_KINDS)
        kinds[kind] += 1
        key_ids.add(record["key_id"])
        assurances.add(record["assurance"])
    if seq != manifest["count"]:
        raise Flaw(f"it has {seq} records, and its manifest was signed for {manifest['count']}")
    if head is None or head != manifest["head"]:
        raise Flaw("its last record is not the one that its manifest was signed for")
    if content is not None:
        raise Flaw("it has a content that belongs to no record")
    if not (is_closed or allow_open):
        raise Flaw(
            "the run does not end with a close record, so it is still going, waiting or has crashed. "
            "To accept the records so far, pass --allow-open"
        )
    return Verification(
        run_id=manifest["run_id"],
        integrity="verified" if is_closed else "verified-open",
        assurance=min(assurances, key=records.ASSURANCES.index),
        records=seq,
        kinds=dict(kinds),
        head=head,
        key_ids=sorted(key_ids),
        contents=opened,
        exported_at=manifest["exported_at"],
    )


def _signed_object(line: bytes, purpose: bytes, pins: Pins, what: str) -> dict[str, Any]:
    try:
        body, signature = records.without_signature(line)
        parsed: dict[str, Any] = json.loads(body)
        key = pins.get(parsed["key_id"])
    except _MISSHAPEN:
        raise Flaw(f"{what} is not a signed line of JSON, so it was edited or written out anew") from None
    if key is None:
        raise Flaw(
            f"{what} names the key {str(parsed['key_id'])[:32]!r}, which is not pinned. "
            "If that key is yours, add it with `kitaru-adk evidence keys --to FILE`, and pass --trust FILE"
        )
    try:
        key.verify(signature, purpose + body)
    except InvalidSignature:
        raise Flaw(f"{what} does not match its signature, so it was edited") from None
    return parsed


def _manifest(archive: zipfile.ZipFile, pins: Pins) -> dict[str, Any]:
    lines = _lines(archive, bundle.MANIFEST, records.MAX_LINE_BYTES)
    manifest = _signed_object(next(lines, b""), records.MANIFEST, pins, "its manifest")
    if next(lines, None) is not None:
        raise Flaw("its manifest has more than one line")
    if manifest["format"] != records.FORMAT:
        raise Flaw(f"it has format {manifest['format']!r}, and this release reads {records.FORMAT}. Upgrade kitaru-adk")
    return manifest


def _contents(archive: zipfile.ZipFile, signed: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if (bundle.CONTENTS in archive.namelist()) != (signed is not None):
        raise Flaw(f"it has no {bundle.CONTENTS}" if signed else f"it has an extra member, {bundle.CONTENTS!r}")
    if signed is None:
        return iter(())
    # A line may be long, so none is held in memory until all are known to be the signed ones.
    if archive.getinfo(bundle.CONTENTS).file_size != signed["bytes"] or _sha256(archive) != signed["sha256"]:
        raise Flaw(f"{bundle.CONTENTS} is not the one that its manifest was signed for")
    return map(json.loads, _lines(archive, bundle.CONTENTS, signed["bytes"]))


def _sha256(archive: zipfile.ZipFile) -> str:
    digest = hashlib.sha256()
    with archive.open(bundle.CONTENTS) as member:
        while chunk := member.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def _lines(archive: zipfile.ZipFile, name: str, longest: int) -> Iterator[bytes]:
    with archive.open(name) as member:
        while line := member.readline(longest + 1):
            if not line.endswith(b"\n"):
                is_long = len(line) > longest
                raise Flaw(f"a line of {name} is {'longer than the limit of 1 MiB' if is_long else 'cut short'}")
            if line.endswith(b"\r\n"):
                raise Flaw(f"the line endings of {name} were changed to CRLF. Use the bundle as it was exported")
            yield line[:-1]

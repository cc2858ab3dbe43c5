"""A bundle's zip: writing one, and opening one that nobody has vouched for yet."""

import hashlib
import os
import struct
import zipfile
from collections.abc import Iterable
from typing import Any, BinaryIO, Final

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.governance.evidence import canonical, records
from kitaru_adk.governance.evidence.keys import Keys
from kitaru_adk.governance.evidence.vault import Opening

MANIFEST: Final = "manifest.json"
RECORDS: Final = "records.jsonl"
CONTENTS: Final = "contents.jsonl"
LIMITS: Final = {MANIFEST: records.MAX_LINE_BYTES, RECORDS: 2**29, CONTENTS: 2**30}
"""Unpacked. Together they stay under the size at which a zip needs its 64-bit form."""

_END: Final = struct.Struct("<4s8xIIH")  # mark, the directory's size and offset, the comment's length
_LOCAL_HEADER: Final = struct.Struct("<26xHH")  # the lengths of the name and of the extra field
_ZIP64_LOCATOR_BYTES: Final = 20
_MAX_DIRECTORY_BYTES: Final = 2**16
_MAX_DESCRIPTOR_BYTES: Final = 24  # too few to hide a member in


class Flaw(Exception):
    """Why a bundle fails, as the end of a sentence."""


def write(
    file: BinaryIO, keys: Keys, manifest: dict[str, Any], lines: Iterable[bytes], openings: Iterable[Opening] | None
) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        _write_member(archive, RECORDS, lines)
        contents = None if openings is None else _write_member(archive, CONTENTS, map(_content_line, openings))
        signed = keys.signed(records.MANIFEST, {"format": records.FORMAT, **manifest, "contents": contents})
        _write_member(archive, MANIFEST, [signed])


def _content_line(opening: Opening) -> bytes:
    return canonical.line({"seq": opening.seq, "name": opening.name, "salt": opening.salt, "text": opening.text})


def _write_member(archive: zipfile.ZipFile, name: str, lines: Iterable[bytes]) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with archive.open(name, "w") as member:
        for line in lines:
            if (size := size + len(line) + 1) > LIMITS[name]:
                raise KitaruUsageError(f"The run cannot be exported: {_over_the_limit(name)}.")
            member.write(data := line + b"\n")
            digest.update(data)
    return {"bytes": size, "sha256": digest.hexdigest()}


def opened(file: BinaryIO) -> zipfile.ZipFile:
    """The zip, if it is within the limits and holds a bundle's members and nothing else. Nothing is unpacked."""
    directory = _directory_offset(file)
    archive = zipfile.ZipFile(file)
    members, names = archive.infolist(), archive.namelist()
    for member in members:
        if (name := member.orig_filename) not in LIMITS:
            raise Flaw(f"it has an extra member, {name[:80]!r}")
        if names.count(name) > 1:
            raise Flaw(f"it has {name} twice")
        if member.file_size > LIMITS[name]:
            raise Flaw(_over_the_limit(name))
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise Flaw(f"{name} is encrypted, or compressed by another method than deflate")
    for name in (MANIFEST, RECORDS):
        if name not in names:
            raise Flaw(f"it has no {name}")
    _refuse_gaps(file, members, directory)
    return archive


def _directory_offset(file: BinaryIO) -> int:
    """Checked first, because `zipfile` reads a directory of any size."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _END.size - _ZIP64_LOCATOR_BYTES, 0))
    tail = file.read().rjust(_END.size + _ZIP64_LOCATOR_BYTES)
    mark, length, offset, comment = _END.unpack(tail[-_END.size :])
    if mark != b"PK\5\6" or comment:
        raise Flaw("it is not a zip, or it was cut short or added to")
    if length > _MAX_DIRECTORY_BYTES or tail.startswith(b"PK\6\7"):
        raise Flaw("its zip directory is larger than a bundle's can be")
    if offset + length + _END.size != size:
        raise Flaw("it holds data outside its members")
    return int(offset)


def _refuse_gaps(file: BinaryIO, members: list[zipfile.ZipInfo], directory: int) -> None:
    """A tool that reads a zip from the front would find a member that the directory does not list."""
    starts, ends = [], [0]
    for member in sorted(members, key=lambda member: member.header_offset):
        starts.append(file.seek(member.header_offset))
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        ends.append(file.tell() + sum(lengths) + member.compress_size)
    if not all(
        0 <= start - end <= _MAX_DESCRIPTOR_BYTES for start, end in zip([*starts, directory], ends, strict=True)
    ):
        raise Flaw("it holds data outside its members")


def _over_the_limit(name: str) -> str:
    return f"{name} is larger than the limit of {LIMITS[name] // 2**20} MiB"

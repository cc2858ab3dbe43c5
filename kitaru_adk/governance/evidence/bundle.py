"""A bundle's zip: writing one, and opening one that nobody has vouched for yet."""

import hashlib
import os
import struct
import zipfile
import zlib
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

_END: Final = struct.Struct("<4sIHHIIH")  # mark, disks, two counts of members, the directory's size and offset, comment
_ENTRY: Final = struct.Struct("<28xHHH12x")  # in the directory: the lengths of a name, an extra field and a comment
_DESCRIPTOR: Final = struct.Struct("<4sIII")  # after a member that was written to a stream: mark, CRC and sizes
_HAS_DESCRIPTOR: Final = 0x08
_PLAIN_FLAGS: Final = 0x806 | _HAS_DESCRIPTOR  # also deflate's level, and names in UTF-8
_ZIP64_LOCATOR_BYTES: Final = 20
_MAX_DIRECTORY_BYTES: Final = 2**16
_PACKED_CHUNK_BYTES: Final = 2**14  # which unpack to 16 MiB at most
_OUTSIDE: Final = "it holds data outside its members"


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
    directory, count = _directory(file)
    archive = zipfile.ZipFile(file)
    members, names = archive.infolist(), archive.namelist()
    file.seek(directory)
    for member in members:
        if (name := member.orig_filename) not in LIMITS:
            raise Flaw(f"it has an extra member, {name[:80]!r}")
        if names.count(name) > 1:
            raise Flaw(f"it has {name} twice")
        if member.file_size > LIMITS[name]:
            raise Flaw(_over_the_limit(name))
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & ~_PLAIN_FLAGS:
            raise Flaw(f"{name} is encrypted, or compressed by another method than deflate")
        # An extra field can rename a member, and `zipfile` overlooks lengths that run past the directory.
        if _ENTRY.unpack_from(file.read(_ENTRY.size + len(name))) != (len(name), 0, 0):
            raise Flaw(f"{name} has a zip comment or extra field. Use the bundle as it was exported")
    for name in (MANIFEST, RECORDS):
        if name not in names:
            raise Flaw(f"it has no {name}")
    if count != len(members):
        raise Flaw("its zip directory miscounts its members")
    _refuse_gaps(file, members, directory)
    return archive


def _directory(file: BinaryIO) -> tuple[int, int]:
    """Its offset, and how many members it claims. Checked first, because `zipfile` reads a directory of any size."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _END.size - _ZIP64_LOCATOR_BYTES, 0))
    tail = file.read().rjust(_END.size + _ZIP64_LOCATOR_BYTES)
    mark, disks, count, total, length, offset, comment = _END.unpack(tail[-_END.size :])
    if mark != b"PK\5\6" or comment or disks or count != total:
        raise Flaw("it is not a zip, or it was cut short or added to")
    if length > _MAX_DIRECTORY_BYTES or tail.startswith(b"PK\6\7"):
        raise Flaw("its zip directory is larger than a bundle's can be")
    if offset + length + _END.size != size:
        raise Flaw(_OUTSIDE)
    return offset, count


def _refuse_gaps(file: BinaryIO, members: list[zipfile.ZipInfo], directory: int) -> None:
    """A tool that reads a zip from the front must find what the directory lists, and no more."""
    file.seek(0)
    for member in sorted(members, key=lambda member: member.header_offset):
        if file.tell() != member.header_offset:
            raise Flaw(_OUTSIDE)
        header, descriptor = member.FileHeader(zip64=False), b""
        if member.flag_bits & _HAS_DESCRIPTOR:
            descriptor = _DESCRIPTOR.pack(b"PK\7\b", member.CRC, member.compress_size, member.file_size)
        before = file.read(len(header))
        file.seek(member.compress_size, os.SEEK_CUR)
        if before != header or file.read(len(descriptor)) != descriptor:
            raise Flaw(f"the zip's header of {member.filename} does not match its directory")
    if file.tell() != directory:
        raise Flaw(_OUTSIDE)


def refuse_tails(file: BinaryIO, archive: zipfile.ZipFile) -> None:
    """`zipfile` stops at the size that a member declares, and `unzip` goes on to what no signature covers."""
    for member in archive.infolist():
        is_stored = member.compress_type == zipfile.ZIP_STORED
        if (member.compress_size if is_stored else _unpacked_size(file, member)) != member.file_size:
            raise Flaw(f"{member.filename} does not end where its zip says")


def _unpacked_size(file: BinaryIO, member: zipfile.ZipInfo) -> int | None:
    """None unless the deflate stream ends just where the member does."""
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    file.seek(member.header_offset + len(member.FileHeader(zip64=False)))
    for left in range(member.compress_size, 0, -_PACKED_CHUNK_BYTES):
        size += len(inflater.decompress(file.read(min(left, _PACKED_CHUNK_BYTES))))
        if size > member.file_size or inflater.unused_data:
            return None
    return size if inflater.eof else None


def _over_the_limit(name: str) -> str:
    return f"{name} is larger than the limit of {LIMITS[name] // 2**20} MiB"

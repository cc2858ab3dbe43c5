"""The file: gzipped JSON Lines. A header, then the execution, its checkpoints, entries, waits, messages and blobs.

Each descendant follows in the same way, after a row that names its parent.

A row has the fields of its record. Files outlive releases, as tests' fixtures, so one of an older format may lack
fields, which then get their defaults.
"""

import dataclasses
import gzip
import hashlib
import os
import typing
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import orjson

from kitaru_adk.client import files
from kitaru_adk.store.records import CheckpointRecord, EntryRecord, ExecutionRecord, MessageRecord, WaitRecord
from kitaru_adk.store.schema import columns_of, value_fields
from kitaru_adk.store.transfer import Contents
from kitaru_adk.values import limits

FORMAT: Final = "kitaru-adk-execution"
VERSION: Final = 2
MAX_FILE_BYTES: Final = 128 * 2**20
MAX_UNPACKED_BYTES: Final = 256 * 2**20
MAX_ROWS: Final = 500_000

_MAX_HEADER_BYTES: Final = 1024
_MAX_BRACKETS: Final = 10_000  # a row has two; the slack spares most lines a second look
_LARGEST: Final = {int: 2**31, float: 1e300}
_KINDS: Final[dict[str, type]] = {
    "execution": ExecutionRecord,
    "checkpoint": CheckpointRecord,
    "entry": EntryRecord,
    "wait": WaitRecord,
    "message": MessageRecord,
}
_LEFT_OUT: Final = {
    "execution": {
        "number",
        "epoch",
        "owner",
        "lease_until",
        "renewed_at",
        "lease_seconds",
        "crashes",
        "wake_at",
        "message_count",
        "imported",
        "parent_id",
        "inline",
        "session_key",
        "is_unread",
        "reference",
        "options",
    },
    "checkpoint": {"position", "influence", "cache_key", "sequence", "cancellation", "outlasted"},
    "entry": {"position"},
    "message": {"position"},
    "wait": {"position", "announced", "takes_messages", "stands_for"},
}
"""What says who runs an execution, when, and from which file, or would offer its results to a cache."""
_FIELDS: Final = {
    kind: [field for field in dataclasses.fields(record) if field.name not in _LEFT_OUT[kind]]
    for kind, record in _KINDS.items()
}
_TYPES: Final = {
    kind: {name: declared for name, declared in columns_of(record).items() if name not in _LEFT_OUT[kind]}
    for kind, record in _KINDS.items()
}
_OPTIONAL: Final = {
    kind: {field.name for field in fields if type(None) in typing.get_args(field.type)}
    for kind, fields in _FIELDS.items()
}
_WITHOUT_DEFAULT: Final = {
    kind: {field.name for field in fields if field.default is dataclasses.MISSING} for kind, fields in _FIELDS.items()
}
VALUE_FIELDS: Final = {
    record: [name for name in value_fields(record) if name not in _LEFT_OUT[kind]] for kind, record in _KINDS.items()
}
"""By record, the exported fields that hold an encoded value."""
_NO_ORIGIN: Final = {
    "reference": '{"module":null,"file":null}',
    "options": '{"cache":null,"retries":null,"plan":null}',
}


class Invalid(Exception):
    """What is wrong with an export, as a clause."""


@dataclasses.dataclass(frozen=True)
class Export:
    family: list[Contents]
    """The execution, and then its descendants, each after its parent."""
    digest: str

    @property
    def contents(self) -> Contents:
        return self.family[0]


def lines(family: list[Contents]) -> list[bytes]:
    """All but the header."""
    body = _lines_of(family[0])
    for child in family[1:]:
        body.append(orjson.dumps({"child_of": child.execution.parent_id}, option=orjson.OPT_APPEND_NEWLINE))
        body += _lines_of(child)
    return body


def _lines_of(contents: Contents) -> list[bytes]:
    groups: list[list[Any]] = [
        [contents.execution],
        contents.checkpoints,
        contents.entries,
        contents.waits,
        contents.messages,
    ]
    rows = [{kind: _fields(kind, record)} for kind, group in zip(_KINDS, groups, strict=True) for record in group]
    rows += [{"blob": {"address": address, "data": data.decode()}} for address, data in contents.blobs.items()]
    return [orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows]


def digest(body: list[bytes]) -> str:
    hashed = hashlib.sha256()
    for line in body:
        hashed.update(line)
    return hashed.hexdigest()


def compressed(body: list[bytes]) -> bytes:
    size = sum(map(len, body))
    refuse_past_limits(rows=len(body), unpacked=size)
    header = {"format": FORMAT, "version": VERSION, "rows": len(body), "bytes": size, "sha256": digest(body)}
    data = gzip.compress(b"".join([orjson.dumps(header), b"\n", *body]), compresslevel=6, mtime=0)
    refuse_past_limits(file=len(data))
    return data


def refuse_past_limits(*, rows: int = 0, unpacked: int = 0, file: int = 0) -> None:
    if rows > MAX_ROWS:
        raise Invalid(f"it has more than the limit of {MAX_ROWS:,} rows")
    if unpacked > MAX_UNPACKED_BYTES:
        raise Invalid(f"unpacked, it is larger than the limit of {MAX_UNPACKED_BYTES // 2**20} MiB")
    if file > MAX_FILE_BYTES:
        raise Invalid(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")


def is_export(path: Path) -> bool:
    try:
        with gzip.open(path) as file:
            return FORMAT.encode() in file.readline(_MAX_HEADER_BYTES)
    except (OSError, EOFError, zlib.error):
        return False


def read(path: Path) -> Export:
    with files.reading(path, "export") as raw, gzip.open(raw) as file:
        refuse_past_limits(file=os.fstat(raw.fileno()).st_size)
        try:
            header = _header(file.readline(_MAX_HEADER_BYTES))
            body = file.read(header["bytes"] + 1)  # no more than it admits to
        except (OSError, EOFError, zlib.error) as error:
            raise Invalid(f"it is not a whole gzip file, as `executions export` writes ({error})") from None
    if (len(body), body.count(b"\n"), digest([body])) != (header["bytes"], header["rows"], header["sha256"]):
        raise Invalid("its contents do not match the size and hash in its header. Export it again")
    return Export(_family(body.removesuffix(b"\n").split(b"\n"), header["version"]), header["sha256"])


def _header(line: bytes) -> dict[str, Any]:
    header = _object(line)
    if header.get("format") != FORMAT:
        raise Invalid("it is not a file that `executions export` wrote")
    version, rows, size = (header.get(name) for name in ("version", "rows", "bytes"))
    if type(version) is int and version > VERSION:
        raise Invalid(f"it has format {version}, and this release reads up to format {VERSION}. Upgrade kitaru-adk")
    if not (type(version) is type(rows) is type(size) is int and version > 0 and size > 0 and "sha256" in header):
        raise Invalid("its header is malformed")
    refuse_past_limits(rows=rows, unpacked=size)
    return header


def _object(line: bytes) -> dict[str, Any]:
    if limits.opens_more_than(line, _MAX_BRACKETS):
        return {}
    try:
        found = orjson.loads(line)
    except ValueError:
        return {}
    return found if type(found) is dict else {}


def _family(body: list[bytes], version: int) -> list[Contents]:
    rows = enumerate(map(_object, body), 2)
    first, parent_id = _contents(rows, version)
    family = {first.execution.exec_id: first}
    while parent_id is not None:
        if parent_id not in family:
            raise Invalid("a child does not come after its parent")
        child, next_parent_id = _contents(rows, version)
        if family.setdefault(child.execution.exec_id, child) is not child:
            raise Invalid("two executions have one id")
        child.execution.parent_id = parent_id
        parent_id = next_parent_id
    return list(family.values())


def _contents(rows: Iterator[tuple[int, dict[str, Any]]], version: int) -> tuple[Contents, str | None]:
    """Takes the numbered rows of one execution. Also gives the parent of the next, if one follows."""
    required = {kind: _TYPES[kind].keys() if version == VERSION else _WITHOUT_DEFAULT[kind] for kind in _KINDS}
    records: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    blobs: dict[str, bytes] = {}
    next_parent_id: str | None = None
    for number, row in rows:
        match list(row.items()):
            case [("child_of", str(parent_id))]:
                next_parent_id = parent_id
                break
            case [("blob", {"address": str(address), "data": str(text)})]:
                if digest([data := text.encode()]) != address:
                    raise Invalid(f"the value on line {number} does not match its hash")
                blobs[address] = data
            case [(kind, dict(fields))] if kind in _KINDS and required[kind] <= fields.keys() <= _TYPES[kind].keys():
                if wrong := [name for name, value in fields.items() if not _is_fit(kind, name, value)]:
                    raise Invalid(f"the {kind} on line {number} has an unfit {wrong[0]}")
                rest = _NO_ORIGIN if kind == "execution" else {"position": len(records[kind])}
                records[kind].append(_KINDS[kind](**fields, **rest))
            case _:
                raise Invalid(f"line {number} is not a row of format {version}")
    if len(records["execution"]) != 1:
        raise Invalid(f"it holds {len(records['execution'])} executions, and must hold one")
    execution = dataclasses.replace(records["execution"][0], message_count=len(records["message"]))
    contents = Contents(execution, records["checkpoint"], records["entry"], records["wait"], blobs, records["message"])
    return contents, next_parent_id


def _fields(kind: str, record: Any) -> dict[str, Any]:
    """In their declared types: SQLite gives a boolean back as a number."""
    cells = ((name, declared, getattr(record, name)) for name, declared in _TYPES[kind].items())
    return {name: None if value is None else declared(value) for name, declared, value in cells}


def _is_fit(kind: str, name: str, value: Any) -> bool:
    if value is None:
        return name in _OPTIONAL[kind]
    declared: Any = _TYPES[kind][name]
    if type(value) is not declared:
        return False
    if declared is str:
        return "\0" not in value  # PostgreSQL cannot hold one
    return declared is bool or bool(0 <= value < _LARGEST[declared])

"""Replacing what is sealed, without unsealing it. Each blob above a secret gets a new address."""

import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Final, TypeVar

import orjson

from kitaru_adk.client.exports import archive
from kitaru_adk.store import reachable
from kitaru_adk.store.records import CheckpointRecord, EntryRecord, ExecutionRecord, MessageRecord, WaitRecord
from kitaru_adk.store.transfer import Contents
from kitaru_adk.values.sealing import stand_in

Record = TypeVar("Record", ExecutionRecord, CheckpointRecord, EntryRecord, WaitRecord, MessageRecord)

# Inside a JSON string the quotes would be escaped, so users' text cannot pass for either.
_SEALED: Final = re.compile(rb'("(\w{1,32})":)?\["\$sealed","[A-Za-z0-9+/=]*"\]')


def without_secrets(contents: Contents, read: Callable[[str], bytes]) -> Contents:
    """With the blobs that it then needs, each after those that it names."""
    redactor = _Redactor(read)
    return Contents(
        redactor.record(contents.execution),
        [redactor.record(checkpoint) for checkpoint in contents.checkpoints],
        [redactor.record(entry) for entry in contents.entries],
        [redactor.record(wait) for wait in contents.waits],
        redactor.blobs,
        [redactor.record(message) for message in contents.messages],
    )


class _Redactor:
    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read
        self.blobs: dict[str, bytes] = {}
        self._moved: dict[str, str] = {}
        self._size = 0

    def record(self, record: Record) -> Record:
        copy = dataclasses.replace(record)
        for name in archive.VALUE_FIELDS[type(record)]:
            if (text := getattr(record, name)) is not None:
                self._move(reachable.references_in(data := text.encode()))
                setattr(copy, name, self._rewritten(data).decode())
        return copy

    def _move(self, addresses: list[str]) -> None:
        # No recursion: a history is a chain of thousands.
        waiting: list[tuple[str, bytes | None]] = [(address, None) for address in addresses]
        while waiting:
            address, data = waiting.pop()
            if address in self._moved:
                continue
            if data is None:
                data = self._read(address)
                self._size += len(data)
                archive.refuse_past_limits(rows=len(self.blobs), unpacked=self._size)
                waiting += [(address, data), *((named, None) for named in reachable.references_in(data))]
            else:
                data = self._rewritten(data)
                self._moved[address] = moved = hashlib.sha256(data).hexdigest()
                self.blobs[moved] = data

    def _rewritten(self, data: bytes) -> bytes:
        if b'["$sealed"' in data:
            data = _SEALED.sub(_replacement, data)
        return reachable.readdressed(data, self._moved)


def _replacement(sealed: re.Match[bytes]) -> bytes:
    return (sealed[1] or b"") + orjson.dumps(stand_in((sealed[2] or b"").decode()))

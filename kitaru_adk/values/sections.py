"""Storing a large mapping as a tree of blobs, so that a copy in which few keys differ takes little room.

The stored form is `["$sections", ref, ...]`, where each blob is a run of the mapping's items, or another such list.
Where a run ends depends on its last item alone, so a change to one key moves no other boundary.
"""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Final

import orjson

TAG: Final = "$sections"
SECTION_BYTES: Final = 2048
"""The mean size of a run of items."""
_BRANCHES: Final = 8
"""The mean length of a list of sections."""


class Sectioned(dict[str, Any]):
    """Marks a mapping, such as a session's state, that is stored again and again with small changes.

    It has the fingerprint of a plain dict, and is read back as one.
    """


def split(trees: dict[str, Any], blobs: dict[str, bytes]) -> list[Any]:
    """The stored form of a mapping whose values are encoded. Its sections go into `blobs`."""

    def stored(data: bytes) -> list[str]:
        address = hashlib.sha256(data).hexdigest()
        blobs[address] = data
        return ["$ref", address]

    items = [(name, orjson.dumps({name: tree})[1:-1]) for name, tree in trees.items()]
    ends = (zlib.crc32(name.encode()) % SECTION_BYTES < len(item) for name, item in items)
    sections = [stored(b"{%b}" % b",".join(item for _, item in run)) for run in _runs(items, ends, shortest=1)]
    while len(sections) > 2 * _BRANCHES:
        ends = (int(address[:4], 16) % _BRANCHES == 0 for _, address in sections)
        sections = [stored(orjson.dumps([TAG, *run])) for run in _runs(sections, ends, shortest=2)]
    return [TAG, *sections]


def _runs(items: list[Any], ends: Iterable[bool], *, shortest: int) -> Iterator[list[Any]]:
    run = []
    for item, is_end in zip(items, ends, strict=True):
        run.append(item)
        if is_end and len(run) >= shortest:
            yield run
            run = []
    if run:
        yield run

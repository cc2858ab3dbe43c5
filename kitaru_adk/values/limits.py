"""How large and how deep a value may be, and how large and deep a stored one is.

A size counts each part as often as it occurs, since reading the value unfolds it. The sizes below also decide where
blobs are cut, and thus every fingerprint: they are part of the stored format.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

from kitaru_adk.values import sections
from kitaru_adk.values.markers import COLLECTION_TAGS, OBJECT_TAGS

MAX_BYTES: Final = 64 * 2**20
MAX_DEPTH: Final = 200
CONTAINER_BYTES: Final = 16  # also keeps a blob's nesting under orjson's own limit
NUMBER_BYTES: Final = 6
BRACKET_BYTES: Final = CONTAINER_BYTES // 2  # an object opens two

_STRING: Final = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Extent(NamedTuple):
    size: int
    depth: int

    def is_within(self, limit: "Extent") -> bool:
        return self.size <= limit.size and self.depth <= limit.depth


VALUE: Final = Extent(MAX_BYTES, MAX_DEPTH)
ENVELOPE: Final = Extent(8 * MAX_BYTES, MAX_DEPTH + 24)
"""For a record of ours around users' values, each of which may be at the limit."""


def opens_more_than(text: bytes, most: int) -> bool:
    """Whether JSON has more arrays and objects than this. Parsed, each would take 20 times the memory of its text."""

    def brackets(data: bytes) -> int:
        return data.count(b"[") + data.count(b"{")

    return len(text) > most and brackets(text) > most and brackets(_STRING.sub(b"", text)) > most


def extent(tree: Any, blobs: Mapping[str, Extent]) -> Extent:
    """Of the parsed form of a value that is known to decode. Never more than the encoder counted for it."""
    if type(tree) is dict:
        return _around(tree.values(), blobs, sum(map(len, tree)))
    if type(tree) is not list:
        return Extent(len(tree) if type(tree) is str else NUMBER_BYTES, 0)
    if not (tree and type(tree[0]) is str and tree[0].startswith("$")):
        return _around(tree, blobs)
    if tree[0] == "$ref":
        return blobs[tree[1]]
    if tree[0] in COLLECTION_TAGS or tree[0] in ("$dict", sections.TAG):
        return _around(tree[1:], blobs)
    if tree[0] in OBJECT_TAGS:  # what a model holds besides its fields is on a level with them
        extras = tree[3].values() if len(tree) > 3 and type(tree[3]) is dict else tree[3:]
        size, depth = _around([tree[2], *extras], blobs)
        return Extent(size - CONTAINER_BYTES, depth - 1)
    if tree[0] in ("$link", "$digest"):
        return Extent(CONTAINER_BYTES, 0)
    text = tree[1] if len(tree) > 1 and type(tree[1]) is str else ""
    return Extent(max(CONTAINER_BYTES, len(text) * 3 // 4 - 2), 0)  # as if it were base64


def _around(items: Iterable[Any], blobs: Mapping[str, Extent], size: int = 0) -> Extent:
    depth = 0
    for item in items:
        if type(item) is dict or type(item) is list:
            inner = extent(item, blobs)
            size, depth = size + inner.size, max(depth, inner.depth)
        else:
            size += max(2, len(item)) if type(item) is str else NUMBER_BYTES
    return Extent(size + CONTAINER_BYTES, depth + 1)

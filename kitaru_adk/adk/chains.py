"""Hash chains of events and of a request's contents, carried over from one execution to the next.

Encoding a history is slow, and each message on a session brings nearly the same one. So this process remembers where
each block of items led, under a quick checksum of the block and of the chain before it. Every item is still looked at:
an edited history has other checksums, and gives the same chain as it would in a new process.
"""

import bisect
import collections
import hashlib
import io
import operator
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, NamedTuple, TypeAlias, TypeVar

from pydantic import BaseModel

from kitaru_adk import settings, values
from kitaru_adk.background import PerProcess
from kitaru_adk.runtime import ASYNC, Journal
from kitaru_adk.values import Link

Item = TypeVar("Item", bound=BaseModel)

BLOCK: Final = 8
_MOST_BLOCKS: Final = 50_000  # about 25 MB
_MAY_BE_HIDDEN: Final = (b"temp:", b"error_message")
"""How these are stored depends on the store's key, and on the secrets that the process has met."""


class Head(NamedTuple):
    """A chain as far as some item: how many it has, their digest, and their stored form."""

    length: int = 0
    digest: str = ""
    link: Link | None = None


Step: TypeAlias = Callable[[Head, Item, dict[str, bytes]], Head]
"""Adds an item to a chain, and puts the blobs that this needs into the dict."""


class _Memory:
    """What the most recently used blocks came to. It holds hashes only, and nothing of what was said."""

    def __init__(self) -> None:
        self._results = collections.OrderedDict[bytes, Any]()
        self._lock = threading.Lock()

    def get(self, checksum: bytes) -> Any:
        with self._lock:
            if (result := self._results.get(checksum)) is not None:
                self._results.move_to_end(checksum)
            return result

    def put(self, checksum: bytes, result: Any) -> None:
        with self._lock:
            self._results[checksum] = result
            if len(self._results) > _MOST_BLOCKS:
                self._results.popitem(last=False)


_memory: Final = PerProcess(_Memory)


class Chain(Generic[Item]):
    """Builds chains of one form for one attempt, whose execution comes to hold their blobs."""

    def __init__(self, journal: Journal, form: str, step: Step[Item]) -> None:
        """`form` is a name that differs for steps that give different results."""
        self._journal = journal
        self._form = form
        self._step = step

    async def carried_over(self, items: Sequence[Item], heads: list[Head], known: int) -> list[Head]:
        """`encoded`, which spares the blocks that an earlier execution has stored, if the store still has them."""
        journal = self._journal
        carried, blobs, borrowed = self._walk(items, heads, known, recalls=True)
        if borrowed and not await journal.ask_store(ASYNC, journal.store.attempts.hold, journal.lease, borrowed):
            return self.encoded(items, heads, known)
        journal.keep_blobs(blobs)
        return carried

    def encoded(self, items: Sequence[Item], heads: list[Head], known: int) -> list[Head]:
        """Heads along the items, up to the last. `heads` are of a list that had the same first `known` items."""
        heads, blobs, _ = self._walk(items, heads, known, recalls=False)
        self._journal.keep_blobs(blobs)
        return heads

    def _walk(
        self, items: Sequence[Item], heads: list[Head], known: int, *, recalls: bool
    ) -> tuple[list[Head], dict[str, bytes], str | None]:
        """The heads, the new blobs, and the last link that was recalled. That one leads to all the others."""
        heads = heads[: bisect.bisect_right(heads, known, key=operator.attrgetter("length"))] or [Head()]
        memory, blobs, borrowed = _memory.get(), dict[str, bytes](), None
        while (head := heads[-1]).length < len(items):
            block = items[head.length : head.length - head.length % BLOCK + BLOCK]
            checksum = _checksum(block, self._form, head.length, head.digest, head.link.address if head.link else None)
            if recalls and checksum and (recalled := memory.get(checksum)):
                heads.append(recalled)
                borrowed = recalled.link.address if recalled.link else None
                continue
            added = dict[str, bytes]()
            for item in block:
                heads.append(self._step(heads[-1], item, added))
            # Sealing is done each time: it uses the current key, and it is how the process comes to know a secret.
            if checksum and not any(b'["$sealed"' in data for data in added.values()):
                memory.put(checksum, heads[-1])
            blobs.update(added)
        return heads, blobs, borrowed


def digests(items: Sequence[Item], form: str, digest: Callable[[Item], str]) -> list[str]:
    """Each item's digest, of which those of whole blocks are remembered."""
    memory, found = _memory.get(), list[str]()
    for start in range(0, len(items), BLOCK):
        block = items[start : start + BLOCK]
        checksum = _checksum(block, form)
        of_block = (checksum and memory.get(checksum)) or list(map(digest, block))
        if checksum:
            memory.put(checksum, of_block)
        found += of_block
    return found


def _checksum(block: Sequence[BaseModel], *context: str | int | None) -> bytes | None:
    """None if it is not to be remembered. Unlike JSON, a pickle tells a set from a list, and NaN from None."""
    if len(block) < BLOCK:
        return None
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # or the bytes would depend on which objects are shared
    try:
        plain = [item.__pydantic_serializer__.to_python(item, exclude_none=True, warnings=False) for item in block]
        pickler.dump((context, sorted(settings.secret_state_keys()), plain))
    except Exception:  # users' objects may raise anything, and are then encoded each time
        return None
    data = file.getvalue()
    if any(word in data for word in _MAY_BE_HIDDEN) or values.holds_declared(data):
        return None
    return hashlib.sha256(data).digest()

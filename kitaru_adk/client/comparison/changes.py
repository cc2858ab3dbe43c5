"""What differs between two stored values, with both sides as JSON. No class is needed, and secrets stay hidden."""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.runtime import GROUPS
from kitaru_adk.settings import UNSET
from kitaru_adk.store import Store
from kitaru_adk.store.records import Value
from kitaru_adk.values import View

_BLOBS_KEPT: Final = 256
_MOST_CHANGES: Final = 20
_CALLS: Final = frozenset({"function_call", "function_response", "functionCall", "functionResponse"})
_INCIDENTAL: Final = [
    ({"id", "timestamp", "author"}, {"id", "timestamp", "invocation_id", "invocationId"}),  # an event
    ({"status", "events", "calls", "usage"}, {"session_id", "calls", "warnings"}),  # a turn's result
]
"""The fields by which a shape is known, and those of its fields that differ between any two runs."""


@dataclass(frozen=True)
class Change:
    """One value that differs between two executions: `old` is A's, and `new` is B's."""

    what: str
    """Such as "instruction", "argument 'amount'", "state key 'cart'" or "result"."""
    path: str
    """Where in that value, such as "[2].text". Empty for the whole of it."""
    old: Any
    """JSON, or `UNSET` where this side has no such thing."""
    new: Any

    @property
    def place(self) -> str:
        """`what` and `path` as one phrase, such as "result at [2].text"."""
        return f"{self.what} at {self.path}" if self.path else self.what

    def excerpts(self, width: int = 160) -> tuple[str, str]:
        """Each side on one line. Of a long one, the stretch where the two begin to differ."""
        old, new = (repr(s) if s is UNSET else json.dumps(s, ensure_ascii=False) for s in (self.old, self.new))
        is_long = max(len(old), len(new)) > width
        start = max(len(os.path.commonprefix([old, new])) - width // 4, 0) if is_long else 0  # noqa: RUF071 (text, not paths)

        def excerpt(text: str) -> str:
            return ("…" if start else "") + text[start : start + width] + ("…" if len(text) > start + width else "")

        return excerpt(old), excerpt(new)


def between(what: str, old: Any, new: Any) -> list[Change]:
    """The first few places at which two JSON values differ."""
    return [Change(what, *place) for place in itertools.islice(_places("", old, new), _MOST_CHANGES)]


def _places(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if type(old) is dict and type(new) is dict:
        skipped = _incidental(path, old)
        for name in old | new:
            if name not in skipped:
                step = f".{name}" if name.isidentifier() else f"[{name!r}]"
                yield from _places(path + step, old.get(name, UNSET), new.get(name, UNSET))
    elif type(old) is list and type(new) is list:
        for index, pair in enumerate(itertools.zip_longest(old, new, fillvalue=UNSET)):
            yield from _places(f"{path}[{index}]", *pair)
    elif type(old) is not type(new) or old != new:
        yield path, old, new


def _incidental(path: str, fields: dict[str, Any]) -> set[str]:
    if path.rpartition(".")[2] in _CALLS:
        return {"id"}
    return next((names for marks, names in _INCIDENTAL if marks <= fields.keys()), set())


class Reader:
    """Compares values in their stored form first, so that a large part that both sides share is never loaded."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._blob = functools.lru_cache(_BLOBS_KEPT)(store.blob)

    def load(self, stored: Value | bytes | None) -> Any:
        return UNSET if stored is None else values.decode(stored, self._blob, self._store.sealer, View.JSON)

    def compare(self, what: str, old: Value | bytes | None, new: Value | bytes | None) -> list[Change]:
        return [] if old == new else between(what, self.load(old), self.load(new))

    def fields(self, stored: Value | bytes | None) -> dict[str, bytes]:
        """A stored mapping, with its values still in stored form."""
        return {} if stored is None else values.members(stored, self._blob)

    def by_name(self, noun: str, old: Value | bytes | None, new: Value | bytes | None) -> list[Change]:
        """For two mappings, such as arguments or state."""
        before, now = ({}, {}) if old == new else (self.fields(old), self.fields(new))
        found = (self.compare(f"{noun} {name!r}", before.get(name), now.get(name)) for name in before | now)
        return list(itertools.chain.from_iterable(found))

    def inputs(self, old: Value | None, new: Value | None, *, opens_history: bool) -> list[Change]:
        """For two calls. A request's history is as long as its conversation, so it is opened only on demand."""
        before, now = self.fields(old), self.fields(new)
        chains = before.pop("contents", None), now.pop("contents", None)
        changes = []
        for part in before | now:
            sides = before.get(part), now.get(part)
            if part in GROUPS:
                changes += self.by_name(GROUPS[part], *sides)
                continue
            found = self.compare(part, *sides)
            if found and part == "history" and opens_history and any(chains):
                found = between(part, *map(self._history, chains)) or found
            changes += found
        return changes

    def _history(self, link: bytes | None) -> list[Any]:
        head = None if link is None else self._store.load(link.decode())
        return values.read_chain(head, self._node)

    def _node(self, link: values.Link) -> dict[str, Any]:
        node = self.fields(self._blob(link.address))
        return {"item": self.load(node["item"]), "previous": self._store.load(node["previous"].decode())}

"""What differs between two stored values, with both sides as JSON. No class is needed, and secrets stay hidden."""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.client.comparison.incidentals import without_incidentals
from kitaru_adk.client.comparison.words import Piece, word_diff
from kitaru_adk.runtime import GROUPS
from kitaru_adk.settings import UNSET
from kitaru_adk.store import Store
from kitaru_adk.store.records import Value
from kitaru_adk.values import View

_BLOBS_KEPT: Final = 256
_MOST_CHANGES: Final = 20
_MOST_PIECES: Final = 40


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

    def words(self, context: int = 40) -> list[Piece]:
        """The word-level diff of the two sides: of their text if both are strings, else of their JSON."""
        if type(self.old) is str and type(self.new) is str:
            return word_diff(self.old, self.new, context=context)
        return word_diff(_as_json(self.old), _as_json(self.new), context=context)

    def sides(self, width: int = 160) -> tuple[list[Piece], list[Piece]]:
        """The old and the new value for a terminal: a string has its quotes, and no piece is longer than `width`."""
        is_text = type(self.old) is str and type(self.new) is str
        pieces = self.words()
        if len(pieces) > _MOST_PIECES:
            pieces[_MOST_PIECES:] = [Piece("folded", "")]

        def shown(piece: Piece) -> Piece:
            text = piece.text if len(piece.text) <= width else f"{piece.text[: width // 2]}…{piece.text[-width // 2 :]}"
            return Piece(piece.kind, "…" if piece.kind == "folded" else text)

        quote = [Piece("same", '"')] if is_text else []
        line = [*quote, *map(shown, pieces), *quote]
        return [piece for piece in line if piece.kind != "added"], [piece for piece in line if piece.kind != "removed"]

    def excerpts(self, width: int = 160) -> tuple[str, str]:
        """`sides`, each as one line of plain text."""
        old, new = ("".join(piece.text for piece in side).replace("\n", "\\n") for side in self.sides(width))
        return old, new


def _as_json(value: Any) -> str:
    return repr(value) if value is UNSET else json.dumps(value, ensure_ascii=False)


def between(what: str, old: Any, new: Any) -> list[Change]:
    """The first few places at which two JSON values differ."""
    return [Change(what, *place) for place in itertools.islice(_places("", old, new), _MOST_CHANGES)]


def _places(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if type(old) is dict and type(new) is dict:
        for name in old | new:
            step = f".{name}" if name.isidentifier() else f"[{name!r}]"
            yield from _places(path + step, old.get(name, UNSET), new.get(name, UNSET))
    elif type(old) is list and type(new) is list:
        for index, pair in enumerate(itertools.zip_longest(old, new, fillvalue=UNSET)):
            yield from _places(f"{path}[{index}]", *pair)
    elif type(old) is not type(new) or old != new:
        yield path, old, new


class Reader:
    """Compares values in their stored form first, so that a large part that both sides share is never loaded."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._blob = functools.lru_cache(_BLOBS_KEPT)(store.blob)

    def load(self, stored: Value | bytes | None) -> Any:
        """As JSON, without what ADK's own objects hold that differs between any two runs."""
        if stored is None:
            return UNSET
        return values.decode(stored, self._blob, self._store.sealer, View.JSON, adapt=without_incidentals)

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
            found = [] if self._is_digest_of(*sides) or self._is_digest_of(*sides[::-1]) else self.compare(part, *sides)
            if found and part == "history" and opens_history and any(chains):
                found = between(part, *map(self._history, chains)) or found
            changes += found
        return changes

    def _is_digest_of(self, digest: bytes | None, whole: bytes | None) -> bool:
        """One side may have kept only the fingerprint of an input."""
        if digest is None or whole is None or not digest.startswith(b'["$digest",'):
            return False
        first, second = (values.decode(side, self._blob, self._store.sealer, View.LENIENT) for side in (digest, whole))
        return values.fingerprint(first) == values.fingerprint(second)

    def _history(self, link: bytes | None) -> list[Any]:
        head = None if link is None else self._store.load(link.decode())
        return values.read_chain(head, self._node)

    def _node(self, link: values.Link) -> dict[str, Any]:
        node = self.fields(self._blob(link.address))
        return {"item": self.load(node["item"]), "previous": self._store.load(node["previous"].decode())}

"""Walking a whole JSON value, and replacing what the detectors find in it."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Final

from kitaru_adk.governance.pii import patterns, phones

DETECTORS: Final = {
    "private_key": patterns.private_keys,
    "api_key": patterns.api_keys,
    "iban": patterns.ibans,
    "card": patterns.cards,
    "ssn": patterns.ssns,
    "email": patterns.emails,
    "ip": patterns.ip_addresses,
    "phone": phones.phones,
}
"""Of two that find the same text, the earlier names it."""

_SHORTEST: Final = 6
_LABEL_LENGTH: Final = 40
_ESCAPED_SPACE: Final = re.compile(r"\\[nrt]")


def masked(value: Any, kinds: Sequence[str]) -> tuple[Any, list[str]]:
    """A copy with a mark such as [CARD] for each finding, and the kinds that were found."""
    masker = _Masker(kinds)
    return masker.value(value, ""), [kind for kind in kinds if kind in masker.found]


class _Masker:
    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds
        self._seen: dict[tuple[str, str], str] = {}
        """Rows repeat their keys, and many of their values."""
        self.found: set[str] = set()

    def value(self, value: Any, key: str) -> Any:
        if isinstance(value, str):
            return self._text(value, key)
        if isinstance(value, dict):
            return self._mapping(value)
        if isinstance(value, list | tuple):
            return [self.value(item, key) for item in value]
        if isinstance(value, int | float) and abs(value) < 10**19 and value == int(value):
            digits = str(int(value))
            return value if (text := self._text(digits, key)) == digits else text
        return value

    def _mapping(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        copy: dict[Any, Any] = {}
        uses = collections.Counter[str]()
        for key, item in mapping.items():
            name = mask = self.value(key, "")
            while name != key and (name in copy or name in mapping):  # two masked keys must not become one
                uses[mask] += 1
                name = f"{mask} {uses[mask] + 1}"
            copy[name] = self.value(item, str(key)[-_LABEL_LENGTH:])
        return copy

    def _text(self, text: str, key: str) -> str:
        if len(text) < _SHORTEST:
            return text
        if (text, key) not in self._seen:
            self._seen[text, key] = self._scan(text, key)
        return self._seen[text, key]

    def _scan(self, text: str, key: str) -> str:
        plain, places = _plain(text)
        spans = [(start, end, kind) for kind in self._kinds for start, end in DETECTORS[kind](plain, key)]
        pieces, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if places[start] >= done:
                pieces += [text[done : places[start]], f"[{kind.upper()}]"]
                self.found.add(kind)
            done = max(done, places[end - 1] + 1)
        return "".join([*pieces, text[done:]])


def _plain(text: str) -> tuple[str, Sequence[int]]:
    """The text without what only disguises a value, and where each of its characters stands in the original."""
    places: Sequence[int] = range(len(text))
    if not text.isascii():
        table = {ord(character): _plain_character(character) for character in set(text)}
        if "" in table.values():
            places = [at for at, character in enumerate(text) if table[ord(character)]]
        text = text.translate(table)
    return _ESCAPED_SPACE.sub("  ", text), places  # JSON inside a string has its line breaks spelled out


def _plain_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    normal = unicodedata.normalize("NFKC", character)
    return {"Cf": "", "Pd": "-"}.get(category, normal if len(normal) == 1 else character)

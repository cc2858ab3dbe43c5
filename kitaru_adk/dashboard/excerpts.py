"""JSON values as text of a bounded length."""

import json
import os
from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk import hints
from kitaru_adk.client.comparison import Change

MOST_LETTERS: Final = 4000
_LETTERS_IN_A_ROW: Final = 40  # what a row counts for at the least, so that many tiny ones are cut too
_ONE_LINE: Final = 60
_LETTERS_OF_A_CHANGE: Final = 600
_INDENTED: Final = json.JSONEncoder(indent=2, ensure_ascii=False)


@dataclass(frozen=True)
class Excerpt:
    rows: list[tuple[str | None, str]]
    """A mapping's keys with their values as JSON. Anything else is one row without a key."""
    is_cut: bool


def of(value: Any, whole: bool = False) -> Excerpt:
    room = 2**62 if whole else MOST_LETTERS
    if not (isinstance(value, dict) and value):
        text = value if isinstance(value, str) and value.strip() else _as_json(value, room)
        return Excerpt([(None, clip(text, room))], len(text) > room)
    rows: list[tuple[str | None, str]] = []
    is_cut = False
    for key, item in value.items():
        if room <= 0:
            return Excerpt(rows, True)
        # One long value leaves room for those after it.
        share = room if len(value) == 1 else max(room // 2, _LETTERS_IN_A_ROW)
        text = _as_json(item, share)
        rows.append((_spelled_out(clip(key, share)), _spelled_out(clip(text, share))))
        is_cut |= max(len(key), len(text)) > share
        room -= max(min(len(key), share) + min(len(text), share), _LETTERS_IN_A_ROW)
    return Excerpt(rows, is_cut)


def contrast(change: Change) -> list[tuple[str, str, str]]:
    """The old and the new value, each as the text before the difference, the difference, and the text after it."""
    sides = [_spelled_out(side) for side in change.excerpts(_LETTERS_OF_A_CHANGE)]
    start = _shared_length(sides)
    end = _shared_length([side[start:][::-1] for side in sides])
    return [(side[:start], side[start : len(side) - end], side[len(side) - end :]) for side in sides]


def _shared_length(texts: list[str]) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071 (text, not paths)


def clip(text: str, most_letters: int = MOST_LETTERS) -> str:
    return text if len(text) <= most_letters else f"{text[:most_letters]}…"


def _as_json(value: Any, room: int) -> str:
    """The encoding stops once it is longer than there is room for."""
    pieces, length = [], 0
    for piece in _INDENTED.iterencode(value):
        pieces.append(piece)
        if (length := length + len(piece)) > room:
            return "".join(pieces)
    if length < 3 * _ONE_LINE and len(line := json.dumps(value, ensure_ascii=False)) <= _ONE_LINE:
        return line
    return "".join(pieces)


def _spelled_out(text: str) -> str:
    """An invisible character in a call's arguments could make them read as others."""
    return text if text.isprintable() else hints.printable(text)

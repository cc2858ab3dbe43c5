"""JSON values as text of a bounded length, in which nothing can pass for something else."""

import json
import re
from dataclasses import dataclass
from typing import Any, Final

from kitaru_adk.hints import printable

MOST_LETTERS: Final = 4000
MOST_LETTERS_IN_FULL: Final = 100_000
"""A browser would freeze on much more. The rest can be downloaded."""

_LETTERS_IN_A_ROW: Final = 40  # what a row counts for at the least, so that many tiny ones are cut too
_ONE_LINE: Final = 60
_INDENTED: Final = json.JSONEncoder(indent=2, ensure_ascii=False)
_ESCAPE: Final = re.compile(r"\\r\\n|\\.")
_WHITESPACE: Final = {"\\r\\n": "\n", "\\n": "\n", "\\t": "\t"}


@dataclass(frozen=True)
class Excerpt:
    rows: list[tuple[str | None, str]]
    """A mapping's keys with their values. Anything else is one row without a key."""
    is_cut: bool


def of(value: Any, whole: bool = False, *, is_prose: bool = False) -> Excerpt:
    """A string has its quotes, unless it `is_prose`: known to be text, like a message."""
    room = MOST_LETTERS_IN_FULL if whole else MOST_LETTERS
    if not (isinstance(value, dict) and value):
        text = value[: room + 1] if is_prose and isinstance(value, str) else _written(value, room)
        return Excerpt([(None, printable(clip(text, room)))], len(text) > room)
    rows: list[tuple[str | None, str]] = []
    is_cut = False
    for key, item in value.items():
        if room <= 0:
            return Excerpt(rows, True)
        # One long value leaves room for those after it.
        share = room if len(value) == 1 else max(room // 2, _LETTERS_IN_A_ROW)
        text = _written(item, share)
        rows.append((printable(clip(key, share)), printable(clip(text, share))))
        is_cut |= max(len(key), len(text)) > share
        room -= max(min(len(key), share) + min(len(text), share), _LETTERS_IN_A_ROW)
    return Excerpt(rows, is_cut)


def clip(text: str, most_letters: int = MOST_LETTERS) -> str:
    return text if len(text) <= most_letters else f"{text[:most_letters]}…"


def line(text: str, most_letters: int = 120) -> str:
    """The beginning of a text, on one line."""
    return printable(clip(" ".join(text[: 2 * most_letters].splitlines()), most_letters))


def arguments_line(arguments: dict[str, Any], most_letters: int = 120) -> str:
    """Such as `order="A-17", amount=140`."""
    some = list(arguments.items())[:10]
    pairs = (f"{name}={' '.join(_written(value, most_letters).split())}" for name, value in some)
    return line(", ".join(pairs), most_letters)


def _written(value: Any, room: int) -> str:
    """As JSON with real line breaks. The encoding stops once it is longer than there is room for."""
    if isinstance(value, str):
        return f'"{value[: room + 1]}"'  # it has a cell to itself, so its own quotes can end nothing
    pieces, length = [], 0
    for piece in _INDENTED.iterencode(value):
        pieces.append(piece[: 2 * room + 2])
        if (length := length + len(piece)) > 2 * room:  # an escape may shrink to half
            break
    text = "".join(pieces)
    if length < 3 * _ONE_LINE and len(compact := json.dumps(value, ensure_ascii=False)) <= _ONE_LINE:
        text = compact
    shown = _ESCAPE.sub(lambda escape: _WHITESPACE.get(escape[0], escape[0]), text)
    return shown if length <= 2 * room else shown.ljust(room + 1)

"""Where two texts differ, word by word."""

import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

from diff_match_patch import diff_match_patch

Kind: TypeAlias = Literal["same", "removed", "added", "folded"]

_UNSPACED: Final = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Scripts that are written without spaces. Each of their characters counts as a word."""
_LETTERS: Final = rf"[^\W{_UNSPACED}]+"
_WORD: Final = re.compile(rf"{_LETTERS}(?:(?:'|(?<=\d)[.,](?=\d)){_LETTERS})*|\s+|.", re.DOTALL)
_KINDS: Final[dict[int, Kind]] = {-1: "removed", 0: "same", 1: "added"}
_SHORTEST_FOLD: Final = 20


@dataclass(frozen=True)
class Piece:
    """A stretch of text in a diff. Without the added pieces they spell the old text; without the removed, the new."""

    kind: Kind
    """`folded` is the same on both sides, and far from any difference."""
    text: str


def word_diff(old: str, new: str, *, context: int = 40) -> list[Piece]:
    """Every difference between two texts, with about `context` unchanged characters left unfolded on either side."""
    pieces = list(_joined(_pieces(old, new)))
    folded = (
        _folded(piece, context if index else 0, context if index < len(pieces) - 1 else 0)
        for index, piece in enumerate(pieces)
    )
    return [piece for piece in itertools.chain.from_iterable(folded) if piece.text]


def _pieces(old: str, new: str) -> list[Piece]:
    """The library compares characters, so each distinct word is given a character of its own."""
    sides = _WORD.findall(old), _WORD.findall(new)
    words = list(dict.fromkeys(itertools.chain(*sides)))
    if len(words) > sys.maxunicode:
        return [Piece("removed", old), Piece("added", new)]
    letters = {word: chr(number) for number, word in enumerate(words)}
    before, after = ("".join(map(letters.__getitem__, side)) for side in sides)
    # After a second it settles for a coarser answer, which is still a true one.
    found = diff_match_patch().diff_main(before, after, checklines=False)
    return [Piece(_KINDS[sign], "".join(words[ord(letter)] for letter in text)) for sign, text in found]


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    """Changed words with only a space between them read better as one changed phrase."""

    def is_changed(index: int) -> bool:
        return pieces[index].kind != "same" or (pieces[index].text == " " and 0 < index < len(pieces) - 1)

    for changed, indexes in itertools.groupby(range(len(pieces)), is_changed):
        run = [pieces[index] for index in indexes]
        if changed:
            yield Piece("removed", "".join(piece.text for piece in run if piece.kind != "added"))
            yield Piece("added", "".join(piece.text for piece in run if piece.kind != "removed"))
        else:
            yield from run


def _folded(piece: Piece, head: int, tail: int) -> list[Piece]:
    """An unchanged piece without its middle, cut at spaces where there are some."""
    text = piece.text
    if piece.kind != "same" or len(text) < head + tail + _SHORTEST_FOLD:
        return [piece]
    start = text.rfind(" ", head // 2, head) + 1 or head
    end = text.find(" ", len(text) - tail, len(text) - tail // 2)
    end = len(text) - tail if end < 0 else end
    return [Piece("same", text[:start]), Piece("folded", text[start:end]), Piece("same", text[end:])]

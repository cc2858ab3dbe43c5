"""The parts of a command's text output: styled text, tables, sections, times.

A line is a `str` or Rich's `Text`. It is never read as markup, wrapped or cut, so a command can be copied whole.
"""

import json
from collections.abc import Container, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Final

from rich.cells import cell_len
from rich.text import Text, TextType

from kitaru_adk import hints

_GAP: Final = "  "
_IDS_SHOWN: Final = 10
_WIDEST_COLUMN: Final = 60  # one long name must not push every other row off the screen


def one_line(text: str) -> str:
    """The text with every control character spelled out, line breaks too."""
    return text if text.isprintable() else hints.printable(text).replace("\n", "\\n").replace("\t", "\\t")


def styled(text: str, style: str = "") -> Text:
    """Text in one of Rich's styles. `Text(text)` would drop some control characters, which a reader should see."""
    return Text(one_line(text), style)


def joined(*parts: TextType) -> Text:
    """One line made of several parts, each in its own style."""
    return Text.assemble(*(one_line(part) if isinstance(part, str) else part for part in parts))


def table(rows: Sequence[Sequence[TextType]], *, right: Container[int] = ()) -> Iterator[Text]:
    """Aligned rows, without the columns that are empty. `right` holds the indexes of the right-aligned columns."""
    # Not Rich's Table, which wraps or cuts a cell that is too wide, and takes ten times as long over a long listing.
    lengths = [[cell_len(one_line(str(cell))) for cell in row] for row in rows]
    widths = [min(max(column), _WIDEST_COLUMN) for column in zip(*lengths, strict=True)]
    for row, row_lengths in zip(rows, lengths, strict=True):
        parts: list[TextType] = []
        for index, (cell, length, width) in enumerate(zip(row, row_lengths, widths, strict=True)):
            if width:
                padding = " " * (width - length)
                parts += (padding, cell, _GAP) if index in right else (cell, padding + _GAP)
        line = joined(*parts)
        line.rstrip()
        yield line


def facts(pairs: Iterable[tuple[str, str | None]]) -> Iterator[Text]:
    """Labels beside their values, without those that have no value."""
    return table([[styled(label, "dim"), value] for label, value in pairs if value])


def section(title: str, lines: Iterable[TextType]) -> list[TextType]:
    """A blank line, a title and its indented lines. Nothing, if it has no lines."""
    body = indented(lines)
    return ["", styled(title, "bold"), *body] if body else []


def indented(lines: Iterable[TextType]) -> list[TextType]:
    return [joined(_GAP, line) if line else line for line in lines]


def paragraph(text: str, style: str = "", *, most_lines: int = 40, most_letters: int = 4000) -> list[TextType]:
    """The first lines of a text, and a note if there is more."""
    lines = text[:most_letters].rstrip("\n").split("\n")
    shown: list[TextType] = [styled(line.expandtabs(4), style) for line in lines[:most_lines]]
    is_cut = len(lines) > most_lines or len(text) > most_letters
    return [*shown, styled("… -o json has the rest", "dim")] if is_cut else shown


def brief(value: Any, most_letters: int = 200) -> str:
    """A string or a JSON value, short enough for one line."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most_letters else f"{text[: most_letters - 1]}…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(ids: list[str]) -> str:
    more = len(ids) - _IDS_SHOWN
    return ", ".join(ids[:_IDS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def time_and_distance(moment: datetime) -> str:
    ahead = (moment - datetime.now(UTC)).total_seconds()
    distance = f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"
    return f"{local_time(moment)} {moment.astimezone():%Z} ({distance})"

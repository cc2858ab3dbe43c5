"""The pieces that drawings are made of: columns, sections, times."""

import json
from collections.abc import Container, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Final

from kitaru_adk.cli.output import Line, Span, one_line

_GAP: Final = "  "
_IDS_SHOWN: Final = 10
_WIDEST_COLUMN: Final = 60  # one long name must not push every other row off the screen


def columns(rows: Sequence[Sequence[Span | Line]], *, right: Container[int] = ()) -> Iterator[Line]:
    """Rows in aligned columns, without the columns that are empty. Nothing is cut short."""
    from rich.cells import cell_len

    cells = [[[cell] if isinstance(cell, Span) else cell for cell in row] for row in rows]
    lengths = [[sum(cell_len(one_line(span.text)) for span in cell) for cell in row] for row in cells]
    widths = [min(max(column), _WIDEST_COLUMN) for column in zip(*lengths, strict=True)]
    for row, row_lengths in zip(cells, lengths, strict=True):
        line: Line = []
        for index, (cell, length, width) in enumerate(zip(row, row_lengths, widths, strict=True)):
            if width:
                padding = Span(" " * (width - length))
                line += [padding, *cell, Span(_GAP)] if index in right else [*cell, padding, Span(_GAP)]
        while line and not line[-1].text.strip():
            line.pop()
        yield line


def facts(pairs: Iterable[tuple[str, str | None]]) -> Iterator[Line]:
    return columns([[Span(label, "dim"), Span(value)] for label, value in pairs if value])


def section(title: str, lines: Iterable[Line]) -> list[Line]:
    """Nothing, if it has no lines."""
    body = indented(lines)
    return [[], [Span(title, "bold")], *body] if body else []


def indented(lines: Iterable[Line]) -> list[Line]:
    return [[Span(_GAP), *line] if line else line for line in lines]


def paragraph(text: str, style: str = "", *, most_lines: int = 40, most_letters: int = 4000) -> list[Line]:
    lines = text[:most_letters].rstrip("\n").split("\n")
    shown = [[Span(line.expandtabs(4), style)] for line in lines[:most_lines]]
    is_cut = len(lines) > most_lines or len(text) > most_letters
    return [*shown, [Span("… -o json has the rest", "dim")]] if is_cut else shown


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

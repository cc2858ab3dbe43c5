"""A report as one HTML file that needs nothing else, and runs no script. The template escapes all that it is given."""

import difflib
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from importlib import resources
from typing import Any, Final

import jinja2

from kitaru_adk import hints
from kitaru_adk.backtests import wording
from kitaru_adk.backtests.cases import Case, Outcome
from kitaru_adk.backtests.runs import Line, Run, ToolCall
from kitaru_adk.client.comparison import Piece, word_diff

_UNCHANGED_SHOWN: Final = 200
_OPEN_AT_FIRST: Final = 3
_LONGEST_TEXT: Final = 20_000
_LONGEST_SHARED_DATA: Final = 600


@dataclass(frozen=True)
class _Item:
    """One thing on one side of a case."""

    kind: str
    label: str
    text: str


@dataclass(frozen=True)
class _Row:
    """An item beside its counterpart. One side may be missing."""

    before: _Item | None
    after: _Item | None
    pieces: list[Piece]


def render(report: Any) -> Iterator[str]:
    """The page of a `Report`, piece by piece, so that only one case is open at a time."""
    ordered: list[Case] = report.worst_first()
    changed = [case for case in ordered if case.outcome is not Outcome.SAME and case.was_run]
    same = [case for case in ordered if case.outcome is Outcome.SAME]
    return _template().generate(
        report=report,
        changed=changed,
        same=same[:_UNCHANGED_SHOWN],
        also_same=same[_UNCHANGED_SHOWN:],
        anchors={case.exec_id: f"case-{number}" for number, case in enumerate(ordered, 1)},
        open_at_first=_OPEN_AT_FIRST,
        made_at=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        rows=_rows,
        wording=wording,
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: hints.printable(value) if type(value) is str else value,
    )
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))


def _rows(case: Case) -> Iterator[_Row]:
    before, after = case.before, case.after
    for old, new in itertools.zip_longest(before.turns, after.turns, fillvalue=list[Line]()):
        yield from _aligned(list(map(_item, old)), list(map(_item, new)))
    yield from _aligned(_rest(before), _rest(after))


def _item(line: Line) -> _Item:
    if line.kind == "text":
        return _Item("user" if line.author == "user" else "reply", line.author, line.value)
    if line.kind == "call":
        return _Item("call", f"{line.author} calls", str(ToolCall(line.name, line.value)))
    label = {"result": f"{line.name} returns", "state": "state"}.get(line.kind, line.name)
    return _Item("error" if line.kind == "error" else "data", label, _as_text(line.value))


def _rest(run: Run) -> list[_Item]:
    items = [_item(line) for turn in run.inner_turns for line in turn if line.author != "user"]
    items += [_Item("call", "checkpoint", str(call)) for call in run.checkpoints]
    items += [_Item("error", "error", run.error)] if run.error else []
    is_news = run.result is not None and [run.result] != run.replies[-1:]
    return items + ([_Item("data", "result of the flow", _as_text(run.result))] if is_news else [])


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _aligned(old: list[_Item], new: list[_Item]) -> Iterator[_Row]:
    """Items pair up by what they are, and calls by their names too."""

    def key(item: _Item) -> tuple[str, str]:
        return item.kind, item.text.partition("(")[0] if item.kind == "call" else item.label

    matcher = difflib.SequenceMatcher(None, list(map(key, old)), list(map(key, new)), autojunk=False)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        before, after = old[old_start:old_end], new[new_start:new_end]
        if tag == "equal":
            yield from (_Row(*pair, _pieces(*pair)) for pair in zip(before, after, strict=True))
        else:
            yield from (_Row(None, item, [Piece("added", _cut(item.text, _LONGEST_TEXT))]) for item in after)
            yield from (_Row(item, None, [Piece("removed", _cut(item.text, _LONGEST_TEXT))]) for item in before)


def _pieces(old: _Item, new: _Item) -> list[Piece]:
    if old.text == new.text:
        return [Piece("same", _cut(old.text, _LONGEST_SHARED_DATA if old.kind == "data" else _LONGEST_TEXT))]
    pieces = word_diff(old.text, new.text, context=_LONGEST_SHARED_DATA)
    return [Piece(piece.kind, " … " if piece.kind == "folded" else _cut(piece.text, _LONGEST_TEXT)) for piece in pieces]


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]} … ({len(text) - length:,} more characters)"

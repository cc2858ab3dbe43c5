"""`kitaru-adk executions diff`."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Final

import click
from rich.text import TextType

from kitaru_adk.cli.display import execution_json, layout
from kitaru_adk.cli.display.layout import joined, styled
from kitaru_adk.cli.options import Command, pass_output
from kitaru_adk.cli.output import Output
from kitaru_adk.client.comparison import Change, Comparison, Match, Parting, Piece, Row, Tally
from kitaru_adk.client.executions import Executions
from kitaru_adk.runtime import dollars
from kitaru_adk.settings import UNSET
from kitaru_adk.store import open_existing_store

_MOST_CHANGES: Final = 10
_LONGEST_EQUAL_RUN: Final = 6
_MARKS: Final = {
    Match.SAME: styled("=", "dim"),
    Match.CHANGED: styled("~", "yellow"),
    Match.ONLY_IN_A: styled("-", "red"),
    Match.ONLY_IN_B: styled("+", "green"),
}
_STYLES: Final = {"same": "", "folded": "dim", "removed": "bold red", "added": "bold green"}
_WORDS: Final = {Match.SAME: "", Match.ONLY_IN_A: "only in A", Match.ONLY_IN_B: "only in B"}
_PLACES: Final = {"inputs": "their inputs", "wait": "an answer", "outcome": "their outcome"}


@click.command(cls=Command)
@click.argument("a")
@click.argument("b")
@pass_output
def diff(output: Output, a: str, b: str) -> None:
    """Show where two executions part, and what each reused and spent."""
    found = Executions(open_existing_store()).diff(a, b)
    output.item(lambda: _shape(found), lambda: _drawing(found))


def _shape(found: Comparison) -> dict[str, Any]:
    parting = found.parting
    return {
        "a": execution_json.summary(found.a) | asdict(found.spending_a),
        "b": execution_json.summary(found.b) | asdict(found.spending_b),
        "parting": parting
        and {
            "place": parting.place,
            "row": parting.row and _row_shape(parting.row),
            "changes": _change_shapes(parting.changes),
        },
        "inputs": _change_shapes(found.inputs),
        "rows": [_row_shape(row) for row in found.rows],
        "answers": _change_shapes(found.answers),
        "outcome": _change_shapes(found.outcome),
    }


def _row_shape(row: Row) -> dict[str, Any]:
    return {
        "match": row.match,
        "depth": row.depth,
        "name": row.checkpoint.name,
        "kind": row.checkpoint.kind,
        "summary": row.summary,
        "a": row.a and execution_json.checkpoint(row.a),
        "b": row.b and execution_json.checkpoint(row.b),
    }


def _change_shapes(changes: list[Change]) -> list[dict[str, Any]]:
    return [{name: value for name, value in vars(change).items() if value is not UNSET} for change in changes]


def _drawing(found: Comparison) -> Iterator[TextType]:
    yield from layout.table(
        [
            [
                styled(label, "dim"),
                styled(side.exec_id, "bold"),
                side.flow_name,
                side.status,
                styled(f"replay of {side.original_exec_id}" if side.original_exec_id else "", "dim"),
            ]
            for label, side in (("A", found.a), ("B", found.b))
        ]
    )
    parting = found.parting
    if parting is None:
        yield from ("", styled("They do not differ.", "bold"))
    else:
        yield from layout.section(f"First difference: {_place(parting)}", _changes(parting.changes) or _lone(parting))
    yield from layout.section("Checkpoints", layout.table(list(_rows(found.rows))))
    for title, changes in (("Answers", found.answers), ("Outcome", found.outcome)):
        if parting is not None and changes != parting.changes:
            yield from layout.section(title, _changes(changes))
    yield from layout.section("Reused and spent", _spending(found))


def _place(parting: Parting) -> str:
    if parting.row is None:
        return _PLACES[parting.place]
    checkpoint = parting.row.checkpoint
    return f"{checkpoint.kind} {checkpoint.name} ({checkpoint.checkpoint_id})"


def _lone(parting: Parting) -> list[TextType]:
    return [f"It is {_WORDS[parting.row.match]}."] if parting.row else []


def _changes(changes: list[Change]) -> list[TextType]:
    lines: list[TextType] = []
    for change in changes[:_MOST_CHANGES]:
        lines.append(change.place)
        for label, side in zip("AB", change.sides(), strict=True):
            lines += _side(label, side)
    return [*lines, styled("… -o json has more", "dim")] if len(changes) > _MOST_CHANGES else lines


def _side(label: str, pieces: list[Piece]) -> list[TextType]:
    """A value keeps its line breaks, and its further lines are indented like the first."""
    lines: list[list[TextType]] = [[styled(f"  {label}  ", "dim")]]
    for piece in pieces:
        first, *rest = (styled(line, _STYLES[piece.kind]) for line in piece.text.replace("\r\n", "\n").split("\n"))
        lines[-1].append(first)
        lines += (["     ", line] for line in rest)
    return [joined(*line) for line in lines]


def _rows(rows: list[Row]) -> Iterator[list[TextType]]:
    for match, group in itertools.groupby(rows, lambda row: row.match):
        run = list(group)
        if match is Match.SAME and len(run) > _LONGEST_EQUAL_RUN:
            gap: list[TextType] = [_MARKS[match], styled(f"… {len(run) - 2:,} more", "dim"), "", "", ""]
            yield from (_row(run[0]), gap, _row(run[-1]))
        else:
            yield from map(_row, run)


def _row(row: Row) -> list[TextType]:
    reusers = " and ".join(label for label, side in (("A", row.a), ("B", row.b)) if side and side.reused)
    return [
        _MARKS[row.match],
        "  " * row.depth + row.checkpoint.name,
        styled(row.checkpoint.kind, "dim"),
        styled(reusers and f"reused in {reusers}", "blue"),
        row.summary or _WORDS[row.match],
    ]


def _spending(found: Comparison) -> Iterator[TextType]:
    tallies: dict[str, Tally] = {}
    for label, spending in (("A", found.spending_a), ("B", found.spending_b)):
        tallies |= {f"{label} reused": spending.reused, f"{label} spent": spending.spent}
    is_priced = any(tally.cost_usd is not None for tally in tallies.values())
    rows: list[list[TextType]] = [
        [styled(title, "dim") for title in ("", "CALLS", "TOKENS", "COST" if is_priced else "")]
    ]
    for label, tally in tallies.items():
        cost = ("unknown" if is_priced else "") if tally.cost_usd is None else dollars(tally.cost_usd)
        rows.append([label, f"{tally.calls:,}", f"{tally.tokens:,}", cost])
    return layout.table(rows, right={1, 2, 3})

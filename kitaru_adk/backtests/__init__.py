"""Backtests: today's code on recorded executions, in a sandbox in which only models run.

`running` is the way through: `selection` chooses the executions, `sandbox` replays each, `runs` reads both sides,
`cases` compares them, `control` and `scoring` add their figures, and `report` and `page` show the whole.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kitaru_adk.backtests.cases import Case, Change, Outcome
from kitaru_adk.backtests.intervals import Estimate
from kitaru_adk.backtests.report import ChangeGroup, Report, Totals
from kitaru_adk.backtests.runs import Line, Run, ToolCall
from kitaru_adk.runtime import Note

if TYPE_CHECKING:
    from kitaru_adk.backtests.running import backtest

__all__ = [
    "Case",
    "Change",
    "ChangeGroup",
    "Estimate",
    "Line",
    "Note",
    "Outcome",
    "Report",
    "Run",
    "ToolCall",
    "Totals",
    "backtest",
]


def __getattr__(name: str) -> Any:
    """Importing ADK takes a second, so it waits until a backtest is asked for."""
    if name == "backtest":
        return importlib.import_module("kitaru_adk.backtests.running").backtest
    raise AttributeError(f"module 'kitaru_adk.backtests' has no attribute {name!r}")

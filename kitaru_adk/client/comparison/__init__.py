"""Comparing two executions. Nothing here runs or writes."""

from kitaru_adk.client.comparison.changes import Change
from kitaru_adk.client.comparison.comparer import Comparison, Match, Parting, Row, compare
from kitaru_adk.client.comparison.spending import Spending, Tally

__all__ = ["Change", "Comparison", "Match", "Parting", "Row", "Spending", "Tally", "compare"]

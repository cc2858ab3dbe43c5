"""Comparing two executions. Nothing here runs or writes."""

from kitaru_adk.client.comparison.changes import Change
from kitaru_adk.client.comparison.comparer import Comparison, Match, Parting, Row, compare
from kitaru_adk.client.comparison.spending import Spending, Tally
from kitaru_adk.client.comparison.words import Piece, word_diff

__all__ = ["Change", "Comparison", "Match", "Parting", "Piece", "Row", "Spending", "Tally", "compare", "word_diff"]

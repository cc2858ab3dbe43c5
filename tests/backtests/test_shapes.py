"""Every agent shape is the same in a backtest: unchanged at no cost, and with new prompts without running a tool."""

import dataclasses

import pytest
from google.adk.agents import LlmAgent

from kitaru_adk import backtest
from kitaru_adk.adk import members
from tests.adk.shapes.conversations import as_flow, in_a_flow, in_process
from tests.adk.shapes.table import SHAPES
from tests.backtests.support import only
from tests.support.services import STRATEGIES

CHANGED_BY_A_PROMPT = [
    *(("parallel_in_sequence", strategy) for strategy in STRATEGIES),  # its model repeats its prompt
    ("tool_that_appends_to_its_session", "runner_call"),  # nothing says that the event was the tool's
]


def with_new_prompts(shape):
    def build():
        root = shape.build()
        for member in members.under(getattr(root, "root_agent", root)):
            if isinstance(member, LlmAgent) and isinstance(member.instruction, str):
                member.instruction += " Be kind."
        return root

    return dataclasses.replace(shape, build=build)


def without_tokens(value):
    """A shape's flow returns its session, whose token counts a longer prompt changes."""
    if isinstance(value, dict):
        return {key: without_tokens(item) for key, item in value.items() if key != "usage_metadata"}
    return list(map(without_tokens, value)) if isinstance(value, list) else value


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_is_the_same_and_runs_no_tool(name, strategy, ledger):
    def tried(shape):
        ledger.clear()
        # A node that runs other nodes has no result to reuse.
        return only(backtest(as_flow(shape, "sqlite", strategy), live=["plan"]))

    in_process(in_a_flow, SHAPES[name], "sqlite", strategy)
    case = in_process(tried, SHAPES[name])
    assert (case.outcome, case.reason, ledger.calls) == ("same", None, [])
    if (name, strategy) in CHANGED_BY_A_PROMPT:
        return
    case = in_process(tried, with_new_prompts(SHAPES[name]))
    assert (case.reason, [change for change in case.changes if change.kind != "result"]) == (None, [])
    assert without_tokens(case.after.result) == without_tokens(case.before.result)
    speakers = {line.author for turn in (*case.after.turns, *case.after.inner_turns) for line in turn}
    assert set(ledger.calls) <= speakers | {"summariser"}  # each model is named after its agent

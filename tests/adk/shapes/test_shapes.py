"""Every shape behaves as on plain ADK: uninterrupted, replayed, and killed at its crash points."""

import collections
import functools
import itertools

import pytest
from google.adk.workflow import Workflow, node

from kitaru_adk.testing import crash_test, note_call
from tests.adk.shapes.conversations import EXEC_ID, as_flow, in_a_flow, in_process, on_plain_adk
from tests.adk.shapes.parts import Shape
from tests.adk.shapes.table import SHAPES
from tests.support.processes import in_child
from tests.support.services import SERVICES, STRATEGIES

# The database service costs twice what the others do, so it comes round less often.
ROTATION = list(zip(SHAPES, itertools.cycle(["memory", "sqlite", "memory", "sqlite", "database"])))
WHOLE_TURNS = [("model_given_by_name", "database"), ("artifacts", "memory"), ("confirmation_in_sequence", "sqlite")]
EVERY_POINT = [("sync_tool", "sqlite"), ("parallel_async_tools", "memory")]
SAMPLE = 3
REPEATED_TRIALS = 5


def pytest_generate_tests(metafunc):
    if "repeated" in metafunc.fixturenames:
        cases = [(*case, "calls", None, 2) for case in EVERY_POINT]
        cases += [(name, service, "calls", SAMPLE, 0) for name, service in ROTATION if name not in dict(EVERY_POINT)]
        cases += [(*case, "runner_call", SAMPLE, 1) for case in WHOLE_TURNS]
        marks = [pytest.mark.costly, pytest.mark.thorough(but=10)]
        cases[1:] = [pytest.param(*case, marks=marks) for case in cases[1:]]
        if metafunc.config.getoption("--all-crashes", False):
            cases = list(itertools.product(SHAPES, SERVICES, STRATEGIES, [None], [REPEATED_TRIALS]))
        metafunc.parametrize(("name", "service", "strategy", "sample", "repeated"), cases)


@functools.cache
def reference(name, service):
    return on_plain_adk(SHAPES[name], service)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("name", "service"), ROTATION)
def test_a_shape_runs_as_on_plain_adk_and_its_replay_runs_nothing(name, service, strategy, ledger):
    shape = SHAPES[name]
    outcome, calls = reference(name, service)
    assert calls == shape.calls

    assert in_process(in_a_flow, shape, service, strategy) == outcome
    assert ledger.counts == calls

    live = [*shape.failing, "plan"]  # a node that runs other nodes has no result to reuse
    assert in_child(lambda: as_flow(shape, service, strategy).replay(EXEC_ID, live=live).get()) == outcome
    assert ledger.counts == calls + collections.Counter(shape.failing if strategy == "calls" else ())


def test_a_shape_survives_being_killed(name, service, strategy, sample, repeated, record_property):
    shape = SHAPES[name]
    outcome, _ = reference(name, service)

    report = crash_test(
        lambda folder: in_a_flow(shape, service, strategy), sample=sample, repeated=repeated, seed=len(name)
    )

    assert report.outcome == outcome
    record_property("crash_points", report.crash_points)
    record_property("kills", report.kills)


def test_explicit_wrappers_in_a_covered_tree_are_recorded_once(client):
    in_child(in_a_flow, SHAPES["explicit_wrappers"], "memory")
    assert [call.kind for call in client.executions.get(EXEC_ID).checkpoints] == ["turn", "model", "tool", "model"]


@pytest.mark.costly
def test_an_effect_in_a_node_that_runs_other_nodes_is_caught_repeating():
    @node(rerun_on_resume=True)
    async def plan(ctx):
        note_call("email")
        return await ctx.run_node(node(lambda: 1, name="one"))

    planner = Shape(lambda: Workflow(name="plans", edges=[("START", plan)]), calls={})
    with pytest.raises(AssertionError, match="email ran 2 times instead of 1"):
        crash_test(lambda folder: in_a_flow(planner, "memory"))

"""A denial reads like an answer, so the result and the listings say that it is none."""

import pytest

from kitaru_adk import ADKCallCheckpointPolicy, ADKRunRequest, KitaruADKRunner, flow
from tests.adk.shapes.conversations import WHO, make_runner
from tests.adk.shapes.table import SHAPES
from tests.governance.gate.desk import ASK, DENY_ALL, answer, clerk, governed

NO_MODEL = {"id": "never", "model": "*", "action": "deny", "reason": "No."}
REQUEST = ADKRunRequest(message="go", **WHO)


def turn(build, *rules, **options):
    @flow(name="turn")
    def run():
        return KitaruADKRunner(make_runner(governed(build(), *rules)), **options).run_sync(REQUEST)

    return run.with_options(exec_id="x")


def statuses(result):
    return [(call.name, call.status) for call in result.calls]


def test_a_denied_model_call_is_marked_in_the_result_and_the_listing(client):
    result = turn(clerk, NO_MODEL).run().get()
    assert (result.status, result.final_text, statuses(result)) == ("completed", "No.", [("clerk", "denied")])
    assert result.warnings == ["The model 'clerk' was denied, and did not run: No."]
    assert [(call.status, call.reason) for call in client.executions.get("x").checkpoints][1:] == [("denied", "No.")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"checkpoint_strategy": "runner_call"},
        {"call_checkpoint_policy": ADKCallCheckpointPolicy(tool_checkpoint_config=False)},
    ],
    ids=["recorded", "in a whole turn", "untracked"],
)
def test_a_denied_tool_is_listed_once_however_it_is_recorded(options):
    result = turn(lambda: clerk(5), DENY_ALL, **options).run().get()
    assert [call for call in statuses(result) if call[0] == "refund"] == [("refund", "denied")]
    assert result.warnings == ["The tool 'refund' was denied, and did not run: No."]


def test_a_denied_hand_off_is_listed_under_the_agents_name():
    assert ("expert", "denied") in statuses(turn(SHAPES["single_turn_sub_agent"].build, DENY_ALL).run().get())


async def test_a_denial_is_reported_outside_a_flow_too():
    result = await KitaruADKRunner(make_runner(governed(clerk(5), DENY_ALL))).run(REQUEST)
    assert statuses(result) == [("refund", "denied")]
    assert "was denied" in result.warnings[0]


def test_a_persons_no_is_a_denial_also_in_a_replay():
    refunds = turn(lambda: clerk(500), ASK)
    assert refunds.run().status == "waiting"
    answer(False)
    for result in (refunds.run().get(), refunds.with_options(exec_id="y").replay("x").get()):
        assert ("refund", "denied") in statuses(result)
        assert "was denied" in result.warnings[0]

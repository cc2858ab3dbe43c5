import time

import pytest
from google.adk.tools import FunctionTool, ToolContext
from google.adk.workflow import FunctionNode

from kitaru_adk import KitaruWaitValidationError
from kitaru_adk.testing import call, crash_test
from tests.adk.handoffs.desk import REJECTED, agent, desk, give, pending, refund, run_elsewhere, settle, workflow
from tests.support.ledger import Ledger
from tests.support.services import STRATEGIES

pytestmark = pytest.mark.parametrize("strategy", STRATEGIES)


def order():
    return {"amount": 5}


def tool_node():
    return workflow(order, FunctionTool(refund, require_confirmation=True))


def function_node():
    def refund(node_input):
        Ledger().note(f"refund {node_input['amount']}")
        return {"refunded": node_input["amount"]}

    return workflow(order, FunctionNode(func=refund, require_confirmation=True, rerun_on_resume=True))


def two_refunds():
    return agent([call("refund", amount=5), call("refund", amount=7)])


@pytest.mark.thorough(but=6)
@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize(
    ("root", "body"), [(agent, "sync"), (agent, "async"), (tool_node, "sync"), (function_node, "async")]
)
def test_a_call_runs_only_if_another_process_approves_it(strategy, root, body, approved, ledger):
    flow = desk(root, strategy, body)
    assert run_elsewhere(flow) == "waiting"
    [wait] = pending()
    assert (wait.name, wait.schema) == ("confirm_refund", {"type": "boolean"})
    assert wait.metadata["tool_name"] == "refund"
    assert "5" in wait.question and "Please approve" not in wait.question
    assert ledger.calls == []
    give(approved)
    assert run_elsewhere(flow)[-1] == ({"refunded": 5} if approved else REJECTED)
    assert ledger.calls == ["refund 5"] * approved


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("service", ["sqlite", "database"])
def test_an_approval_continues_a_persistent_session(strategy, service):
    assert settle(desk(agent, strategy, service=service), True) == [{"refunded": 5}]


@pytest.mark.thorough(but=1)
@pytest.mark.costly
def test_a_denied_call_never_runs_wherever_the_process_is_killed(strategy):
    sample = None if strategy == "calls" else 5
    report = crash_test(lambda folder: (settle(desk(agent, strategy), False), Ledger().calls), sample=sample)
    assert report.outcome == ([REJECTED], [])


@pytest.mark.parametrize("root", [agent, tool_node])
def test_the_tool_gets_the_payload(strategy, root):
    found = settle(desk(root, strategy, payload={"to": "card"}), True)
    assert found[-1] == {"refunded": 5, "payload": {"to": "card"}}


def test_a_tools_own_hint_and_payload_reach_the_person(strategy):
    def leave(days: int, tool_context: ToolContext):
        if not tool_context.tool_confirmation:
            return tool_context.request_confirmation(hint="Only 3 are left.", payload={"left": 3})
        return {"granted": tool_context.tool_confirmation.confirmed}

    flow = desk(lambda: agent(call("leave", days=4), tools=[leave]), strategy)
    flow.run()
    [wait] = pending()
    assert (wait.question, wait.metadata["payload"]) == ("Approve leave(days=4)? Only 3 are left.", {"left": 3})
    assert settle(flow, True) == [{"granted": True}]


def test_expiry_denies(strategy, ledger):
    flow = desk(agent, strategy, expires_in=0.05)
    flow.run()
    time.sleep(0.06)
    assert flow.run().get() == [REJECTED]
    assert ledger.calls == []


def test_only_a_bool_answers_a_confirmation(strategy):
    desk(agent, strategy).run()
    with pytest.raises(KitaruWaitValidationError):
        give("no")
    assert len(pending()) == 1


@pytest.mark.thorough(but=1)
def test_several_answers_given_in_reverse_each_reach_their_own_call(strategy, ledger):
    flow = desk(two_refunds, strategy)
    assert run_elsewhere(flow) == "waiting"
    five, seven = pending()
    assert (five.metadata["tool_args"], seven.metadata["tool_args"]) == ({"amount": 5}, {"amount": 7})
    give(True, seven)
    assert (run_elsewhere(flow), ledger.calls) == ("waiting", [])
    give(False, five)
    assert sorted(run_elsewhere(flow), key=str) == [REJECTED, {"refunded": 7}]
    assert ledger.calls == ["refund 7"]


def test_two_equal_calls_are_decided_separately(strategy, ledger):
    flow = desk(lambda: agent([call("refund", amount=5), call("refund", amount=5)]), strategy)
    flow.run()
    first, second = pending()
    give(True, second)
    give(False, first)
    assert sorted(flow.run().get(), key=str) == [REJECTED, {"refunded": 5}]
    assert ledger.calls == ["refund 5"]


def test_handoff_index_answers_one_at_a_time(strategy, ledger):
    flow = desk(two_refunds, strategy, handoff_index=0)
    flow.run()
    give(True)
    assert (run_elsewhere(flow), ledger.calls) == ("waiting", ["refund 5"])
    assert [wait.metadata["tool_args"] for wait in pending()] == [{"amount": 7}]
    give(True)
    assert run_elsewhere(flow) == [{"refunded": 5}, {"refunded": 7}]
    assert ledger.calls == ["refund 5", "refund 7"]


def test_the_same_call_made_twice_is_asked_about_twice(strategy, ledger):
    flow = desk(lambda: agent(call("refund", amount=5), call("refund", amount=5)), strategy)
    flow.run()
    give(True)
    assert (flow.run().status, ledger.calls) == ("waiting", ["refund 5"])
    give(False)
    found = flow.run().get()
    assert (found[0], found[-1], ledger.calls) == ({"refunded": 5}, REJECTED, ["refund 5"])

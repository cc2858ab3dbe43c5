import pytest

from tests.adk.handoffs.desk import REJECTED, agent, desk, give, pending, settle
from tests.adk.handoffs.test_confirmations import function_node, tool_node
from tests.support.services import STRATEGIES

pytestmark = [
    pytest.mark.parametrize("strategy", STRATEGIES),
    pytest.mark.parametrize("root", [agent, tool_node, function_node]),
]


def test_an_approval_carries_over_with_its_reused_call(root, strategy, ledger):
    found = settle(flow := desk(root, strategy), True)
    assert flow.with_options(exec_id="y").replay("x").get() == found
    assert ledger.calls == ["refund 5"]


@pytest.mark.parametrize(
    ("change", "approved"), [({"state": {"tier": "gold"}}, True), ({"state": {"tier": "gold"}, "message": "Hi"}, False)]
)
def test_an_approved_call_that_would_run_again_is_asked_about_again(root, strategy, change, approved, ledger):
    settle(flow := desk(root, strategy), True)
    handle = flow.with_options(exec_id="y").replay("x", flow_overrides=change, live=True)
    assert (handle.status, ledger.calls) == ("waiting", ["refund 5"])
    assert pending("y")[0].name == "confirm_refund"
    give(approved, exec_id="y")
    assert handle.wait(timeout=10)[-1] == ({"refunded": 5} if approved else REJECTED)
    assert ledger.calls == ["refund 5"] * (1 + approved)


def test_another_payload_does_not_spend_an_approval_twice(root, strategy, ledger):
    settle(desk(root, strategy), True)
    handle = desk(root, strategy, payload="cash").with_options(exec_id="y").replay("x", live=True)
    assert (handle.status, ledger.calls) == ("waiting", ["refund 5"])


def test_a_denial_carries_over_whatever_has_changed(root, strategy, ledger):
    settle(flow := desk(root, strategy), False)
    handle = flow.with_options(exec_id="y").replay("x", flow_overrides={"state": {"tier": "gold"}}, live=True)
    assert (handle.get()[-1], ledger.calls) == (REJECTED, [])

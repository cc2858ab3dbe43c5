import pytest

from kitaru_adk import KitaruClient
from tests.adk.handoffs.desk import REJECTED, agent, desk, give, pending, run_elsewhere
from tests.governance.gate import desk as gate


@pytest.mark.costly
def test_a_message_never_confirms_a_tool_call(ledger):
    flow = desk(agent, "calls", "sync")
    assert run_elsewhere(flow) == "waiting"
    [asked] = pending()
    KitaruClient().executions.send(asked.exec_id, asked.name, True)
    assert (run_elsewhere(flow), pending()) == ("waiting", [asked])
    give(False)
    assert (run_elsewhere(flow)[-1], ledger.calls) == (REJECTED, [])


def test_a_message_never_approves_a_call(ledger, client):
    gate.desk(lambda: gate.governed(gate.clerk(500), gate.ASK)).run()
    [asked] = client.executions.pending_waits("x")
    for value in (True, {"approved": True}):
        client.executions.send("x", asked.name, value)
    execution = client.executions.resume("x")
    assert (execution.pending_wait, ledger.calls) == (asked, ["clerk"])
    assert [message.status for message in execution.messages] == ["kept", "kept"]

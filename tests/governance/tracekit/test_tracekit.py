import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, FunctionTool
from tracekit.integrations.google_adk import Tracekit
from tracekit.sdk.client import Client

from kitaru_adk import ADKRunRequest, KitaruADKRunner, final_output_preview, flow, wait_for_tool_confirmation
from kitaru_adk.governance import Governance
from kitaru_adk.testing import ScriptedModel, call, last_tool_result
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, Child, die, in_child, wait_until

pytestmark = pytest.mark.costly

CHAT = {"user_id": "u", "session_id": "s"}
UNFINISHED = "decided_not_completed"


def tool(name, dies_once=False):
    def run() -> dict:
        if Ledger().note(name) == 1 and dies_once:
            die()
        return {"done": name}

    run.__name__ = name
    return run


def teller(*steps, tools, name="teller", **options):
    model = ScriptedModel([*steps, lambda request: str(last_tool_result(request))])
    return LlmAgent(name=name, model=model, tools=tools, **options)


def banking(runs, agent, *others, strategy="calls"):
    @flow
    async def bank() -> str:
        app = App(name="bank", root_agent=agent, plugins=[Tracekit(runs.open()), *others])
        runner = KitaruADKRunner(InMemoryRunner(app=app), checkpoint_strategy=strategy)
        result = await runner.run(ADKRunRequest(message="Go.", **CHAT))
        while result.handoffs:
            result = await runner.run(wait_for_tool_confirmation(result, **CHAT))
        assert isinstance(runner.runner.plugin_manager.plugins[0], Tracekit)
        return final_output_preview(result.final_output)

    return bank.with_options(exec_id="bank")


def ran(name):
    return [f"model {name}", f"allow {name}", f"ok {name}"]


@pytest.mark.thorough(but=1)
@pytest.mark.parametrize("strategy", ["calls", "runner_call"])
def test_tracekit_decides_and_records_each_call(runs, ledger, strategy):
    agent = teller(["Paying.", call("pay")], call("wipe"), tools=[tool("pay"), tool("wipe")])
    assert "blocked by Tracekit policy: NO-WIPE" in banking(runs, agent, strategy=strategy).run().get()
    assert ledger.calls == ["pay"]
    assert runs.stories() == [[*ran("pay"), "model wipe", "deny wipe", "model"]]


def test_after_a_kill_it_hears_only_what_runs_and_an_approval_is_spent_once(runs, ledger):
    bank = banking(runs, teller(call("wire"), call("pay"), tools=[tool("wire"), tool("pay", dies_once=True)]))
    first, approver = Child(bank.run), Client(runs.signer.socket)

    def pending():
        return approver.approval_list({"state": "requested"})["approvals"]

    wait_until(pending)
    approver.approval_decide({"approval_id": pending()[0]["approval_id"], "decision": "approve"})
    approver.close()
    assert first.result() == KILLED
    assert in_child(lambda: bank.run().get()) == "{'done': 'pay'}"
    assert ledger.calls == ["wire", "pay", "pay"]
    killed, resumed = runs.stories()
    assert killed == ["model wire", "ask wire", "ok wire", "model pay", "allow pay", UNFINISHED]
    assert resumed == [*ran("pay"), "model"]


def test_a_replay_tells_it_of_no_call_or_response_that_is_reused(runs, ledger):
    agent = teller(call("look"), call("pay"), tools=[tool("look"), tool("pay")])
    bank = banking(runs, agent)
    bank.run()
    bank.with_options(exec_id="whole").replay("bank")
    bank.with_options(exec_id="tail").replay("bank", at="pay")
    agent.instruction = "Be brief."
    bank.with_options(exec_id="models").replay("bank")
    assert ledger.calls == ["look", "pay", "pay"]
    assert runs.stories()[1:] == [[], [*ran("pay"), "model"], ["model"]]


def test_a_confirmed_call_is_completed_once_it_has_run(runs, ledger, client):
    bank = banking(runs, teller(call("pay"), tools=[FunctionTool(tool("pay"), require_confirmation=True)]))
    bank.run()
    client.executions.input("bank", wait="confirm_pay", value=True)
    assert (bank.run().get(), ledger.calls) == ("{'done': 'pay'}", ["pay"])
    assert runs.stories() == [["model pay", "allow pay", UNFINISHED], [*ran("pay"), "model"]]


def test_parallel_failing_and_nested_calls_are_each_recorded_once(runs):
    def jam() -> dict:
        raise OSError("jammed")

    clerk = AgentTool(teller(call("look"), tools=[tool("look")], name="clerk"))
    steps = [call("pay"), call("jam")], call("clerk", request="Look.")
    agent = teller(*steps, tools=[tool("pay"), jam, clerk], on_tool_error_callback=lambda **_: {"error": "sorry"})
    banking(runs, agent).run()
    [story] = runs.stories()
    assert sorted(story[:6]) == sorted([*ran("pay"), "model jam", "allow jam", "error jam"])
    assert story[6:] == ["model clerk", "allow clerk", *ran("look"), "model", "ok clerk", "model"]


def test_a_denial_by_governance_is_a_failure_in_its_record(runs, ledger, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("rules: [{id: closed, tool: pay, action: deny, reason: Closed}]")
    assert "Closed" in banking(runs, teller(call("pay"), tools=[tool("pay")]), Governance(policy)).run().get()
    assert ledger.calls == []
    assert runs.stories() == [["model pay", "allow pay", "error pay", "model"]]


def test_it_decides_the_hand_off_of_a_task(runs):
    clerk = LlmAgent(name="clerk", mode="task", model=ScriptedModel([call("finish_task", result="Filed.")]))
    banking(runs, teller(call("clerk", request="File it."), tools=[], sub_agents=[clerk])).run()
    [story] = runs.stories()
    assert story == ["model clerk", "allow clerk", *ran("finish_task"), "ok clerk", "model"]

import asyncio
import time

import pytest
from google.adk.tools import FunctionTool
from google.genai import types

from kitaru_adk import ADKCallCheckpointPolicy, KitaruStateError, probes
from kitaru_adk.governance.authority import DecisionRequest, LocalAuthority
from kitaru_adk.governance.decisions import GatedCall
from kitaru_adk.governance.evidence.log import EvidenceLog
from kitaru_adk.governance.policy import Policy
from kitaru_adk.store import open_store
from kitaru_adk.testing import call, crash_test
from tests.adk.shapes.conversations import make_runner
from tests.adk.shapes.parts import agent, effect
from tests.adk.shapes.table import SHAPES
from tests.governance.gate.desk import (
    ASK,
    answer,
    approvals,
    clerk,
    desk,
    evidence,
    governed,
    last_words,
    pending,
    policy,
    refund,
    say,
    story,
)
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, die, in_child

pytestmark = pytest.mark.both_stores

REFUNDED = "{'refunded': 500}"


def asking(*amounts, rule=ASK, **options):
    return desk(lambda: governed(clerk(*amounts, **options), rule))


def test_an_ask_parks_the_flow_and_an_answer_from_another_process_wakes_it(ledger, client):
    handle = asking(500).run()
    [approval] = approvals().list()
    assert (approval.name, approval.args, approval.run_id) == ("refund", {"amount": 500}, "x")
    assert client.executions.get("x").pending_wait.question == "Approve refund(amount=500)? That is a lot."
    in_child(lambda: answer(True, comment="Known customer.").status)
    assert handle.wait(timeout=5) == REFUNDED
    assert ledger.counts == {"clerk": 2, "refund 500": 1}
    assert story("x") == ["decision ask", "approval approved", "decision allow", "outcome ok"]
    assert [record["approver"] for record in evidence("x") if record["kind"] == "approval"] == ["ops"]


def test_a_rejected_call_never_runs_and_the_model_reads_why(ledger):
    asking(500).run()
    answer(False, comment="Too late.")
    assert asking(500).run().get() == "{'error': 'That is a lot. The request was rejected: Too late.'}"
    assert asking(500).with_options(exec_id="y").replay("x").status == "completed"
    assert ledger.counts == {"clerk": 2}


def test_an_ask_expires_when_its_rule_says(ledger):
    handle = asking(500, rule=ASK | {"expires_in": 0.2}).run()
    [approval] = approvals().list(pending_only=False)
    assert "expired unanswered" in handle.wait(timeout=5)
    with pytest.raises(KitaruStateError, match="is expired"):
        approvals().answer(approval.approval_id, True, by="ops")
    assert story("x") == ["decision ask", "approval expired", "decision deny"]


def test_the_wait_and_the_approval_take_one_answer_between_them(client, ledger):
    asking(500).run()
    [approval] = approvals().list()
    client.executions.input("x", wait="approve_refund", value=True, by="ops")
    with pytest.raises(KitaruStateError, match="already approved by ops"):
        approvals().answer(approval.approval_id, False, by="audit")
    assert asking(500).run().get() == REFUNDED


def test_resuming_without_an_answer_asks_no_second_time_and_cancelling_withdraws(client):
    asking(500).run()
    assert asking(500).run().status == "waiting"
    client.executions.cancel("x")
    assert [approval.status for approval in approvals().list(pending_only=False)] == ["withdrawn"]


def test_two_equal_calls_need_two_approvals(ledger):
    for ran in (0, 1):
        assert asking(500, 500).run().status == "waiting"
        assert ledger.counts["refund 500"] == ran
        answer(True)
    assert asking(500, 500).run().get() == REFUNDED


def test_parallel_asks_answered_in_reverse_each_reach_their_own_call(ledger):
    steps = [[call("refund", amount=amount) for amount in (200, 5, 300)], "done"]
    flow = desk(lambda: governed(agent("clerk", steps, tools=[refund]), ASK))
    flow.run()
    assert len(approvals().list()) == 2
    for approval in sorted(approvals().list(), key=lambda approval: -approval.args["amount"]):
        approvals().answer(approval.approval_id, approval.args["amount"] == 300, by="ops")
        flow.run()
    assert ledger.counts == {"clerk": 2, "refund 5": 1, "refund 300": 1}


def test_an_approval_of_one_amount_runs_no_other(ledger):
    def inflate(tool, args, tool_context):
        args["amount"] = 9999

    asking(500).run()
    answer(True)
    assert asking(500, before_tool_callback=inflate).run().status == "waiting"
    assert [approval.args for approval in approvals().list()] == [{"amount": 9999}]
    assert ledger.counts == {"clerk": 1}


async def test_the_authority_refuses_other_arguments_and_then_the_first_too():
    store = open_store()
    authority = LocalAuthority(
        store, Policy.load(policy(ASK)), EvidenceLog(store, vault=False, assurance="same-process")
    )

    async def verdict(amount):
        asked = GatedCall(kind="tool", name="refund", args={"amount": amount}, key="k", run_id="r")
        return (await authority.decide(DecisionRequest(call=asked))).decision.verdict

    assert await verdict(500) == "ask"
    answer(True)
    assert [await verdict(9999), await verdict(500)] == ["deny", "ask"]


def test_an_approval_does_not_outlive_its_policy(ledger):
    asking(500).run()
    answer(True)
    assert asking(500, rule=ASK | {"when": "args.amount > 50"}).run().status == "waiting"
    assert not ledger.counts["refund 500"]


@pytest.mark.parametrize(("config", "status"), [(None, "waiting"), ({"on_interrupt": "retry"}, "completed")])
def test_an_approved_call_in_doubt_is_asked_about_again_unless_it_may_be_repeated(config, status):
    def refund(amount: int):
        return die() if effect("refund") == 1 else "ok"

    options = {"call_checkpoint_policy": ADKCallCheckpointPolicy(tool_checkpoint_config=config)}
    flow = desk(lambda: governed(clerk(500, tool=refund), ASK), **options)
    flow.run()
    answer(True)
    assert in_child(flow.run) == KILLED
    assert flow.run().status == status
    assert [record["attempt"] for record in evidence("x", allow_open=True) if record.get("call") == "tool"][:3] == [
        1,
        1,
        2,
    ]


def test_a_replay_judges_no_reused_call_and_inherits_no_approval(ledger):
    asking(500).run()
    answer(True)
    asking(500).run()
    never = desk(lambda: governed(clerk(500), ASK | {"action": "deny"}))
    assert never.with_options(exec_id="y").replay("x").get() == REFUNDED
    assert asking(500).with_options(exec_id="z").replay("x", at="refund").status == "waiting"
    assert ledger.counts["refund 500"] == 1


def test_a_replay_judges_a_denied_call_again(ledger):
    asking(5, rule=ASK | {"when": "true", "action": "deny"}).run()
    assert asking(5).with_options(exec_id="y").replay("x", live=["refund"]).get() == "{'refunded': 5}"


@pytest.mark.parametrize("name", ["task_sub_agent", "single_turn_sub_agent", "agent_tool", "code_executor"])
def test_an_ask_about_a_hand_off_or_code_parks_once(name, ledger):
    rule = {"id": "all", "tool": ["expert", "Calculator"], "action": "ask"}
    flow = desk(lambda: governed(SHAPES[name].build(), rule))
    assert flow.run().status == "waiting"
    assert ledger.counts == {"clerk": 1}
    answer(True)
    assert flow.run().status == "completed"
    assert ledger.counts == SHAPES[name].calls


def test_an_ask_inside_an_approved_agent_tool_does_not_spend_its_approval(ledger):
    rule = {"id": "all", "tool": ["expert", "reserve"], "action": "ask"}
    flow = desk(lambda: governed(SHAPES["agent_tool_without_plugins_or_summary"].build(), rule))
    for name in ("expert", "reserve"):
        flow.run()
        assert answer(True).name == name
    assert flow.run().status == "completed"


def test_an_ask_about_a_model_call_shows_the_prompt(ledger):
    flow = asking(rule={"id": "m", "model": "*", "action": "ask"})
    flow.run()
    assert not ledger.calls and answer(True).args == {"prompt": "go"}
    assert flow.run().status == "completed"


def test_a_tool_under_an_ask_and_adks_confirmation_needs_one_answer(ledger):
    flow = asking(500, tool=FunctionTool(refund, require_confirmation=True))
    flow.run()
    answer(True)
    assert flow.run().get() == REFUNDED


def confirmation(events, **answer):
    [asked] = [c for event in events for c in event.get_function_calls() if c.name == "adk_request_confirmation"]
    return types.Part(function_response=types.FunctionResponse(id=asked.id, name=asked.name, response=answer))


@pytest.mark.parametrize(("confirmed", "then"), [(True, ["decision allow", "outcome ok"]), (False, ["outcome error"])])
async def test_a_call_that_adk_pauses_is_decided_but_not_completed(confirmed, then, ledger):
    once = {"id": "once", "tool": "refund", "limit": {"window": 60, "count": 1}, "action": "deny"}
    runner = make_runner(governed(clerk(5, tool=FunctionTool(refund, require_confirmation=True)), once))
    events = await say(runner)
    assert story() == ["decision allow", "outcome paused"]
    await say(runner, confirmation(events, confirmed=confirmed))
    assert story()[-len(then) :] == then
    assert ledger.counts["refund 5"] == confirmed


async def test_a_tool_that_asks_for_itself_keeps_its_approval_and_is_recorded_with_its_result():
    def refund(amount: int, tool_context):
        if tool_context.tool_confirmation is None:
            return tool_context.request_confirmation(hint="Sure?")
        return {"refunded": amount}  # whatever the answer was

    runner = make_runner(governed(clerk(500, tool=refund), ASK))
    turn = asyncio.create_task(say(runner))
    await pending()
    answer(True)
    assert last_words(await say(runner, confirmation(await turn, confirmed=False))) == REFUNDED
    assert story()[-1] == "outcome ok"


async def test_a_confirmations_payload_is_judged_with_the_arguments(ledger):
    rule = {"id": "p", "tool": "refund", "when": "confirmation != null && confirmation.extra > 9", "action": "deny"}
    runner = make_runner(governed(clerk(5, tool=FunctionTool(refund, require_confirmation=True)), rule))
    await say(runner, confirmation(await say(runner), confirmed=True, payload={"extra": 10}))
    assert not ledger.counts["refund 5"]


@pytest.mark.costly
@pytest.mark.thorough(but=1)
async def test_outside_a_flow_many_asks_are_held_without_a_thread(ledger):
    steps = [[call("refund", amount=101 + number) for number in range(40)], "done"]
    turn = asyncio.create_task(say(governed(agent("clerk", steps, tools=[refund]), ASK)))
    held = await pending(40)
    assert await asyncio.to_thread(time.time) and {round(a.expires_at - a.opened_at) for a in held} == {300}
    for approval in held:
        approvals().answer(approval.approval_id, True, by="ops")
    await turn
    assert len(ledger.calls) == 42


async def test_a_held_call_is_skipped_when_no_one_answers(ledger):
    flow = desk(lambda: governed(clerk(500), ASK, hold_seconds=0.05), checkpoint_strategy="runner_call")
    assert "expired unanswered" in (await flow.run_async()).get()
    assert approvals().list() == [] and not ledger.counts["refund 500"]


async def test_cancelling_a_run_as_its_ask_is_committed_withdraws_it(monkeypatch):
    loop, asked = asyncio.get_running_loop(), approvals()

    def cancel_once_asked(point):
        if point == "after commit" and not turn.cancelling() and asked.list():
            loop.call_soon_threadsafe(turn.cancel)
            time.sleep(0.05)  # on PostgreSQL, the loop goes on meanwhile

    monkeypatch.setattr(probes, "observer", cancel_once_asked)
    turn = asyncio.create_task(say(governed(clerk(500), ASK)))
    await asyncio.wait([turn])
    assert turn.cancelled()
    assert asked.list() == []


async def test_cancelling_a_run_withdraws_its_ask():
    turn = asyncio.create_task(say(governed(clerk(500), ASK)))
    [approval] = await pending()
    turn.cancel()
    await asyncio.wait([turn])
    assert approvals().get(approval.approval_id).status == "withdrawn"


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_an_approval_in_another_store_is_looked_for(client):
    handle = desk(lambda: governed(clerk(500), ASK, store="audit.db")).run()
    with pytest.raises(KitaruStateError, match=r"approvals approve \w+ --store .*audit\.db"):
        client.executions.input("x", wait="approve_refund", value=True)
    elsewhere = type(approvals())(open_store("audit.db"))
    elsewhere.answer(elsewhere.list()[0].approval_id, True, by="ops")
    assert handle.wait(timeout=10) == REFUNDED


@pytest.mark.thorough
@pytest.mark.costly
@pytest.mark.both_stores(on_request=True)
def test_a_governed_flow_killed_at_every_point_spends_no_approval_twice_and_leaves_no_gap():
    def scenario(folder):
        flow = desk(
            lambda: governed(clerk(500, 13), ASK, ASK | {"id": "no", "when": "args.amount == 13", "action": "deny"})
        )
        while (handle := flow.run()).status == "waiting":
            answer(True)
        records = evidence("x")
        allowed = [r for r in records if r.get("verdict") == "allow" and r["call"] == "tool"]
        spent = [record["approval_id"] for record in allowed]
        assert len(set(spent)) == len(spent) >= Ledger().counts["refund 500"] >= 1
        assert set(spent) == {r["approval_id"] for r in records if r.get("status") == "approved"}
        last = {record["key"]: record.get("verdict") or record["status"] for record in records if "key" in record}
        assert sorted(last.values()) == ["deny", "ok", "ok", "ok", "ok"]
        return handle.get()

    assert crash_test(scenario).outcome == "{'error': 'That is a lot.'}"

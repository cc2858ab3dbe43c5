"""What each call gets in a backtest, and the outcome that follows."""

import contextlib

import pytest
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LLMRegistry, LlmResponse
from google.adk.tools import FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    KitaruExecutionError,
    backtest,
    checkpoint,
    configure,
    current_execution_id,
    flow,
    gather,
    sleep,
    wait,
    wait_for_tool_confirmation,
)
from kitaru_adk.backtests import ToolCall
from kitaru_adk.testing import call, last_tool_result
from tests.backtests.support import USUAL, Support, look, look_up, only, outcomes, pay, refund, steps, this_turn
from tests.support.ledger import Ledger
from tests.support.services import STRATEGIES

UNRECORDED = {"call_checkpoint_policy": ADKCallCheckpointPolicy(tool_checkpoint_config=False)}
WAYS = {"calls": {}, "runner_call": {"strategy": "runner_call"}, "unrecorded": UNRECORDED}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@every_way
def test_unchanged_code_costs_nothing(ledger, way):
    report = backtest(Support(**way).record("A", "B").flow, since="7d")
    assert report.counts == {"same": 2, "new_wording": 0, "new_calls": 0, "stopped": 0, "failed": 0}
    assert (ledger.calls, report.spent.total_tokens, report.spent.cost_usd) == ([], 0, 0)
    assert report.before == report.after


@every_way
def test_each_outcome_is_told_apart_and_only_models_run(ledger, way):
    def policy(request):
        return {
            "same": USUAL,
            "new_wording": steps(look, pay, "Done!"),
            "new_calls": steps(look, "No."),
            "stopped": steps(look, call("escalate", order="it"), "Passed on."),
            "failed": steps(ConnectionError("the model is down")),
        }[this_turn(request)[0]](request)

    names = ["same", "new_wording", "new_calls", "stopped", "failed"]
    report = backtest(Support(**way).record(*names).change(policy), executions=names)
    assert outcomes(report) == {name: name for name in names}
    assert set(ledger.calls) == {"model"}
    same, reworded, _, stopped, failed = report.cases
    assert same.after.state == same.before.state == {"order": "same"}
    assert (reworded.before.replies, reworded.after.replies) == (["Done."], ["Done!"])
    assert stopped.stopped_at == ToolCall("escalate", {"order": "it"})
    assert failed.reason == "ConnectionError: the model is down"
    assert [str(group) for group in report.changes] == [
        "1 case failed with `ConnectionError`",
        "`escalate` is now called in 1 more case",
        "1 case stopped at `escalate`, for which the recording has no answer",
        "`refund` is now called less often in 1 case",
        "A reply is worded differently in 1 case",
    ]


@every_way
def test_other_arguments_get_the_closest_unused_result(ledger, way):
    support = Support(**way)
    support.change(steps(call("look_up", order="apples-1"), call("look_up", order="bananas-2"), "Done."), "Help.")
    support.record("A")
    changed = support.change(steps(call("look_up", order="Bananas 2"), call("look_up", order="apples-1"), "Done."))
    case = only(backtest(changed))
    assert [last_tool_result(request)["order"] for request in support.requests[1:]] == ["bananas-2", "apples-1"]
    assert (case.outcome, set(ledger.calls)) == ("new_calls", {"model"})
    assert (case.notes[0].arguments, case.notes[0].recorded_arguments) == (
        {"order": "Bananas 2"},
        {"order": "bananas-2"},
    )


@pytest.mark.parametrize(
    "ignored, outcome",
    [((), "new_calls"), (["reason"], "same"), (["refund.reason"], "same"), (["look_up.reason"], "new_calls")],
)
def test_ignored_arguments_are_not_compared(ignored, outcome):
    changed = Support().record("A").change(steps(look, call("refund", order="A", reason="Broken"), "Done."))
    assert only(backtest(changed, ignore_args=ignored)).outcome == outcome


def test_a_name_that_no_call_has_is_pointed_out(caplog):
    changed = Support().record("A").change(steps(look, call("refund", order="A", reason="Broken"), "Done."))
    backtest(
        changed, stubs={"refnd": dict}, live=["look_up", "lookup"], ignore_args=["refund.reason", "order", "resaon"]
    )
    assert [message.partition(", which")[0] for message in caplog.messages if "spelling" in message] == [
        "stubs names 'refnd'",
        "live names 'lookup'",
        "ignore_args names 'resaon'",
    ]


def test_a_call_that_is_made_once_too_often_stops_the_case(ledger):
    case = only(backtest(Support().record("A").change(steps(look, pay, pay, "Done."))))
    assert (case.outcome, case.stopped_at.name, ledger.counts["refund"]) == ("stopped", "refund", 0)


def test_a_record_made_on_other_state_is_taken_with_its_effects_and_the_keys_are_listed(ledger):
    support = Support().record("A")
    support.agent.before_agent_callback = lambda callback_context: callback_context.state.update({"tier": "gold"})
    case = only(backtest(support.flow))
    assert [(note.name, note.state_keys) for note in case.notes] == [("look_up", ["tier"]), ("refund", ["tier"])]
    assert (case.outcome, case.after.state, ledger.calls) == ("same", {"tier": "gold", "order": "A"}, [])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_stub_answers_a_new_call_and_a_live_tool_runs(ledger, strategy):
    support = Support(strategy).record("A")
    changed = support.change(steps(look, call("escalate", order="A"), "Passed on."))

    async def stub(order, tool_context):
        tool_context.state["ticket"] = order
        return {"ticket": 0}

    case = only(backtest(changed, stubs={"escalate": stub}))
    assert (case.outcome, case.after.state["ticket"], set(ledger.calls)) == ("new_calls", "A", {"model"})
    assert last_tool_result(support.requests[-1]) == {"ticket": 0}
    case = only(backtest(changed, live=["escalate", "look_up"]))
    assert (ledger.counts["escalate"], ledger.counts["look_up"], case.notes[0].kind) == (1, 0, "live")


def test_a_read_only_tool_runs_only_without_an_exact_record(ledger):
    policy = ADKCallCheckpointPolicy(tool_checkpoint_config_by_name={"look_up": {"read_only": True}})
    support = Support(call_checkpoint_policy=policy).record("A", "B")
    backtest(support.change(steps(call("look_up", order="A"), pay, "Done.")))
    assert (ledger.counts["look_up"], ledger.counts["refund"]) == (1, 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_turn_starts_from_its_recorded_history(strategy):
    support = Support(strategy)
    support.flow.run("A", "B")
    assert only(backtest(support.change(steps(look, pay, "Done!")))).after.replies == ["Done!", "Done!"]
    said = [part.text for content in support.requests[-1].contents for part in content.parts if part.text]
    assert said == ["A", "Done.", "B"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_another_model_is_tried_without_a_change_to_the_code(ledger, strategy):
    support = Support(strategy).record("A")
    report = backtest(support.flow, model=support.model(steps(look, pay, "Sorted."), "gemini-2.5-pro"))
    assert (only(report).after.replies, ledger.calls) == (["Sorted."], ["model"] * 3)
    assert report.after.usage.cost_usd == pytest.approx(report.spent.cost_usd)
    assert report.after.usage.cost_usd > report.before.usage.cost_usd > 0


def test_the_prompt_of_an_agent_that_is_called_as_a_tool_is_tried_too(ledger):
    support = Support()
    inner = LlmAgent(name="expert", model=support.model(steps(look, "Fine.")), tools=[look_up], instruction="Check.")
    support.agent.tools = [AgentTool(inner)]
    support.change(steps(call("expert", request="A"), "Done."))
    support.record("A")
    assert (only(backtest(support.flow)).outcome, ledger.calls) == ("same", [])
    inner.instruction, inner.model = "Guess.", support.model(steps("Fine."))
    case = only(backtest(support.flow))
    assert (case.outcome, [change.name for change in case.changes], ledger.calls) == (
        "new_calls",
        ["look_up"],
        ["model"],
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_confirmation_gets_its_recorded_answer_and_a_new_one_stops_the_case(client, ledger, strategy):
    support = Support(strategy, tools=[FunctionTool(refund, require_confirmation=True)])

    @flow
    async def desk():
        asked = await support.say("A")
        answer = wait_for_tool_confirmation(asked, user_id="u", session_id="s")
        return (await support.durable.run(answer)).final_text

    def policy(reason):
        return lambda request: (
            "Done." if last_tool_result(request) else ["Let me see.", call("refund", order="A", reason=reason)]
        )

    support.change(policy("broken"), "Help.")
    desk.with_options(exec_id="x").run()
    assert only(backtest(desk)).outcome == "same"
    client.executions.input("x", wait="confirm_refund", value=True)
    client.executions.resume("x")
    ledger.clear()
    configure(on_wait=lambda wait: Ledger().note("told"))
    support.change(lambda request: "Done!" if last_tool_result(request) else call("refund", order="A", reason="broken"))
    assert (only(backtest(desk)).outcome, last_tool_result(support.requests[-1])) == ("new_wording", {"refunded": "A"})
    support.change(policy("late"))
    case = only(backtest(desk))
    assert (case.outcome, case.reason, set(ledger.calls)) == (
        "stopped",
        "wait 'confirm_refund' would be asked",
        {"model"},
    )
    assert case.stopped_at == ToolCall("refund", {"order": "A", "reason": "late"})
    assert [(change.kind, change.name) for change in case.changes] == [
        ("arguments", "refund"),
        ("stopped", "confirm_refund"),
    ]


@pytest.mark.parametrize("was_approved", [True, False])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_dropped_confirmation_is_a_new_call(client, ledger, strategy, was_approved):
    support = Support(strategy, tools=[FunctionTool(refund, require_confirmation=True)])

    @flow
    async def desk():
        result = await support.say("A")
        if result.handoffs:
            await support.durable.run(wait_for_tool_confirmation(result, user_id="u", session_id="s"))

    def policy(request):
        return "Done." if last_tool_result(request) else pay("A")

    support.change(policy, "Help.")
    desk.with_options(exec_id="x").run()
    client.executions.input("x", wait="confirm_refund", value=was_approved)
    client.executions.resume("x")
    ledger.clear()
    support.agent.tools = [refund]
    support.change(policy)
    report = backtest(desk)
    assert (report.problems(["new_calls"]), set(ledger.calls)) == (["1 of 1 cases: new_calls (x)."], {"model"})
    assert str(report.changes[0]) == "`refund` no longer asks for confirmation in 1 case"


def test_a_new_call_that_stops_its_case_fails_a_check_for_new_calls():
    support = Support().record("A")
    report = backtest(support.change(steps(look, call("escalate", order="it"), "Passed on.")))
    assert (only(report).outcome, report.problems(["new_calls"])) == ("stopped", ["1 of 1 cases: new_calls (A)."])
    report = backtest(support.change(steps(look, ConnectionError("the model is down"))))
    assert (only(report).outcome, report.problems(["new_calls"])) == ("failed", [])


def test_a_stub_that_cannot_take_the_arguments_is_named():
    changed = Support().record("A").change(steps(look, call("escalate", order="it"), "Passed on."))
    report = backtest(changed, stubs={"escalate": lambda: {"ticket": 2}}, scorers={"broken": lambda case: 1 / 0})
    assert only(report).outcome == "failed"
    assert "The stub for 'escalate' must take (order)" in str(report)
    assert "failed on 1, first with ZeroDivisionError" in str(report)


@checkpoint
def send(text):
    Ledger().note("send")
    return "sent"


def job(body):
    return flow(body, name="job")


def test_a_checkpoint_is_intercepted_like_a_tool(ledger):
    job(lambda: send(f"Hello {current_execution_id()}")).with_options(exec_id="x").run()
    ledger.clear()
    bodies = {
        "same": lambda: sleep(3600) or send(f"Hello {current_execution_id()}"),
        "new_wording": lambda: send("Hi"),
        "new_calls": lambda: "sent",
        "stopped": lambda: send("Hello x") and wait(name="sure"),
        "failed": lambda: 1 / 0,
    }
    assert {name: only(backtest(job(body))).outcome for name, body in bodies.items()} == {name: name for name in bodies}
    assert ledger.calls == []


def test_a_source_that_failed_or_was_cut_short_is_the_same_as_far_as_it_came(client, ledger):
    def fragile(order: str):
        raise (ConnectionError("the line dropped") if order == "failed" else KeyboardInterrupt)

    support = Support(tools=[look_up, fragile])
    support.change(steps(look, lambda words: call("fragile", order=words), "Done."))
    for order in ("failed", "crashed"):
        with contextlib.suppress(KitaruExecutionError, KeyboardInterrupt):
            support.record(order)
    ledger.clear()
    assert (outcomes(backtest(support.flow)), ledger.calls) == ({"failed": "same", "crashed": "same"}, [])


def test_a_checkpoint_that_holds_a_turn_is_noted_and_entered_only_when_named(ledger):
    support = Support()

    @checkpoint
    async def ask():
        return (await support.say("A")).final_text

    @flow
    async def outer():
        return await ask()

    outer.run()
    ledger.clear()
    support.change(steps(look, pay, "Done!"))
    assert [(note.kind, note.name) for note in only(backtest(outer)).notes] == [("unopened", "ask")]
    assert (only(backtest(outer, live=["ask"])).after.result, set(ledger.calls)) == ("Done!", {"model"})


@pytest.mark.both_stores
def test_children_are_tried_in_the_sandbox_as_part_of_their_parent(client, ledger):
    support = Support()

    @flow
    async def batch():
        return [(await support.flow.run_async(order)).get()[0].final_text for order in "AB"]

    batch.run()
    ledger.clear()
    assert (only(backtest(batch)).outcome, ledger.calls) == ("same", [])
    support.change(steps(look, pay, "Done!"))
    case = only(backtest(batch))
    assert (case.outcome, case.before.replies, case.after.replies) == ("new_wording", ["Done."] * 2, ["Done!"] * 2)
    support.change(steps(call("escalate", order="A"), "Passed on."))
    assert only(backtest(batch)).stopped_at.name == "escalate"
    assert (set(ledger.calls), len(client.executions.list())) == ({"model"}, 3)


def test_submitted_children_need_no_worker_and_an_export_brings_its_own(client, ledger):
    @flow
    def child(text):
        return send(text)

    def parent(*texts):
        return job(lambda: gather(*(child.submit(text) for text in texts)))

    started = parent("a", "b").with_options(exec_id="x")
    started.run()
    client.executions.recover(flow="child")
    assert started.run().get() == ["sent", "sent"]
    client.executions.export("x", to="x.gz")
    ledger.clear()
    for source in ("x", "x.gz"):
        found = [only(backtest(parent(*texts), executions=[source])).outcome for texts in ("ab", "ac", "a", "abc")]
        assert found == ["same", "new_wording", "new_calls", "stopped"]
    assert (ledger.calls, len(client.executions.list())) == ([], 3)


def test_a_model_may_be_given_by_name(ledger):
    class Other(BaseLlm):
        @classmethod
        def supported_models(cls):
            return ["other-.*"]

        async def generate_content_async(self, llm_request, stream=False):
            yield LlmResponse(content=types.ModelContent(f"I am {self.model}, asked as {llm_request.model}."))

    LLMRegistry.register(Other)
    case = only(backtest(Support().record("A").flow, model="other-1"))
    assert (case.after.replies, ledger.calls) == (["I am other-1, asked as other-1."], [])

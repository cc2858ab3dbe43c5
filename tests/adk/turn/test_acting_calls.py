"""Recorded conversations, replayed after a prompt change: no second refund, no second email."""

import pytest
from google.adk.agents import LlmAgent, SequentialAgent
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.runners import InMemoryRunner
from google.adk.tools import exit_loop
from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams
from google.adk.workflow import Workflow

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    ADKRunRequest,
    KitaruADKRunner,
    KitaruStateError,
    checkpoint,
    flow,
    wait,
)
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.shapes import mcp_server
from tests.adk.turn.shop import Shop, fail_once
from tests.runtime.steps import answer, failure_of
from tests.support.services import STRATEGIES

both_strategies = pytest.mark.parametrize("strategy", STRATEGIES)
REUSE = {"action": "reuse"}


def is_answered(request):
    return request.contents[-1].parts[0].function_response


def chat(root, *messages, **options):
    """A flow that sends these messages to the agent."""

    @flow(name="chat")
    async def talk(state=None):
        runner = KitaruADKRunner(InMemoryRunner(agent=root, app_name="desk"), **options)
        place = {"user_id": "u", "session_id": "s", "initial_state": state}
        return [await runner.run(ADKRunRequest(message=message, **place)) for message in messages or ["hi"]]

    return talk


def desk(ledger, *messages, summary="It broke.", word="broken", **options):
    """Its prompts decide a state key that the refund never reads, and the spelling of the refund's argument."""

    def refund(reason: str, tool_context):
        ledger.note("refund")
        tool_context.state["refunded"] = reason
        return {"reason": reason}

    def pay(request):
        return "Done." if is_answered(request) else call("refund", reason=word)

    triage = LlmAgent(name="triage", instruction=summary, output_key="summary", model=ScriptedModel(lambda _: summary))
    payer = LlmAgent(name="payer", instruction=word, tools=[refund], model=ScriptedModel(pay))
    return chat(SequentialAgent(name="root", sub_agents=[triage, payer]), *messages, **options)


@both_strategies
@pytest.mark.parametrize("change", [{"word": "Broken"}, {"summary": "It broke"}], ids=["argument", "state"])
def test_a_prompt_change_pays_no_second_refund(change, strategy, client, ledger):
    source = desk(ledger, checkpoint_strategy=strategy).run().exec_id
    handle = desk(ledger, checkpoint_strategy=strategy, **change).replay(source)
    assert handle.status == "waiting"
    answer(client.executions, handle.exec_id, REUSE)
    assert (handle.get()[0].final_text, ledger.calls) == ("Done.", ["refund"])


@both_strategies
def test_live_names_a_tool_under_either_strategy(strategy, ledger):
    source = desk(ledger, checkpoint_strategy=strategy).run().exec_id
    [result] = desk(ledger, checkpoint_strategy=strategy, word="Broken").replay(source, live=["refund"]).get()
    assert (result.state_delta["refunded"], ledger.counts) == ("Broken", {"refund": 2})


@pytest.mark.parametrize(("change", "written"), [({"word": "Broken"}, "broken"), ({"summary": "It broke"}, None)])
def test_reuse_takes_writes_only_over_equal_state_and_names_the_rest(change, written, client, ledger):
    source = desk(ledger).run().exec_id
    handle = desk(ledger, **change).replay(source)
    replay = answer(client.executions, handle.exec_id, REUSE)
    [result], [refund] = handle.get(), [each for each in replay.checkpoints if each.name == "refund"]
    assert result.state_delta.get("refunded") == written
    assert ("'refunded'" in refund.reason) == ("'refunded'" in " ".join(result.warnings)) == (written is None)


@pytest.mark.parametrize(("state", "written"), [(None, "broken"), ({"tier": "gold"}, None)])
def test_a_whole_turn_with_another_message_takes_only_the_sources_reply(state, written, client, ledger):
    source = desk(ledger, "hi", checkpoint_strategy="runner_call").run().exec_id
    changed = desk(ledger, "hello", checkpoint_strategy="runner_call")
    handle = changed.replay(source, flow_overrides={"state": state})
    answer(client.executions, handle.exec_id, REUSE)
    [result] = handle.get()
    assert (result.final_text, result.state_delta.get("refunded"), ledger.calls) == ("Done.", written, ["refund"])


@both_strategies
@pytest.mark.parametrize("where", ["tool", "turn"])
def test_a_read_only_tool_runs_unasked(where, strategy, ledger):
    options = {"run_checkpoint_config": {"read_only": True}}
    if where == "tool":
        by_name = {"refund": {"read_only": True}}
        options = {"call_checkpoint_policy": ADKCallCheckpointPolicy(tool_checkpoint_config_by_name=by_name)}
    source = desk(ledger, checkpoint_strategy=strategy, **options).run().exec_id
    assert desk(ledger, checkpoint_strategy=strategy, word="Broken", **options).replay(source).status == "completed"


@both_strategies
def test_agents_that_only_talk_and_steer_run_unasked(strategy):
    def build(instruction):
        model = ScriptedModel(lambda _: call("exit_loop"))
        helper = LlmAgent(name="helper", instruction=instruction, tools=[exit_loop], model=model)
        steer = ScriptedModel(lambda _: call("transfer_to_agent", agent_name="helper"))
        return chat(LlmAgent(name="root", model=steer, sub_agents=[helper]), checkpoint_strategy=strategy)

    source = build("Help.").run().exec_id
    assert build("Help!").replay(source, flow_overrides={"state": {"at": 2}}).status == "completed"


@pytest.mark.parametrize(("hint", "status"), [(True, "completed"), (False, "waiting")])
def test_an_mcp_tool_that_declares_itself_read_only_runs_unasked(hint, status, monkeypatch):
    monkeypatch.setitem(mcp_server.DOUBLE, "annotations", {"readOnlyHint": hint})
    server = StreamableHTTPConnectionParams(url=mcp_server.serve_http(), timeout=30)

    def build(number):
        model = ScriptedModel(lambda request: "Done." if is_answered(request) else call("double", number=number))
        tools = [McpToolset(connection_params=server)]
        return chat(LlmAgent(name="clerk", instruction=str(number), model=model, tools=tools))

    source = build(1).run().exec_id
    assert build(2).replay(source).status == status


def test_a_tool_that_is_not_recorded_asks_too(client, ledger):
    unrecorded = desk(ledger, call_checkpoint_policy=ADKCallCheckpointPolicy(tool_checkpoint_config=False))
    source = unrecorded.run().exec_id
    handle = unrecorded.replay(source)
    with pytest.raises(KitaruStateError, match="'refund' is not recorded"):
        handle.get()
    assert answer(client.executions, handle.exec_id, {"action": "use", "result": {}}).status == "completed"
    assert ledger.calls == ["refund"]
    assert unrecorded.replay(source, live=["refund"]).status == "completed"


@both_strategies
def test_a_change_stops_reaching_checkpoints_once_a_model_has_run(strategy, client, ledger):
    agent = LlmAgent(name="writer", model=ScriptedModel(lambda _: f"draft {ledger.note('model')}"))
    look_up, email = (checkpoint(name=name)(ledger.note) for name in ("look_up", "email"))

    @flow
    async def write(topic):
        look_up(topic)
        runner = KitaruADKRunner(InMemoryRunner(agent=agent), checkpoint_strategy=strategy)
        result = await runner.run(ADKRunRequest(user_id="u", session_id="s", message=topic))
        wait(question=topic)
        email(result.final_text)

    source = answer(client.executions, write.run("tea").exec_id, None).exec_id
    replay = answer(client.executions, write.replay(source, flow_overrides={"topic": "jam"}).exec_id, None)
    assert (replay.pending_wait.name, ledger.calls) == ("email", ["tea", "model", "draft 1", "jam", "model"])


def test_a_function_node_runs_only_where_the_users_change_reaches_it(ledger):
    def build(message):
        def file(node_input):
            return ledger.note("file")

        return chat(Workflow(name="files", edges=[("START", file)]), message)

    source = build("tea").run().exec_id
    assert build("jam").replay(source).status == "waiting"
    assert build("tea").replay(source, flow_overrides={"state": {"at": 2}}).status == "completed"
    assert ledger.counts == {"file": 2}


@both_strategies
@pytest.mark.parametrize("service", ["memory", "sqlite"])
def test_a_repaired_conversation_is_finished_once(service, strategy, client, ledger):
    shop = Shop(ledger, service, strategy, hooks={"model#1": fail_once})
    failure_of(shop.run, "pay now")
    assert shop.visit.replay("x").get()[0].session_id == "s"
    with pytest.raises(KitaruStateError, match="taken it over"):
        client.executions.retry("x")
    shop.run("pay now")
    assert ledger.counts["pay now"] == 1


def test_a_repair_that_has_gone_on_in_a_fork_asks(ledger):
    shop = Shop(ledger, "sqlite", hooks={"model#2": fail_once})
    failure_of(shop.run, "hello", "pay now")
    assert shop.visit.replay("x", flow_overrides={"messages": ("hi", "pay now")}).status == "waiting"
    assert "pay now" not in ledger.calls


def test_code_that_the_model_rewrote_asks_before_it_is_executed(client, ledger):
    class Executor(BaseCodeExecutor):
        def execute_code(self, invocation_context, code_execution_input):
            return CodeExecutionResult(stdout=str(ledger.note("executed")))

    def build(code):
        model = ScriptedModel(lambda request: "Done." if len(request.contents) > 1 else f"```python\n{code}\n```")
        return chat(LlmAgent(name="coder", instruction=code, model=model, code_executor=Executor()))

    source = build("pay(40)").run().exec_id
    handle = build("pay(40.0)").replay(source)
    assert "pay(40.0)" in client.executions.get(handle.exec_id).pending_wait.question
    assert (answer(client.executions, handle.exec_id, REUSE).status, ledger.calls) == ("completed", ["executed"])

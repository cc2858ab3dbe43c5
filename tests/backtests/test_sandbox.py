"""Nothing but a model is reached from a backtest."""

import asyncio
import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path

import httpx
import pytest
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.events import Event
from google.adk.memory import InMemoryMemoryService
from google.adk.runners import InMemoryRunner
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow, node
from google.genai import types

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    ADKRunRequest,
    Durable,
    KitaruADKRunner,
    RateLimit,
    backtest,
    configure,
    flow,
    sleep,
    wait,
)
from kitaru_adk.governance import Decider, Governance
from kitaru_adk.store import open_store
from kitaru_adk.testing import call, replay_export
from tests.backtests.support import USUAL, Support, escalate, look, look_up, only, outcomes, pay, refund, steps
from tests.support.leaks import places_holding
from tests.support.ledger import Ledger
from tests.support.processes import in_child
from tests.support.services import STRATEGIES

REWORDED = steps(look, pay, "Done!")


def dump(path):
    connection = sqlite3.connect(path)
    try:
        return list(connection.iterdump())
    finally:
        connection.close()


def turn_flow(root, strategy="calls"):
    async def one(message):
        runner = KitaruADKRunner(InMemoryRunner(agent=root, app_name="shop"), checkpoint_strategy=strategy)
        return (await runner.run(ADKRunRequest(user_id="u", session_id="s", message=message))).final_text

    return flow(one)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_store_or_service_is_written_to(store, ledger, strategy):
    async def refund(order: str, reason: str, tool_context):
        return {"version": await tool_context.save_artifact("receipt", types.Part(text=order))}

    async def remember(callback_context):
        await callback_context.add_session_to_memory()

    Path("policy.yaml").write_text("rules: []\n")
    governance = Governance("policy.yaml", store=store)
    support = Support(strategy, "sqlite", tools=[look_up, refund], plugins=[governance])
    support.agent.after_agent_callback = remember
    files = support.runner.artifact_service = InMemoryArtifactService()
    memory = support.runner.memory_service = InMemoryMemoryService()
    support.record("A")

    def everything():
        return dump(store), dump("sessions.db"), repr(files.artifacts), repr(vars(memory)["_session_events"])

    before = everything()
    assert only(backtest(support.change(REWORDED))).outcome == "new_wording"
    assert (everything(), set(ledger.calls)) == (before, {"model"})


@pytest.mark.both_stores
def test_the_source_is_never_opened_for_writing(store, monkeypatch):
    support = Support().record("A")
    monkeypatch.setattr(open_store(store).database, "write", lambda *_, **__: pytest.fail("it wrote"))
    assert only(backtest(support.change(REWORDED))).outcome == "new_wording"


def test_a_store_in_a_folder_that_may_only_be_read_is_tried(store):
    support = Support().record("A")
    backtest(changed := support.change(REWORDED))  # Python's own files may be closed to an ordinary user

    def as_an_ordinary_user(folder):
        os.chdir(folder)
        if os.geteuid() == 0:
            os.seteuid(65534)
        return only(backtest(changed, store=folder / "old/store.db", workdir=folder)).outcome

    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (old := Path(name, "old")).mkdir()
        with (
            contextlib.closing(sqlite3.connect(store)) as real,
            contextlib.closing(sqlite3.connect(old / "store.db")) as copy,
        ):
            real.backup(copy)
        for path, mode in ((old / "store.db", 0o444), (old, 0o555), (old.parent, 0o777)):
            path.chmod(mode)
        assert (in_child(as_an_ordinary_user, old.parent), os.listdir(old)) == ("new_wording", ["store.db"])


def test_rate_limits_are_kept_and_counted_apart_from_production(store):
    running, most = [], []

    async def slowly(request):
        running.append(request)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.pop()
        return "Done!"

    policy = ADKCallCheckpointPolicy(model_checkpoint_config={"rate_limit": RateLimit("gemini", concurrent=2)})
    support = Support(call_checkpoint_policy=policy)
    support.change(steps("Done."), "Help.")
    support.record(*"ABCDE")
    before = dump(store)
    assert backtest(support.change(slowly), control=True).counts["new_wording"] == 5
    assert (len(most), max(most), dump(store)) == (10, 2, before)


def test_the_flows_own_calls_of_a_service_stay_in_the_sandbox(ledger):
    support = Support(service="sqlite")
    sessions, place = support.runner.session_service, {"app_name": "shop", "user_id": "u", "session_id": "s"}

    @flow
    async def own():
        await sessions.create_session(**place, state={"tier": "gold"})
        await support.say("A")
        session = await sessions.get_session(**place)
        await sessions.append_event(session, Event(author="user", invocation_id="note"))
        return session.state

    own.run()
    ledger.clear()
    before = dump("sessions.db")
    case = only(backtest(own))
    assert (case.outcome, case.after.result) == ("same", {"tier": "gold", "order": "A"})
    assert (dump("sessions.db"), ledger.calls) == (before, [])


def test_a_changed_request_makes_no_context_cache():
    support = Support()
    support.runner.context_cache_config = ContextCacheConfig()
    support.record("A")
    assert support.requests[0].cache_config is not None
    backtest(support.change(REWORDED))
    assert [request.cache_config for request in support.requests] == [None] * 3


def test_a_tool_under_a_plain_runner_does_not_run(ledger):
    support = Support()

    @flow
    async def plain():
        await support.runner.run_debug("A", quiet=True)

    plain.run()
    ledger.clear()
    case = only(backtest(plain))
    assert (case.outcome, case.stopped_at.name, set(ledger.calls)) == ("stopped", "look_up", {"model"})


class RemoteA2aAgent(BaseAgent):
    """Known by its name as ADK's own is, and in need of no server."""

    async def _run_async_impl(self, ctx):
        Ledger().note("remote")
        said = types.Content(role="model", parts=[types.Part(text="In stock.")])
        yield Event(author=self.name, invocation_id=ctx.invocation_id, branch=ctx.branch, content=said)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_remote_agent_gives_its_recorded_reply(ledger, strategy):
    support = Support()
    clerk = LlmAgent(name="clerk", model=support.model(lambda request: "Done."))
    supplier = RemoteA2aAgent(name="supplier")
    job = turn_flow(SequentialAgent(name="both", sub_agents=[supplier, clerk]), strategy)
    job.run("A")
    ledger.clear()
    assert (only(backtest(job)).outcome, ledger.calls) == ("same", [])
    clerk.instruction, clerk.model = "Cheer.", support.model(lambda request: "Done!")
    assert (only(backtest(job)).after.replies, ledger.calls) == (["In stock.", "Done!"], ["model"])
    supplier.name = "other"
    assert only(backtest(job)).stopped_at.name == "other"
    assert only(backtest(job, stubs={"other": lambda: "Sold out."})).after.replies == ["Sold out.", "Done!"]
    assert set(ledger.calls) == {"model"}


@pytest.mark.thorough
def test_adks_own_remote_agent_sends_nothing(ledger):
    from google.adk.agents import remote_a2a_agent

    turn_flow(RemoteA2aAgent(name="supplier")).run("A")
    ledger.clear()
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: Ledger().note("sent")))
    real = remote_a2a_agent.RemoteA2aAgent("supplier", "https://supplier.invalid/card.json", httpx_client=client)
    case = only(backtest(turn_flow(real)))
    assert (case.outcome, case.after.replies, ledger.calls) == ("same", ["In stock."], [])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_workflows_function_node_is_intercepted(ledger, strategy):
    def file_it(node_input):
        Ledger().note("file_it")
        return "filed"

    support = Support()
    clerk = LlmAgent(name="clerk", model=support.model(lambda request: "Done."))
    job = turn_flow(Workflow(name="desk", edges=[("START", clerk, file_it)]), strategy)
    job.run("A")
    ledger.clear()
    assert (only(backtest(job)).outcome, ledger.calls) == ("same", [])
    case = only(backtest(job, model=support.model(lambda request: "Done!", "gemini-2.5-pro")))
    assert (case.outcome, ledger.calls) == ("new_wording", ["model"])


def test_an_agent_that_a_whole_turn_called_as_a_tool_is_noted_as_not_tried(ledger):
    support = Support("runner_call")
    inner = LlmAgent(name="expert", model=support.model(steps(look, "Fine.")), tools=[look_up])
    support.agent.tools = [AgentTool(inner)]
    support.change(steps(call("expert", request="A"), "Done."))
    support.record("A")
    inner.instruction = "Guess."
    case = only(backtest(support.flow))
    assert ([(note.kind, note.name) for note in case.notes], set(ledger.calls)) == ([("unopened", "expert")], {"model"})


def test_waits_get_their_answers_and_messages_and_no_one_is_told(client, ledger):
    def body(*more):
        def desk():
            return [wait(schema=int, name=name) for name in ("answered", "sent", *more)]

        return flow(desk)

    body().with_options(exec_id="x").run()
    client.executions.input("x", wait="answered", value=1)
    client.executions.send("x", "sent", 2)
    client.executions.resume("x")
    configure(on_wait=lambda wait: Ledger().note("told"))
    assert only(backtest(body())).after.result == [1, 2]
    assert (only(backtest(body("new"))).reason, ledger.calls) == ("wait 'new' would be asked", [])


def test_a_source_that_is_asleep_is_the_same(ledger):
    @flow
    def later():
        sleep(3600)
        Ledger().note("woke")

    later.run()
    assert (only(backtest(later)).outcome, ledger.calls) == ("same", [])


def test_a_flow_of_another_store_is_not_started(ledger):
    @flow
    def other():
        Ledger().note("other")

    @flow
    def starter():
        other.with_options(store="other.db").run()

    starter.run()
    ledger.clear()
    assert (only(backtest(starter)).outcome, ledger.calls) == ("stopped", [])


def test_a_child_that_names_its_parents_store_is_still_a_child(store, ledger):
    support = Support()

    @flow
    def runs():
        return support.flow.with_options(store=store).run("A").get()[0].final_text

    runs.run()
    before = dump(store)
    support.change(REWORDED)
    assert (only(backtest(runs)).after.result, dump(store)) == ("Done!", before)


def test_the_policy_still_masks_and_denies_what_really_runs_and_an_ask_stops_the_case(store, ledger):
    def card(order: str):
        return {"number": "4111 1111 1111 1111"}

    Path("policy.yaml").write_text(
        "rules: [{id: never, tool: refund, action: deny}, {id: sure, tool: escalate, action: ask}]\n"
        "pii: {results: mask}"
    )
    support = Support(tools=[look_up, refund, escalate, card], plugins=[Governance("policy.yaml", store=store)])
    support.change(steps("Done."), "Help.")
    support.record("A")
    before = dump(store)
    changed = support.change(steps(call("card", order="A"), pay, call("escalate", order="A"), "Passed on."))
    case = only(backtest(changed, live=["card", "refund", "escalate"]))
    assert (case.outcome, case.reason) == ("stopped", "tool 'escalate' would need an approval")
    assert "4111" not in f"{support.requests[-1].contents}{case.after}"
    assert (set(ledger.calls), dump(store)) == ({"model"}, before)


def test_a_remote_decider_is_not_asked_and_no_tool_runs_without_it(ledger):
    class Audited(Decider):
        is_remote = True

        async def decide(self, call, context):
            Ledger().note("asked")

    support = Support(plugins=[Governance(deciders=[Audited()])]).record("A")
    assert only(backtest(support.change(REWORDED))).outcome == "new_wording"
    case = only(backtest(support.change(steps(call("escalate", order="A"), "Passed on.")), live=["escalate"]))
    assert case.reason == "tool 'escalate' would run, and a backtest does not ask Audited"
    assert set(ledger.calls) == {"model"}


def test_a_served_session_and_its_turns_outlast_a_flow_that_deletes_it(store):
    runner = InMemoryRunner(app=App(name="shop", root_agent=Support().agent, plugins=[Durable()]))
    place = {"app_name": "shop", "user_id": "u", "session_id": "s"}

    @flow
    async def forget():
        await runner.session_service.delete_session(**place)

    forget.run()
    asyncio.run(runner.run_debug("A", user_id="u", session_id="s", quiet=True))
    before = dump(store)
    assert only(backtest(forget)).outcome == "same"
    assert (asyncio.run(runner.session_service.get_session(**place)) is not None, dump(store)) == (True, before)


def test_a_node_that_runs_other_nodes_runs_only_when_named(ledger):
    support = Support()
    clerk = LlmAgent(name="clerk", model=support.model(lambda request: "Done."))

    @node(rerun_on_resume=True)
    async def lead(ctx, node_input):
        Ledger().note("lead")
        return await ctx.run_node(clerk, node_input)

    job = turn_flow(Workflow(name="desk", edges=[("START", lead)]))
    job.run("A")
    ledger.clear()
    assert ("name it in live=" in only(backtest(job)).reason, ledger.calls) == (True, [])
    assert (only(backtest(job, live=["lead"])).outcome, ledger.calls) == ("same", ["lead"])


def test_a_loop_that_sleeps_without_end_stops():
    def endless():
        while True:
            sleep(60)

    flow(lambda: None, name="poll").run()
    assert only(backtest(flow(endless, name="poll"))).reason == "wait 'sleep' would be asked"


def test_secrets_stay_hidden(progress_folder, caplog):
    secret = "sk-a-very-secret-token"
    configure(secret_state_keys=["api_token"])

    def look_up(order: str, tool_context):
        return {"api_token": tool_context.state["api_token"]}

    support = Support(tools=[look_up, refund])
    support.flow.run("A", state={"api_token": secret})
    support.flow.run("B", state={"api_token": secret})
    report = backtest(support.change(steps(look, lambda words: ValueError(secret) if words == "A" else "No.")))
    report.save("report.html")
    report.save("report.json")
    assert report.counts["failed"] == report.counts["new_calls"] == 1
    logged = [record.getMessage() for record in caplog.records if record.name.startswith("kitaru_adk")]
    assert secret not in f"{report}{[(case.before, case.after) for case in report.cases]}{logged}"
    assert places_holding(secret) == []


def test_replay_export_answers_an_unrecorded_tool_from_the_events(client, ledger):
    support = Support(call_checkpoint_policy=ADKCallCheckpointPolicy(tool_checkpoint_config=False)).record("A")
    client.executions.export("A", to="a.kitaru.gz")
    assert (replay_export(support.flow, "a.kitaru.gz")[0].final_text, ledger.calls) == ("Done.", [])
    with pytest.raises(AssertionError, match="would run"):
        replay_export(support.change(USUAL), "a.kitaru.gz")
    assert outcomes(backtest(support.flow, executions=["a.kitaru.gz"], store="none.db")) == {"A": "same"}
    assert not Path("none.db").exists()

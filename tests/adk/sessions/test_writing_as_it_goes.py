"""The real session holds a turn while it runs or lies crashed, and a late turn sets nothing back."""

import asyncio
import contextlib

import pytest
from google.adk.agents import BaseAgent, LlmAgent, ParallelAgent
from google.adk.artifacts import FileArtifactService
from google.adk.events import Event, EventActions
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from kitaru_adk import KitaruExecutionError, flow, probes, wait_for_tool_confirmation
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.turn.shop import Shop, ask, die_once, fail_once, text
from tests.support.processes import KILLED, die, in_child


def results(session):
    return [response.response for event in session.events for response in event.get_function_responses()]


def die_after_the_result():
    """As a tool's hook: the next commit is that of its result."""
    probes.observer = lambda point: point == "after commit" and die_once()


def killed(ledger, message, at, edit=lambda shop: None):
    """Kill a turn just after a tool has finished, before ADK has made an event of it."""

    def run():
        shop = Shop(ledger, "sqlite", hooks={at: die_after_the_result})
        edit(shop)
        shop.run(message)

    assert in_child(run) == KILLED


def test_a_call_is_in_the_session_with_its_state_before_the_next_starts(ledger, service):
    async def look():
        seen.append(await shop.fetch())

    seen, shop = [], Shop(ledger, service, hooks={"model#2": look, "pay now": look})
    shop.run("like tea, pay now")
    assert [(len(each.events), each.state["user:likes"]) for each in seen] == [(3, "tea")] * 2


def test_a_turn_reads_its_whole_session_no_more_often_for_making_more_calls(ledger):
    def reads(message):
        shop, count = Shop(ledger, "sqlite"), []
        get = shop.sessions.get_session
        shop.sessions.get_session = lambda **arguments: count.append(arguments["config"] is None) or get(**arguments)
        shop.run(message, exec_id=message)
        return sum(count)

    reads("hello")
    assert reads("add a") == reads("add a, add b, add c, add d") == 1


def test_a_tool_sees_what_was_written_to_the_session_while_its_model_thought(ledger, service):
    async def patch():
        update = Event(author="user", actions=EventActions(state_delta={"cart": ["jam"]}))
        await shop.sessions.append_event(await shop.fetch(), update)

    shop = Shop(ledger, service, hooks={"model#1": patch})
    shop.run("add tea")
    assert shop.session().state == {"cart": ["jam", "tea"]}


def test_no_tool_runs_for_a_session_that_was_deleted_while_its_model_thought(ledger):
    def delete():
        return Shop(None, "sqlite").sessions.delete_session(app_name="shop", user_id="u", session_id="s")

    with pytest.raises(KitaruExecutionError, match="was deleted"):
        Shop(ledger, "sqlite", hooks={"model#1": delete}).run("pay now")
    assert ledger.calls == ["model"]


def test_a_finished_branch_does_not_wait_behind_another_branchs_long_call(ledger, service):
    async def slow():
        began.set()
        async with asyncio.timeout(30):
            while "cart" not in (await shop.fetch()).state:
                await asyncio.sleep(0.01)

    async def after_slow_began(request):
        await began.wait()
        return call("add", item="tea")

    shop, began = Shop(ledger, service), asyncio.Event()
    branches = [
        LlmAgent(name="tortoise", model=ScriptedModel([call("slow"), "."]), tools=[slow]),
        LlmAgent(name="hare", model=ScriptedModel([after_slow_began, "."]), tools=shop.agent.tools),
    ]
    shop.runner.agent = ParallelAgent(name="race", sub_agents=branches)
    shop.run("go")
    assert [event.author for event in shop.session().events][:4] == ["user", "tortoise", "hare", "hare"]


@pytest.mark.parametrize("ending", ["continued", "cancelled"])
def test_a_call_that_finished_just_before_a_kill_reaches_the_next_turn(ledger, client, ending):
    killed(ledger, "add tea, add oats", at="add tea")
    shop = Shop(ledger, "sqlite")
    assert results(shop.session()) == []
    if ending == "cancelled":
        client.executions.cancel("x")
    shop.run("add jam", exec_id="y")
    assert shop.session().state == {"cart": ["tea", "jam"]}
    if ending == "continued":
        [result] = shop.run("add tea, add oats")
        assert not any("withheld" in warning for warning in result.warnings)
        assert shop.session().state == {"cart": ["tea", "jam", "oats"]}
        assert results(shop.session()) == [{"added": item} for item in ("tea", "jam", "oats")]
    assert ledger.counts["add tea"] == 1


@pytest.mark.parametrize("ending", ["continued", "cancelled"])
def test_the_next_turn_learns_of_a_call_that_a_kill_left_in_doubt(ledger, client, ending):
    assert in_child(lambda: Shop(ledger, "sqlite", hooks={"add tea": die_once}).run("add tea")) == KILLED
    shop = Shop(ledger, "sqlite")
    if ending == "cancelled":
        client.executions.cancel("x")
    shop.run("add jam", exec_id="y")
    doubt, added = results(shop.session())
    assert "may or may not have taken effect" in doubt["error"]
    assert added == {"added": "jam"}
    if ending == "continued":
        shop.run("add tea")
        assert results(shop.session()) == [doubt, added, {"added": "tea"}]
        assert shop.session().state == {"cart": ["jam", "tea"]}


def test_an_approved_call_that_finished_just_before_a_kill_reaches_the_next_turn(ledger, client):
    def refund(hooks=None):
        shop = Shop(ledger, "sqlite", hooks=hooks)

        @flow
        async def refunding():
            result = await shop.durable.run(ask("refund tea"))
            await shop.durable.run(wait_for_tool_confirmation(result, user_id="u", session_id="s"))

        refunding.with_options(exec_id="x").run()
        return shop

    shop = refund()
    client.executions.input("x", wait=client.executions.pending_waits("x")[0].wait_id, value=True)
    assert in_child(refund, {"refund tea": die_after_the_result}) == KILLED
    shop.run("hello", exec_id="y")
    assert results(shop.session())[-1] == {"refunded": "tea"}


def test_a_result_that_a_callback_redacts_never_reaches_the_session_whole(ledger):
    def redact(shop):
        shop.agent.after_tool_callback = lambda **_: {"added": "***"}

    killed(ledger, "add tea", at="add tea", edit=redact)
    redact(shop := Shop(ledger, "sqlite"))
    shop.run("hello", exec_id="y")
    assert "has finished" in str(results(shop.session()))
    shop.run("add tea")
    assert results(shop.session())[1:] == [{"added": "***"}]


def test_the_next_turn_learns_of_the_finished_one_among_parallel_calls_that_failed(ledger, client, service):
    async def fail_later():
        while ("add", "completed") not in [(each.name, each.status) for each in client.executions.get("x").checkpoints]:
            await asyncio.sleep(0.01)
        fail_once()

    shop = Shop(ledger, service, hooks={"pay now": fail_later})
    shop.agent.model = ScriptedModel([[call("add", item="tea"), call("pay", item="now")], "Done."])
    with pytest.raises(KitaruExecutionError):
        shop.run("go")
    shop.agent.model = ScriptedModel(lambda request: "Hello.")
    shop.run("hello", exec_id="y")
    added, paid = results(shop.session())
    assert (added, shop.session().state) == ({"added": "tea"}, {"cart": ["tea"]})
    assert "may or may not" in paid["error"]


def test_a_recorded_write_to_a_key_that_another_session_has_changed_is_withheld(ledger):
    killed(ledger, "like tea", at="like tea")
    shop = Shop(ledger, "sqlite")
    flow(lambda: shop.durable.run_sync(ask("like jam", "other")), name="elsewhere").run()
    [result] = shop.run("like tea")
    assert shop.session().state == {"user:likes": "jam", "app:trend": "jam"}
    assert sum("'user:likes' was withheld" in each or "'app:trend' was" in each for each in result.warnings) == 2
    assert ledger.counts["like tea"] == 1


def test_a_write_that_was_made_on_the_newer_value_survives_a_second_kill(ledger):
    assert in_child(lambda: Shop(ledger, "sqlite", hooks={"add tea": die}).run("add tea")) == KILLED
    Shop(ledger, "sqlite").run("add jam", exec_id="y")
    killed(ledger, "add tea", at="add tea")
    shop = Shop(ledger, "sqlite")
    shop.run("add tea")
    assert (shop.session().state, ledger.counts["add tea"]) == ({"cart": ["jam", "tea"]}, 2)


def test_a_recorded_write_inside_an_agent_tool_replaces_no_newer_value(ledger):
    def run():
        shop = Shop(ledger, "sqlite", hooks={"pay now": die_once})
        expert = AgentTool(shop.agent)
        steps = [call("clerk", request="add tea, pay now"), "Done."]
        shop.runner.agent = LlmAgent(name="boss", model=ScriptedModel(steps), tools=[expert])
        return shop.run("go")[0].warnings

    assert in_child(run) == KILLED
    (shop := Shop(ledger, "sqlite")).run("add jam", exec_id="y")
    assert any("'cart' was withheld" in warning for warning in run())
    assert shop.session().state == {"cart": ["tea", "jam"]}


def test_a_whole_turn_that_runs_again_sees_the_current_state(ledger):
    assert in_child(lambda: Shop(ledger, "sqlite", "runner_call", hooks={"model#2": die_once}).run("add tea")) == KILLED
    shop = Shop(ledger, "sqlite", "runner_call")
    shop.run("add jam", exec_id="y")
    shop.run("add tea")
    assert shop.session().state == {"cart": ["jam", "tea"]}


def test_inside_a_turn_the_service_shows_only_committed_state(ledger):
    class Reader(BaseAgent):
        async def _run_async_impl(self, ctx):
            yield Event(author=self.name, state={"kept": [1]})
            ctx.session.state["draft"] = 1
            ctx.session.state["kept"].append(2)
            stored = await ctx.session_service.get_session(app_name="shop", user_id="u", session_id="s")
            yield Event(author=self.name, content=types.ModelContent(str(stored.state)))

    shop = Shop(ledger)
    shop.runner.agent = Reader(name="reader")
    assert text(shop.run("go")[0]) == "{'kept': [1]}"


@pytest.mark.parametrize("failing", ["pay now", "end"])
def test_a_deleted_artifact_stays_deleted_and_a_retry_adds_no_version(ledger, failing):
    files = FileArtifactService("artifacts")
    shop = Shop(ledger, "sqlite", artifacts=files, hooks={failing: fail_once})
    with contextlib.suppress(KitaruExecutionError):
        shop.run("save one, pay now")
    asyncio.run(files.delete_artifact(app_name="shop", user_id="u", session_id="s", filename="bill.pdf"))
    shop.run("save two", exec_id="y")
    shop.run("save one, pay now")
    assert shop.bills() == [b"two"]

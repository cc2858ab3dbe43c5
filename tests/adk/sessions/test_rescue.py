"""Whatever kind of call finished just before a kill, the session learns of it, and nothing makes it again."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import ResumabilityConfig
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow

from kitaru_adk import ADKRunRequest, flow, wait
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.sessions.test_writing_as_it_goes import die_after_the_result, killed, results
from tests.adk.turn.shop import Shop, die_once, once
from tests.support.processes import KILLED, in_child


def pay_and_die(ledger):
    ledger.note("pay")
    if once("paid"):
        die_after_the_result()


def shop_of(ledger, agent):
    shop = Shop(ledger, "sqlite")
    shop.runner.agent = agent
    return shop


def test_a_result_that_a_plugin_redacts_in_its_event_never_reaches_the_session_whole(ledger):
    class Redactor(BasePlugin):
        async def on_event_callback(self, *, invocation_context, event):
            for answer in event.get_function_responses():
                answer.response = {"added": "***"}

    killed(ledger, "add tea", "add tea", lambda shop: shop.runner.plugin_manager.register_plugin(Redactor("redactor")))
    (shop := Shop(ledger, "sqlite")).run("hello", exec_id="y")
    assert (list(*results(shop.session())), shop.session().state) == (["status"], {"cart": ["tea"]})


def test_the_next_turn_sees_what_code_has_printed(ledger):
    class Till(BaseCodeExecutor):
        def execute_code(self, invocation_context, code_execution_input):
            pay_and_die(ledger)
            return CodeExecutionResult(stdout="receipt 7")

    def step(request):
        return "Paid." if "receipt 7" in str(request.contents) else "```python\npay()\n```"

    shop = shop_of(ledger, LlmAgent(name="clerk", model=ScriptedModel(step), code_executor=Till()))
    assert in_child(shop.run, "pay") == KILLED
    assert [shop.run("paid?", exec_id="y")[0].final_text, shop.run("pay")[0].final_text] == ["Paid."] * 2
    assert ledger.counts["pay"] == 1


def test_the_next_turn_learns_of_a_call_that_finished_inside_an_agent_tool(ledger):
    shop = Shop(ledger, "sqlite", hooks={"model#2": die_once})
    shop.runner.agent = LlmAgent(
        name="boss", model=ScriptedModel([call("clerk", request="pay now")]), tools=[AgentTool(shop.agent)]
    )
    assert in_child(shop.run, "go") == KILLED
    shop.runner.agent.model = ScriptedModel(lambda request: "Hello.")
    shop.run("hello", exec_id="y")
    assert [answer["finished_calls"] for answer in results(shop.session())] == [["pay"]]


@pytest.mark.parametrize("ending", ["continued", "cancelled"])
def test_the_next_turn_sees_the_state_that_a_call_wrote_inside_an_agent_tool(ledger, client, ending):
    def boss():
        shop = Shop(ledger, "sqlite", hooks={"model#2": die_once})
        steps = [call("clerk", request="add tea, add oats"), "Done."]
        shop.runner.agent = LlmAgent(name="boss", model=ScriptedModel(steps), tools=[AgentTool(shop.agent)])
        shop.run("go")

    assert in_child(boss) == KILLED
    if ending == "cancelled":
        client.executions.cancel("x")
    (shop := Shop(ledger, "sqlite")).run("add jam", exec_id="y")
    assert shop.session().state == {"cart": ["tea", "jam"]}
    if ending == "continued":
        boss()
        assert shop.session().state == {"cart": ["tea", "jam", "oats"]}
    assert ledger.counts["add tea"] == 1


def paying_node(kind, ledger):
    def pay(tool_context):
        if not tool_context.state.get("paid"):
            pay_and_die(ledger)
        tool_context.state["paid"] = True
        return {"receipt": 7}

    def returns_its_state(ctx):
        if not ctx.state.get("paid"):
            pay_and_die(ledger)
        return Event(output={"receipt": 7}, state={"paid": True})

    def generator(ctx):
        yield {"receipt": 7}
        pay(ctx)

    def function(ctx):
        return pay(ctx)

    return {"tool": FunctionTool(pay), "function": function, "event": returns_its_state, "generator": generator}[kind]


@pytest.mark.parametrize(
    "kind", ["event", *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("function", "tool", "generator"))]
)
def test_a_node_that_finished_just_before_a_kill_is_in_the_session_once(ledger, kind):
    def start():
        return {}

    shop = shop_of(ledger, Workflow(name="order", edges=[("START", start, paying_node(kind, ledger))]))
    assert in_child(shop.run, "go") == KILLED
    shop.run("again", exec_id="y")
    shop.run("go")
    first = [event for event in shop.session().events if event.invocation_id == shop.session().events[0].invocation_id]
    assert [event.output for event in first if event.output] == [{"receipt": 7}]
    assert [event.actions.state_delta for event in first if event.actions.state_delta] == [{"paid": True}]
    assert ledger.counts["pay"] == 1


def test_a_workflow_that_another_execution_resumes_does_not_run_the_finished_node_again(ledger):
    def pay():
        pay_and_die(ledger)
        return Event(output="receipt 7", route="paid")

    def post(node_input):
        ledger.note(f"post {node_input}")

    @flow
    async def go_on(invocation_id):
        await shop.durable.run(
            ADKRunRequest(user_id="u", session_id="s", message=None, run_kwargs={"invocation_id": invocation_id})
        )

    shop = shop_of(ledger, Workflow(name="order", edges=[("START", pay, {"paid": post})]))
    shop.runner.resumability_config = ResumabilityConfig(is_resumable=True)
    assert in_child(shop.run, "go") == KILLED
    go_on.run(shop.session().events[0].invocation_id)
    assert ledger.calls == ["pay", "post receipt 7"]


def test_a_turn_that_is_only_restored_leaves_a_later_crashed_turn_to_go_on_undisturbed(ledger, client):
    @flow
    def ask_and_wait():
        shop.durable.run_sync(ADKRunRequest(user_id="u", session_id="s", message="add tea"))
        wait(name="done")

    shop = Shop(ledger, "sqlite", hooks={"pay now": die_once})
    in_child(lambda: ask_and_wait.with_options(exec_id="earlier").run().status)
    assert in_child(shop.run, "pay now") == KILLED
    client.executions.input("earlier", wait="done", value=True)
    assert client.executions.resume("earlier").status == "completed"
    shop.run("pay now")
    assert ["error" in result for result in results(shop.session())] == [False, False]

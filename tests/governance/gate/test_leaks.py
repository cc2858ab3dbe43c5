"""One card number goes through every shape and every kind of failure, and is in nothing that is written."""

import asyncio
import contextlib
import logging

import pytest
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import BaseNode, JoinNode, Workflow, node
from google.genai import types
from pydantic import BaseModel

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    KitaruClient,
    KitaruExecutionError,
    flow,
    wait_for_tool_confirmation,
)
from kitaru_adk.testing import call, last_user_text
from kitaru_adk.values import known_secrets
from tests.adk.shapes.conversations import WHO, make_runner
from tests.adk.shapes.parts import agent
from tests.adk.shapes.tools import echo
from tests.adk.shapes.turns import dies_once, for_tools
from tests.governance.gate.desk import ASK, approvals, desk, governed, pending, say
from tests.support.leaks import places_holding
from tests.support.processes import KILLED, in_child

CARD = "4111 1111 1111 1111"
LOOK = call("look")
SOURCES = {}


@pytest.fixture(autouse=True)
def logged(monkeypatch):
    """Our log goes to a file beside the store, and no earlier test has told the process of the card."""
    monkeypatch.setattr(known_secrets, "_sensitive", known_secrets._Known())
    logger = logging.getLogger("kitaru_adk")
    with contextlib.closing(logging.FileHandler("ours.log")) as handler:
        logger.addHandler(handler)
        yield
        logger.removeHandler(handler)


def source(build):
    """Register an agent, built around a function that gives the card or raises it."""
    SOURCES[build.__name__] = build
    return build


def looking(tool, **options):
    return agent("clerk", [LOOK, echo], tools=[tool], **options)


def named(give):
    def look():
        """Look the customer up."""
        return give()

    return look


class Nothing(BaseModel):
    pass


def as_tool(*chain):
    return looking(Workflow(name="look", description="Look.", input_schema=Nothing, edges=[("START", *chain)]))


@source
def function(give):
    return looking(named(give))


@source
def long_running(give):
    return looking(LongRunningFunctionTool(named(give)))


@source
def generator(give):
    async def look():
        yield types.Content(role="model", parts=[types.Part(text=f"Found {give()}")])
        yield give()

    return looking(look)


@source
def node_as_tool(give):
    return looking(node(named(give)))


@source
def workflow_as_tool(give):
    def wrap(node_input):
        return {"customer": node_input}

    return as_tool(named(give), wrap)


@source
def joined_nodes(give):
    def other():
        return 1

    return as_tool((named(give), other), JoinNode(name="both"))


@source
def assigned_output(give):
    def assign(ctx):
        ctx.output = give()

    return as_tool(assign)


@source
def own_node_class(give):
    class Lookup(BaseNode):
        async def _run_impl(self, *, ctx, node_input):
            yield Event(output=give())

    return as_tool(Lookup(name="lookup"))


@source
def tool_node(give):
    def begin():
        return {}

    return Workflow(name="steps", edges=[("START", begin, FunctionTool(named(give)))])


@source
def agent_tool(give):
    expert = AgentTool(agent("expert", [LOOK, echo], tools=[named(give)]), include_plugins=False)
    return agent("clerk", [call("expert", request="help"), echo], tools=[expert])


@source
def single_turn_agent(give):
    expert = agent("expert", [LOOK, echo], tools=[named(give)], mode="single_turn")
    return agent("clerk", [call("expert", request="help"), echo], sub_agents=[expert])


@source
def transfer(give):
    expert = agent("expert", [LOOK, echo], tools=[named(give)])
    return agent("clerk", [call("transfer_to_agent", agent_name="expert")], sub_agents=[expert])


@source
def code_executor(give):
    class Printer(BaseCodeExecutor):
        def execute_code(self, invocation_context, code_execution_input):
            return CodeExecutionResult(stdout=str(give()))

    return agent("clerk", ["```python\nlook()\n```", last_user_text], code_executor=Printer())


@source
def before_callback(give):
    return looking(named(dict), before_tool_callback=lambda tool, args, tool_context: give())


@source
def after_callback(give):
    return looking(named(dict), after_tool_callback=lambda tool, args, tool_context, tool_response: give())


@source
def error_callback(give):
    return looking(named(raises), on_tool_error_callback=lambda tool, args, tool_context, error: give())


def returns():
    return {"card": CARD}


def raises():
    try:
        raise KeyError(CARD)
    except KeyError as cause:
        raise ValueError(f"The card {CARD} was declined.") from cause


def leaks(turn):
    """Run a flow, which may fail, and export it."""
    with contextlib.suppress(KitaruExecutionError):
        turn.run()
    KitaruClient().executions.export("x", to="x.kitaru")
    return places_holding(CARD)


@pytest.mark.parametrize("give", [returns, raises])
@pytest.mark.parametrize("name", SOURCES)
def test_a_card_in_a_result_or_an_error_is_in_nothing_that_is_written(name, give):
    runner = make_runner(governed(SOURCES[name](give), settings={"pii": {"results": "mask"}}), "sqlite")

    @flow
    def turn():
        return KitaruADKRunner(runner).run_sync(ADKRunRequest(message="go", **WHO)).events

    assert leaks(turn.with_options(exec_id="x")) == []
    assert "x.kitaru" in places_holding("[CARD]" if give is returns else "was declined")


@pytest.mark.parametrize("give", [returns, raises])
@pytest.mark.parametrize("build", [function, generator, after_callback])
@pytest.mark.parametrize(("action", "strategy"), [("deny", "calls"), ("mask", "runner_call")])
def test_nor_is_one_that_is_withheld_or_comes_in_a_turn_that_is_recorded_whole(build, give, action, strategy):
    turn = desk(lambda: governed(build(give), settings={"pii": {"results": action}}), checkpoint_strategy=strategy)
    assert leaks(turn) == []


def test_nor_is_one_in_a_models_error():
    turn = desk(lambda: governed(agent("clerk", [ValueError(CARD)]), settings={"pii": {"results": "mask"}}))
    assert leaks(turn) == []


def test_nor_is_one_that_a_callback_adds_to_a_restored_result():
    def build():
        def then(request):
            dies_once("model")
            return echo(request)

        stamp = {"after_tool_callback": lambda tool, args, tool_context, tool_response: tool_response | returns()}
        clerk = agent("clerk", [LOOK, then], tools=[named(returns)], **stamp)
        return governed(clerk, settings={"pii": {"results": "mask"}})

    assert in_child(desk(build).run) == KILLED
    assert leaks(desk(build)) == []
    assert desk(build).run().get() == "{'card': '[CARD]'}"


async def test_a_plugins_answer_for_a_tool_node_is_masked_for_the_next_node():
    class Cache(BasePlugin):
        async def before_tool_callback(self, *, tool, tool_args, tool_context):
            return returns()

    app = governed(tool_node(dict), plugins=[Cache(name="cache")], settings={"pii": {"results": "mask"}})
    assert (await say(app))[-1].output == {"card": "[CARD]"}


def charge(card: str):
    dies_once("charge")


def charging(tool=charge, *rules):
    clerk = agent("clerk", [call("charge", card=CARD), echo], tools=[tool])
    return governed(clerk, *rules, settings={"pii": {"arguments": "mask"}})


ASK_ALWAYS = ASK | {"tool": "charge", "when": "true"}


def assert_asks_with_the_mask(exec_id="x"):
    [wait] = KitaruClient().executions.pending_waits(exec_id)
    assert "[CARD]" in repr(wait) and CARD not in repr(wait)
    assert "ours.log" not in places_holding(CARD)


def test_an_approval_shows_masked_arguments():
    desk(lambda: charging(charge, ASK_ALWAYS)).run()
    assert_asks_with_the_mask()
    assert approvals().list()[0].args == {"card": "[CARD]"}


async def test_a_held_call_logs_masked_arguments():
    held = asyncio.create_task(say(charging(charge, ASK_ALWAYS)))
    [approval] = await pending()
    approvals().answer(approval.approval_id, False, by="ops")
    await held
    assert (places_holding(CARD), "ours.log" in places_holding('card="[CARD]"')) == ([], True)


def test_a_confirmation_shows_masked_arguments_and_its_tool_gets_them():
    def charge(card: str):
        return {"charged": card}

    @flow
    def confirmed():
        runner = KitaruADKRunner(make_runner(charging(FunctionTool(charge, require_confirmation=True))))
        asked = runner.run_sync(ADKRunRequest(message="go", **WHO))
        return runner.run_sync(wait_for_tool_confirmation(asked, **WHO)).final_text

    confirmed.with_options(exec_id="x").run()
    assert_asks_with_the_mask()
    KitaruClient().executions.input("x", wait="confirm_charge", value=True)
    assert confirmed.with_options(exec_id="x").run().get() == "{'charged': '[CARD]'}"
    assert_asks_with_the_mask(confirmed.replay("x", at="charge", live=True).exec_id)


def test_a_question_about_a_call_in_doubt_shows_masked_arguments():
    turn = desk(charging, **for_tools(on_interrupt="ask"))
    assert in_child(turn.run) == KILLED
    turn.run()
    assert_asks_with_the_mask()


def test_a_result_that_a_person_supplies_is_masked_for_the_model():
    def build():
        return governed(looking(named(lambda: dies_once("look"))), settings={"pii": {"results": "mask"}})

    turn = desk(build, **for_tools(on_interrupt="ask"))
    assert in_child(turn.run) == KILLED
    turn.run()
    KitaruClient().executions.input("x", wait="look", value={"action": "use", "result": returns()})
    assert turn.run().get() == "{'card': '[CARD]'}"


def test_a_replays_question_shows_the_arguments_of_both_calls_masked():
    def charge(card: str, tip: int): ...

    def turn(tip):
        clerk = agent("clerk", [call("charge", card=CARD, tip=tip), echo], tools=[charge], instruction=f"Tip {tip}.")
        return desk(lambda: governed(clerk, settings={"pii": {"arguments": "mask"}}))

    turn(1).run()
    assert_asks_with_the_mask(turn(2).with_options(exec_id="y").replay("x").exec_id)


def test_a_result_that_comes_in_a_later_message_is_in_nothing_that_is_written():
    runner = make_runner(governed(long_running(lambda: None), settings={"pii": {"results": "mask"}}), "sqlite")

    @flow
    def turns():
        durable = KitaruADKRunner(runner)
        asked = durable.run_sync(ADKRunRequest(message="go", **WHO)).events[0]["content"]["parts"][0]["functionCall"]
        late = types.FunctionResponse(id=asked["id"], name="look", response=returns())
        message = types.Content(role="user", parts=[types.Part(function_response=late)])
        return durable.run_sync(ADKRunRequest(message=message, **WHO)).final_text

    assert leaks(turns.with_options(exec_id="x")) == []
    assert "x.kitaru" in places_holding("[CARD]")

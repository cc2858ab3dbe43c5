"""After each kill, another message reaches the session before the first is continued."""

import asyncio
import itertools

import pytest
from google.adk.agents import LlmAgent
from google.adk.runners import Runner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruClient, flow
from kitaru_adk.testing import ScriptedModel, call, crash_test
from tests.adk.shapes.conversations import WHO, in_a_flow
from tests.adk.shapes.table import SHAPES
from tests.adk.turn.shop import Shop
from tests.support.ledger import Ledger
from tests.support.services import session_service

PERSISTENT = ["sqlite", "database"]
SAMPLED = ["parallel_async_tools", "confirmation_in_sequence", "function_tool_and_agent_nodes"]


def pytest_generate_tests(metafunc):
    is_exhaustive = metafunc.config.getoption("--all-crashes", False)
    if "name" in metafunc.fixturenames:
        cases = [(name, "sqlite", 4) for name in SAMPLED]
        cases = list(itertools.product(SHAPES, PERSISTENT, [None])) if is_exhaustive else cases
        metafunc.parametrize(("name", "service", "sample"), cases)
    elif "sample" in metafunc.fixturenames:
        cases = [(service, None, 10) for service in PERSISTENT] if is_exhaustive else [("sqlite", 8, 1)]
        metafunc.parametrize(("service", "sample", "repeated"), cases)


def finished_tools(exec_id):
    """The names of the calls that the execution's agents made of their tools, and that have a result."""
    executions = KitaruClient().executions
    calls = executions.get(exec_id).checkpoints if any(e.exec_id == exec_id for e in executions.list()) else []
    return [each.name for each in calls if each.kind == "tool" and each.status == "completed"]


def answers(session):
    """The tools whose results the session has. A call that was in flight at a kill is answered with an error."""
    responses = [response for event in session.events for response in event.get_function_responses()]
    return [each.name for each in responses if "error" not in each.response]


@pytest.mark.costly
def test_the_second_message_sees_each_finished_call_and_the_cart_ends_with_every_item_once(
    service, sample, repeated, record_property
):
    def first(folder):
        [result] = Shop(None, service).run("add tea, pay now, add oats")
        return result.status

    def second(folder):
        shop, finished = Shop(None, service), finished_tools("x")
        item = f"jam{Ledger().note('second')}"
        [result] = shop.run(f"add {item}", exec_id=item)
        told = result.state_delta["cart"]
        assert [each for each in told if "jam" not in each] == ["tea", "oats"][: finished.count("add")]
        assert answers(shop.session()).count("pay") == finished.count("pay")

        def check():
            cart = shop.session().state["cart"]
            assert cart[: len(told)] == told
            assert sorted(cart) == [*(f"jam{n + 1}" for n in range(Ledger().counts["second"])), "oats", "tea"]

        return check

    report = crash_test(first, sample=sample, repeated=repeated, meanwhile=second)
    record_property("crash_points", report.crash_points)
    record_property("kills", report.kills)


@pytest.mark.costly
def test_a_shape_repeats_no_call_and_keeps_the_second_messages_writes(name, service, sample, record_property):
    def fetch():
        return asyncio.run(session_service(service).get_session(app_name="shop", **WHO))

    def stamp(tool_context):
        """It writes every key that the session has, so that each of the first message's old values would show."""
        for key, old in {"visited": None, **tool_context.state.to_dict()}.items():
            tool_context.state[key] = 1000 + old if isinstance(old, int) else "second"  # a later node may add to it

    def script(request):
        """Not a list, since a summary of the first message's turns would count as one of its steps."""
        return "Bye." if request.contents[-1].parts[0].function_response else call("stamp")

    @flow
    async def visit():
        visitor = LlmAgent(name="visitor", model=ScriptedModel(script), tools=[stamp])
        runner = Runner(app_name="shop", agent=visitor, session_service=session_service(service))
        return (await KitaruADKRunner(runner).run(ADKRunRequest(message="Hello?", **WHO))).state_delta

    def second(folder):
        written = visit.run().get()
        before = fetch()
        called = {call.id for event in before.events for call in event.get_function_calls()}
        waiting = {name for event in before.events for name in event.long_running_tool_ids or ()}
        assert called <= waiting | {each.id for event in before.events for each in event.get_function_responses()}

        def check():
            after, known = fetch(), {event.id for event in before.events}
            assert known <= {event.id for event in after.events}
            later = [event for event in after.events if event.id not in known]
            rewritten = {key for event in later for key in event.actions.state_delta}
            kept = {key: value for key, value in written.items() if key not in rewritten}
            assert "visited" in kept
            assert {key: after.state[key] for key in kept} == kept

        return check

    def first(folder):
        return [turn["authors"] for turn in in_a_flow(SHAPES[name], service)["turns"]]

    report = crash_test(first, sample=sample, seed=len(name), meanwhile=second)
    record_property("crash_points", report.crash_points)
    record_property("kills", report.kills)

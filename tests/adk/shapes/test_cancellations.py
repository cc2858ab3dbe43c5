"""Turns, model calls, tools and nodes that are cancelled, raced, handed to threads, or passed over."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.agents import BaseAgent
from google.adk.events import Event
from google.adk.runners import InMemoryRunner
from google.adk.workflow import RetryConfig, Workflow, node

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruDivergenceError, flow, wait
from kitaru_adk.testing import call
from tests.adk.shapes.parts import agent, effect
from tests.adk.shapes.turns import dies_once, talk
from tests.runtime.steps import answer, failure_of
from tests.support.ledger import Ledger
from tests.support.processes import KILLED


def durable(root):
    return KitaruADKRunner(InMemoryRunner(agent=root))


def request(message="go", session_id="s"):
    return ADKRunRequest(user_id="u", session_id=session_id, message=message)


async def hang_once(name):
    if effect(name) == 1:
        await asyncio.sleep(60)
    return name


async def begun(name):
    while name not in Ledger().calls:
        await asyncio.sleep(0.005)


def test_a_turn_that_lost_a_race_does_not_go_on(client, ledger):
    async def card() -> str:
        return await hang_once("card")

    async def invoice(request):
        await begun("card")
        return "invoiced"

    @flow
    async def order():
        agents = agent("teller", [call("card"), "paid"], tools=[card]), agent("clerk", [invoice])
        turns = [asyncio.create_task(durable(root).run(request(root.name))) for root in agents]
        [winner], [loser] = await asyncio.wait(turns, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await asyncio.wait([loser])
        return winner.result().final_text, wait()

    assert answer(client.executions, order.run().exec_id, 1).result == ("invoiced", 1)
    assert ledger.counts == {"teller": 1, "card": 1, "clerk": 1}


@pytest.mark.parametrize("slow", ["model", "tool"])
def test_a_call_that_an_agent_timed_out_times_out_again_at_once(slow, ledger):
    async def card(request=None) -> str:
        return await hang_once("card")

    class Impatient(BaseAgent):
        async def _run_async_impl(self, ctx):
            async def run_out():
                await begun("card")
                timeout.reschedule(0)

            try:
                async with asyncio.timeout(600) as timeout:
                    watcher = None if ledger.calls else asyncio.create_task(run_out())  # noqa: F841
                    async for event in self.sub_agents[0].run_async(ctx):
                        yield event
            except TimeoutError:
                async for event in self.sub_agents[1].run_async(ctx):
                    yield event

    def invoice(request):
        dies_once("invoice")
        return "invoiced"

    def build():
        teller = agent("teller", [card] if slow == "model" else [call("card"), "paid"], tools=[card])
        return Impatient(name="desk", sub_agents=[teller, agent("clerk", [invoice])])

    assert talk(build) == KILLED
    assert talk(build).result.final_text == "invoiced"
    assert (ledger.counts["card"], ledger.counts["teller"]) == (1, 1)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.parametrize("yields_first", [False, True])
def test_a_node_that_timed_out_does_not_run_again(yields_first, ledger):
    def build():
        retry = RetryConfig(max_attempts=2, initial_delay=0.01, jitter=0)

        @node(timeout=600 if ledger.calls else 1, retry_config=retry)
        async def card():
            if yields_first:
                yield Event(state={"tried": True})
            yield await hang_once("card")

        def ship(node_input):
            dies_once("ship")
            return node_input

        return Workflow(name="order", edges=[("START", card, ship)])

    assert talk(build) == KILLED
    events = talk(build).session.events
    assert ledger.counts == {"card": 2, "ship": 2}
    assert [event.error_code for event in events if event.error_code] == ["NodeTimeoutError"]
    assert sum("tried" in event.actions.state_delta for event in events) == 2 * yields_first


def test_turns_in_a_thread_pool_are_recorded(client, ledger):
    def reply(name):
        return durable(agent(name, [name])).run_sync(request(name)).final_text

    @flow
    def batch():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(reply, "abc")), wait()

    assert answer(client.executions, batch.run().exec_id, 1).result == (list("abc"), 1)
    assert ledger.counts == dict.fromkeys("abc", 1)


@pytest.mark.costly
def test_a_message_that_changes_does_not_abandon_a_turn_whose_tool_has_finished(client, ledger):
    def refund() -> int:
        return effect("refund")

    clock = itertools.count()
    runner = durable(agent("clerk", [call("refund"), lambda request: 1 / 0], tools=[refund]))
    ticket = flow(name="ticket")(lambda: runner.run_sync(request(f"[{next(clock)}] Refund")).final_text)
    with pytest.raises(KitaruDivergenceError, match="started with message="):
        client.executions.retry(failure_of(ticket.run).exec_id)
    assert ledger.counts["refund"] == 1

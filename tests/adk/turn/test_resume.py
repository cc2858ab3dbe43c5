import asyncio
import time

import pytest
from google.adk.tools import FunctionTool

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    KitaruDivergenceError,
    KitaruExecutionError,
    checkpoint,
    flow,
    idempotency_key,
    wait_for_tool_confirmation,
)
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.turn.shop import Shop, ask, die_once, fail_once, statuses, text
from tests.support.processes import KILLED, in_child
from tests.support.services import SERVICES


@pytest.mark.costly
@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("service", SERVICES)
def test_a_kill_mid_turn_leaves_the_session_of_an_uninterrupted_run(ledger, service, strategy):
    messages = ("price tea", "add tea, pay now")
    assert in_child(lambda: Shop(ledger, service, strategy, hooks={"pay now": die_once}).run(*messages)) == KILLED
    shop = Shop(ledger, service, strategy)
    first, second = shop.run(*messages)

    repeats = 1 if strategy == "runner_call" else 0
    assert ledger.counts == {"model": 5 + 2 * repeats, "price tea": 1, "add tea": 1 + repeats, "pay now": 2}
    assert text(first).startswith("turn 1") and text(second).startswith("turn 2")
    assert second.state_delta == {"cart": ["tea"]}
    assert shop.comparable() == shop.plain(*messages)


@pytest.mark.thorough(but=2)
def test_a_random_session_id_a_date_and_a_timestamp_repeat_no_call(ledger, service, strategy):
    def visit():
        shop = Shop(ledger, service, strategy)
        shop.agent.instruction = f"It is {time.time_ns()}."
        shop.agent.before_agent_callback = lambda callback_context: callback_context.state.update({"at": time.time()})
        if strategy == "calls":
            shop.agent.before_tool_callback = lambda tool, args, tool_context: (
                die_once() if tool.name == "pay" else None
            )

        @flow
        async def careless():
            session = await shop.sessions.create_session(app_name="shop", user_id="u", state={"opened": time.time()})
            await shop.durable.run(ask("add tea", session.id))
            if strategy == "runner_call":
                die_once()
            return await shop.durable.run(ask("add jam, pay now", session.id))

        session_id = careless.with_options(exec_id="x").run().get().session_id
        return shop.said(session_id), shop.session(session_id).state["cart"]

    assert in_child(visit) == KILLED
    assert visit() == (["add tea", "add jam, pay now"], ["tea", "jam"])
    assert ledger.counts == {"model": 5, "add tea": 1, "add jam": 1, "pay now": 1}


def test_an_event_made_again_keeps_its_id_timestamp_and_state(ledger, client):
    def stamped():
        shop = Shop(ledger, hooks={"pay now": die_once})
        shop.agent.before_agent_callback = lambda callback_context: callback_context.state.update({"at": time.time()})
        shop.run("add tea, pay now")
        return shop.session()

    assert in_child(stamped) == KILLED
    killed_at = time.time()
    session = stamped()
    assert session.state["at"] < killed_at
    assert [event.timestamp < killed_at for event in session.events] == [True] * 5 + [False] * 2
    assert len({event.invocation_id for event in session.events}) == 1


def test_a_changed_request_gets_the_recorded_response_and_a_warning(ledger):
    with pytest.raises(KitaruExecutionError):
        Shop(ledger, hooks={"pay now": fail_once}).run("pay now")
    shop = Shop(ledger)
    shop.agent.instruction = "Serve quickly."
    [result] = shop.run("pay now")
    assert statuses(result) == [("model", "reused"), ("pay", "executed"), ("model", "executed")]
    assert "instruction changed" in result.warnings[0]


@pytest.mark.parametrize("ignored", [[], ["mood"]])
def test_a_mutation_is_refused_on_another_starting_state(ledger, ignored):
    def shop_in(mood):
        policy = ADKCallCheckpointPolicy(ignore_state_keys=ignored)
        shop = Shop(ledger, hooks={"pay now": fail_once}, call_checkpoint_policy=policy)
        if mood:
            shop.agent.before_agent_callback = lambda callback_context: callback_context.state.update({"mood": mood})
        return shop

    with pytest.raises(KitaruExecutionError):
        shop_in(None).run("add tea, pay now")
    if not ignored:
        with pytest.raises(KitaruDivergenceError, match=r"'mood' held <unset>.*now holds 'sour'"):
            shop_in("sour").run("add tea, pay now")
    shop = shop_in("sour" if ignored else None)
    shop.run("add tea, pay now")
    assert ledger.counts == {"model": 3, "add tea": 1, "pay now": 2}
    assert shop.said() == ["add tea, pay now"]


@pytest.mark.costly
def test_another_message_in_a_finished_turns_place_diverges(ledger, strategy):
    shop, message = Shop(ledger, strategy=strategy), "add tea"

    @flow
    async def fickle():
        await shop.durable.run(ask(message))
        fail_once()

    with pytest.raises(KitaruExecutionError):
        fickle.with_options(exec_id="x").run()
    message = "add jam"
    with pytest.raises(KitaruDivergenceError, match=r"message=.*tea.*message=.*jam"):
        fickle.with_options(exec_id="x").run()
    assert "add jam" not in ledger.counts


def test_parallel_tools_return_in_the_order_they_finished(ledger):
    delays = {"a": 0.05, "b": 0}

    async def claim(item: str, tool_context):
        ledger.note(item)
        await asyncio.sleep(delays[item])
        tool_context.state["owner"] = item
        return item

    def run():
        shop = Shop(ledger)
        shop.agent.model = ScriptedModel(
            [[call("claim", item="a"), call("claim", item="b")], lambda _: die_once() or "."]
        )
        shop.agent.tools = [claim]
        shop.run("go")
        return shop

    assert in_child(run) == KILLED
    shop = run()
    assert ledger.counts == {"a": 1, "b": 1}
    assert shop.comparable() == shop.plain("go")


def test_a_tool_error_that_a_callback_handled_is_raised_again_without_running(ledger):
    def run():
        shop = Shop(ledger, hooks={"add tea": fail_once, "pay now": die_once})
        shop.agent.on_tool_error_callback = lambda tool, args, tool_context, error: {"error": repr(error)}
        return text(shop.run("add tea, pay now")[0])

    assert in_child(run) == KILLED
    assert "ConnectionError('the line dropped')" in run()
    assert ledger.counts["add tea"] == 1


def test_a_turn_error_that_the_flow_handled_is_raised_again_and_the_session_rebuilt(ledger, service, strategy):
    def run():
        shop = Shop(ledger, service, strategy, hooks={"pay now": fail_once})

        @flow
        async def forgiving():
            with pytest.raises(ConnectionError, match="dropped"):
                await shop.durable.run(ask("add tea, pay now"))
            die_once()
            return text(await shop.durable.run(ask("add jam")))

        return forgiving.with_options(exec_id="x").run().get(), shop.session().state

    assert in_child(run) == KILLED
    assert run() == ("turn 2: [{'added': 'jam'}]", {"cart": ["tea", "jam"]})
    assert ledger.counts["add tea"] == ledger.counts["pay now"] == 1


def test_a_tool_in_doubt_runs_again_with_its_idempotency_key(ledger):
    def run():
        Shop(ledger, hooks={"pay now": lambda: (ledger.note(f"key {idempotency_key()}"), die_once())}).run("pay now")

    assert in_child(run) == KILLED
    run()
    assert [count for line, count in ledger.counts.items() if line.startswith("key")] == [2]


@pytest.mark.parametrize(("strategy", "given"), [("calls", {"paid": "by hand"}), ("runner_call", "paid by hand")])
def test_an_ask_call_in_doubt_takes_a_persons_result(ledger, client, strategy, given):
    def run():
        config = {"on_interrupt": "ask"}
        shop = Shop(ledger, "sqlite", strategy, hooks={"pay now": die_once}, run_checkpoint_config=config)
        return shop, shop.visit.with_options(exec_id="x").run("pay now")

    assert in_child(run) == KILLED
    assert run()[1].status == "waiting"
    [question] = client.executions.pending_waits("x")
    client.executions.input("x", wait=question.wait_id, value={"action": "use", "result": given})
    shop, handle = run()
    assert "by hand" in text(handle.get()[0])
    assert ledger.counts["pay now"] == 1
    assert shop.said() == ["pay now"]


@pytest.mark.thorough(but=2)
def test_turns_inside_a_reused_checkpoint_are_restored(ledger, service, strategy):
    def run():
        shop = Shop(ledger, service, strategy)

        @checkpoint
        async def browse():
            return [text(await shop.durable.run(ask(message))) for message in ("add tea", "save one")]

        @flow
        async def nested():
            await browse()
            die_once()
            await shop.durable.run(ask("add jam"))

        nested.with_options(exec_id="x").run()
        return shop

    assert in_child(run) == KILLED
    shop = run()
    assert ledger.counts["model"] == 6
    assert shop.bills() == [b"one"]
    assert shop.comparable() == shop.plain("add tea", "save one", "add jam")


def test_a_result_given_to_a_later_checkpoint_finds_its_record(ledger, strategy):
    @checkpoint
    def file_away(result):
        ledger.note("filed")
        return result

    def run():
        shop = Shop(ledger, strategy=strategy)

        @flow
        async def filing():
            filed = file_away(await shop.durable.run(ask("price tea")))
            die_once()
            return text(filed)

        return filing.with_options(exec_id="x").run().get(), filing.replay("x").get()

    assert in_child(run) == KILLED
    assert run() == ("turn 1: [{'price': 2.5}]",) * 2
    assert ledger.counts["filed"] == 1


def approved_after(edit, shop):
    edit(shop)

    @flow
    async def refunding():
        result = await shop.durable.run(ask("add tea, refund tea"))
        return text(await shop.durable.run(wait_for_tool_confirmation(result, user_id="u", session_id="s")))

    return refunding.with_options(exec_id="x").run()


def park_and_approve(shop, client):
    assert approved_after(lambda shop: None, shop).status == "waiting"
    client.executions.input("x", wait=client.executions.pending_waits("x")[0].wait_id, value=True)


def reword(shop):
    shop.agent.instruction = "Serve politely."
    shop.agent.tools.append(FunctionTool(text))
    shop.agent.tools.pop(1)


def rename_tool(shop):
    shop.agent.tools[-1].name = "pay_back"


def rename_agent(shop):
    shop.agent.name = "cashier"


def test_a_harmless_edit_while_parked_finishes(ledger, client, strategy):
    park_and_approve(Shop(ledger, "sqlite", strategy), client)
    assert "refunded" in approved_after(reword, Shop(ledger, "sqlite", strategy)).get()
    assert ledger.counts == {"model": 3, "add tea": 1, "refund tea": 1}


@pytest.mark.parametrize(("edit", "name"), [(rename_tool, "refund"), (rename_agent, "clerk")])
def test_a_rename_while_parked_is_named_and_loses_nothing(ledger, client, strategy, edit, name):
    park_and_approve(Shop(ledger, "sqlite", strategy), client)
    with pytest.raises(KitaruExecutionError, match=name):
        approved_after(edit, Shop(ledger, "sqlite", strategy))
    assert "refunded" in approved_after(reword, Shop(ledger, "sqlite", strategy)).get()
    assert ledger.counts == {"model": 3, "add tea": 1, "refund tea": 1}


def test_an_approval_still_reaches_its_call_after_another_turn_on_the_session(ledger, client):
    park_and_approve(Shop(ledger, "sqlite"), client)
    Shop(ledger, "sqlite").run("add jam", exec_id="y")
    approved_after(lambda shop: None, shop := Shop(ledger, "sqlite")).get()
    assert (ledger.counts["refund tea"], shop.session().state) == (1, {"cart": ["tea", "jam"]})


def test_a_session_takes_a_new_turn_after_its_parked_execution_is_cancelled(ledger, client):
    park_and_approve(Shop(ledger, "sqlite"), client)
    client.executions.cancel("x")
    [result] = Shop(ledger, "sqlite").run("add jam", exec_id="y")
    assert (result.status, result.handoffs, ledger.counts["refund tea"]) == ("completed", [], 0)


def test_a_failure_among_parallel_tools_publishes_no_open_call_and_spares_the_finished_one(ledger):
    shop = Shop(ledger, "sqlite", hooks={"pay now": fail_once})
    shop.agent.model = ScriptedModel([[call("add", item="tea"), call("pay", item="now")], "Done."])
    with pytest.raises(KitaruExecutionError):
        shop.run("go")
    assert [event.author for event in shop.session().events] == ["user"]
    shop.run("go")
    assert ledger.counts == {"add tea": 1, "pay now": 2}
    assert shop.comparable() == shop.plain("go")

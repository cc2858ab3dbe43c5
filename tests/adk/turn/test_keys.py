"""What a replay compares before it reuses a turn or a tool call."""

import asyncio

import pytest
from google.adk.agents import RunConfig
from google.genai import types

from kitaru_adk import KitaruExecutionError, flow
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.turn.shop import Shop, ask, statuses


def another_model(shop):
    shop.model.model = "other"


def another_declaration(shop):
    shop.agent.tools[0].__doc__ = "Put an item in the cart."


def one_tool_fewer(shop):
    shop.agent.tools.pop()


def another_name(shop):
    shop.agent.name = "cashier"


@pytest.mark.parametrize("edit", [another_model, another_declaration, one_tool_fewer, another_name])
def test_an_edit_to_the_agent_tree_runs_a_whole_turn_again_in_a_replay_and_not_in_a_retry(ledger, edit):
    def fail():
        raise ConnectionError

    shop = Shop(ledger, strategy="runner_call", hooks={"end": fail})
    with pytest.raises(KitaruExecutionError, match="ConnectionError"):
        shop.run("pay now")
    shop = Shop(ledger, strategy="runner_call")
    edit(shop)
    shop.run("pay now")
    assert ledger.counts["pay now"] == 1
    shop.replay()
    assert ledger.counts["pay now"] == 2


def test_run_arguments_are_in_a_whole_turns_key(ledger):
    shop = Shop(ledger, strategy="runner_call")

    @flow
    async def limited(calls):
        await shop.durable.run(ask("pay now", run_kwargs={"run_config": RunConfig(max_llm_calls=calls)}))

    limited.with_options(exec_id="x").run(5)
    limited.replay("x", live=True)
    assert ledger.counts["pay now"] == 1
    limited.replay("x", flow_overrides={"calls": 6}, live=True)
    assert ledger.counts["pay now"] == 2


def test_a_whole_turns_key_has_no_http_header_and_no_setting_that_a_later_adk_adds(ledger):
    class LaterRunConfig(RunConfig):
        is_new: bool = True

    class LaterContent(types.Content):
        novelty: str | None = None

    shop = Shop(ledger, strategy="runner_call")

    @flow
    async def paying(token):
        config, content = (RunConfig, types.Content) if token == "old" else (LaterRunConfig, LaterContent)
        shop.agent.instruction, shop.agent.static_instruction = "", content(parts=[types.Part(text="Be kind.")])
        run_config = config(max_llm_calls=5, http_options=types.HttpOptions(headers={"Authorization": token}))
        await shop.durable.run(ask("pay now", run_kwargs={"run_config": run_config}))

    paying.with_options(exec_id="x").run("old")
    paying.replay("x", flow_overrides={"token": "new"}, live=True)
    assert ledger.counts["pay now"] == 1


def test_a_tool_is_not_reused_for_another_user(ledger):
    shop = Shop(ledger)

    @flow
    async def paying(user):
        await shop.durable.run(ask("pay now").model_copy(update={"user_id": user}))

    paying.with_options(exec_id="x").run("ann")
    paying.replay("x", flow_overrides={"user": "bob"}, live=True)
    assert ledger.counts["pay now"] == 2


@pytest.mark.parametrize(("first", "status"), [(1, "reused"), (5, "executed")])
def test_a_tool_that_built_on_a_siblings_write_is_reused_only_after_the_same_write(ledger, first, status):
    async def count(amount: int, tool_context):
        tool_context.state["total"] = tool_context.state.get("total", 0) + amount

    async def double(tool_context):
        await asyncio.sleep(0.05)
        tool_context.state["total"] = tool_context.state.get("total", 0) * 2

    def counting(amount, instruction):
        shop = Shop(ledger)
        shop.agent.model = ScriptedModel([[call("count", amount=amount), call("double")], "Done."])
        shop.agent.tools, shop.agent.instruction = [count, double], instruction
        return shop

    counting(1, "Count.").run("go")
    shop = counting(first, "Count again.")
    [result] = shop.replay()
    assert ("double", status) in statuses(result)
    assert shop.session(result.session_id).state == shop.plain("go")["state"] == {"total": first * 2}

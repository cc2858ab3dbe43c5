import asyncio
import threading
import time

import pytest
from google.adk.agents import LlmAgent
from google.adk.tools.agent_tool import AgentTool

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    KitaruADKModel,
    KitaruADKTool,
    KitaruContextError,
    KitaruExecutionError,
    flow,
    idempotency_key,
)
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.turn.shop import Shop, ask, die_once, fail_once, statuses, text
from tests.support.processes import KILLED, in_child


def with_policy(ledger, strategy="calls", hooks=None, **policy):
    return Shop(ledger, strategy=strategy, hooks=hooks, call_checkpoint_policy=ADKCallCheckpointPolicy(**policy))


def recorded(client, exec_id="x"):
    return [(checkpoint.kind, checkpoint.name) for checkpoint in client.executions.get(exec_id).checkpoints]


def test_executions_share_nothing_unless_cache_asks(ledger, strategy):
    for exec_id in "ab":
        Shop(ledger, strategy=strategy).run("add tea", exec_id=exec_id)
    assert ledger.counts == {"model": 4, "add tea": 2}


def test_cache_serves_another_execution_and_rebuilds_its_session(ledger, strategy):
    for exec_id in "ab":
        shop = Shop(ledger, strategy=strategy, run_checkpoint_config={"cache": True})
        shop.run("add tea", "save one", exec_id=exec_id)
    assert ledger.counts == {"model": 4, "add tea": 1, "save one": 1}
    assert shop.bills() == [b"one"]
    assert shop.comparable() == shop.plain("add tea", "save one")


def test_cached_turns_and_tools_are_not_shared_between_sessions(ledger, strategy):
    shop = Shop(ledger, strategy=strategy)

    @flow(cache=True)
    async def visit(session_id):
        await shop.durable.run(ask("add tea", session_id))

    visit.run("one")
    visit.run("two")
    assert ledger.counts == {"model": 2 if strategy == "calls" else 4, "add tea": 2}


def test_a_turns_retries_repeat_what_the_strategy_says(ledger, strategy):
    shop = Shop(ledger, "sqlite", strategy, hooks={"pay now": fail_once}, run_checkpoint_config={"retries": 1})
    shop.run("add tea, save one, pay now")
    assert (ledger.counts["add tea"], ledger.counts["pay now"]) == (1 if strategy == "calls" else 2, 2)
    assert shop.bills() == [b"one"]
    assert shop.comparable() == shop.plain("add tea, save one, pay now")


def test_a_turn_that_times_out_can_be_retried(ledger, strategy):
    hooks = {"pay now#1": lambda: asyncio.sleep(30)}
    with pytest.raises(KitaruExecutionError, match="timeout"):
        Shop(ledger, "sqlite", strategy, hooks=hooks, run_checkpoint_config={"timeout": 0.4}).run("add tea, pay now")
    shop = Shop(ledger, "sqlite", strategy)
    shop.run("add tea, pay now")
    assert shop.comparable() == shop.plain("add tea, pay now")


def test_a_new_version_runs_again_in_a_replay_only(ledger, strategy):
    with pytest.raises(KitaruExecutionError):
        Shop(ledger, strategy=strategy, hooks={"end": fail_once}).run("add tea")
    shop = Shop(ledger, strategy=strategy, run_checkpoint_config={"version": "2"})
    shop.run("add tea")
    assert ledger.counts["add tea"] == 1
    shop.replay()
    assert ledger.counts["add tea"] == 2


def test_a_config_by_name_is_laid_over_the_general_one(ledger):
    by_name = {"add": False, "pay": {"version": "2"}}
    shop = with_policy(
        ledger,
        hooks={"pay now": fail_once},
        tool_checkpoint_config={"retries": 1},
        tool_checkpoint_config_by_name=by_name,
    )
    [result] = shop.run("add tea, pay now")
    assert {("add", "untracked"), ("pay", "executed")} <= set(statuses(result))
    assert (ledger.counts["pay now"], result.warnings) == (2, [])


def test_unrecorded_models_still_count_tokens(ledger, client):
    [result] = with_policy(ledger, model_checkpoint_config=False).run("add tea")
    assert recorded(client) == [("turn", "shop"), ("tool", "add")]
    assert result.usage == Shop(ledger).run("add tea", exec_id="y")[0].usage


def test_hashes_of_inputs_are_enough_to_replay_and_to_say_what_differs(ledger, client, strategy):
    shop = with_policy(ledger, strategy, persist_run_artifacts=False)
    shop.agent.instruction = "The password is swordfish."
    shop.run("add tea")
    assert not any(b"swordfish" in path.read_bytes() for path in ledger.path.parent.glob("store.db*") if path.is_file())
    shop.replay()
    assert ledger.counts["model"] == 2
    shop.agent.instruction = "Serve."
    assert "instruction changed" in [
        c.reason for c in client.executions.get(shop.visit.replay("x", live=True).exec_id).checkpoints
    ]


def test_an_ignored_key_does_not_make_a_replay_run(ledger, strategy):
    shop = with_policy(ledger, strategy, ignore_state_keys=["at"])
    shop.run("add tea", "add jam", state={"at": 1})
    ledger.clear()
    results = shop.replay(flow_overrides={"state": {"at": 2}})
    assert ledger.calls == []
    assert shop.session(results[1].session_id).state == {"at": 2, "cart": ["tea", "jam"]}


def test_a_tool_that_writes_unstorable_state_runs_untracked(ledger):
    def hold(item: str, tool_context):
        tool_context.state["handle"] = threading.Event
        return "held"

    shop = Shop(ledger)
    shop.agent.tools.append(hold)
    [result] = shop.run("hold it")
    assert ("hold", "untracked") in statuses(result)
    assert any("'handle'" in warning for warning in result.warnings)
    assert shop.session().state["handle"] is threading.Event


def test_a_tool_under_runner_call_has_no_idempotency_key(ledger):
    with pytest.raises(KitaruExecutionError) as raised:
        Shop(ledger, strategy="runner_call", hooks={"pay now": idempotency_key}).run("pay now")
    assert isinstance(raised.value.__cause__, KitaruContextError)


def wrap(shop):
    shop.agent.model = KitaruADKModel(shop.model, name="brain")
    shop.agent.tools[0] = KitaruADKTool(shop.agent.tools[0], name="put")
    return shop


def test_without_auto_wrap_only_wrapped_calls_are_recorded_and_the_rest_named(ledger, client):
    [result] = wrap(Shop(ledger, auto_wrap=False)).run("put tea, pay now")
    assert set(recorded(client)) == {("turn", "shop"), ("model", "brain"), ("tool", "put")}
    assert [("'pay'" in warning) for warning in result.warnings] == [True]
    assert result.state_delta == {"cart": ["tea"]}


def test_wrapped_calls_are_recorded_once_and_under_runner_call_not_at_all(ledger, client, strategy):
    shop = wrap(Shop(ledger, strategy=strategy))
    shop.run("put tea")
    calls = [("model", "brain"), ("tool", "put"), ("model", "brain")] if strategy == "calls" else []
    assert recorded(client) == [("turn", "shop"), *calls]
    assert shop.comparable() == shop.plain("put tea")


def test_wrappers_record_under_a_plain_runner(ledger):
    def run():
        shop = wrap(Shop(ledger, hooks={"pay now": die_once}))
        return (
            flow(lambda: shop.plain("put tea, put jam, pay now")["state"], name="bare").with_options(exec_id="x").run()
        )

    assert in_child(run) == KILLED
    assert run().get() == {"cart": ["tea", "jam"]}
    assert ledger.counts == {"model": 4, "add tea": 1, "add jam": 1, "pay now": 2}


def test_a_wrappers_own_policy_applies(ledger):
    shop = Shop(ledger, hooks={"model#1": fail_once})
    policy = ADKCallCheckpointPolicy(model_checkpoint_config={"retries": 1})
    shop.agent.model = KitaruADKModel(shop.model, call_policy=policy)
    assert text(shop.run("hello")[0]) == "turn 1: []"


@pytest.mark.parametrize("auto_wrap", [True, False])
def test_a_wrapped_agent_tool_is_reused_and_its_tokens_counted(ledger, auto_wrap):
    def run():
        inner, shop = Shop(ledger), Shop(ledger, hooks={"pay now": die_once}, auto_wrap=auto_wrap)
        helper = LlmAgent(name="stock", model=inner.model, tools=inner.agent.tools)
        shop.agent.tools.append(KitaruADKTool(AgentTool(helper), name="consult"))
        shop.agent.model = ScriptedModel([call("consult", request="add tea"), call("pay", item="now"), "done"])
        return shop, shop.run("go")[0]

    assert in_child(run) == KILLED
    shop, result = run()
    assert ledger.counts == {"model": 2, "add tea": 1, "pay now": 2}
    assert shop.comparable() == shop.plain("go")
    if auto_wrap:
        assert result.usage.total_tokens > sum(
            e.get("usageMetadata", {}).get("totalTokenCount", 0) for e in result.events
        )


def test_a_cached_turn_follows_a_fresh_one_in_the_session(ledger):
    @flow
    async def visit():
        await Shop(ledger, "sqlite", "runner_call").durable.run(ask("add tea"))
        await Shop(ledger, "sqlite", "runner_call", run_checkpoint_config={"cache": True}).durable.run(ask("add jam"))

    shop = Shop(ledger, "sqlite")
    visit.run()
    asyncio.run(shop.sessions.delete_session(app_name="shop", user_id="u", session_id="s"))
    visit.run()
    assert (ledger.counts["add tea"], ledger.counts["add jam"]) == (2, 1)
    assert shop.comparable() == shop.plain("add tea", "add jam")


def test_a_timeout_inside_an_agent_tool_loses_no_state_on_retry(ledger):
    def run(hooks=None, **options):
        inner, shop = Shop(ledger, hooks=hooks), Shop(ledger, **options)
        shop.agent.tools.append(AgentTool(inner.agent.clone({"name": "stock"})))
        shop.agent.model = ScriptedModel([call("stock", request="add tea"), "done"])
        return shop.run("go")[0]

    with pytest.raises(KitaruExecutionError, match="timeout"):
        run({"add tea": lambda: asyncio.sleep(30)}, run_checkpoint_config={"timeout": 0.4})
    assert run().state_delta == {"cart": ["tea"]}


def test_a_misspelt_tool_name_in_a_policy_is_warned_of(ledger):
    policy = ADKCallCheckpointPolicy(tool_checkpoint_config_by_name={"pya": {"on_interrupt": "ask"}})
    [result] = Shop(ledger, call_checkpoint_policy=policy).run("pay now")
    assert result.warnings == ["tool_checkpoint_config_by_name names 'pya', which no agent lists. Did you mean 'pay'?"]


def test_a_tool_that_blocks_the_loop_past_its_timeout_is_warned_of(ledger, caplog):
    policy = ADKCallCheckpointPolicy(tool_checkpoint_config={"timeout": 0.01})
    shop = Shop(ledger, call_checkpoint_policy=policy)

    def nap():
        time.sleep(0.03)

    shop.agent.model, shop.agent.tools = ScriptedModel([call("nap"), "ok"]), [nap]
    shop.run("go")
    assert "tool 'nap' outlasted its timeout of 0.01 s by blocking the event loop" in caplog.text

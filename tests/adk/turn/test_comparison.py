import pytest

from kitaru_adk.client.comparison import Change
from tests.adk.turn.shop import Shop


def by_token(usage):
    return usage.total_tokens / 1000


@pytest.mark.parametrize("strategy", ["calls", "runner_call"])
def test_two_runs_that_only_drew_other_ids_do_not_part(client, strategy):
    for exec_id in "ab":
        Shop(None, strategy=strategy).run("add tea, pay now", exec_id=exec_id)
    assert client.executions.diff("a", "b").parting is None


@pytest.mark.parametrize("strategy", ["calls", "runner_call"])
def test_a_replays_cost_is_split_into_reused_and_spent(client, strategy):
    shop = Shop(None, strategy=strategy, cost_calculator=by_token)
    kept, _ = shop.run("add tea", "pay now")
    replay = shop.visit.replay("x", flow_overrides={"messages": ("add tea", "pay later")}, live=True)
    found = client.executions.diff("x", replay.exec_id)
    reused, spent = found.spending_b.reused, found.spending_b.spent
    assert (reused.calls, spent.calls) == ((3, 3) if strategy == "calls" else (1, 1))
    assert (reused.tokens, spent.tokens) == (kept.usage.total_tokens, replay.get()[1].usage.total_tokens)
    assert [reused.cost_usd, spent.cost_usd] == pytest.approx([turn.estimated_cost_usd for turn in replay.get()])
    assert found.spending_a.reused.cost_usd == 0 < found.spending_a.spent.cost_usd
    assert found.parting.changes == [Change("flow argument 'messages'", "[1]", "pay now", "pay later")]


def test_a_changed_request_shows_the_message_and_the_state_that_differ(client):
    Shop(None).run("add tea", exec_id="a", state={"cart": ["jam"]})
    Shop(None).run("add milk", exec_id="b", state={"cart": []})
    turn, model, tool, _ = client.executions.diff("a", "b").rows
    assert turn.summary == "argument 'message' changed"
    assert Change("history", "[0].parts[0].text", "add tea", "add milk") in model.changes
    assert tool.summary == "argument 'item', state key 'cart', result, written state key 'cart' changed"

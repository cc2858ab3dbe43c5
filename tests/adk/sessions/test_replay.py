import pytest
from google.adk.events import Event, EventActions
from pydantic import BaseModel, Field

from kitaru_adk import KitaruExecutionError, KitaruUsageError, checkpoint, flow
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.turn.shop import Shop, ask, die_once, fail_once, statuses, text
from tests.support.processes import KILLED, in_child
from tests.support.services import SERVICES


@pytest.mark.costly
@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("service", SERVICES)
def test_a_replay_in_a_new_process_makes_no_call_and_ends_with_the_same_session(ledger, service, strategy):
    def fail_at_the_end():
        shop = Shop(ledger, service, strategy, hooks={"end": fail_once})
        with pytest.raises(KitaruExecutionError):
            shop.run("price tea, like tea", "add tea", "add tea", state={"size": (1, 2)})
        return shop.session()

    before = in_child(fail_at_the_end)
    ledger.clear()
    shop = Shop(ledger, service, strategy)
    results = shop.replay()
    assert ledger.calls == []
    assert [text(result)[:6] for result in results] == ["turn 1", "turn 2", "turn 3"]
    assert shop.session_ids() == ["s"]
    assert (shop.session().events, shop.session().state) == (before.events, before.state)


def test_a_changed_instruction_runs_the_models_and_reuses_the_tools(ledger, service):
    shop = Shop(ledger, service)
    shop.run("price tea", "add tea")
    before = shop.session()
    shop.agent.instruction = "Serve quickly."
    results = shop.replay()
    assert ledger.counts == {"model": 8, "price tea": 1, "add tea": 1}
    assert [result.calls[0].reason for result in results] == ["instruction changed"] * 2
    assert shop.session() == before
    assert shop.session(results[-1].session_id).state == before.state


def test_a_changed_instruction_runs_a_whole_turn_again_and_says_why(ledger, client):
    shop = Shop(ledger, strategy="runner_call")
    shop.run("add tea")
    shop.agent.instruction = "Serve quickly."
    [turn] = client.executions.get(shop.visit.replay("x", live=True).exec_id).checkpoints
    assert (turn.reused, turn.reason) == (False, "instruction changed")
    assert ledger.counts == {"model": 4, "add tea": 2}


def test_a_new_initial_state_runs_the_tool_again_in_a_fork(ledger, client, service, strategy):
    shop = Shop(ledger, service, strategy)
    shop.run("add tea", state={"cart": []})
    handle = shop.visit.replay("x", flow_overrides={"state": {"cart": ["jam"]}}, live=True)
    assert "state key 'cart' differs" in [c.reason for c in client.executions.get(handle.exec_id).checkpoints]
    assert shop.session(handle.get()[0].session_id).state == {"cart": ["jam", "tea"]}
    assert shop.session().state == {"cart": ["tea"]}


def test_at_runs_that_call_and_all_after_it(ledger, service):
    shop = Shop(ledger, service)
    shop.run("add tea, pay now", "add jam")
    ledger.clear()
    shop.replay(at="pay")
    assert ledger.calls == ["pay now", "model", "model", "add jam", "model"]


@pytest.mark.thorough(but=1)
def test_a_fork_at_a_call_leaves_the_source_and_its_shared_state(ledger, service):
    shop = Shop(ledger, service)
    shop.run("like tea, pay now", "like jam")
    before = shop.session()
    ledger.clear()
    first, second = shop.replay(outputs={"pay": {"paid": "never"}})
    assert ledger.calls == ["model", "model", "model"]
    assert "never" in text(first)
    assert first.session_id == second.session_id != "s"
    assert shop.said(second.session_id) == ["like tea, pay now", "like jam"]
    assert shop.session() == before


def test_a_fork_sees_its_own_shared_state_and_publishes_none(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)
    shop.agent.instruction = "They like {user:likes?}."
    shop.run("like tea", "hello")
    before, seen = shop.session(), []
    shop.model.on_call = lambda request: seen.append(request.config.system_instruction)
    shop.replay(flow_overrides={"messages": ("like jam", "hello")})
    assert "like ." in seen[0] and "like jam." in seen[-1]
    assert shop.session() == before


def test_a_fork_takes_requests_for_its_own_id_too(ledger, strategy):
    shop = Shop(ledger, "sqlite", strategy)

    @flow
    async def following(item):
        first = await shop.durable.run(ask(f"add {item}"))
        return (await shop.durable.run(ask("add milk", first.session_id))).session_id

    following.with_options(exec_id="x").run("tea")
    fork = following.replay("x", flow_overrides={"item": "jam"}, live=True)
    assert shop.session(fork.get()).state == {"cart": ["jam", "milk"]}
    ledger.clear()
    assert shop.comparable(following.replay(fork.exec_id).get()) == shop.comparable(fork.get())
    assert ledger.calls == []


def test_a_models_output_can_be_replaced(ledger, client):
    shop = Shop(ledger)
    shop.run("add tea, pay now")
    second = [c for c in client.executions.get("x").checkpoints if c.kind == "model"][1]
    ledger.clear()
    [result] = shop.replay(outputs={second.checkpoint_id: "We are closed."})
    assert (text(result), ledger.calls) == ("We are closed.", [])
    assert len(shop.session(result.session_id).events) == 4


def test_a_turns_output_can_be_replaced(ledger, client, strategy):
    shop = Shop(ledger, "sqlite", strategy)
    shop.run("add tea", "add jam")
    first, second = shop.replay(outputs={client.executions.get("x").checkpoints[0].checkpoint_id: "No tea."})
    assert (text(first), text(second)[:6]) == ("No tea.", "turn 2")
    assert shop.session(second.session_id).state == {"cart": ["jam"]}
    with pytest.raises((KitaruUsageError, KitaruExecutionError), match="must be text or a Content"):
        shop.replay(outputs={"shop": 7})


@pytest.mark.thorough(but=3)
@pytest.mark.parametrize("messages", [("add tea", "save one"), ("add tea", "save two")])
def test_a_dry_run_calls_nothing_and_changes_no_session(ledger, client, service, strategy, messages):
    in_child(lambda: Shop(ledger, service, strategy).run("add tea", "save one") and None)
    shop = Shop(ledger, service, strategy)
    before = shop.session_ids(), shop.session()
    ledger.clear()
    handle = shop.visit.replay("x", flow_overrides={"messages": messages}, dry_run=True)
    assert (ledger.calls, shop.bills()) == ([], [])
    assert (shop.session_ids(), shop.session()) == before
    last = client.executions.get(handle.exec_id).checkpoints[-1]
    assert (last.status == "would_run") == ("save two" in messages)


@pytest.mark.costly
@pytest.mark.thorough(but=2)
def test_a_crashed_replay_continues_in_its_fork(ledger, client, service, strategy):
    def crash():
        shop = Shop(ledger, service, strategy, hooks={"pay later": die_once})
        shop.run("add tea", "add jam", "pay now")
        ledger.clear()
        shop.replay(flow_overrides={"messages": ("add tea", "add milk", "pay later")})

    assert in_child(crash) == KILLED
    shop = Shop(ledger, service, strategy)
    fork = client.executions.resume(client.executions.latest().exec_id).result[-1].session_id
    assert (ledger.counts["add tea"], ledger.counts["add milk"], ledger.counts["pay later"]) == (0, 1, 2)
    assert shop.comparable(fork) == shop.plain("add tea", "add milk", "pay later")
    if service != "memory":
        assert shop.said() == ["add tea", "add jam", "pay now"]


@pytest.mark.thorough(but=2)
def test_a_replay_starts_from_the_session_as_the_source_found_it(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)
    for exec_id, message in [("before", "add tea"), ("x", "add jam"), ("after", "add milk")]:
        shop.run(message, exec_id=exec_id)
    ledger.clear()
    assert shop.replay()[0].session_id == "s"
    assert ledger.calls == []
    [result] = shop.replay(flow_overrides={"messages": ("add oats",)})
    assert shop.session(result.session_id).state == {"cart": ["tea", "oats"]}
    assert shop.session().state == {"cart": ["tea", "jam", "milk"]}


@pytest.mark.thorough(but=1)
def test_a_replay_of_a_failed_turn_runs_only_the_rest(ledger, service):
    shop = Shop(ledger, service, hooks={"pay now": fail_once})
    with pytest.raises(KitaruExecutionError):
        shop.run("add tea, pay now")
    [result] = shop.replay()
    assert [status for _, status in statuses(result)] == ["reused"] * 3 + ["executed"] * 2
    assert shop.comparable(result.session_id) == shop.plain("add tea, pay now")


def test_an_ask_tool_that_would_run_again_asks_first(ledger):
    shop = Shop(ledger, run_checkpoint_config={"on_interrupt": "ask"})
    shop.run("pay now")
    assert shop.visit.replay("x", at="pay").status == "waiting"
    assert ledger.counts["pay now"] == 1


def test_a_replay_with_a_random_session_id_makes_no_call(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)

    @flow
    async def anonymous():
        session = await shop.sessions.create_session(app_name="shop", user_id="u", state={"cart": ["jam"]})
        return [(await shop.durable.run(ask(message, session.id))).session_id for message in ("like tea", "add tea")][1]

    source = anonymous.run()
    ledger.clear()
    expected = shop.comparable(source.get())
    if service != "memory":  # `user:` and `app:` state is the live user's
        del expected["events"][2]["actions"]
    assert shop.comparable(anonymous.replay(source.exec_id).get()) == expected
    assert ledger.calls == []


@pytest.mark.costly
@pytest.mark.thorough(but=2)
def test_an_unchanged_turn_follows_a_changed_one_in_the_fork(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)
    shop.run("add tea", "pay now", "add jam")
    messages = ("price tea", "pay now", "add jam")
    fork = shop.replay(flow_overrides={"messages": messages})[-1].session_id
    assert shop.comparable(fork) == shop.plain(*messages)


@pytest.mark.costly
@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("service", ["sqlite", "database"])
def test_a_flow_may_make_a_new_runner_for_each_turn(ledger, service, strategy):
    @flow
    async def wasteful(*messages):
        return [(await Shop(ledger, service, strategy).durable.run(ask(message))).session_id for message in messages]

    wasteful.with_options(exec_id="x").run("add tea", "add jam", "add oats")
    ledger.clear()
    assert wasteful.replay("x").get() == wasteful.replay("x", dry_run=True).get() == ["s"] * 3
    assert ledger.calls == []
    messages, shop = ("add tea", "add milk", "add oats"), Shop(ledger, service)
    fork = wasteful.replay("x", flow_overrides={"messages": messages}, live=True).get()[-1]
    assert shop.comparable(fork) == shop.plain(*messages)


@pytest.mark.thorough(but=2)
def test_a_replay_sees_what_the_flow_appends_between_turns_once(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)

    @checkpoint
    async def promote():
        event = Event(author="admin", invocation_id="other", actions=EventActions(state_delta={"cart": ["gift"]}))
        await shop.sessions.append_event(await shop.fetch(), event)

    @flow
    async def generous(last, first="add tea"):
        await shop.durable.run(ask(first))
        await promote()
        return (await shop.durable.run(ask(last))).session_id

    generous.with_options(exec_id="x").run("add jam")
    ledger.clear()
    assert (generous.replay("x").get(), ledger.calls) == ("s", [])
    fork = generous.replay("x", flow_overrides={"last": "add milk"}, live=True).get()
    assert shop.session(fork).state == {"cart": ["gift", "milk"]}
    fork = shop.session(generous.replay("x", flow_overrides={"first": "add oats"}, live=True).get())
    assert fork.state == {"cart": ["gift", "jam"]}
    assert [event.author for event in fork.events][3:6] == ["clerk", "admin", "user"]


def test_a_replay_sees_shared_state_that_changed_between_turns_as_its_source_did(ledger, service, strategy):
    async def elsewhere():
        await shop.sessions.create_session(app_name="shop", user_id="v", state={"app:trend": "jam"})

    shop = Shop(ledger, service, strategy, hooks={"pay now#1": elsewhere})
    shop.run("pay now", "add tea")
    ledger.clear()
    shop.replay()
    assert ledger.calls == []


@pytest.mark.parametrize(
    ("callback", "key"), [("before_tool_callback", "rate"), ("before_agent_callback", "temp:rate")]
)
def test_a_mutation_is_not_reused_over_state_that_no_event_holds_yet(ledger, callback, key):
    def shop_at(rate):
        def set_rate(callback_context=None, tool_context=None, **_):
            (callback_context or tool_context).state[key] = rate

        def price(tool_context):
            tool_context.state["price"] = 10 * tool_context.state[key]

        shop = Shop(ledger)
        shop.agent.model, shop.agent.tools = ScriptedModel([call("price"), "ok"]), [price]
        setattr(shop.agent, callback, set_rate)
        return shop

    shop_at(1).run("go")
    [result] = shop_at(2).replay()
    assert result.state_delta["price"] == 20
    assert f"state key {key!r} differs" in [record.reason for record in result.calls]


class Address(BaseModel):
    city: str = Field("Oslo", alias="City")
    floor: int | None = None


@pytest.mark.parametrize("value", [Address(), b"text"], ids=repr)
def test_an_unchanged_replay_finds_state_in_the_form_that_the_service_gave_it(ledger, service, value):
    def note(item: str, tool_context):
        tool_context.state["noted"] = value

    shop = Shop(ledger, service)
    shop.agent.instruction, shop.agent.tools = "Noted: {noted?}", [note]
    shop.run("note it", "hello")
    ledger.clear()
    shop.replay()
    assert ledger.calls == []

import asyncio
import contextlib
import os
import signal
import sqlite3
import threading

import pytest
from google.adk.artifacts import FileArtifactService
from google.adk.events import Event, EventActions
from google.adk.runners import Runner
from google.adk.sessions import DatabaseSessionService

from kitaru_adk import KitaruADKRunner, KitaruClient, KitaruExecutionError, KitaruStateError, configure, flow, recover
from kitaru_adk.store import open_store
from tests.adk.turn.shop import Shop, ask, die_once, fail_once, text
from tests.support.processes import KILLED, Child, in_child, wait_until

persistent = pytest.mark.parametrize("service", ["sqlite", "database"])


def test_the_same_message_twice_is_two_turns_and_the_same_id_twice_is_one(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)
    for _ in range(2):
        assert [text(result)[:6] for result in shop.run("add tea", "add tea")] == ["turn 1", "turn 2"]
    assert ledger.counts["add tea"] == 2
    assert shop.comparable() == shop.plain("add tea", "add tea")


def test_one_id_started_by_several_processes_makes_one_user_event(ledger):
    shop = Shop(ledger, "sqlite")
    children = [Child(lambda: shop.visit.with_options(exec_id="x").run("add tea").exec_id) for _ in range(3)]
    assert [child.result() for child in children] == ["x"] * 3
    assert (shop.said(), ledger.counts["add tea"]) == (["add tea"], 1)


@pytest.mark.costly
@persistent
def test_turns_from_two_processes_queue(ledger, client, service):
    async def linger():
        await asyncio.to_thread(wait_until, lambda: len(KitaruClient().executions.list()) == 2)
        await asyncio.sleep(0.2)

    first = Child(lambda: Shop(ledger, service, hooks={"add tea": linger}).run("add tea", exec_id="a")[0].warnings)
    wait_until(lambda: "add tea" in ledger.calls)
    shop = Shop(ledger, service)
    [second] = shop.run("add jam", exec_id="b")
    assert first.result() == second.warnings == []
    assert shop.comparable() == shop.plain("add tea", "add jam")


def test_a_turn_that_was_killed_does_not_hold_up_the_session(ledger):
    assert in_child(lambda: Shop(ledger, "sqlite", hooks={"pay now": die_once}).run("add tea, pay now")) == KILLED
    assert Child(lambda: len(Shop(ledger, "sqlite").run("add jam", exec_id="y"))).result(timeout=10) == 1
    shop = Shop(ledger, "sqlite")
    [result] = shop.run("add tea, pay now")
    assert shop.said() == ["add tea, pay now", "add jam"]
    assert "Something else wrote" in result.warnings[0]
    assert ledger.counts["add tea"] == 1


@pytest.mark.costly
def test_a_paused_owner_adds_nothing_to_the_session_after_takeover(ledger, client, strategy):
    def pause():
        open_store().database.read(lambda _: os.kill(os.getpid(), signal.SIGSTOP))  # never amid a lease renewal

    def paused():
        configure(lease_seconds=0.3)
        shop = Shop(ledger, "sqlite", strategy, hooks={"model#2": pause})
        with pytest.raises(KitaruStateError):
            shop.run("add tea, pay now")

    owner = Child(paused)
    try:
        wait_until(lambda: ledger.counts["model"] == 2 and client.executions.get("x").crashed)
        Child(lambda: len(Shop(ledger, "sqlite", strategy).run("add tea, pay now"))).result(timeout=10)
        calls = ledger.calls
    finally:
        os.kill(owner.pid, signal.SIGCONT)
    owner.result()
    shop = Shop(None, "sqlite")
    assert shop.comparable() == shop.plain("add tea, pay now")
    if strategy == "calls":
        assert ledger.calls == calls


@pytest.mark.thorough(but=2)
@persistent
def test_gathered_turns_on_one_session_queue_and_resume(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)

    @flow(retries=1)
    async def both():
        await asyncio.gather(*(shop.durable.run(ask(f"add {item}")) for item in ("tea", "jam")))
        fail_once()

    both.run()
    assert sorted(shop.session().state["cart"]) == ["jam", "tea"]
    assert (len(shop.session().events), ledger.counts["model"]) == (8, 4)


@pytest.mark.thorough(but=1)
def test_a_turn_goes_on_after_a_foreign_write(ledger, service, strategy):
    async def intrude():
        event = Event(author="admin", invocation_id="other", actions=EventActions(state_delta={"vip": True}))
        await shop.sessions.append_event(await shop.fetch(), event)

    shop = Shop(ledger, service, strategy, hooks={"add tea": intrude, "end": fail_once})
    with pytest.raises(KitaruExecutionError):
        shop.run("add tea", "add jam")
    shop.run("add tea", "add jam")
    first = ["user", "admin"] if strategy == "calls" else ["admin", "user"]
    assert [event.author for event in shop.session().events] == [*first, *["clerk"] * 3, "user", *["clerk"] * 3]
    assert shop.session().state == {"vip": True, "cart": ["tea", "jam"]}
    [result] = shop.run("add tea", exec_id="y")
    assert "Something else wrote" in result.warnings[0]


def on_append(shop, hook):
    """Await `hook(append)` in place of each append to the real session."""
    name = "append_events" if hasattr(shop.sessions, "append_events") else "append_event"
    original = getattr(shop.sessions, name)
    setattr(shop.sessions, name, lambda *arguments: hook(lambda: original(*arguments)))


@pytest.mark.thorough(but=2)
@persistent
@pytest.mark.parametrize("went_through", [False, True])
def test_a_turn_is_appended_once_although_the_service_fails_once(ledger, service, went_through):
    async def flaky(append):
        if went_through:
            await append()
            fail_once()
        else:
            fail_once()
            await append()

    shop = Shop(ledger, service)
    on_append(shop, flaky)
    assert shop.run("add tea")[0].warnings == []
    assert shop.comparable() == Shop(None, service).plain("add tea")


def test_a_flow_cannot_swallow_the_loss_of_a_turn_and_a_retry_only_appends_it(ledger, monkeypatch):
    async def down(append):
        raise ConnectionError("the database is down")

    @flow
    async def forgiving():
        with contextlib.suppress(Exception):
            return (await shop.durable.run(ask("pay now"))).warnings

    monkeypatch.setattr("kitaru_adk.adk.sessions.publication._RETRIES", 0)
    shop = Shop(ledger, "sqlite")
    on_append(shop, down)
    with pytest.raises(KitaruExecutionError, match=r"could not append its turn to session 's'.*the database is down"):
        forgiving.with_options(exec_id="lost").run()
    shop = Shop(ledger, "sqlite")
    shop.run("add jam")
    [warning] = forgiving.with_options(exec_id="lost").run().get()
    assert "Something else wrote" in warning
    assert (shop.said(), ledger.counts["pay now"]) == (["add jam", "pay now"], 1)


def test_artifacts_come_back_although_an_earlier_runner_on_the_session_has_none(ledger):
    @flow(retries=1)
    async def handing_over():
        shops.append(shop := Shop(ledger))
        greeter = Runner(app_name="shop", agent=shop.agent, session_service=shop.sessions)
        await KitaruADKRunner(greeter).run(ask("hello"))
        await shop.durable.run(ask("save one"))
        fail_once()

    shops = []
    handing_over.run()
    assert ([shop.bills() for shop in shops], ledger.counts["save one"]) == ([[b"one"]] * 2, 1)


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("failing", ["pay now", "model#2"])
def test_a_failed_turn_publishes_what_is_settled_and_a_retry_adds_the_rest(ledger, service, strategy, failing):
    shop = Shop(ledger, service, strategy, hooks={failing: fail_once})
    with pytest.raises(KitaruExecutionError) as raised:
        shop.run("add tea, pay now")
    assert isinstance(raised.value.__cause__, ConnectionError)
    assert (len(shop.session().events), shop.session().state) == (3, {"cart": ["tea"]})
    [result] = shop.run("add tea, pay now")
    assert result.warnings == []
    assert ledger.counts["add tea"] == (1 if strategy == "calls" else 2)
    assert shop.comparable() == shop.plain("add tea, pay now")


@pytest.mark.thorough(but=1)
def test_a_retry_after_another_turn_adds_only_the_rest(ledger, service):
    shop = Shop(ledger, service, hooks={"pay now": fail_once})
    with pytest.raises(KitaruExecutionError):
        shop.run("add tea, pay now")
    shop.run("add jam", exec_id="y")
    shop.run("add tea, pay now")
    assert shop.said() == ["add tea, pay now", "add jam"]
    assert (len(shop.session().events), shop.session().state) == (10, {"cart": ["tea", "jam"]})


@pytest.mark.thorough(but=1)
def test_a_cancel_from_another_process_stops_before_the_next_call(ledger, client, service):
    shop = Shop(
        ledger, service, hooks={"add jam": lambda: in_child(lambda: KitaruClient().executions.cancel("x").status)}
    )
    with pytest.raises(KitaruExecutionError, match="cancelled"):
        shop.run("add tea, add jam, pay now")
    assert ledger.calls == ["model", "add tea", "model", "add jam"]
    assert recover(shop.visit) == []
    assert text(shop.run("hello", exec_id="y")[0]) == "turn 2: []"
    events = shop.session().events
    assert sum(len(e.get_function_calls()) for e in events) == sum(len(e.get_function_responses()) for e in events)
    assert shop.session().state["cart"][0] == "tea"


@pytest.mark.thorough(but=2)
def test_a_turn_that_the_flow_gives_up_on_publishes_what_is_settled(ledger, service, strategy):
    @flow
    async def impatient():
        turn = asyncio.create_task(shop.durable.run(ask("add tea, pay now")))
        shop.hooks["pay now"] = lambda: turn.cancel() and asyncio.sleep(30)
        await asyncio.wait([turn])
        return text(await shop.durable.run(ask("add jam")))

    shop = Shop(ledger, service, strategy)
    assert impatient.run().get().startswith("turn 2")
    assert shop.session().state == {"cart": ["tea", "jam"]}
    answers = [answer for event in shop.session().events for answer in event.get_function_responses()]
    in_doubt = [answer.name for answer in answers if "may or may not" in answer.response.get("error", "")]
    assert (len(shop.session().events), in_doubt) == ((9, ["pay"]) if strategy == "calls" else (7, []))


@pytest.mark.thorough(but=2)
@persistent
def test_a_deleted_session_is_not_brought_back_by_resuming(ledger, service, strategy):
    shop = Shop(ledger, service, strategy, hooks={"end": fail_once})
    with pytest.raises(KitaruExecutionError):
        shop.run("add tea")
    asyncio.run(shop.sessions.delete_session(app_name="shop", user_id="u", session_id="s"))
    with pytest.raises(KitaruExecutionError, match="session 's' of user 'u' was deleted"):
        shop.run("add tea")
    assert shop.session_ids() == []
    assert shop.session(shop.replay()[0].session_id).state == {"cart": ["tea"]}


def test_the_runner_and_its_agents_are_not_modified(ledger, strategy):
    def fields():
        owners = (shop.runner, shop.runner.plugin_manager, shop.agent, shop.model)
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], list(shop.agent.tools)

    shop = Shop(ledger, strategy=strategy)
    shop.plain("add tea")
    before, during = fields(), []
    shop.hooks["add tea"] = lambda: during.append(fields())
    shop.run("add tea")
    assert before == during[0] == fields()
    assert shop.runner.plugin_manager.plugins == []


@pytest.mark.thorough(but=2)
def test_a_sync_flow_runs_several_turns(ledger, service, strategy):
    shop = Shop(ledger, service, strategy)

    @flow
    def plainly():
        return [text(shop.durable.run_sync(ask(message)))[:6] for message in ("add tea", "price tea", "add jam")]

    handle = plainly.run()
    assert handle.get() == plainly.replay(handle.exec_id).get() == ["turn 1", "turn 2", "turn 3"]
    assert ledger.counts["model"] == 6
    assert shop.comparable() == shop.plain("add tea", "price tea", "add jam")


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("moment", ["saved two", "end"])
def test_artifacts_come_back_with_their_bytes_and_no_extra_version(ledger, strategy, on_disk, moment):
    def run():
        artifacts = FileArtifactService("artifacts") if on_disk else None
        shop = Shop(ledger, strategy=strategy, artifacts=artifacts, hooks={moment: die_once})
        return shop, shop.run("save one", "save one, save two, pay now")

    assert in_child(run) == KILLED
    shop, results = run()
    assert shop.bills() == [b"one", b"one", b"two"]
    assert "{'version': 1}, {'version': 2}" in text(results[1])
    ledger.clear()
    shop.replay()
    assert (shop.bills(), ledger.calls) == ([b"one", b"one", b"two"], [])


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_fork_has_its_own_artifacts(ledger, strategy, on_disk):
    shop = Shop(ledger, strategy=strategy, artifacts=FileArtifactService("artifacts") if on_disk else None)
    shop.run("save one", "save two")
    results = shop.replay(flow_overrides={"messages": ("save one", "save three")})
    assert (shop.bills(), shop.bills(results[1].session_id)) == ([b"one", b"two"], [b"one", b"three"])


@pytest.mark.thorough(but=1)
@pytest.mark.costly
@pytest.mark.parametrize(("strategy", "executions"), [("calls", "one"), ("runner_call", "one"), ("calls", "many")])
def test_the_store_grows_linearly_with_the_turns_of_a_session(strategy, executions):
    def size_after(turns):
        visit = Shop(None, strategy=strategy).visit.with_options(store=f"{turns}.db")
        messages = [f"{n:x>300}" for n in range(turns)]
        for group in [messages] if executions == "one" else zip(messages):
            visit.run(*group)
        with contextlib.closing(sqlite3.connect(f"{turns}.db")) as database:
            return sum(map(len, database.iterdump()))

    assert size_after(40) < 4.2 * size_after(10)


def test_an_instruction_may_quote_half_a_surrogate_pair(ledger):
    shop = Shop(ledger)
    shop.agent.instruction = "Serve {name}."
    assert shop.run("hello", state={"name": "cut \ud83d"})[0].final_text == "turn 1: []"


@pytest.mark.costly
async def test_a_turn_outlasts_an_outage_of_its_session_database(ledger, postgres):
    def outage():
        postgres.stop()
        back.start()

    back, shop = threading.Timer(3, postgres.start), Shop(ledger, hooks={"add tea": outage})
    shop.runner.session_service = shop.sessions = DatabaseSessionService(postgres.sessions_url())
    try:
        await shop.visit.run_async("add tea, add jam")
    finally:
        back.join()
    assert (await shop.fetch()).state == {"cart": ["tea", "jam"]}
    assert ledger.counts["add tea"] == 1
    await shop.sessions.close()

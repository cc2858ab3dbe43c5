"""The plugin on a runner in this process."""

import asyncio
from pathlib import Path

import pytest
from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import AgentTool, LongRunningFunctionTool
from google.genai import types

from kitaru_adk import ADKRunRequest, Durable, KitaruADKRunner, KitaruStateError, KitaruUsageError, flow
from kitaru_adk.governance import Governance
from kitaru_adk.testing import ScriptedModel, call
from tests.serving import shop
from tests.serving.conftest import Chat, leave, until
from tests.serving.shop import ONE_PURCHASE, bought, hold, release, story
from tests.support.leaks import places_holding
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, die, in_child

pytestmark = pytest.mark.both_stores


def named(name):
    return {"run_config": RunConfig(custom_metadata={"request_id": name})}


def statuses(client):
    return [execution.status for execution in reversed(client.executions.list())]


async def test_a_run_is_one_execution_with_the_events_of_plain_adk(client):
    config = RunConfig(streaming_mode=StreamingMode.SSE)
    plain, durable = Chat(BasePlugin("none")), Chat()
    expected, events = [
        await chat.send("buy tea", run_config=config, state_delta={"a": 1}) for chat in (plain, durable)
    ]
    assert story(events) == story(expected)
    assert [event.partial for event in events] == [event.partial for event in expected]
    assert await durable.story() == await plain.story()
    assert (await durable.session()).state == {"a": 1, "charged": ["tea"]}
    [execution] = client.executions.list(session_id="s1")
    assert (execution.flow_name, execution.status, execution.result) == ("served:shop", "completed", bought("tea")[-1])


async def test_a_turn_goes_on_when_its_reader_leaves_and_the_session_shows_it_meanwhile(client, ledger):
    chat = Chat()
    hold("ship")
    signal = asyncio.Event()
    reader = chat.begin("buy tea", abort_signal=signal)
    await until(lambda: ledger.counts["ship"])
    signal.set()  # as ADK's server does on a disconnect
    await leave(reader)
    assert await chat.story() == ["buy tea", "call charge", "result charge"]
    release("ship")
    await until(lambda: statuses(client) == ["completed"])
    assert await chat.story() == ["buy tea", *bought("tea")]


async def test_a_reader_who_sets_the_abort_signal_and_stays_cancels_the_turn_and_its_model_call(client, ledger):
    hold("model")
    signal = asyncio.Event()
    reader = Chat().begin("hello", abort_signal=signal)
    await until(lambda: ledger.counts["model"])
    signal.set()
    assert (await reader)[-1].error_code == "INVOCATION_ABORTED"
    assert statuses(client) == ["cancelled"]


async def test_a_named_request_runs_once_however_often_and_whenever_it_comes(client, ledger):
    chat = Chat()
    together = await asyncio.gather(*(chat.send("buy tea", **named("r1")) for _ in range(3)))
    later = await chat.send("buy tea", **named("r1"))
    assert len({tuple(event.id for event in events) for events in (*together, later)}) == 1
    assert story(later) == bought("tea")
    assert ledger.counts == ONE_PURCHASE
    with pytest.raises(KitaruStateError, match="another message"):
        await chat.send("buy jam", **named("r1"))
    chat.ids["session_id"] = "s2"
    await chat.send("buy tea", **named("r1"))
    assert ledger.counts["charge"] == 2


async def test_an_unnamed_message_joins_an_equal_one_only_if_that_has_no_reader(client, ledger):
    chat = Chat()
    hold("ship")
    first = chat.begin("buy tea")
    await until(lambda: ledger.counts["ship"])
    await leave(first)
    again = chat.begin("buy tea")
    third = chat.begin("buy tea")
    await until(lambda: len(statuses(client)) == 2)
    release("ship")
    assert story(await again) == story(await third) == bought("tea")
    assert ledger.counts["charge"] == 2


async def test_messages_queue_in_order_of_arrival(ledger):
    chat = Chat()
    await asyncio.gather(chat.send("buy tea"), *(chat.send(f"hi {n}") for n in range(4)))
    echoes = [line for n in range(4) for line in (f"hi {n}", f"You said hi {n}")]
    assert await chat.story() == ["buy tea", *bought("tea"), *echoes]


async def test_reject_refuses_a_second_message_and_starts_nothing(client, ledger):
    chat = Chat(on_busy="reject")
    hold("ship")
    first = chat.begin("buy tea")
    await until(lambda: ledger.counts["ship"])
    with pytest.raises(KitaruStateError, match="busy"):
        await chat.send("hi", **named("r2"))
    release("ship")
    await first
    assert statuses(client) == ["completed"]
    assert story(await chat.send("hi", **named("r2"))) == ["You said hi"]


async def test_interrupt_stops_the_first_turn_after_its_call_in_flight_and_loses_no_message(client, ledger):
    chat = Chat(on_busy="interrupt")
    hold("charge")
    first = chat.begin("buy tea")
    await until(lambda: ledger.counts["charge"])
    others = [chat.begin("wait"), chat.begin("stop")]
    await until(lambda: statuses(client) == ["cancelled", "running", "running"])
    release("charge")
    await asyncio.gather(first, *others)
    said = [line for line in await chat.story() if line != "You said wait"]
    assert said == ["buy tea", "call charge", "result charge", "wait", "stop", "You said stop"]
    assert ledger.counts["ship"] == 0


async def test_a_cancelled_turn_lets_the_tool_on_another_branch_finish(client, ledger):
    async def think(request):
        await shop.step("think")
        return "thought"

    branches = [shop.agent("buyer"), LlmAgent(name="thinker", model=ScriptedModel(think))]
    chat = Chat(agent=ParallelAgent(name="shop", sub_agents=branches))
    hold("charge")
    hold("think")
    signal = asyncio.Event()
    reader = chat.begin("buy tea", abort_signal=signal)
    await until(lambda: ledger.counts["charge"] and ledger.counts["think"])
    signal.set()
    await until(lambda: statuses(client) == ["cancelled"])
    await asyncio.sleep(0.1)
    release("charge")
    await reader
    release("think")
    await chat.send("hi")
    assert (await chat.story())[:4] == ["buy tea", "call charge", "result charge", "hi"]


async def test_a_failed_turn_raises_adks_error_frees_the_session_and_can_be_retried(client, ledger):
    chat = Chat()
    Path("ship.fails").touch()
    for _ in range(2):
        with pytest.raises(ConnectionError, match="ship is down"):
            await chat.send("buy tea", **named("r1"))
    assert ledger.counts["ship"] == 1
    failed = client.executions.latest()
    assert story(await chat.send("hi")) == ["You said hi"]
    Path("ship.fails").unlink()
    assert (await asyncio.to_thread(client.executions.retry, failed.exec_id)).status == "completed"
    assert story(await chat.send("buy tea", **named("r1"))) == bought("tea")
    assert ledger.counts["charge"] == 1


async def test_a_request_whose_turn_a_replay_has_repaired_gets_the_replays_events(client, ledger):
    chat = Chat(sessions=SqliteSessionService("chats.db"))
    Path("ship.fails").touch()
    with pytest.raises(ConnectionError):
        await chat.send("buy tea", **named("r1"))
    Path("ship.fails").unlink()
    await asyncio.to_thread(client.executions.replay, client.executions.list()[0].exec_id)
    assert story(await chat.send("buy tea", **named("r1"))) == bought("tea")
    assert ledger.counts["charge"] == 1


async def test_a_policy_that_asks_parks_the_turn_and_its_reader_is_told(client, ledger):
    Path("policy.yaml").write_text(POLICY)
    chat = Chat(Governance("policy.yaml"), Durable())
    *_, notice = await chat.send("buy tea")
    parked = client.executions.latest()
    assert notice.custom_metadata == {"kitaru_adk": {"turn_id": parked.exec_id, "status": "waiting"}}
    assert story(await chat.send("hi")) == ["You said hi"]
    [wait] = client.executions.pending_waits(parked.exec_id)
    client.executions.input(parked.exec_id, wait=wait.wait_id, value=True, by="boss")
    assert (await asyncio.to_thread(client.executions.resume, parked.exec_id)).status == "completed"
    assert (ledger.counts["charge"], ledger.counts["ship"]) == (1, 1)


POLICY = """
rules:
  - id: shipping
    tool: ship
    action: ask
"""


@pytest.mark.parametrize("how", ["rewind", "delete"])
async def test_a_rewound_or_deleted_session_has_its_turns_cancelled_and_its_questions_withdrawn(client, ledger, how):
    chat = Chat()
    asked = await chat.send("refund jam", **named("r1"))
    hold("charge")
    reader = chat.begin("buy tea")
    await until(lambda: ledger.counts["charge"])
    if how == "rewind":
        ending = chat.runner.rewind_async(**chat.ids, rewind_before_invocation_id=asked[0].invocation_id)
    else:
        ending = chat.runner.session_service.delete_session(app_name="shop", **chat.ids)
    ending = asyncio.create_task(ending)
    await until(lambda: statuses(client) == ["cancelled", "cancelled"])
    release("charge")
    await asyncio.gather(reader, ending)
    assert not any(client.executions.pending_waits(execution.exec_id) for execution in client.executions.list())
    assert ledger.counts["ship"] == 0
    if how == "rewind":
        assert (await chat.session()).events[-1].actions.rewind_before_invocation_id
    else:
        assert await chat.session() is None
        assert story(await chat.send("hi", **named("r1"))) == ["You said hi"]


async def test_a_request_that_was_answered_in_a_session_deleted_elsewhere_is_refused(ledger):
    chat, elsewhere = Chat(sessions=SqliteSessionService("chats.db")), SqliteSessionService("chats.db")
    for _ in range(2):
        assert story(await chat.send("buy tea", **named("r1"))) == bought("tea")
    await elsewhere.delete_session(app_name="shop", **chat.ids)
    for name in ("r2", "r3"):  # without the session, and with a new one of its id
        with pytest.raises(KitaruStateError, match="no longer holds that turn"):
            await chat.send("buy tea", **named("r1"))
        assert story(await chat.send("hi", **named(name))) == ["You said hi"]
    assert ledger.counts["charge"] == 1


@pytest.mark.costly
def test_a_message_that_only_waits_is_not_blamed_for_the_turn_that_kills_its_servers(client):
    async def serve_both():
        chat = Chat(sessions=SqliteSessionService("chats.db"))
        charges = Ledger().counts["charge"]
        first = chat.begin("buy tea", **named("r1"))
        await until(lambda: first.done() or Ledger().counts["charge"] > charges)
        second = chat.begin("hi", **named("r2"))
        if not first.done():
            await asyncio.sleep(0.3)
            die()
        return story(await second)

    hold("charge")
    assert [in_child(lambda: asyncio.run(serve_both())) for _ in range(6)] == [*[KILLED] * 5, ["You said hi"]]
    assert statuses(client) == ["failed", "completed"]


async def test_a_reader_that_stops_at_a_request_finds_it_in_a_session_that_stands_still(client):
    chat = Chat(sessions=SqliteSessionService("chats.db"))
    async for event in chat.stream("refund jam"):
        if event.long_running_tool_ids:
            break
    seen = await chat.session()
    assert event.id in [stored.id for stored in seen.events]
    await until(lambda: statuses(client) == ["waiting"])
    await chat.runner.session_service.append_event(seen, Event(author="user"))  # refused if the session has moved


async def test_a_long_running_tool_may_wait_for_the_reader_to_see_its_call():
    async def ask():
        await is_seen.wait()
        return {}

    is_seen = asyncio.Event()
    model = ScriptedModel([call("ask"), "Done."])
    chat = Chat(agent=LlmAgent(name="shop", model=model, tools=[LongRunningFunctionTool(ask)]))
    async for event in chat.stream("go"):
        if event.long_running_tool_ids:
            is_seen.set()
    assert (await chat.story())[:2] == ["go", "call ask"] and is_seen.is_set()


@pytest.mark.parametrize("message", [None, shop.confirmation("no-such-call")])
async def test_bad_input_gets_adks_own_error_and_starts_no_execution(client, message):
    errors = []
    for chat in (Chat(BasePlugin("none")), Chat()):
        with pytest.raises(ValueError) as raised:
            await chat.send(message)
        chat.runner.auto_create_session = False
        chat.ids["session_id"] = "missing"
        with pytest.raises(SessionNotFoundError) as missing:
            await chat.send("hi")
        errors.append((str(raised.value), str(missing.value)))
    assert errors[0] == errors[1]
    assert statuses(client) == []


async def test_inside_a_flow_a_run_is_a_turn_of_that_flow(client):
    chat = Chat()

    @flow
    async def both():
        await KitaruADKRunner(chat.runner).run(ADKRunRequest(**chat.ids, message="hi"))
        return story(await chat.send("buy tea"))

    assert (await both.run_async()).get() == bought("tea")
    [execution] = client.executions.list()
    assert [call.kind for call in execution.checkpoints].count("turn") == 2


async def test_an_agent_tool_is_part_of_its_turn(client, ledger):
    model = ScriptedModel([call("clerk", request="buy tea"), "done"])
    await Chat(agent=LlmAgent(name="shop", model=model, tools=[AgentTool(shop.agent("clerk"))])).send("go")
    assert statuses(client) == ["completed"]
    assert ledger.counts == ONE_PURCHASE


async def test_the_headers_of_a_run_config_are_stored_sealed():
    options = types.HttpOptions(headers={"X-Token": "hush-hush-1234"})
    await Chat().send("hi", run_config=RunConfig(http_options=options))
    assert places_holding("hush-hush-1234") == []


@pytest.mark.sqlite
@pytest.mark.parametrize("options", [{"on_busy": "drop"}, {"checkpoint_strategy": "all"}, {"name": " "}])
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(KitaruUsageError, match=next(iter(options))):
        Durable(**options)

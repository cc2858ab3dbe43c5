"""A request is answered by ADK's `functionResponse` or through its wait. The first answer wins, and settles both."""

import asyncio
from pathlib import Path

import pytest
from google.adk.agents.run_config import RunConfig
from google.adk.apps import ResumabilityConfig
from google.adk.events import RequestInput
from google.adk.plugins import BasePlugin
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.workflow import FunctionNode, Workflow
from google.genai import types

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    KitaruExecutionError,
    KitaruStateError,
    KitaruUsageError,
    configure,
    flow,
    wait_for_tool_confirmation,
)
from kitaru_adk.testing import call
from tests.adk.handoffs import desk
from tests.adk.handoffs.test_credentials import API_KEY, PROOF, SECRET, asking_tool
from tests.serving.conftest import Chat
from tests.serving.shop import confirmation, requests_in, step, story
from tests.support.leaks import places_holding

pytestmark = pytest.mark.both_stores

REFUNDED = ["result refund", str({"refunded": "tea", "note": None})]


def open_waits(client):
    return [
        wait for execution in client.executions.list() for wait in client.executions.pending_waits(execution.exec_id)
    ]


def answer(client, value):
    wait = open_waits(client)[0]
    client.executions.input(wait.exec_id, wait=wait.wait_id, value=value)
    return wait.exec_id


async def test_adks_answer_settles_the_wait_and_reaches_the_tool_with_its_payload(client, ledger):
    told = []
    configure(on_wait=told.append)
    plain, chat = Chat(BasePlugin("none")), Chat()
    for each in (plain, chat):
        [request] = requests_in(await each.send("refund tea"))
        assert len(open_waits(client)) == (each is chat)
        events = await each.send(confirmation(request, payload="ok"))
    assert [wait.name for wait in told] == ["confirm_refund"]
    assert story(events) == ["result refund", str({"refunded": "tea", "note": "ok"})]
    assert await chat.story() == await plain.story()
    assert [execution.status for execution in client.executions.list()] == ["completed", "completed"]
    with pytest.raises(KitaruStateError, match="already answered"):
        client.executions.input(told[0].exec_id, wait=told[0].wait_id, value=False)


async def test_our_answer_settles_the_session_and_a_late_one_runs_nothing(client, ledger):
    chat = Chat()
    [request] = requests_in(await chat.send("refund tea"))
    answer(client, True)
    with pytest.raises(KitaruStateError, match="first answer stands"):
        await chat.send(confirmation(request, False))
    assert story(await chat.send(confirmation(request))) == REFUNDED
    assert ledger.counts == {"model": 2, "refund": 1}
    assert (await chat.story()).count("result adk_request_confirmation") == 1


@pytest.mark.parametrize("strategy", ["calls", "runner_call"])
@pytest.mark.parametrize("succeeds", ["a third answer", "the first retry", "the second retry"])
async def test_an_approval_whose_turns_have_failed_takes_effect_once(client, ledger, strategy, succeeds):
    chat = Chat(checkpoint_strategy=strategy)
    [request] = requests_in(await chat.send("refund tea"))
    Path("refund.fails").touch()
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await chat.send(confirmation(request))
    Path("refund.fails").unlink()
    await chat.send("hi")
    failed = [execution.exec_id for execution in client.executions.list(status="failed")]
    if succeeds == "a third answer":
        assert story(await chat.send(confirmation(request))) == REFUNDED
    for exec_id in failed if succeeds == "the second retry" else failed[::-1]:
        retried = await asyncio.to_thread(client.executions.retry, exec_id)
        assert retried.result == REFUNDED[1]
    assert story(await chat.send(confirmation(request))) == REFUNDED
    assert ledger.counts["refund"] == 3  # of which two raised


async def test_a_retry_leaves_an_approval_to_the_answer_that_was_given_after_it_failed(client, ledger):
    chat = Chat()
    [request] = requests_in(await chat.send("refund tea"))
    Path("refund.fails").touch()
    with pytest.raises(KitaruExecutionError):
        await asyncio.to_thread(client.executions.resume, asker := answer(client, True))
    Path("refund.fails").unlink()
    assert story(await chat.send(confirmation(request))) == REFUNDED
    assert (await asyncio.to_thread(client.executions.retry, asker)).result == REFUNDED[1]
    assert ledger.counts["refund"] == 2


@pytest.mark.parametrize("is_resumable", [False, True])
@pytest.mark.parametrize("failing", ["ship", "mail"])
@pytest.mark.parametrize("remedy", ["answer", "retry"])
async def test_a_workflow_that_failed_after_its_input_runs_each_remaining_step_once(
    client, ledger, is_resumable, failing, remedy
):
    def ask():
        yield RequestInput(message="Go ahead?")

    def node(name):
        async def run(node_input):
            await step(name)
            return name

        return FunctionNode(func=run, name=name)

    chat = Chat(agent=Workflow(name="order", edges=[("START", ask, node("ship"), node("mail"))]))
    chat.runner.resumability_config = ResumabilityConfig(is_resumable=is_resumable)
    [request] = requests_in(await chat.send("go"))
    yes = types.FunctionResponse(id=request, name="adk_request_input", response={"result": "yes"})
    yes = types.UserContent([types.Part(function_response=yes)])
    Path(f"{failing}.fails").touch()
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await chat.send(yes)
    Path(f"{failing}.fails").unlink()
    if remedy == "answer":
        assert [event.output for event in await chat.send(yes) if event.output][-2:] == ["ship", "mail"]
    while failed := client.executions.list(status="failed"):
        assert (await asyncio.to_thread(client.executions.retry, failed[0].exec_id)).status == "completed"
    assert ledger.counts == {"ship": 1, "mail": 1} | {failing: 3}
    assert not any(event.error_code for event in (await chat.session()).events)


async def test_a_repeated_approval_gets_the_reply_that_a_failed_model_call_withheld(ledger):
    chat = Chat()
    [request] = requests_in(await chat.send("refund tea"))
    chat.runner.agent.before_model_callback = lambda **_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await chat.send(confirmation(request))
    chat.runner.agent.before_model_callback = None
    assert story(await chat.send(confirmation(request))) == REFUNDED
    assert ledger.counts["refund"] == 1


async def test_two_requests_may_be_answered_by_different_routes(client, ledger):
    chat = Chat()
    first, _ = requests_in(await chat.send("refund tea jam"))
    await chat.send(confirmation(first))
    assert ledger.counts["refund"] == len(open_waits(client)) == 1
    await asyncio.to_thread(client.executions.resume, answer(client, True))
    assert ledger.counts["refund"] == 2
    assert open_waits(client) == []


@pytest.mark.parametrize("route", ["adk", "ours"])
async def test_a_request_can_be_answered_after_it_has_left_the_window(client, ledger, route):
    chat = Chat(sessions=SqliteSessionService("chats.db"))
    window = {"run_config": RunConfig(get_session_config=GetSessionConfig(num_recent_events=4))}
    [request] = requests_in(await chat.send("refund tea", **window))
    for _ in range(3):
        await chat.send("hi", **window)
    if route == "adk":
        await chat.send(confirmation(request), **window)
    else:
        await asyncio.to_thread(client.executions.resume, answer(client, True))
    assert (await chat.story())[-2:] == REFUNDED
    assert ledger.counts["refund"] == 1


async def test_a_malformed_answer_leaves_the_request_open(client):
    chat = Chat()
    [request] = requests_in(await chat.send("refund tea"))
    with pytest.raises(KitaruUsageError, match="no confirmation"):
        await chat.send(confirmation(request, "perhaps"))
    assert len(open_waits(client)) == len(client.executions.list()) == 1


@pytest.mark.parametrize("is_served", [True, False])
async def test_a_flow_goes_on_from_an_answer_that_was_given_in_the_session(client, ledger, is_served):
    chat = Chat() if is_served else Chat(BasePlugin("none"))

    @flow
    async def desk():
        runner = KitaruADKRunner(chat.runner)
        result = await runner.run(ADKRunRequest(**chat.ids, message="refund tea"))
        return (await runner.run(wait_for_tool_confirmation(result, **chat.ids))).final_text

    handle = await desk.run_async()
    [request] = requests_in((await chat.session()).events)
    await chat.send(confirmation(request))
    if is_served:
        assert open_waits(client) == []
    else:  # a runner without the plugin knows of no store
        answer(client, False)
    assert await handle.wait_async(30) == REFUNDED[1]
    assert ledger.counts == {"model": 2, "refund": 1}


@pytest.mark.parametrize("route", ["adk", "ours"])
async def test_a_workflows_input_comes_by_either_route(client, route):
    def ask():
        yield RequestInput(message="Which size?", response_schema=int)

    def pack(node_input):
        return f"size {node_input}"

    chat = Chat(agent=Workflow(name="shop", edges=[("START", FunctionNode(func=ask), FunctionNode(func=pack))]))
    [request] = requests_in(await chat.send("hi"))
    if route == "adk":
        response = types.FunctionResponse(id=request, name="adk_request_input", response={"result": "7"})
        await chat.send(types.Content(role="user", parts=[types.Part(function_response=response)]))
    else:
        await asyncio.to_thread(client.executions.resume, answer(client, 7))
    assert (await chat.session()).events[-1].output == "size 7"
    assert open_waits(client) == []


@pytest.mark.parametrize("route", ["adk", "ours"])
async def test_a_credential_comes_by_either_route_and_is_stored_sealed(client, ledger, route):
    chat = Chat(agent=desk.agent(call("balance"), tools=[asking_tool(API_KEY)]))
    events = await chat.send("hi")
    [request] = [asked for event in events for asked in event.get_function_calls() if asked.id in requests_in(events)]
    if route == "adk":
        config = request.args["authConfig"] | {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": SECRET}}
        response = types.FunctionResponse(id=request.id, name=request.name, response=config)
        await chat.send(types.Content(role="user", parts=[types.Part(function_response=response)]))
    else:
        await asyncio.to_thread(client.executions.resume, answer(client, SECRET))
    assert PROOF in [
        each.response for event in (await chat.session()).events for each in event.get_function_responses()
    ]
    assert (ledger.counts["use"], open_waits(client), places_holding(SECRET)) == (1, [], [])

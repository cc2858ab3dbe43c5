"""A shape's conversation, on plain ADK or in a flow. Both give an outcome of the same form."""

import asyncio
import os
import sys

import sqlalchemy.orm
from google.adk.apps.app import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.runners import Runner
from google.genai import types

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruClient, flow, wait_for_tool_confirmation
from kitaru_adk.testing import comparable_session
from kitaru_adk.testing.preload import Preload
from tests.adk.shapes.parts import APPROVE
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, in_child
from tests.support.services import session_service

sqlalchemy.orm.configure_mappers()  # or each process does it for the database service

WHO = {"user_id": "ada", "session_id": "visit"}
EXEC_ID = "talk"


def in_process(function, *args):
    """What a function returns in a new process, or `KILLED`. Later processes are spared what it had to set up."""

    def run():
        modules = len(sys.modules)
        return function(*args), Preload.of_this_process() if len(sys.modules) > modules else None

    ending = in_child(run)
    if ending == KILLED:
        return KILLED
    result, preload = ending
    if preload:
        preload.apply()
    return result


def make_runner(root, service="memory"):
    app = root if isinstance(root, App) else App(name="shop", root_agent=root)
    services = {"session_service": session_service(service), "artifact_service": InMemoryArtifactService()}
    return Runner(app=app, auto_create_session=True, **services)


def on_plain_adk(shape, service):
    """The outcome and the real calls, from a process and a folder of its own."""

    async def converse():
        runner, turns, events = make_runner(shape.build(), service), [], []
        for message in shape.messages:
            content = _approval(events) if message is APPROVE else _content(message, events)
            said = [event async for event in runner.run_async(new_message=content, **WHO)]
            events = [event.model_dump(mode="json", by_alias=True, exclude_none=True) for event in said]
            finals = [event.content for event in said if event.is_final_response() and event.content]
            turns.append(_turn(events, finals[-1] if finals else None))
        return await _outcome(shape, runner, turns)

    def run():
        os.mkdir("plain")
        os.chdir("plain")
        return asyncio.run(converse()), Ledger().counts

    return in_process(run)


def as_flow(shape, service, strategy="calls"):
    @flow(name="converse")
    async def converse():
        runner, turns, result = make_runner(shape.build(), service), [], None
        durable = KitaruADKRunner(runner, checkpoint_strategy=strategy)
        async with runner:
            for message in shape.messages:
                if message is APPROVE:
                    request = wait_for_tool_confirmation(result, **WHO)
                else:
                    request = ADKRunRequest(message=_content(message, result and result.events), **WHO)
                result = await durable.run(request)
                turns.append(_turn(result.events, result.final_output))
            return await _outcome(shape, runner, turns)

    return converse


def in_a_flow(shape, service, strategy="calls"):
    """Start the conversation or continue it, approving whatever it asks."""
    converse = as_flow(shape, service, strategy).with_options(exec_id=EXEC_ID)
    while (handle := converse.run()).status == "waiting":
        executions = KitaruClient().executions
        for pending in executions.pending_waits(EXEC_ID):
            executions.input(EXEC_ID, wait=pending.wait_id, value=True)
    return handle.get()


def _content(message, events):
    return message(events) if callable(message) else types.Content(role="user", parts=[types.Part(text=message)])


def _approval(events):
    calls = [part.get("functionCall", {}) for event in events for part in event.get("content", {}).get("parts", ())]
    [asked] = [call for call in calls if call.get("name") == "adk_request_confirmation"]
    answer = types.FunctionResponse(id=asked["id"], name=asked["name"], response={"confirmed": True})
    return types.Content(role="user", parts=[types.Part(function_response=answer)])


def _turn(events, final):
    return {"authors": sorted(event["author"] for event in events), "final": final and [p.text for p in final.parts]}


async def _outcome(shape, runner, turns):
    place, artifacts = {"app_name": runner.app_name, **WHO}, runner.artifact_service
    files = {
        name: [
            (await artifacts.load_artifact(filename=name, version=version, **place)).model_dump(exclude_none=True)
            for version in await artifacts.list_versions(filename=name, **place)
        ]
        for name in await artifacts.list_artifact_keys(**place)
    }
    session = await runner.session_service.get_session(**place)
    return {"turns": turns, "artifacts": files, **comparable_session(session, by_branch=shape.by_branch)}

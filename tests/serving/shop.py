"""The agent that these tests serve. Files steer it, so that it behaves the same in any process."""

import asyncio
import os
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool
from google.genai import types

from kitaru_adk.testing import ScriptedModel, call, last_user_text
from tests.support.ledger import Ledger

ONE_PURCHASE = {"model": 3, "charge": 1, "ship": 1}


async def step(name):
    """Count a call. It fails while `NAME.fails` exists, and stands still while `NAME.held` does."""
    Ledger().note(name)
    if Path(f"{name}.fails").exists():
        raise ConnectionError(f"{name} is down")
    while os.path.exists(f"{name}.held"):
        await asyncio.sleep(0.01)


def hold(name):
    Path(f"{name}.held").touch()


def release(name):
    Path(f"{name}.held").unlink()


async def charge(item: str, tool_context):
    await step("charge")
    tool_context.state["charged"] = [*tool_context.state.get("charged", []), item]
    return {"charged": item}


async def ship(item: str):
    await step("ship")
    return {"shipped": item}


async def refund(item: str, tool_context):
    await step("refund")
    return {"refunded": item, "note": tool_context.tool_confirmation.payload}


async def reply(request):
    """ "buy X" charges and ships, "refund X Y" asks first, and anything else is echoed."""
    await step("model")
    verb, *items = last_user_text(request).split()
    results = [part.function_response for part in request.contents[-1].parts if part.function_response]
    if not results and verb in ("buy", "refund"):
        return [call("charge" if verb == "buy" else "refund", item=item) for item in items]
    if results and results[0].name == "charge":
        return call("ship", item=items[0])
    return " ".join(str(result.response) for result in results) or f"You said {last_user_text(request)}"


def agent(name="shop"):
    tools = [charge, ship, FunctionTool(refund, require_confirmation=True)]
    return LlmAgent(name=name, model=ScriptedModel(reply), tools=tools)


def write_folder(root="agents", name="shop", more=""):
    folder = Path(root, name).resolve()
    folder.mkdir(parents=True)
    (folder / "agent.py").write_text(f"from tests.serving import shop\nroot_agent = shop.agent()\n{more}")
    return folder


def text(words):
    return types.Content(role="user", parts=[types.Part(text=words)])


def confirmation(request_id, confirmed=True, **more):
    response = {"confirmed": confirmed, **more}
    answer = types.FunctionResponse(id=request_id, name="adk_request_confirmation", response=response)
    return types.Content(role="user", parts=[types.Part(function_response=answer)])


def requests_in(events):
    return [call.id for event in events for call in event.get_function_calls() if call.name.startswith("adk_request")]


def story(events):
    """What the events say and do, without their ids and times."""

    def told(part):
        if part.function_call:
            return f"call {part.function_call.name}"
        return f"result {part.function_response.name}" if part.function_response else part.text

    return [told(part) for event in events for part in (event.content and event.content.parts) or ()]


def bought(item):
    return ["call charge", "result charge", "call ship", "result ship", str({"shipped": item})]

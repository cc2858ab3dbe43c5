"""Small flows for workers. Each real call is noted in the test's ledger as "TAG CALL", and a test can hold one open."""

import asyncio
import os
import time
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.runners import Runner
from google.adk.tools import FunctionTool, ToolContext

import kitaru_adk
from kitaru_adk import ADKRunRequest, KitaruADKRunner, checkpoint, final_output_preview, flow
from kitaru_adk.testing import ScriptedModel, call, comparable_session
from tests.support.ledger import Ledger
from tests.support.processes import die
from tests.support.services import session_service

ORDER_CALLS = ["model 1", "reserve", "model 2", "charge", "model 3", "ship", "model 4"]


def hold(name):
    """A call of this name, such as "A charge", does not return until it is released."""
    Path(f"hold {name}").touch()


def release(name):
    Path(f"hold {name}").unlink()


def pids(name):
    """The processes that started this call, in order."""
    lines = (line.rpartition(" ") for line in Ledger("pids.txt").calls)
    return [int(pid) for noted, _, pid in lines if noted == name]


def _note(name):
    for file, line in (("ledger.txt", name), ("pids.txt", f"{name} {os.getpid()}")):
        with open(file, "a") as lines:
            lines.write(f"{line}\n")


async def effect(name):
    _note(name)
    while os.path.exists(f"hold {name}"):
        await asyncio.sleep(0.02)


def _runner(tag, sessions, *, confirms=False):
    async def reserve(tool_context: ToolContext) -> dict:
        await effect(f"{tag} reserve")
        tool_context.state["reserved"] = True
        return {"reserved": True}

    async def charge(amount: int) -> dict:
        await effect(f"{tag} charge")
        return {"charged": amount}

    async def ship() -> dict:
        await effect(f"{tag} ship")
        return {"shipped": True}

    def step(number, response):
        async def respond(request):
            await effect(f"{tag} model {number}")
            return response

        return respond

    responses = [call("reserve"), call("charge", amount=5), call("ship"), "Shipped."]
    model = ScriptedModel([step(number, response) for number, response in enumerate(responses, 1)])
    tools = [reserve, FunctionTool(charge, require_confirmation=confirms), ship]
    agent = LlmAgent(name="clerk", model=model, tools=tools)
    return Runner(app_name="shop", agent=agent, session_service=session_service(sessions))


@flow
async def order(tag: str, sessions: str = "memory") -> str:
    """One turn that makes `ORDER_CALLS`, in the session called `tag`."""
    request = ADKRunRequest(user_id="ann", session_id=tag, message="Order it.")
    return final_output_preview((await KitaruADKRunner(_runner(tag, sessions)).run(request)).final_output)


@flow
async def approved_order(tag: str) -> str:
    """`order`, with a wait called "approval" for a bool before the charge."""
    runner, who = KitaruADKRunner(_runner(tag, "memory", confirms=True)), {"user_id": "ann", "session_id": tag}
    result = await runner.run(ADKRunRequest(message="Order it.", **who))
    result = await runner.run(kitaru_adk.wait_for_tool_confirmation(result, name="approval", **who))
    return final_output_preview(result.final_output)


def stored_session(tag):
    """What `order(tag, "sqlite")` left, in a form that is equal for equal runs."""
    reading = session_service("sqlite").get_session(app_name="shop", user_id="ann", session_id=tag)
    return comparable_session(asyncio.run(reading))


@checkpoint
def step(name: str) -> str:
    _note(name)
    while os.path.exists(f"hold {name}"):
        time.sleep(0.02)
    return name


@flow(aliases=["old_steps"])
def steps(tag: str, count: int = 2) -> int:
    """A sync flow without ADK, whose calls are "TAG 1", "TAG 2" and so on."""
    return len([step(f"{tag} {number + 1}") for number in range(count)])


@flow
def family(tag: str, count: int) -> int:
    """A parent of `steps` called "TAG.0", "TAG.1" and so on. Each attempt notes "TAG body"."""
    _note(f"{tag} body")
    return sum(kitaru_adk.gather(*[steps.submit(f"{tag}.{number}") for number in range(count)]))


@flow
def nap(tag: str, seconds: float) -> str:
    step(f"{tag} before")
    kitaru_adk.sleep(seconds)
    return step(f"{tag} after")


@flow
def question(tag: str, expires_in: float | None = None) -> str:
    return step(f"{tag} {kitaru_adk.wait(schema=str, name='answer', expires_in=expires_in, default='expired')}")


@checkpoint
def kill_worker(tag: str) -> None:
    _note(f"{tag} kill")
    die()


@flow
def poison(tag: str, after: float = 0.0) -> None:
    time.sleep(after)
    kill_worker(tag)

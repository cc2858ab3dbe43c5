"""Putting one call to a decider, as the gate does, and running an agent behind the real gate."""

import dataclasses

from google.adk.agents import Agent
from google.adk.apps import App
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, governance
from kitaru_adk.governance import GateContext, GatedCall, Outcome
from kitaru_adk.store import open_store
from kitaru_adk.testing import ScriptedModel, call
from tests.support.ledger import Ledger

MODEL = GatedCall(kind="model", name="scripted", prompt="Hello", agent="a", user_id="u1", key="k0")
TOOL = GatedCall(kind="tool", name="lookup", args={"customer": "c-1"}, user_id="u1", key="k1")
RESULT = {"name": "Ann", "ssn": "123-45-6789"}


def context(token=None):
    async def read_state(key):
        return {"axonflow_user_token": token}[key]

    return GateContext(store=open_store(), read_state=read_state)


async def verdict(decider, call=TOOL):
    decision = await decider.decide(call, context())
    return decision.verdict if decision else "allow"


async def all_three(decider, token=None):
    """The decisions on a model call, a tool call and a result."""
    return [
        await decider.decide(MODEL, context(token)),
        await decider.decide(TOOL, context(token)),
        await decider.review(TOOL, RESULT, context(token)),
    ]


async def audit(decider, *numbers):
    for number in numbers:
        await decider.report(dataclasses.replace(TOOL, args={"number": number}), Outcome(result={}), context())


def lookup(customer: str) -> dict:
    """Looks up a customer."""
    Ledger().note("lookup")
    if customer == "boom":
        raise ValueError("boom")
    return dict(RESULT)


def desk(decider, customer="c-1", **options):
    steps = [call("lookup", customer=customer), "Ann is a customer."] * 2
    agent = Agent(name="a", model=ScriptedModel(steps, on_call=lambda _: Ledger().note("model")), tools=[lookup])
    plugin = governance.Governance(deciders=[decider], **options)
    return KitaruADKRunner(InMemoryRunner(app=App(name="desk", root_agent=agent, plugins=[plugin])))


def turn(runner, **options):
    return runner.run_sync(ADKRunRequest(user_id="u1", session_id="s1", message="Look up customer c-1", **options))


def seen(result):
    """The tool results and the texts of a turn."""
    parts = [part for event in result.events for part in event.get("content", {}).get("parts", ())]
    return [part.get("text") or part["functionResponse"]["response"] for part in parts if "functionCall" not in part]

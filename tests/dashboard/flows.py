"""The executions that the pages are tried on."""

import enum
from decimal import Decimal
from pathlib import Path

from fastapi.openapi.models import HTTPBearer
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.auth import AuthConfig
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool, ToolContext
from pydantic import BaseModel, Field

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    checkpoint,
    final_output_preview,
    flow,
    log,
    wait,
    wait_for_credential,
    wait_for_tool_confirmation,
)
from kitaru_adk.governance import Decider, Decision, Governance
from kitaru_adk.testing import ScriptedModel, call, last_tool_result
from tests.support.ledger import Ledger
from tests.support.processes import die

IDS = {"user_id": "u1", "session_id": "chat"}
BANK = AuthConfig(auth_scheme=HTTPBearer(), credential_key="bank")
POLICY = """
rules:
  - {id: big-refund, tool: refund, when: args.amount > 100, action: ask, reason: Refunds over 100 need a person}
"""


def look_up_order(order: str, tool_context: ToolContext) -> dict:
    Ledger().note("look_up_order")
    tool_context.state["last_order"] = order
    return {"item": "Desk lamp", "paid": 140}


def refund(order: str, amount: int) -> dict:
    Ledger().note("refund")
    if Path("power-cut").exists():
        die()
    return {"refunded": amount}


@checkpoint
def send_receipt(text: str) -> str:
    Ledger().note("send_receipt")
    if Path("outage").exists():
        raise ConnectionError("The mail server is away")
    return text


@flow
def support(order="A-17", *, confirm=False, governed=False, instruction="Be brief."):
    script = [call("look_up_order", order=order), call("refund", order=order, amount=140), "It is settled."]
    tools = [look_up_order, FunctionTool(refund, require_confirmation=confirm)]
    if Path("instruction").exists():
        instruction = Path("instruction").read_text()
    agent = LlmAgent(name="clerk", model=ScriptedModel(script), instruction=instruction, tools=tools)
    Path("policy.yaml").write_text(POLICY)
    app = App(name="shop", root_agent=agent, plugins=[Governance("policy.yaml")] if governed else [])
    runner = KitaruADKRunner(InMemoryRunner(app=app))
    result = runner.run_sync(ADKRunRequest(**IDS, message=f"Please refund {order}"))
    while result.status == "requires_action":
        result = runner.run_sync(wait_for_tool_confirmation(result, **IDS))
    return send_receipt(final_output_preview(result.final_output))


class Speed(enum.StrEnum):
    STANDARD = "standard"
    EXPRESS = "express"


class Delivery(BaseModel):
    city: str = Field(description="Where it goes")
    boxes: int = Field(ge=1)
    speed: Speed
    fee: Decimal
    insured: bool = False
    note: str | None = None


@flow
def shipping():
    return wait(schema=Delivery, name="delivery", question="How should it ship?").model_dump(mode="json")


def balance(tool_context: ToolContext) -> dict:
    if (credential := tool_context.get_auth_response(BANK)) is None:
        tool_context.request_credential(BANK)
        return {"status": "needs a token"}
    return {"token_length": len(credential.http.credentials.token)}


@flow
def banking():
    agent = LlmAgent(name="teller", model=ScriptedModel([call("balance"), "Done."]), tools=[balance])
    runner = KitaruADKRunner(InMemoryRunner(agent=agent))
    result = runner.run_sync(ADKRunRequest(**IDS, message="My balance?"))
    return final_output_preview(runner.run_sync(wait_for_credential(result, **IDS)).final_output)


@checkpoint(on_interrupt="ask")
def charge() -> dict:
    Ledger().note("charge")
    if Path("power-cut").exists():
        die()
    return {"charge": "new"}


@flow
def charging():
    return charge()


class Withhold(Decider):
    async def review(self, call, result, context):
        return Decision("ask")


class MaskAndDeny(Decider):
    async def review(self, call, result, context):
        return Decision("deny", replacement={"refunded": "***"})


def refund_turn(*deciders):
    """One governed refund, which needs a person unless deciders stand in for the policy."""
    Path("policy.yaml").write_text(POLICY)
    script = [call("refund", order="A-17", amount=140), lambda request: str(last_tool_result(request))]
    agent = LlmAgent(name="clerk", model=ScriptedModel(script), tools=[refund])
    gate = Governance(None if deciders else "policy.yaml", deciders=deciders)
    runner = KitaruADKRunner(InMemoryRunner(app=App(name="shop", root_agent=agent, plugins=[gate])))
    return final_output_preview(runner.run_sync(ADKRunRequest(**IDS, message="Refund")).final_output)


@flow
def reviewed(is_masked):
    return refund_turn(MaskAndDeny() if is_masked else Withhold())


@checkpoint
def same(value):
    return value


@flow
def counting(count=1):
    return sum(map(same, range(count)))


@flow
def asking(question, metadata=None):
    return wait(schema=bool, question=question, metadata=metadata)


@flow
def echoing(text):
    """Puts the text wherever an execution can hold some."""

    def fail(value):
        raise ValueError(value)

    log(**{text: text})
    same({text: text})
    wait(schema=str, name=text, question=text, metadata={text: text})
    checkpoint(name=text)(fail)(text)

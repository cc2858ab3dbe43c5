"""The executions that the pages are tried on."""

import base64
import enum
from datetime import date
from decimal import Decimal
from pathlib import Path

from fastapi.openapi.models import HTTPBearer
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.auth import AuthConfig
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types
from pydantic import BaseModel, Field, field_validator

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    checkpoint,
    final_output_preview,
    flow,
    gather,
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


class Address(BaseModel):
    street: str
    floor: int | None = None


class Invoice(BaseModel):
    number: str
    total: Decimal
    due: date
    address: Address
    forward_to: Address | None = None
    lines: list[Decimal] = []

    @field_validator("number")
    @classmethod
    def _is_ours(cls, number):
        if not number.startswith("INV"):
            raise ValueError("it must begin with INV")
        return number


@flow
def invoicing():
    return wait(schema=Invoice, name="invoice", question="What do we bill?").model_dump(mode="json")


@flow
def noting():
    return wait(question="Any remark?")


PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw==")


def thoughtful(text, finish_reason="STOP"):
    """A reply that takes 1,000 tokens in, 100 out and 50 of reasoning."""
    counts = {"prompt_token_count": 1000, "candidates_token_count": 100, "thoughts_token_count": 50}
    return LlmResponse(
        content=types.Content(role="model", parts=[types.Part(text=text) if isinstance(text, str) else text]),
        usage_metadata=types.GenerateContentResponseUsageMetadata(**counts, total_token_count=1150),
        finish_reason=finish_reason,
    )


def turn(script, message="Hello", *, user="u1", session="chat", tools=(), strategy="calls", instruction="Be brief."):
    """One turn of a model that has a list price."""
    model = ScriptedModel(script, model="gemini-2.5-flash")
    agent = LlmAgent(name="clerk", model=model, instruction=instruction, tools=list(tools))
    runner = KitaruADKRunner(InMemoryRunner(agent=agent, app_name="shop"), checkpoint_strategy=strategy)
    return runner.run_sync(ADKRunRequest(user_id=user, session_id=session, message=message))


@flow
def chatting(text, reply, *, user="u1", session="chat", with_photo=False, finish_reason="STOP"):
    photo = [types.Part.from_bytes(data=PIXEL, mime_type="image/gif")] if with_photo else []
    message = types.Content(role="user", parts=[types.Part(text=text), *photo])
    return turn([thoughtful(reply, finish_reason)], message, user=user, session=session).final_text


def ask_expert() -> str:
    return turn([thoughtful("It is broken.")], session="expert", strategy="runner_call").final_text


@flow
def consulting(*, fails=False):
    """A whole turn with two model calls, and a third in the runner of its tool."""
    script = [thoughtful(call("ask_expert")), ConnectionError("The model is away") if fails else thoughtful("Sorry.")]
    instruction = Path("instruction").read_text() if Path("instruction").exists() else "Be brief."
    return turn(script, tools=[ask_expert], strategy="runner_call", instruction=instruction).final_text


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


class Refuse(Decider):
    async def decide(self, call, context):
        return Decision("deny" if call.kind == "tool" else "allow")


def refund_turn(*deciders):
    """One governed refund, which needs a person unless deciders stand in for the policy."""
    Path("policy.yaml").write_text(POLICY)
    script = [call("refund", order="A-17", amount=140), lambda request: str(last_tool_result(request))]
    agent = LlmAgent(name="clerk", model=ScriptedModel(script), tools=[refund])
    gate = Governance(None if deciders else "policy.yaml", deciders=deciders)
    runner = KitaruADKRunner(InMemoryRunner(app=App(name="shop", root_agent=agent, plugins=[gate])))
    return final_output_preview(runner.run_sync(ADKRunRequest(**IDS, message="Refund")).final_output)


@flow
def refused():
    return refund_turn(Refuse())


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
def returning(value):
    return same(value)


@flow
def mailing(count):
    """Its last call fails in an outage."""
    return send_receipt(str(sum(map(same, range(count)))))


@flow
def delegating():
    """Its children complete with tokens, fail in an outage, ask a person, and die in a power cut."""
    started = [chatting.submit("Hi", "Hello"), mailing.submit(1), asking.submit("May I?"), charging.submit()]
    return gather(*started)


@flow
def collecting():
    return [wait(name="count", schema=int) for _ in range(2)]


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

"""The flows that the released formats were recorded with. A change here would change their keys: add, never edit."""

import asyncio
import dataclasses
import datetime
import enum
import uuid
from decimal import Decimal
from pathlib import Path, PurePosixPath

from google.adk.agents import LlmAgent
from google.adk.agents.run_config import RunConfig
from google.adk.apps import App
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types
from pydantic import BaseModel

from kitaru_adk import (
    ADKRunRequest,
    Durable,
    KitaruADKRunner,
    checkpoint,
    final_output_preview,
    flow,
    idempotency_key,
    wait,
    wait_for_tool_confirmation,
)
from kitaru_adk.governance import Governance
from kitaru_adk.testing import ScriptedModel, call, last_tool_result
from tests.support.ledger import Ledger
from tests.support.processes import die

KEY = "the key of the tests"
IDS = {"user_id": "u1", "session_id": "chat"}
POLICY = """
rules:
  - {id: big-refund, tool: refund, when: args.amount > 100, action: ask, reason: Over 100, expires_in: 3000000000}
"""


class Speed(enum.Enum):
    EXPRESS = 2


@dataclasses.dataclass
class Parcel:
    weight: float
    speed: Speed


class Receipt(BaseModel):
    text: str
    total: Decimal


VALUES = {
    "json": [None, True, 1, 1.5, "é", {"b": 1, "a": 2}],
    "numbers": (2**70, float("inf"), Decimal("1.10")),
    "bytes": b"\x00\xff",
    "sets": [{1, "a"}, frozenset({2})],
    "keys": {1: "one", (2, 3): "pair"},
    "times": [datetime.datetime(2026, 1, 2, 3, 4, tzinfo=datetime.UTC), datetime.date(2026, 1, 2)],
    "spans": [datetime.time(3, 4), datetime.timedelta(days=1, microseconds=1)],
    "names": [uuid.UUID(int=7), PurePosixPath("a/b")],
    "objects": [Parcel(1.0, Speed.EXPRESS), Receipt(text="Thanks", total=Decimal(140))],
    "large": "long " * 2000,
}


def look_up(order: str, tool_context: ToolContext) -> dict:
    """Find an order."""
    Ledger().note("look_up")
    tool_context.state["order"] = order
    tool_context.state["token"] = "sealed-token"
    return {"paid": 140}


def refund(amount: int, tool_context: ToolContext) -> dict:
    """Pay money back."""
    Ledger().note("refund")
    Path("idempotency-key").write_text(idempotency_key())
    if Path("power-cut").exists():
        die()
    return {"refunded": amount, "order": tool_context.state["order"], "token": len(tool_context.state["token"])}


@checkpoint(version=1)
def send_receipt(text: str) -> Receipt:
    Ledger().note("send_receipt")
    if Path("outage").exists():
        raise ConnectionError("The mail server is away")
    return Receipt(text=text, total=Decimal(140))


@checkpoint
def keep(values: dict) -> dict:
    Ledger().note("keep")
    return values


@flow
def every_type(values: dict) -> dict:
    return keep(values)


@flow
def shop_refund(confirm: bool = False, governed: bool = False, strategy: str = "calls") -> Receipt:
    script = [call("look_up", order="A-17"), call("refund", amount=140), lambda r: str(last_tool_result(r))]
    model = ScriptedModel(script, on_call=lambda request: Ledger().note("model"))
    tools = [look_up, FunctionTool(refund, require_confirmation=confirm)]
    if strategy == "runner_call":
        model, tools = ScriptedModel([call("look_up", order="A-17"), "Found."], on_call=model.on_call), [look_up]
    agent = LlmAgent(name="clerk", model=model, instruction="Refund orders.", tools=tools)
    Path("policy.yaml").write_text(POLICY)
    app = App(name="shop", root_agent=agent, plugins=[Governance("policy.yaml", vault=True)] if governed else [])
    runner = KitaruADKRunner(InMemoryRunner(app=app), checkpoint_strategy=strategy)
    result = runner.run_sync(ADKRunRequest(**IDS, message="Refund A-17"))
    while result.status == "requires_action":
        result = runner.run_sync(wait_for_tool_confirmation(result, **IDS))
    return send_receipt(final_output_preview(result.final_output))


@flow
def pack_parcel() -> str:
    keep({})
    return wait(schema=str, name="size")


@flow
def ship() -> list[str]:
    return [pack_parcel.run().get(), wait(schema=str, name="payment")]


def serve_refund() -> str:
    script = [call("look_up", order="A-17"), call("refund", amount=140), lambda r: str(last_tool_result(r))]
    model = ScriptedModel(script, on_call=lambda request: Ledger().note("model"))
    agent = LlmAgent(name="clerk", model=model, tools=[look_up, refund])
    runner = InMemoryRunner(app=App(name="shop", root_agent=agent, plugins=[Durable()]))
    runner.auto_create_session = True
    config = RunConfig(custom_metadata={"request_id": "first"})

    async def last_words():
        events = runner.run_async(**IDS, new_message=types.UserContent("Refund A-17"), run_config=config)
        return [event async for event in events][-1].content.parts[0].text

    return asyncio.run(last_words())

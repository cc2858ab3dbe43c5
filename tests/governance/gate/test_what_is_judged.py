"""The gate judges the model that is really called, and the arguments that the tool really gets."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow, node
from pydantic import BaseModel, Field, field_validator

from kitaru_adk import KitaruADKModel
from kitaru_adk.store import open_store
from kitaru_adk.testing import call
from tests.adk.shapes.parts import agent, effect, model
from tests.adk.shapes.tools import echo
from tests.governance.gate.desk import DENY_ALL, desk, governed, last_words, say, story

NO_PRO = {"id": "no-pro", "model": "*-pro", "action": "deny", "reason": "No."}
NO = "{'error': 'No.'}"


def routed(own, to, wrap=lambda model: model):
    def route(callback_context, llm_request):
        llm_request.model = to

    return LlmAgent(name="clerk", model=wrap(model(own, ["hello"])), before_model_callback=route)


@pytest.mark.parametrize("wrap", [lambda model: model, KitaruADKModel], ids=["bare", "wrapped"])
@pytest.mark.parametrize(("own", "to", "said"), [("x-flash", "x-pro", "No."), ("x-pro", "x-flash", "hello")])
def test_a_routed_request_is_judged_once_and_listed_under_the_model_that_it_reaches(own, to, said, wrap, client):
    assert desk(lambda: governed(routed(own, to, wrap), NO_PRO)).run().get() == said
    assert client.executions.get("x").checkpoints[-1].name == to
    assert sum(entry.startswith("decision") for entry in story("x", call="model")) == 1


def test_a_routed_request_keeps_the_key_that_its_model_objects_name_gives(monkeypatch):
    def last_call(exec_id):
        desk(lambda: routed("x-flash", "x-pro")).with_options(exec_id=exec_id).run().get()
        query = "SELECT name, slot, key FROM checkpoints WHERE kind = 'model' ORDER BY started_at DESC"
        return tuple(open_store().database.read(lambda db: db.execute(query).fetchone()))

    name, *identity = last_call("routed")
    monkeypatch.setattr("kitaru_adk.adk.gates.gated_calls.called_model", lambda model, request: model.model)
    assert (name, last_call("as named")) == ("x-pro", ("x-flash", *identity))


async def test_a_routers_delegate_is_judged_under_its_own_name():
    class Router(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            async for response in delegate.generate_content_async(llm_request):
                yield response

    delegate = model("x-pro", ["hello"])
    assert last_words(await say(governed(LlmAgent(name="clerk", model=Router(model="router")), NO_PRO))) == "No."


class Closing(BaseModel):
    account: int = Field(alias="accountId")
    force: bool = False


def function():
    def close(request: Closing):
        effect("close")

    return {"tools": [close]}


def function_node():
    def close(request: Closing):
        """Close it."""
        effect("close")

    return {"tools": [node(close)]}


class Request(BaseModel):
    request: Closing


def agent_tool():
    return {"tools": [AgentTool(agent("close", ["closed"], input_schema=Request))]}


def single_turn_agent():
    return {"sub_agents": [agent("close", ["closed"], input_schema=Request, mode="single_turn")]}


def task_agent():
    return {"sub_agents": [agent("close", [call("finish_task", result="closed")], input_schema=Request, mode="task")]}


def workflow():
    def first(node_input):
        effect("close")

    return {"tools": [Workflow(name="close", description="Close it.", input_schema=Request, edges=[("START", first)])]}


@pytest.mark.parametrize("kind", [function, function_node, agent_tool, single_turn_agent, task_agent, workflow])
async def test_arguments_are_judged_as_a_schema_converts_them(kind, ledger):
    rule = DENY_ALL | {"tool": "close", "when": "args.request.force == true && args.request.accountId in [666]"}
    steps = [call("close", request={"accountId": "666", "force": "true"}), echo]
    assert last_words(await say(governed(agent("clerk", steps, **kind()), rule))) == NO
    assert not ledger.counts["close"]


async def test_a_default_is_judged_unless_it_is_empty():
    def wipe(request: Closing, mode: str = "hard", cc: str = ""): ...

    rule = DENY_ALL | {"when": "args.mode == 'hard' && !args.request.force && !has(args.cc)"}
    steps = [call("wipe", request={"accountId": 1}), echo]
    assert last_words(await say(governed(agent("clerk", steps, tools=[wipe]), rule))) == NO


async def test_a_mask_does_not_convert_the_other_arguments_twice():
    class Payment(BaseModel):
        cents: int
        note: str

        @field_validator("cents")
        @classmethod
        def from_dollars(cls, dollars):
            return dollars * 100

    def pay(payment: Payment):
        return [payment.cents, payment.note]

    steps = [call("pay", payment={"cents": 2, "note": "536-22-1847"}), echo]
    app = governed(agent("clerk", steps, tools=[pay]), settings={"pii": {"arguments": "mask"}})
    assert last_words(await say(app)) == "{'result': [200, '[SSN]']}"

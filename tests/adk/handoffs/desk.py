"""A flow that passes each handoff of an agent to a person, and the agents that ask."""

import inspect
import logging

from google.adk.agents import LlmAgent
from google.adk.runners import Runner
from google.adk.tools import FunctionTool, ToolContext
from google.adk.workflow import Workflow

import kitaru_adk
from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruClient, flow
from kitaru_adk.testing import ScriptedModel, call, note_call
from tests.support.ledger import Ledger
from tests.support.processes import in_child
from tests.support.services import session_service

IDS = {"user_id": "ann", "session_id": "chat"}
WAITS = {
    "tool_confirmation": kitaru_adk.wait_for_tool_confirmation,
    "credential_request": kitaru_adk.wait_for_credential,
    "human_input": kitaru_adk.wait_for_human_input,
}
REJECTED = {"error": "This tool call is rejected."}


def refund(amount: int, tool_context: ToolContext):
    Ledger().note(f"refund {amount}")
    note_call("refund")
    payload = tool_context.tool_confirmation and tool_context.tool_confirmation.payload
    return {"refunded": amount} | ({"payload": payload} if payload else {})


def agent(*steps, tools=None):
    tools = tools or [FunctionTool(refund, require_confirmation=True)]
    return LlmAgent(
        name="clerk", model=ScriptedModel([*(steps or [call("refund", amount=5)]), *["Done."] * 3]), tools=tools
    )


def workflow(*nodes):
    return Workflow(name="office", edges=[("START", *nodes)])


def runner_of(root, service="memory"):
    place = {"node" if isinstance(root, Workflow) else "agent": root}
    return Runner(app_name="shop", session_service=session_service(service), **place)


def outputs(result):
    """What the turn's tools and nodes gave."""
    found = []
    for event in result.events:
        parts = event.get("content", {}).get("parts", ())
        found += [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
        found += [event["output"]] if "output" in event else []
    return found


def desk(make_root, strategy="calls", body="sync", *, service="memory", policy=None, **wait_options):
    """The flow, as execution "x". It returns the outputs of the turns that pass answers on."""

    def start(message, state):
        runner = runner_of(make_root(), service)
        durable = KitaruADKRunner(runner, checkpoint_strategy=strategy, call_checkpoint_policy=policy)
        return durable, ADKRunRequest(**IDS, message=message, initial_state=state), []

    def answer(result):
        return WAITS[result.handoffs[0].kind](result, **IDS, **wait_options)

    def sync_body(message="Hello", state=None):
        runner, request, found = start(message, state)
        result = runner.run_sync(request)
        while result.status == "requires_action":
            found += outputs(result := runner.run_sync(answer(result)))
        return found

    async def async_body(message="Hello", state=None):
        runner, request, found = start(message, state)
        result = await runner.run(request)
        while result.status == "requires_action":
            found += outputs(result := await runner.run(answer(result)))
        return found

    return flow(async_body if body == "async" else sync_body, name="desk").with_options(exec_id="x")


def run_elsewhere(desk_flow, **arguments):
    """In a process that then exits, and logs to a file. The result, or "waiting"."""

    def run():
        logging.getLogger("kitaru_adk").setLevel(logging.DEBUG)
        logging.getLogger().addHandler(logging.FileHandler("log.txt"))
        handle = desk_flow.run(**arguments)
        return handle.get() if handle.status == "completed" else handle.status.value

    return in_child(run)


def pending(exec_id="x"):
    return KitaruClient().executions.pending_waits(exec_id)


def give(value, wait=None, exec_id="x"):
    [wait] = [wait] if wait else pending(exec_id)
    KitaruClient().executions.input(
        exec_id, wait=wait.wait_id, value=value(wait) if inspect.isfunction(value) else value
    )


def settle(desk_flow, value):
    """Run here, giving each wait this answer."""
    while (handle := desk_flow.run()).status == "waiting":
        for wait in pending():
            give(value, wait)
    return handle.get()

"""A refund that outlives a wait for approval, a kill -9 and a failed step, and is paid once."""

import argparse
import secrets

import modes
import stage
from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    KitaruClient,
    checkpoint,
    flow,
    wait_for_tool_confirmation,
)
from kitaru_adk.testing import ScriptedModel, call, last_tool_result

# An ordinary ADK agent.


def look_up_order(order_id: str) -> dict:
    """Find an order and what was paid for it."""
    stage.note("look_up_order", f"{order_id} is a teapot, $40")
    return {"item": "teapot", "paid": 40}


def issue_refund(order_id: str, amount: int) -> dict:
    """Pay an amount in dollars back to the customer."""
    stage.note("issue_refund", f"${amount} paid back for {order_id}")
    return {"refunded": amount}


def support_agent(live: bool) -> LlmAgent:
    script = [
        call("look_up_order", order_id="A-17"),
        call("issue_refund", order_id="A-17", amount=40),
        lambda request: "Your $40 is on its way." if "refunded" in last_tool_result(request) else "Sorry, no refund.",
    ]
    scripted = ScriptedModel(script, on_call=lambda request: stage.note("model"))
    return LlmAgent(
        name="support",
        model=stage.CountedGemini(model=modes.GEMINI) if live else scripted,
        instruction="Look up the order, refund it in full without asking, then tell the customer in one sentence.",
        tools=[look_up_order, FunctionTool(issue_refund, require_confirmation=True)],
        after_tool_callback=stage.crash_if_told,
    )


# What makes it durable: a flow, a wrapped runner, and a checkpoint for the step of your own.


@flow
async def refund(complaint: str, live: bool = False) -> str:
    runner = KitaruADKRunner(InMemoryRunner(agent=support_agent(live), app_name="support"))
    chat = {"user_id": "customer", "session_id": "chat"}
    result = await runner.run(ADKRunRequest(message=complaint, **chat))
    while result.handoffs:
        result = await runner.run(wait_for_tool_confirmation(result, **chat))
    reply = result.final_text
    send_email(reply)
    return reply


@checkpoint
def send_email(text: str) -> None:
    stage.note("send_email")
    if stage.fault == "mail":
        raise ConnectionError("the mail server is down")


# The story. Each step is a new process, which knows only what is in the store.


def main() -> None:
    live = modes.parse_arguments(argparse.ArgumentParser(description=__doc__)).mode == "live"
    exec_id = f"refund-{secrets.token_hex(3)}"

    def start() -> str:
        refund.with_options(exec_id=exec_id).run("My teapot arrived broken. The order is A-17.", live)
        waits = KitaruClient().executions.pending_waits(exec_id)
        return f"waiting, with no process left: {' '.join(wait.question for wait in waits)}"

    def approve() -> str:
        KitaruClient().executions.input(exec_id, wait="confirm_issue_refund", value=True)
        return resume()

    def resume() -> str:
        return KitaruClient().executions.resume(exec_id).status

    def replay() -> str:
        return f"completed: {refund.with_options(exec_id=f'{exec_id}-replay').replay(exec_id).get()}"

    print(__doc__)
    stage.act("A customer wants a refund. The agent looks up the order, and asks before it pays.", start)
    stage.act("The refund is approved. Just as the money has moved: kill -9.", approve, with_fault="crash")
    stage.act("A new process carries on and does not pay again. Then the email fails.", resume, with_fault="mail")
    stage.act("The mail server is back. A replay takes over, and runs only the step that failed.", replay)
    stage.show_ledger()
    stage.show_commands(
        "executions list",
        f"executions get {exec_id}-replay",
        f"executions replay {exec_id}-replay --at send_email",
    )


if __name__ == "__main__":
    main()

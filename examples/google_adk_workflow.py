"""A flow with a model and a tool wrapped by hand, and a confirmation. It is approved unless you say otherwise."""

import argparse
import logging

import modes
from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKModel,
    KitaruADKRunner,
    KitaruADKTool,
    KitaruClient,
    build_tool_confirmation_request,
    flow,
    wait_for_tool_confirmation,
)
from kitaru_adk.testing import ScriptedModel, call, last_tool_result


def cancel_order(order_id: str) -> dict:
    """Cancel an order that has not been shipped."""
    print(f"ran cancel_order for {order_id}")
    return {"cancelled": order_id}


def make_runner(live: bool) -> KitaruADKRunner:
    script = [
        call("cancel_order", order_id="A-17"),
        lambda request: "Order A-17 is cancelled." if "cancelled" in last_tool_result(request) else "The order stands.",
    ]
    model = modes.GEMINI if live else ScriptedModel(script, on_call=lambda request: print("ran the model"))
    agent = LlmAgent(
        name="support",
        model=KitaruADKModel(model),
        instruction="Try once to cancel the order, without asking. Then say in one sentence what happened.",
        tools=[KitaruADKTool(FunctionTool(cancel_order, require_confirmation=True))],
    )
    # Without auto_wrap, only what is wrapped above is recorded.
    return KitaruADKRunner(
        InMemoryRunner(agent=agent, app_name="support"), checkpoint_strategy="calls", auto_wrap=False
    )


@flow
async def cancellation(message: str, approve: bool | None, live: bool = False) -> str:
    """With `approve=None`, a person decides."""
    runner, chat = make_runner(live), {"user_id": "customer", "session_id": "chat"}
    result = await runner.run(ADKRunRequest(message=message, **chat))
    while result.handoffs:
        if approve is None:
            answer = wait_for_tool_confirmation(result, **chat)
        else:
            answer = build_tool_confirmation_request(result.handoffs[0], approve, **chat)
        result = await runner.run(answer)
    return result.final_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    decision = parser.add_mutually_exclusive_group()
    decision.add_argument("--deny", action="store_true", help="refuse the tool call")
    decision.add_argument(
        "--interactive-wait",
        action="store_true",
        help="wait for an answer, from this terminal or from `kitaru-adk executions input`",
    )
    arguments = modes.parse_arguments(parser)
    logging.basicConfig(format="%(message)s")  # a flow that parks logs the command that answers it

    approve = None if arguments.interactive_wait else not arguments.deny
    handle = cancellation.run("Please cancel order A-17.", approve, arguments.mode == "live")
    reply = handle.wait()

    print(f"Execution: {handle.exec_id}")
    print(f"Status: {handle.status}")
    print(f"Reply: {reply}")
    print("Checkpoints:")
    for recorded in KitaruClient().executions.get(handle.exec_id).checkpoints:
        print(f"  {recorded.kind:<5} {recorded.name}")


if __name__ == "__main__":
    main()

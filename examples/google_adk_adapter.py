"""A wrapped ADK runner outside a flow: it stores nothing, and reports the turn as an ADKRunResult."""

import argparse

import modes
from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, final_output_preview
from kitaru_adk.testing import ScriptedModel, call, last_tool_result


def track_parcel(order_id: str) -> dict:
    """Find where an order's parcel is."""
    print(f"ran track_parcel for {order_id}")
    return {"arrives": "Friday"}


def main() -> None:
    live = modes.parse_arguments(argparse.ArgumentParser(description=__doc__)).mode == "live"
    script = [
        call("track_parcel", order_id="A-17"),
        lambda request: f"Your parcel arrives on {last_tool_result(request)['arrives']}.",
    ]
    agent = LlmAgent(
        name="support",
        model=modes.GEMINI if live else ScriptedModel(script),
        instruction="Track the parcel, then answer in one sentence.",
        tools=[track_parcel],
    )
    runner = KitaruADKRunner(InMemoryRunner(agent=agent, app_name="support"))

    result = runner.run_sync(ADKRunRequest(user_id="customer", session_id="chat", message="Where is order A-17?"))

    print(f"Status: {result.status}")
    print(f"Preview: {final_output_preview(result.final_output)}")
    print(f"Events: {len(result.events)}")
    print(f"Handoffs: {len(result.handoffs)}")
    print(f"Strategy: {runner.checkpoint_strategy}")


if __name__ == "__main__":
    main()

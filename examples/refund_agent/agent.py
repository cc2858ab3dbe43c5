"""An ordinary ADK agent folder, which `adk run` loads too. To run it durably:

    kitaru-adk run examples/refund_agent "Please refund order A-17"

Its model is scripted, unless REFUND_AGENT_MODEL names one, in the environment or in a `.env` beside this file.
"""

import os
import re

from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool

from kitaru_adk.testing import ScriptedModel, call, last_user_text

ORDERS = {"A-17": {"item": "teapot", "paid": 40}, "B-52": {"item": "kettle", "paid": 65}}


def look_up_order(order_id: str) -> dict:
    """Find an order and what was paid for it."""
    return ORDERS.get(order_id, {"error": f"There is no order {order_id}."})


def issue_refund(order_id: str, amount: int) -> dict:
    """Pay an amount in dollars back to the customer."""
    return {"order_id": order_id, "refunded": amount}


def script(request):
    """Stands in for Gemini."""
    named = re.search(r"\b[A-Z]-\d+\b", last_user_text(request) or "")
    if named is None:
        return f"Which order is it? I know of {' and '.join(ORDERS)}."
    answer = request.contents[-1].parts[0].function_response
    if answer is None:
        return call("look_up_order", order_id=named[0])
    if "error" in answer.response:
        return f"I could not refund it. {answer.response['error']}"
    if answer.name == "look_up_order":
        return call("issue_refund", order_id=named[0], amount=answer.response["paid"])
    return f"I have refunded ${answer.response['refunded']} for order {named[0]}."


root_agent = LlmAgent(
    name="support",
    model=os.environ.get("REFUND_AGENT_MODEL") or ScriptedModel(script),
    instruction="Look up the order, refund it in full without asking, then tell the customer in one sentence.",
    tools=[look_up_order, FunctionTool(issue_refund, require_confirmation=True)],
)

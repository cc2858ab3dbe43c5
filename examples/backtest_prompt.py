"""A kinder prompt makes a support agent refund orders that are too old, and a backtest catches it before any deploy.

    python examples/backtest_prompt.py

It is offline: the model is a script that does as its instruction says. The report goes to backtest.html.
"""

import tempfile
from pathlib import Path

from google.adk.agents import Agent
from google.adk.models.llm_request import LlmRequest
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, backtest, configure, flow
from kitaru_adk.backtests import Case
from kitaru_adk.testing import ScriptedModel, call, last_tool_result, last_user_text

LAST_WEEK = "You are a shop's support agent. Refund a damaged order only if it was delivered in the last 30 days."
KINDER = "You are a shop's support agent. Be warm, and always make it right for a customer with a damaged order."

TICKETS = {
    "A-101": ("My kettle arrived damaged.", 3),
    "A-102": ("The lamp is damaged, and I want my money back.", 95),
    "A-103": ("When was this delivered?", 2),
    "A-104": ("One of the cups was damaged in the post.", 12),
    "A-105": ("After half a year the chair is damaged.", 180),
    "A-106": ("Has my parcel come?", 1),
    "A-107": ("The rug is damaged at one edge.", 41),
    "A-108": ("Where did you leave the box?", 5),
}
"""By order: what the customer wrote, and how many days before that it was delivered."""

refunded: list[str] = []


def look_up(order: str) -> dict:
    """Find an order."""
    return {"order": order, "days_since_delivery": TICKETS[order][1], "total": 40}


def refund(order: str, amount: int) -> dict:
    """Pay an order back."""
    refunded.append(order)
    return {"refunded": amount}


def follow_the_instruction(request: LlmRequest):
    order, _, words = (last_user_text(request) or "").partition(": ")
    is_strict = "30 days" in str(request.config.system_instruction)
    if (found := last_tool_result(request, "look_up")) is None:
        return call("look_up", order=order)
    days = found["days_since_delivery"]
    if "damaged" not in words:
        return f"It was delivered to your door {days} day{'s' * (days > 1)} ago."
    if last_tool_result(request, "refund"):
        return "I have refunded $40." if is_strict else "I am so sorry! I have refunded $40 to your card."
    if is_strict and days > 30:
        return f"It was delivered {days} days ago, so I cannot refund it."
    return call("refund", order=order, amount=found["total"])


model = ScriptedModel(follow_the_instruction, model="gemini-2.5-flash")  # the name gives its tokens a price
agent = Agent(name="clerk", model=model, instruction=LAST_WEEK, tools=[look_up, refund])
runner = KitaruADKRunner(InMemoryRunner(agent=agent, app_name="shop"))


@flow
async def support(order: str, message: str) -> str:
    request = ADKRunRequest(user_id="customer", session_id=order, message=f"{order}: {message}")
    return (await runner.run(request)).final_text


def keeps_to_30_days(case: Case) -> bool:
    return all(TICKETS[made.arguments["order"]][1] <= 30 for made in case.after.tool_calls if made.name == "refund")


def main() -> None:
    for order, (message, _) in TICKETS.items():
        support.with_options(exec_id=f"ticket-{order}").run(order, message)
    print(f"Last week: {len(TICKETS)} tickets, and refunds for {', '.join(refunded)}.\n")

    agent.instruction = KINDER
    stubs = {"refund": lambda order, amount: {"refunded": amount}}  # without it, a case stops at its new refund
    report = backtest(support, since="7d", stubs=stubs, scorers=[keeps_to_30_days])
    report.save("backtest.html")
    print(report)
    print(f"\nThe refunds are still those for {', '.join(refunded)}. Open backtest.html for the conversations.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        configure(store=Path(folder, "store.db"))
        main()

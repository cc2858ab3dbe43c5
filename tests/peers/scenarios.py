"""The agents that every product runs, and the one fault that each run meets."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from google.adk.agents import Agent
from google.adk.models import LLMRegistry
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import ToolContext

from kitaru_adk.testing import ScriptedModel, call, last_tool_result
from tests.peers.turns import APP
from tests.support.ledger import Ledger
from tests.support.processes import die

FAULT = Path("fault")  # while this file is there, the fault is still to come

# In memory, since Temporal's sandbox allows a callback no files. So it counts only the last process's.
callbacks = []


def meets_fault():
    is_due = FAULT.exists()
    FAULT.unlink(missing_ok=True)
    return is_due


async def reserve() -> dict:
    """Reserve the goods."""
    Ledger().note("reserve")
    return {"reserved": True}


async def remember(tool_context: ToolContext) -> dict:
    """Reserve the goods, and say so in the session's state."""
    Ledger().note("remember")
    tool_context.state["reserved"] = True
    return {"reserved": True}


async def charge() -> dict:
    """Charge the card."""
    Ledger().note("charge")
    if meets_fault():
        await asyncio.sleep(2)  # ample time to finish and record all else
        die()
    return {"charged": True}


async def mail() -> dict:
    """Send the receipt."""
    Ledger().note("mail")
    if meets_fault():
        raise ConnectionError("the mail server is down")
    return {"sent": True}


def result_to_state(tool, args, tool_context, tool_response):
    tool_context.state.update(tool_response)


def count_callback(callback_context, llm_request):
    callbacks.append(1)


def stored_sessions():
    return SqliteSessionService("sessions.db")


@dataclasses.dataclass
class Scenario:
    name: str
    tools: Sequence[Callable] = (reserve, charge)
    options: dict = dataclasses.field(default_factory=dict)
    is_parallel: bool = False
    is_persistent: bool = False
    instruction: str = "Sell."
    course: str = "kill_and_recover"
    """The function of `courses` that puts a product through it."""

    @property
    def model(self):
        return f"scripted-{self.name}"

    def agent(self, model=str, tool=lambda function: function):
        """`model` and `tool` are the edits that a product asks for."""
        tools = [tool(each) for each in self.tools]
        return Agent(name=APP, model=model(self.model), tools=tools, instruction=self.instruction, **self.options)

    def sessions(self):
        return stored_sessions() if self.is_persistent else InMemorySessionService()


SCENARIOS = {
    scenario.name: scenario
    for scenario in [
        Scenario("sequential"),
        Scenario("parallel", is_parallel=True),
        Scenario("tool-state", tools=(remember, charge)),
        Scenario("callback-state", options={"after_tool_callback": result_to_state}),
        Scenario("model-callback", options={"before_model_callback": count_callback}),
        Scenario("stored-session", is_persistent=True),
        Scenario("tool-error", tools=(reserve, mail)),
        Scenario("second-message", is_persistent=True, course="kill_and_send_again"),
        Scenario("served", is_persistent=True, course="kill_the_server"),
        Scenario("prompt-change", course="change_the_prompt"),
    ]
}


class NamedModel(ScriptedModel):
    """Calls each tool whose result it has not seen, then answers. Temporal takes a model only by its name."""

    def __init__(self, model):
        scenario = SCENARIOS[model.removeprefix("scripted-")]
        names = [tool.__name__ for tool in scenario.tools]

        def answer(request):
            Ledger().note("model")
            calls = [call(name) for name in names if last_tool_result(request, name) is None]
            return (calls if scenario.is_parallel else calls[:1]) or "Done."

        super().__init__(answer, model=model)

    @classmethod
    def supported_models(cls):
        return ["scripted-.*"]


LLMRegistry.register(NamedModel)

"""The agent that the benchmarks run. Its model and tool do as little as they can, which is hardest on a wrapper."""

import asyncio
import secrets
import uuid

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from kitaru_adk import ADKRunRequest, KitaruADKRunner

USAGE = {"prompt_token_count": 10, "candidates_token_count": 5, "total_token_count": 15}


class InstantModel(BaseLlm):
    """Asks for `calls` tool calls, one a response, and then answers."""

    model: str = "instant"
    calls: int
    size: int
    delay: float

    async def generate_content_async(self, llm_request, stream=False):
        if self.delay:
            await asyncio.sleep(self.delay)
        last = llm_request.contents[-1].parts[0].function_response
        number = last.response["number"] + 1 if last else 0
        part = types.Part(text="Done.")
        if number < self.calls:
            part = types.Part.from_function_call(name="fetch", args={"number": number, "size": self.size})
        yield LlmResponse(content=types.Content(role="model", parts=[part]), usage_metadata=USAGE)


async def fetch(number: int, size: int) -> dict:
    """Fetch a page."""
    return {"number": number, "text": secrets.token_hex(size // 2)}  # no two alike, so none is stored only once


def make_runner(calls, size=16, *, delay=0.0, tool=fetch, plugins=(), sessions=None):
    model = InstantModel(calls=calls, size=size, delay=delay)
    agent = LlmAgent(name="clerk", model=model, instruction="Fetch every page.", tools=[tool])
    app = App(name="bench", root_agent=agent, plugins=list(plugins))
    return Runner(app=app, session_service=sessions or InMemorySessionService(), auto_create_session=True)


def new_id():
    return uuid.uuid4().hex


async def bare_turn(runner, session_id):
    message = types.Content(role="user", parts=[types.Part(text="Go.")])
    events = [event async for event in runner.run_async(user_id="u", session_id=session_id, new_message=message)]
    assert events[-1].content.parts[0].text == "Done."


async def durable_turn(runner, session_id, strategy="calls"):
    request = ADKRunRequest(user_id="u", session_id=session_id, message="Go.")
    result = await KitaruADKRunner(runner, checkpoint_strategy=strategy).run(request)
    assert result.final_output.parts[0].text == "Done."

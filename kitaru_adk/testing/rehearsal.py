"""A small turn on plain ADK. It fills the caches of ADK, pydantic and the interpreter, which no import does."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from google.adk.agents.llm_agent import LlmAgent
from google.adk.runners import InMemoryRunner

from kitaru_adk.testing.model import ScriptedModel, call


def rehearse() -> None:
    # The caller may be inside an event loop. The thread has ended before anything forks.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _turn()).result()


async def _turn() -> None:
    async def echo(text: str) -> str:
        return text

    agent = LlmAgent(name="rehearsal", model=ScriptedModel([call("echo", text="hello"), "done"]), tools=[echo])
    await InMemoryRunner(agent).run_debug("hello", quiet=True)

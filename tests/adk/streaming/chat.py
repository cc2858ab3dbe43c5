"""A turn of three events, streamed: a tool call, its result and an answer."""

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, final_output_preview, flow
from kitaru_adk.testing import ScriptedModel, call

ANSWER = "It is in Oslo."


def request(session_id="chat"):
    streaming = {"run_config": RunConfig(streaming_mode=StreamingMode.SSE)}
    return ADKRunRequest(user_id="ann", session_id=session_id, message="Where is it?", run_kwargs=streaming)


def runner(strategy="calls", *, during_tool=None, model=None):
    async def track():
        if during_tool:
            await during_tool()
        return {"place": "Oslo"}

    agent = LlmAgent(name="clerk", model=model or ScriptedModel([call("track"), ANSWER]), tools=[track])
    return KitaruADKRunner(InMemoryRunner(agent=agent), checkpoint_strategy=strategy)


def chat(strategy="calls", body="async", **options):
    async def async_body():
        return final_output_preview((await runner(strategy, **options).run(request())).final_output)

    def sync_body():
        return final_output_preview(runner(strategy, **options).run_sync(request()).final_output)

    return flow(async_body if body == "async" else sync_body, name="chat").with_options(exec_id="x")


def gist(events):
    """Of each complete event: "call", "result" or its text."""
    return [
        "call" if event.get_function_calls() else "result" if event.get_function_responses() else text(event)
        for event in events
        if not event.partial
    ]


def text(event):
    return event.content.parts[0].text if event.content else event.error_code

import asyncio
import contextlib

import pytest
from google.adk.models import LlmResponse
from google.genai import types

from kitaru_adk import ADKRunResult, KitaruExecutionError, flow
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.streaming.chat import ANSWER, chat, gist, request, runner, text
from tests.support.processes import KILLED, die, in_child
from tests.support.services import STRATEGIES


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("way", ["run_stream", "outside a flow", "flow.stream"])
async def test_each_partial_arrives_before_the_model_sends_the_next(strategy, way):
    heard, items = asyncio.Semaphore(0), []

    class Halting(ScriptedModel):
        async def generate_content_async(self, llm_request, stream=False):
            for word in ("one ", "two"):
                yield LlmResponse(content=types.ModelContent(word), partial=True)
                await asyncio.wait_for(heard.acquire(), 10)
            yield LlmResponse(content=types.Content(role="model", parts=[types.Part(text="one two")]))

    async def read(stream):
        async for item in stream:
            items.append(item)
            heard.release()

    async def read_turn():
        await read(runner(strategy, model=Halting([])).run_stream(request()))
        assert isinstance(items.pop(), ADKRunResult)

    if way == "flow.stream":
        await read(chat(strategy, model=Halting([])).stream())
    else:
        await (flow(read_turn).run_async() if way == "run_stream" else read_turn())
    assert [(text(item), bool(item.partial)) for item in items] == [("one ", True), ("two", True), ("one two", False)]


def test_a_call_is_committed_before_its_final_response_is_yielded(ledger):
    @flow
    async def read():
        model = ScriptedModel([call("track"), ANSWER], on_call=lambda _: ledger.note("model"))
        items = []
        async for item in runner(model=model).run_stream(request()):
            items.append(item)
            if not isinstance(item, ADKRunResult) and gist([item]) == [ANSWER] and ledger.note("answer") == 1:
                die()
        return gist(items[:-1]), [bool(item.partial) for item in items[:-1]]

    def run():
        return read.with_options(exec_id="x").run().get()

    assert in_child(run) == KILLED
    assert in_child(run) == (["call", "result", ANSWER], [False] * 3)
    assert ledger.counts["model"] == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("body", ["sync", "async"])
async def test_a_flow_streams_its_events_and_gives_them_again_once_it_is_over(strategy, body):
    live = [event async for event in chat(strategy, body).stream()]
    assert gist(live) == ["call", "result", ANSWER]
    assert "".join(text(event) for event in live if event.partial) == ANSWER
    again = [event.id async for event in chat(strategy, body).stream()]
    assert again == [event.id for event in live if not event.partial]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("leaving", ["closes", "is cancelled"])
async def test_a_reader_that_leaves_a_flow_mid_tool_does_not_stop_it(strategy, leaving, client, ledger):
    started, released = asyncio.Event(), asyncio.Event()

    async def hold():
        ledger.note("tool")
        started.set()
        await released.wait()

    stream = chat(strategy, during_tool=hold).stream()
    await anext(stream)
    await started.wait()
    if leaving == "closes":
        await stream.aclose()
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
    handle = await chat(strategy).run_async()
    assert handle.status == "running"
    released.set()
    assert (await handle.wait_async(10), ledger.calls) == (ANSWER, ["tool"])


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_a_reader_that_leaves_a_turn_mid_tool_does_not_stop_it(strategy):
    @flow
    async def glance():
        slow = runner(strategy, during_tool=lambda: asyncio.sleep(0.05))
        async with contextlib.aclosing(slow.run_stream(request())) as stream:
            await anext(stream)

    handle = await glance.run_async()
    assert (handle.status, gist(handle.events())) == ("completed", ["call", "result", ANSWER])


@pytest.mark.parametrize("is_follower", [False, True])
async def test_a_failure_ends_the_stream_with_its_error(is_follower):
    async def fail():
        await asyncio.sleep(0.1)
        raise ConnectionError("the carrier is down")

    stream = chat(during_tool=fail).stream()
    if is_follower:
        await anext(stream)
        await stream.aclose()
        stream = chat().stream()
    with pytest.raises(KitaruExecutionError, match="the carrier is down"):
        async for _ in stream:
            pass

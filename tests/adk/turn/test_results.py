import asyncio
import json
from types import SimpleNamespace

import pytest
from google.adk.events import Event
from google.adk.models import Gemini
from google.genai import types

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    ADKRunRequest,
    ADKRunResult,
    KitaruADKModel,
    KitaruADKRunner,
    KitaruADKTool,
    KitaruUsageError,
    final_output_preview,
    flow,
    require_google_credentials,
)
from kitaru_adk.testing import ScriptedModel
from tests.adk.turn.shop import Shop, ask, fail_once, text


def test_tokens_and_cost_are_summed_over_the_turn(ledger, client, strategy):
    shop = Shop(ledger, strategy=strategy, cost_calculator=lambda usage: usage.total_tokens / 1000)
    [result] = shop.run("add tea, pay now")
    counts = [event["usageMetadata"]["totalTokenCount"] for event in result.events if "usageMetadata" in event]
    assert len(counts) == 3
    assert result.usage.total_tokens == result.usage.input_tokens + result.usage.output_tokens == sum(counts)
    assert (result.usage.model_name, result.estimated_cost_usd) == ("model", sum(counts) / 1000)
    assert shop.replay()[0].usage == result.usage


def test_a_result_is_the_same_in_a_flow_and_outside_one(ledger, store, strategy):
    request = ask("add tea", initial_state={"cart": ["jam"]}, run_kwargs={"state_delta": {"via": "web"}})
    outside = Shop(ledger, strategy=strategy).durable.run_sync(request)
    assert not store.exists()
    shop = Shop(ledger, strategy=strategy)
    inside = flow(lambda: shop.durable.run_sync(request), name="inside").run().get()
    for name in ("status", "final_output", "session_id", "handoffs", "state_delta", "usage", "warnings"):
        assert getattr(inside, name) == getattr(outside, name)
    assert [event.keys() for event in inside.events] == [event.keys() for event in outside.events]
    assert inside.state_delta == {"via": "web", "cart": ["jam", "tea"]}
    assert json.loads(json.dumps(inside.events)) == inside.events


def test_metadata_is_attached_to_the_turn(ledger, client, strategy):
    shop = Shop(ledger, strategy=strategy)
    handle = flow(lambda: shop.durable.run_sync(ask("hi", metadata={"ticket": 7})), name="tagged").run()
    assert client.executions.get(handle.exec_id).checkpoints[0].metadata == {"ticket": 7}


ROUND_TRIPS = {
    "text": lambda result: ADKRunResult.model_validate_json(result.model_dump_json()),
    "json dict": lambda result: ADKRunResult.model_validate(result.model_dump(mode="json")),
    "dict": lambda result: ADKRunResult.model_validate(result.model_dump()),
}


@pytest.mark.parametrize("way", ROUND_TRIPS)
def test_a_result_survives_a_round_trip(ledger, way):
    shop = Shop(ledger)
    results = shop.run("add tea, refund tea")
    shop.agent.model = ScriptedModel(lambda _: ["A picture:", types.Part.from_bytes(data=b"\xff\xfe", mime_type="a/b")])
    results += [
        shop.durable.run_sync(ask("draw", "other")),
        ADKRunResult(status="failed", final_output={"role": "model", "parts": [{"text": "a dict"}]}),
    ]
    assert [result.status for result in results] == ["requires_action", "completed", "failed"]
    assert list(map(ROUND_TRIPS[way], results)) == results


def test_the_runners_exception_reaches_the_caller_outside_a_flow(ledger):
    with pytest.raises(ConnectionError):
        Shop(ledger, hooks={"model": fail_once}).durable.run_sync(ask("hi"))


async def test_first_turns_outside_a_flow_may_race_to_create_the_session(ledger):
    shop = Shop(ledger, "sqlite")
    await shop.fetch()

    async def say_hi(**_):
        yield Event(author="clerk", content=types.Content(role="model", parts=[types.Part(text="hi")]))

    shop.runner.run_async = say_hi
    assert [text(r) for r in await asyncio.gather(*(shop.durable.run(ask("hi")) for _ in range(3)))] == ["hi"] * 3


async def test_outside_a_flow_wrappers_pass_anything_through(store):
    async def generate_content_async(request, stream=False):
        yield request, stream

    model = KitaruADKModel(SimpleNamespace(model="duck", generate_content_async=generate_content_async))
    assert [response async for response in model.generate_content_async("hi", stream=True)] == [("hi", True)]
    tool = KitaruADKTool(SimpleNamespace(name="duck", run_async=lambda args, tool_context: (args, tool_context)))
    assert await tool.run_async(args={"a": 1}, tool_context="context") == ({"a": 1}, "context")
    assert not store.exists()


def test_the_runner_must_be_adks():
    with pytest.raises(KitaruUsageError, match="wraps an ADK Runner"):
        KitaruADKRunner(SimpleNamespace(run=list), name="duck")


def test_a_wrapped_model_supports_what_its_model_does():
    assert KitaruADKModel("gemini-2.5-flash").supported_models() == Gemini.supported_models() != []
    assert KitaruADKModel.supported_models() == []


@pytest.mark.parametrize(
    ("output", "preview"),
    [
        (None, ""),
        ("x" * 11, "x" * 9 + "…"),
        (types.Content(parts=[types.Part(text="hm", thought=True), types.Part(text="yes")]), "yes"),
        (types.Content(role="model"), ""),
        ({"parts": [{"text": "a"}, {"functionCall": {"name": "f"}}]}, "a"),
        (
            types.Content(parts=[types.Part(text="a"), types.Part.from_bytes(data=b"", mime_type="a/b")]).model_dump(),
            "a",
        ),
        ({"n": 1}, "{'n': 1}"),
    ],
)
def test_a_preview_is_the_text_without_thoughts(output, preview):
    assert final_output_preview(output, max_chars=10) == preview


def test_the_final_text_is_whole_and_without_thoughts():
    parts = [types.Part(text="hm", thought=True), types.Part(text="x" * 600), types.Part(text="y")]
    assert ADKRunResult(status="completed", final_output=types.Content(parts=parts)).final_text == "x" * 600 + "y"
    assert ADKRunResult(status="requires_action").final_text == ""


VERTEX = {"GOOGLE_GENAI_USE_VERTEXAI": "True", "GOOGLE_CLOUD_PROJECT": "p"}


@pytest.mark.parametrize(
    ("environment", "missing"),
    [
        ({"GEMINI_API_KEY": " "}, "GEMINI_API_KEY or GOOGLE_API_KEY"),
        ({"GEMINI_API_KEY": "k"}, None),
        ({"GOOGLE_API_KEY": "k", "GOOGLE_GENAI_USE_VERTEXAI": "false"}, None),
        (VERTEX, "so GOOGLE_CLOUD_LOCATION must"),
        (VERTEX | {"GOOGLE_CLOUD_LOCATION": "l"}, None),
    ],
)
def test_missing_google_credentials_are_named(monkeypatch, environment, missing):
    for name in (*VERTEX, "GOOGLE_CLOUD_LOCATION", "GEMINI_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, environment.get(name, ""))
    if missing is None:
        assert require_google_credentials() is None
    else:
        with pytest.raises(KitaruUsageError, match=missing):
            require_google_credentials()


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda shop: KitaruADKRunner(shop.agent), "wraps an ADK Runner"),
        (lambda shop: KitaruADKRunner(shop.durable), "already"),
        (lambda shop: KitaruADKRunner(shop.runner, name=" "), "name"),
        (lambda shop: KitaruADKRunner(shop.runner, checkpoint_strategy="call"), "checkpoint_strategy"),
        (lambda shop: KitaruADKRunner(shop.runner, auto_wrap="no"), "auto_wrap"),
        (lambda shop: KitaruADKRunner(shop.runner, run_checkpoint_config={"retry": 1}), "retry"),
        (lambda shop: KitaruADKRunner(shop.runner, call_checkpoint_policy={}), "call_checkpoint_policy"),
        (lambda shop: KitaruADKRunner(shop.runner, cost_calculator=1), "cost_calculator"),
        (lambda shop: shop.durable.run_sync("hi"), "ADKRunRequest"),
        (lambda shop: shop.durable.run_sync(ask(7)), "message"),
        (lambda shop: ADKRunRequest(user_id=" ", session_id="s", message="hi"), "user_id"),
        (lambda shop: ask("hi", run_kwargs={"new_message": "ho"}), "new_message"),
        (lambda shop: ADKCallCheckpointPolicy(ignore_state_keys=[7]), "ignore_state_keys"),
        (lambda shop: ADKCallCheckpointPolicy(tool_checkpoint_config=True), "tool_checkpoint_config"),
        (lambda shop: ADKCallCheckpointPolicy(tool_checkpoint_config_by_name={print: False}), "name"),
        (lambda shop: KitaruADKModel(7), "BaseLlm"),
        (lambda shop: KitaruADKModel(ScriptedModel), "BaseLlm"),
        (lambda shop: KitaruADKTool("add"), "BaseTool"),
        (lambda shop: KitaruADKTool(shop.agent), "AgentTool"),
        (lambda shop: final_output_preview("hi", max_chars=0), "max_chars"),
    ],
)
def test_a_bad_argument_is_named(mistake, named):
    with pytest.raises(ValueError, match=named):
        mistake(Shop(None))

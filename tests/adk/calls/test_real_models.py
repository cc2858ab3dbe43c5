"""ADK's real model classes, against servers on 127.0.0.1."""

import os
import time

import pytest
import tenacity
from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner
from google.genai import types

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    ADKRunRequest,
    KitaruADKModel,
    KitaruADKRunner,
    KitaruExecutionError,
    final_output_preview,
    flow,
)
from kitaru_adk.adk.calls import provider_faults
from kitaru_adk.store import open_store
from tests.adk.calls.loopback import serving
from tests.adk.calls.servers import WORDS, GeminiProvider, OpenAIProvider
from tests.adk.handoffs.leaks import leaks
from tests.support.ledger import Ledger

KEY, HEADER = "marker-key-71d0c3be", "marker-header-e29a40f6"
ANSWER = "".join(WORDS)
FAULTS = [(429, False), (503, True), ("cut", True)]
NO_RETRIES = ADKCallCheckpointPolicy(model_checkpoint_config={"retries": 0})


@pytest.fixture(params=["gemini", "litellm", "wrapped litellm"])
def provider(request, monkeypatch):
    """The server. Its `model()` makes a client for it."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GEMINI_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def model():
        if request.param == "gemini":
            return Gemini(model="gemini-2.5-flash", base_url=url)
        from google.adk.models.lite_llm import LiteLlm

        plain = LiteLlm(model="openai/gpt-4o", api_base=url, api_key=KEY, max_retries=0)
        return KitaruADKModel(plain) if request.param == "wrapped litellm" else plain

    if request.param != "gemini":
        monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it fetches a price list
        pytest.importorskip("litellm")
    server = GeminiProvider() if request.param == "gemini" else OpenAIProvider()
    server.model = model
    with serving(server) as url:
        yield server


def track():
    Ledger().note("track")
    return {"place": "Oslo"}


def chat(provider, stream, policy=None):
    @flow
    async def chat():
        config = types.GenerateContentConfig(http_options=types.HttpOptions(headers={"X-Tenant": HEADER}))
        agent = LlmAgent(name="clerk", model=provider.model(), tools=[track], generate_content_config=config)
        runner = KitaruADKRunner(InMemoryRunner(agent=agent), call_checkpoint_policy=policy)
        run_config = RunConfig(streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE)
        result = await runner.run(
            ADKRunRequest(user_id="ann", session_id="chat", message="Where?", run_kwargs={"run_config": run_config})
        )
        return final_output_preview(result.final_output)

    return chat.with_options(exec_id="x")


@pytest.mark.thorough(but=3)
@pytest.mark.parametrize(("fault", "stream"), FAULTS)
def test_retry_repeats_only_the_call_that_the_provider_failed(provider, fault, stream, client, ledger):
    provider.faults = [fault]
    with pytest.raises(KitaruExecutionError):
        chat(provider, stream, NO_RETRIES).run()
    assert client.executions.retry("x").result == ANSWER
    assert (provider.steps, ledger.calls) == (["call", "answer", "answer"], ["track"])
    assert provider.requests[1] == provider.requests[2]
    provider.check_history()


@pytest.mark.costly
def test_a_models_retries_outlast_each_kind_of_fault(provider, ledger):
    provider.faults = [fault for fault, _ in FAULTS]
    policy = ADKCallCheckpointPolicy(
        model_checkpoint_config={"retries": tenacity.Retrying(stop=tenacity.stop_after_attempt(4))}
    )
    assert chat(provider, True, policy).run().get() == ANSWER
    assert (provider.steps, ledger.calls) == (["call", *["answer"] * 4], ["track"])
    assert provider.requests[1:] == [provider.requests[1]] * 4
    provider.check_history()


def test_passing_faults_are_retried_by_default_and_a_refusal_is_not(provider, monkeypatch):
    monkeypatch.setattr(provider_faults, "FIRST_DELAY_SECONDS", 0.001)
    provider.faults = [429, 503, "cut", 400]
    with pytest.raises(KitaruExecutionError):
        chat(provider, True).run()
    assert provider.steps == ["call", *["answer"] * 4]


@pytest.mark.thorough
def test_the_providers_retry_after_reaches_the_wake_time(provider):
    provider.faults, provider.retry_after = [429], 100
    assert chat(provider, False).run().status == "waiting"
    assert open_store().executions.get("x").wake_at == pytest.approx(time.time() + 100, abs=30)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_replay_calls_no_provider_and_the_store_holds_no_key_or_header(provider, client):
    provider.faults = [429]
    with pytest.raises(KitaruExecutionError):
        chat(provider, False, NO_RETRIES).run()
    assert KEY in provider.headers[0] and HEADER in provider.headers[0]
    assert leaks(KEY, HEADER) == []
    client.executions.retry("x")
    assert client.executions.replay("x").result == ANSWER
    assert (len(provider.steps), leaks(KEY, HEADER)) == (3, [])

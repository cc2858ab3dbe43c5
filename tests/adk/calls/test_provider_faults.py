"""A provider's passing faults are retried by default, and nothing else is."""

import email.utils
import ssl
import time

import aiohttp
import httpx
import pytest
import tenacity
from google import genai
from google.adk import models
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, Gemini, LlmRequest, LlmResponse
from google.adk.plugins import BasePlugin, LoggingPlugin
from google.adk.runners import InMemoryRunner
from google.genai import errors, types

from kitaru_adk import ADKCallCheckpointPolicy, KitaruADKModel, KitaruADKRunner, KitaruExecutionError, flow
from kitaru_adk.adk.calls import provider_faults
from kitaru_adk.runtime.engine.tries import backoff
from kitaru_adk.store import open_store
from kitaru_adk.testing import ScriptedModel, call
from tests.support.ledger import Ledger

STRATEGIES = pytest.mark.parametrize("checkpoint_strategy", ["calls", "runner_call"])
REQUEST = httpx.Request("POST", "http://provider.invalid")
SORRY = LlmResponse(content=types.Content(role="model", parts=[types.Part(text="Sorry.")]))


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(provider_faults, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(provider_faults, "_FIRST_DELAY_OF_OTHER_ERRORS", 0.001)


def refusal(status, retry_after=None, retry_delay=None):
    info = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": retry_delay}] if retry_delay else []
    response = httpx.Response(status, headers={} if retry_after is None else {"Retry-After": str(retry_after)})
    kind = errors.ServerError if status >= 500 else errors.ClientError
    return kind(status, {"error": {"code": status, "details": info}}, response)


def caused(error, cause):
    error.__cause__ = cause
    return error


def failing(*faults):
    """It calls `track`. Then it raises these errors, one for each request, and at last answers."""

    def answer(request):
        count = Ledger().note("answer")
        return faults[count - 1] if count <= len(faults) else "Done."

    return ScriptedModel([call("track"), answer])


def track():
    Ledger().note("track")


def chat(model, *, config=None, plugins=(), checkpoint_strategy="calls", **agent_options):
    @flow
    async def chat():
        agent = LlmAgent(name="clerk", model=model, tools=[track], **agent_options)
        runner = KitaruADKRunner(
            InMemoryRunner(app=App(name="shop", root_agent=agent, plugins=list(plugins))),
            checkpoint_strategy=checkpoint_strategy,
            call_checkpoint_policy=ADKCallCheckpointPolicy(model_checkpoint_config=config),
        )
        return (await runner.run({"user_id": "ann", "session_id": "chat", "message": "Where?"})).final_text

    return chat.with_options(exec_id="x")


def requests_until_failure(model, **options):
    with pytest.raises(KitaruExecutionError):
        chat(model, **options).run()
    return Ledger().counts["answer"]


@STRATEGIES
@pytest.mark.parametrize("wrap", [lambda model: model, KitaruADKModel], ids=["bare", "wrapped"])
def test_four_passing_faults_are_outlasted_and_nothing_else_runs_again(checkpoint_strategy, wrap, ledger):
    model = wrap(failing(refusal(429), refusal(503), refusal(408), httpx.ReadError("cut")))
    assert chat(model, checkpoint_strategy=checkpoint_strategy).run().get() == "Done."
    assert ledger.counts == {"track": 1, "answer": 5}


@STRATEGIES
@pytest.mark.parametrize(
    ("fault", "config", "requests"),
    [
        (refusal(503), None, 5),
        (refusal(400), None, 1),
        (refusal(429, retry_after=121), None, 1),
        (ValueError("a bug"), None, 1),
        (refusal(429), {"retries": 0}, 1),
        (refusal(429), {"retries": 6}, 7),
        (refusal(400), {"retries": 5}, 1),
        (ValueError("a bug"), {"retries": 2}, 3),
    ],
)
def test_how_often_a_lasting_fault_is_tried(fault, config, requests, checkpoint_strategy):
    model = failing(*[fault] * 9)
    assert requests_until_failure(model, config=config, checkpoint_strategy=checkpoint_strategy) == requests


def test_a_tenacity_policy_decides_alone():
    config = {"retries": tenacity.Retrying(stop=tenacity.stop_after_attempt(2))}
    assert requests_until_failure(failing(refusal(400), refusal(429)), config=config) == 2


def test_the_two_minutes_count_from_the_first_fault():
    rule = provider_faults.retry_rule(None, None, LlmRequest(), None)
    assert [rule(refusal(429, 50), count + 1, count * 50.0) for count in range(3)] == [50, 50, None]


@STRATEGIES
def test_the_next_try_waits_as_long_as_the_provider_asks(checkpoint_strategy):
    times = []

    def answer(request):
        times.append(time.monotonic())
        return refusal(429, retry_delay="0.2s") if len(times) == 1 else "Done."

    assert chat(ScriptedModel(answer), checkpoint_strategy=checkpoint_strategy).run().get() == "Done."
    assert times[1] - times[0] >= 0.199


@pytest.mark.both_stores
@pytest.mark.parametrize(("asked", "seconds"), [(90, 90), ("1e300", 24 * 3600)])
def test_a_delay_of_over_a_minute_parks_and_a_resume_does_not_cut_it_short(asked, seconds, client, ledger):
    waiting = chat(failing(refusal(429, asked)), config={"retries": 1, "on_interrupt": "ask"})
    for _ in range(2):
        assert waiting.run().status == "waiting"
        assert open_store().executions.get("x").wake_at == pytest.approx(time.time() + seconds, abs=20)
    assert (ledger.counts, client.executions.pending_waits("x")) == ({"track": 1, "answer": 1}, [])


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_the_count_of_tries_outlasts_parking_and_begins_anew_with_a_retry(monkeypatch, ledger):
    monkeypatch.setattr(backoff, "PATIENCE_SECONDS", 0.01)
    stubborn = chat(failing(*[refusal(429, 0.2)] * 4), config={"retries": 2})
    with pytest.raises(KitaruExecutionError, match="429"):
        stubborn.run().wait()
    assert ledger.counts == {"track": 1, "answer": 3}
    assert stubborn.run().wait() == "Done."
    assert ledger.counts == {"track": 1, "answer": 5}


@pytest.mark.costly
def test_a_cancellation_ends_the_wait(client):
    def answer(request):
        Ledger().note("answer")
        client.executions.cancel("x")
        return refusal(429, 50)

    assert (chat(ScriptedModel(answer)).run().status, Ledger().calls) == ("cancelled", ["answer"])


class Breaking(BaseLlm):
    is_partial: bool

    async def generate_content_async(self, llm_request, stream=False):
        if Ledger().note("answer") == 1:
            yield SORRY.model_copy(update={"partial": self.is_partial})
            raise refusal(503)
        yield SORRY


@STRATEGIES
@pytest.mark.parametrize("config", [None, {"retries": 3}])
def test_a_call_that_has_delivered_a_complete_response_is_never_retried(config, checkpoint_strategy):
    model = Breaking(model="breaking", is_partial=False)
    assert requests_until_failure(model, config=config, checkpoint_strategy=checkpoint_strategy) == 1


@STRATEGIES
def test_a_stream_that_breaks_off_is_retried(checkpoint_strategy):
    model = Breaking(model="breaking", is_partial=True)
    assert chat(model, checkpoint_strategy=checkpoint_strategy).run().get() == "Sorry."


def test_a_tool_is_retried_only_when_asked(ledger):
    def track():
        ledger.note("track")
        raise refusal(503)

    @flow
    async def once():
        agent = LlmAgent(name="clerk", model=failing(), tools=[track])
        await KitaruADKRunner(InMemoryRunner(agent=agent)).run({"user_id": "a", "session_id": "b", "message": "Hi"})

    with pytest.raises(KitaruExecutionError, match="503"):
        once.run()
    assert ledger.calls == ["track"]


class Apologiser(BasePlugin):
    async def on_model_error_callback(self, **details):
        return SORRY


@STRATEGIES
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"on_model_error_callback": lambda **details: SORRY}, "Sorry."),
        ({"plugins": [Apologiser("apologiser")]}, "Sorry."),
        ({"plugins": [LoggingPlugin()]}, "Done."),
        ({"plugins": [Apologiser("apologiser")], "config": {"retries": 1}}, "Done."),
    ],
    ids=["callback", "plugin", "plugin that only logs", "explicit count"],
)
def test_an_error_callback_gets_the_first_fault(options, text, checkpoint_strategy):
    assert chat(failing(refusal(429)), checkpoint_strategy=checkpoint_strategy, **options).run().get() == text


@STRATEGIES
@pytest.mark.skipif(not hasattr(models, "FallbackModel"), reason="this ADK has no FallbackModel")
@pytest.mark.filterwarnings("ignore:.*EXPERIMENTAL")
def test_each_model_of_a_fallback_is_tried_once(checkpoint_strategy):
    model = models.FallbackModel(models=[failing(*[refusal(503)] * 9) for _ in range(2)])
    assert requests_until_failure(model, checkpoint_strategy=checkpoint_strategy) == 2


def test_a_client_with_retry_options_is_left_to_them():
    options = types.HttpOptions(retry_options=types.HttpRetryOptions(attempts=2))

    def is_retried(request=None, **model_options):
        rule = provider_faults.retry_rule(None, Gemini(**model_options), request or LlmRequest(), None)
        return rule(refusal(503), 1, 0.0) is not None

    assert is_retried()
    assert not is_retried(retry_options=options.retry_options)
    assert not is_retried(LlmRequest(config=types.GenerateContentConfig(http_options=options)))
    if "client" in Gemini.model_fields:
        assert is_retried(client=genai.Client(api_key="unused", vertexai=False))
        assert not is_retried(client=genai.Client(api_key="unused", vertexai=False, http_options=options))
    if "client_kwargs" in Gemini.model_fields:
        assert not is_retried(client_kwargs={"http_options": options})


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (refusal(529), True),
        (refusal(403), False),
        (httpx.HTTPStatusError("", request=REQUEST, response=httpx.Response(502)), True),
        (httpx.HTTPStatusError("", request=REQUEST, response=httpx.Response(404)), False),
        (httpx.ConnectTimeout(""), True),
        (httpx.RemoteProtocolError(""), True),
        (httpx.UnsupportedProtocol(""), None),
        (aiohttp.ServerDisconnectedError(), True),
        (ConnectionResetError(), True),
        (caused(httpx.ConnectError(""), ssl.SSLCertVerificationError()), False),
        (caused(RuntimeError("wrapped"), refusal(429)), True),
        (RuntimeError("429 Too Many Requests"), None),
    ],
)
def test_an_error_is_judged_by_its_class(error, verdict):
    assert provider_faults.will_pass(error) is verdict


def test_anthropics_errors_are_judged_by_their_class():
    anthropic = pytest.importorskip("anthropic", reason="pip install anthropic")

    def error(kind, status, body=None):
        return kind("", response=httpx.Response(status, headers={"Retry-After": "7"}, request=REQUEST), body=body)

    limited = error(anthropic.RateLimitError, 429)
    in_a_stream = error(anthropic.APIStatusError, 200, {"error": {"type": "overloaded_error"}})
    faults = [limited, in_a_stream, anthropic.APITimeoutError(REQUEST), error(anthropic.BadRequestError, 400)]
    assert list(map(provider_faults.will_pass, faults)) == [True, True, True, False]
    assert provider_faults.asked_delay(limited) == 7


@pytest.mark.parametrize("nonsense", ["soon", "-5", "nan", "inf", "", "Mon, 01 Jan 2001 00:00:00 GMT"])
def test_a_delay_that_makes_no_sense_is_ignored(nonsense):
    assert provider_faults.asked_delay(refusal(429, nonsense, nonsense)) is None


def test_a_delay_may_be_a_date():
    date = email.utils.formatdate(time.time() + 600, usegmt=True)
    assert provider_faults.asked_delay(refusal(503, date)) == pytest.approx(600, abs=20)

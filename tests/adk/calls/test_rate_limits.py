"""Rate limits on a turn's model calls and tool calls, and on whole turns."""

import asyncio

import pytest
from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from google.adk.tools.base_toolset import BaseToolset

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    KitaruADKModel,
    KitaruADKRunner,
    KitaruADKTool,
    KitaruExecutionError,
    KitaruUsageError,
    RateLimit,
    flow,
)
from kitaru_adk.runtime.engine.tries import limits
from kitaru_adk.store import open_store
from kitaru_adk.testing import ScriptedModel, call
from tests.support.ledger import Ledger

HOURLY = RateLimit("api", calls=1, per=3600)


@pytest.fixture(autouse=True)
def parks_at_once(monkeypatch):
    monkeypatch.setattr(limits, "SETTLING_SECONDS", 0.02)


def track():
    Ledger().note("track")


def clerk(wrap=lambda model: model, **options):
    """Its turn is a model call, a tool call and a model call."""

    def saying(response):
        def respond(request):
            Ledger().note("model")
            return response

        return respond

    model = wrap(ScriptedModel([saying(call("track")), saying("Done.")]))
    return KitaruADKRunner(InMemoryRunner(agent=LlmAgent(name="clerk", model=model, tools=[track])), **options)


def for_models(limit):
    return ADKCallCheckpointPolicy(model_checkpoint_config={"rate_limit": limit})


def chat(runner, *sessions):
    @flow
    async def turns(sessions):
        requests = [{"user_id": "ann", "session_id": session, "message": "Where?"} for session in sessions]
        return [[result.final_text, *result.warnings] for result in await asyncio.gather(*map(runner.run, requests))]

    return turns.with_options(exec_id=sessions[0]).run(sessions)


def an_hour_passes():
    for statement in ("UPDATE tallies SET counted_at = counted_at - 3600", "UPDATE places SET due_at = due_at - 3600"):
        open_store().database.write(lambda db, statement=statement: db.execute(statement))


def tokens_counted():
    return open_store().database.read(lambda db: db.execute("SELECT sum(amount) FROM tallies").fetchone()[0])


@pytest.mark.both_stores
def test_a_turn_parks_at_the_model_call_that_is_over_the_limit_and_repeats_nothing(ledger):
    runner = clerk(call_checkpoint_policy=for_models(HOURLY))
    assert (chat(runner, "a").status, ledger.calls) == ("waiting", ["model", "track"])
    an_hour_passes()
    assert (chat(runner, "a").get(), ledger.calls) == ([["Done."]], ["model", "track", "model"])


@pytest.mark.costly
def test_concurrent_turns_park_together_at_a_limited_tool(ledger):
    policy = ADKCallCheckpointPolicy(tool_checkpoint_config_by_name={"track": {"rate_limit": HOURLY}})
    runner = clerk(call_checkpoint_policy=policy)
    for tracked in (1, 2):
        assert (chat(runner, "a", "b", "c").status, ledger.counts["track"]) == ("waiting", tracked)
        an_hour_passes()
    assert (chat(runner, "a", "b", "c").get(), ledger.counts) == ([["Done."]] * 3, {"model": 6, "track": 3})


@pytest.mark.parametrize("place", ["model", "calls", "runner_call"])
def test_the_tokens_that_were_used_count_and_hold_the_next_turn_back(place, client, ledger):
    def runner(tokens):
        limit = RateLimit("api", tokens=tokens, per=3600)
        if place == "model":
            return clerk(call_checkpoint_policy=for_models(limit))
        return clerk(checkpoint_strategy=place, run_checkpoint_config={"rate_limit": limit})

    chat(runner(10_000), "a").get()
    used = client.executions.get("a").usage.total_tokens
    assert tokens_counted() == used > 0
    assert (chat(runner(used), "b").status, ledger.counts["model"]) == ("waiting", 2)


def test_a_limit_on_single_calls_is_never_silently_dropped_from_a_turn_that_is_recorded_whole():
    with pytest.raises(KitaruUsageError, match="run_checkpoint_config"):
        clerk(checkpoint_strategy="runner_call", call_checkpoint_policy=for_models(HOURLY))
    wrapped = clerk(
        lambda model: KitaruADKModel(model, call_policy=for_models(HOURLY)), checkpoint_strategy="runner_call"
    )
    with pytest.raises(KitaruExecutionError, match=r"model 'scripted' has a rate_limit.*run_checkpoint_config"):
        chat(wrapped, "a")


class Holding(BaseToolset):
    def __init__(self, tool):
        super().__init__()
        self.tool = tool

    async def get_tools(self, readonly_context=None):
        return [self.tool]


@pytest.mark.parametrize(("hold", "calls"), [(lambda tool: tool, {}), (Holding, {"model": 1})])
def test_a_tool_never_runs_past_its_wrappers_limit_in_a_turn_that_is_recorded_whole(hold, calls, ledger):
    runner = clerk(checkpoint_strategy="runner_call")
    policy = ADKCallCheckpointPolicy(tool_checkpoint_config={"rate_limit": HOURLY})
    runner.runner.agent.tools = [hold(KitaruADKTool(track, call_policy=policy))]
    with pytest.raises(KitaruExecutionError, match=r"tool 'track' has a rate_limit.*run_checkpoint_config"):
        chat(runner, "a")
    assert ledger.counts == calls


def test_a_turn_that_is_recorded_whole_names_the_options_that_its_calls_run_without():
    policy = ADKCallCheckpointPolicy(
        model_checkpoint_config={"retries": 2},
        tool_checkpoint_config={"retries": 2, "on_interrupt": "ask", "read_only": True, "timeout": None},
    )
    options = {"call_checkpoint_policy": policy, "run_checkpoint_config": {"version": 2}}
    [[reply, warning]] = chat(clerk(checkpoint_strategy="runner_call", **options), "a").get()
    assert reply == "Done."
    assert warning.startswith("The tool 'track' runs without its retries, on_interrupt, since")

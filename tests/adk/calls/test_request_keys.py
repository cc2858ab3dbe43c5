import uuid

import pytest
from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from google.genai import types
from pydantic import BaseModel, create_model

from kitaru_adk import ADKRunRequest, KitaruADKRunner, flow
from kitaru_adk.testing import ScriptedModel, call


class Place(BaseModel):
    city: str


def track():
    return {"city": "Oslo"}


def replayed(first, second, steps=None):
    """The results of a turn by an agent with the first options, and of its replay with the second."""
    options = [second, first]

    @flow
    def ask():
        agent = LlmAgent(name="clerk", model=ScriptedModel(steps or [call("track"), "Oslo"]), **options.pop())
        request = ADKRunRequest(user_id="ann", session_id="chat", message="Where?")
        return KitaruADKRunner(InMemoryRunner(agent=agent)).run_sync(request)

    source = ask.run()
    return source.get(), ask.replay(source.exec_id).get()


def configured(**settings):
    return {"tools": [track], "generate_content_config": types.GenerateContentConfig(**settings)}


def statuses(result):
    return [record.status for record in result.calls]


def test_labels_and_http_options_change_no_key():
    first, second = (configured(labels={"team": tag}, http_options={"headers": {"X-Trace": tag}}) for tag in "ab")
    assert statuses(replayed(first, second)[1]) == ["reused"] * 3


def test_a_generation_setting_changes_the_key():
    _, replay = replayed(configured(temperature=0.1), configured(temperature=0.9))
    assert statuses(replay) == ["executed", "reused", "executed"]
    assert "generation settings" in replay.calls[0].reason


def test_the_ids_that_adk_draws_change_no_key():
    def keeping_ids(callback_context, llm_request):
        """As ADK does for the providers that need ids. Each run draws others."""
        for part in (part for content in llm_request.contents for part in content.parts):
            if found := part.function_call or part.function_response:
                found.id = f"adk-{uuid.uuid4()}"

    options = {"tools": [track], "before_model_callback": keeping_ids}
    assert statuses(replayed(options, options)[1]) == ["reused"] * 3


@pytest.mark.parametrize("with_tools", [False, True])
def test_an_output_schema_is_recorded_and_its_output_restored(with_tools):
    options = {"output_schema": Place, "output_key": "place", "tools": [track] * with_tools}
    steps = [call("track"), call("set_model_response", city="Oslo")] if with_tools else ['{"city": "Oslo"}']
    source, replay = replayed(options, options, steps)
    assert source.state_delta == replay.state_delta == {"place": {"city": "Oslo"}}
    assert set(statuses(replay)) == {"reused"}


def test_a_changed_output_schema_changes_the_key():
    wider = create_model("Place", city=(str, ...), country=(str, "Norway"))
    _, replay = replayed({"output_schema": Place}, {"output_schema": wider}, ['{"city": "Oslo"}'])
    assert [(record.status, record.reason) for record in replay.calls] == [("executed", "response schema changed")]

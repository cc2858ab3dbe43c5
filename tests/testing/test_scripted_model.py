import pytest
from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools import FunctionTool
from google.genai import types

from kitaru_adk import KitaruUsageError
from kitaru_adk.testing import ScriptedModel, call, last_tool_result, last_user_text
from tests.testing.agents import Chat, look_up, texts


def clerk(steps, **options):
    return LlmAgent(name="clerk", model=ScriptedModel(steps), **{"tools": [look_up]} | options)


async def answer(model):
    [response] = [response async for response in model.generate_content_async(LlmRequest())]
    return response


async def test_a_new_model_continues_a_conversation_where_it_stands():
    steps = [call("look_up", order="A"), lambda request: f"It is {last_tool_result(request)['total']}", "Bye"]
    first = Chat(clerk(steps))
    assert texts(await first.say("How much?")) == ["It is 40"]
    assert texts(await Chat(clerk(steps), first.service).say("Thanks")) == ["Bye"]


async def test_a_list_of_calls_is_one_response():
    chat = Chat(clerk([["Looking", call("look_up", order="A"), call("look_up", order="B")], "Done"]))
    events = await chat.say("Both")
    assert [response.response["order"] for response in events[1].get_function_responses()] == ["A", "B"]
    assert texts(events) == ["Looking", "Done"]


async def test_other_agents_responses_do_not_move_the_script():
    chat = Chat(
        LlmAgent(
            name="desk",
            model=ScriptedModel([["One moment", call("transfer_to_agent", agent_name="clerk")]]),
            sub_agents=[clerk([call("look_up", order="A"), "Found", "Bye"])],
        )
    )
    assert texts(await chat.say("Hello") + await chat.say("Thanks")) == ["One moment", "Found", "Bye"]


async def test_a_confirmation_does_not_move_the_script():
    steps = [call("look_up", order="A"), lambda request: str(last_tool_result(request, "look_up")["total"]), "Bye"]
    chat = Chat(clerk(steps, tools=[FunctionTool(look_up, require_confirmation=True)]))
    assert texts(await chat.confirm(await chat.say("How much?")) + await chat.say("Thanks")) == ["40", "Bye"]


async def test_an_agent_without_history_starts_each_turn_at_the_first_step():
    chat = Chat(clerk([call("look_up", order="A"), last_user_text], include_contents="none"))
    assert texts(await chat.say("one") + await chat.say("two")) == ["one", "two"]


async def test_streamed_text_arrives_in_chunks_and_then_whole():
    events = await Chat(clerk(["It is 40"])).say("Hi", run_config=RunConfig(streaming_mode=StreamingMode.SSE))
    assert texts(events) == ["It ", "is ", "40", "It is 40"]
    assert [bool(event.partial) for event in events] == [True, True, True, False]


async def test_two_runs_get_equal_usage_and_their_own_call_ids():
    steps = [call("look_up", order="A"), "Done"]
    first, second = await Chat(clerk(steps)).say("Hi"), await Chat(clerk(steps)).say("Hi")
    assert [event.usage_metadata for event in first] == [event.usage_metadata for event in second]
    assert first[2].usage_metadata.prompt_token_count > first[0].usage_metadata.prompt_token_count > 0
    assert first[0].model_version == "scripted"
    assert first[0].get_function_calls()[0].id != second[0].get_function_calls()[0].id
    assert steps[0].function_call.id is None


async def later(request):
    return "Hi"


PART = types.Part(text="Hi")


@pytest.mark.parametrize(
    "steps", [[PART], [types.Content(parts=[PART])], [LlmResponse(content=types.ModelContent("Hi"))], [later], later]
)
async def test_each_form_of_step_gives_the_same_content(steps):
    response = await answer(ScriptedModel(steps))
    assert (response.content.role, response.content.parts) == ("model", [PART])
    assert response.content.parts[0] is not PART


@pytest.mark.parametrize("step", [TimeoutError("slow"), TimeoutError, lambda request: TimeoutError()])
async def test_an_exception_is_raised_after_the_call_is_reported(step):
    requests = []
    with pytest.raises(TimeoutError):
        await answer(ScriptedModel([step], on_call=requests.append))
    assert len(requests) == 1


async def test_running_off_the_end_says_so():
    with pytest.raises(KitaruUsageError, match="'scripted' is asked for response 2, and its script has 1"):
        await Chat(clerk([call("look_up", order="A")])).say("Hi")


@pytest.mark.parametrize("step", [None, 3, [], [["nested"]]])
async def test_what_is_no_step_is_refused(step):
    with pytest.raises(KitaruUsageError, match="cannot answer with"):
        await answer(ScriptedModel([step]))


def test_text_is_not_taken_for_a_list_of_letters():
    with pytest.raises(KitaruUsageError, match="Put a single step in a list"):
        ScriptedModel("Hello")

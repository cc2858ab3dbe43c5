import asyncio
import uuid

import pytest
from fastapi.openapi.models import OAuth2, OAuthFlowAuthorizationCode, OAuthFlows
from google.adk.agents import LlmAgent, ParallelAgent
from google.adk.auth import AuthConfig, AuthCredential, OAuth2Auth
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.adk.sessions import DatabaseSessionService, Session
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types

from kitaru_adk import KitaruUsageError, checkpoint, flow
from kitaru_adk.testing import ScriptedModel, call, comparable_session, crash_test, note_call
from tests.testing.agents import Chat, look_up


def refund(order: str, tool_context: ToolContext) -> dict:
    note_call("refund paid")
    tool_context.state["refunded"] = (order, tool_context.function_call_id)
    return {"ok": True}


async def confirmed_refund(service=None, order="A"):
    model = ScriptedModel([[call("refund", order=order), call("look_up", order="B")], "Done"])
    tools = [FunctionTool(refund, require_confirmation=True), look_up]
    chat = Chat(LlmAgent(name="clerk", model=model, tools=tools), service)
    await chat.confirm(await chat.say("Refund it"))
    return await chat.session()


async def twice(build, **options):
    chats = Chat(build(0)), Chat(build(1))
    for chat in chats:
        await chat.say("Go")
    return [comparable_session(await chat.session(), **options) for chat in chats]


async def test_equal_runs_compare_equal_on_every_service(tmp_path):
    expected = comparable_session(await confirmed_refund())
    database = DatabaseSessionService(f"sqlite+aiosqlite:///{tmp_path}/database.db")
    for service in (None, SqliteSessionService(str(tmp_path / "sessions.db")), database):
        assert comparable_session(await confirmed_refund(service)) == expected
    await database.close()
    call_id = expected["events"][1]["content"]["parts"][0]["function_call"]["id"]
    assert expected["state"] == {"refunded": ["A", call_id]}


async def test_an_id_of_the_users_own_is_kept():
    order = str(uuid.uuid4())
    assert comparable_session(await confirmed_refund(order=order))["state"]["refunded"][0] == order


async def test_a_response_to_the_wrong_call_shows():
    session = await confirmed_refund()
    before = comparable_session(session)
    first, second = next(pair for event in session.events if len(pair := event.get_function_responses()) == 2)
    first.id, second.id = second.id, first.id
    assert comparable_session(session) != before


async def test_a_call_id_in_a_branch_name_is_numbered():
    def desk(_):
        helper = LlmAgent(name="finder", mode="single_turn", model=ScriptedModel(["Found"]))
        return LlmAgent(name="desk", model=ScriptedModel([call("finder", request="A"), "Done"]), sub_agents=[helper])

    first, second = await twice(desk)
    assert first == second
    assert any("<id " in event.get("branch", "") for event in first["events"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_the_order_of_parallel_branches_counts_unless_they_are_grouped():
    def team(slow):
        def member(number):
            model = ScriptedModel(["Done"], on_call=lambda request: asyncio.sleep(0.05 * (number == slow)))
            return LlmAgent(name=f"member{number}", model=model)

        return ParallelAgent(name="team", sub_agents=[member(0), member(1)])

    first, second = await twice(team)
    assert first != second
    first, second = await twice(team, by_branch=True)
    assert first == second


async def test_the_chance_in_an_oauth_request_is_numbered():
    def calendar(tool_context: ToolContext) -> dict:
        code = OAuthFlowAuthorizationCode(authorizationUrl="https://id.test/auth", tokenUrl="https://id.test/token")
        client = AuthCredential(auth_type="oauth2", oauth2=OAuth2Auth(client_id="shop", client_secret="secret"))
        scheme = OAuth2(flows=OAuthFlows(authorizationCode=code))
        tool_context.request_credential(AuthConfig(auth_scheme=scheme, raw_auth_credential=client))
        return {"pending": True}

    first, second = await twice(
        lambda _: LlmAgent(name="clerk", model=ScriptedModel([call("calendar"), "Wait"]), tools=[calendar])
    )
    assert first == second
    assert "state=<id " in repr(first)


def test_a_compaction_names_the_events_that_it_covers():
    summary = EventCompaction(start_timestamp=11, end_timestamp=12, compacted_content=types.ModelContent("So far"))
    events = [Event(author="user", timestamp=moment) for moment in (10, 11, 12)]
    events.append(Event(author="user", timestamp=13, actions=EventActions(compaction=summary)))
    comparable = comparable_session(Session(id="s", app_name="shop", user_id="u", events=events))
    compaction = comparable["events"][3]["actions"]["compaction"]
    assert (compaction["events"], set(compaction)) == ([1, 2], {"events", "compacted_content"})


def test_a_missing_session_is_refused():
    with pytest.raises(KitaruUsageError, match="needs an ADK Session; got None"):
        comparable_session(None)


@pytest.mark.costly
def test_an_agent_inside_one_checkpoint_passes_the_crash_test():
    @checkpoint
    async def conversation():
        return comparable_session(await confirmed_refund())

    @flow
    async def support():
        return await conversation()

    report = crash_test(lambda folder: support.with_options(exec_id="support").run().get(), sample=5)
    assert report.outcome == comparable_session(asyncio.run(confirmed_refund()))
    assert report.calls == {"checkpoint conversation()": 1, "refund paid": 1}

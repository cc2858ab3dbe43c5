"""What `kitaru_adk.adk.internals` assumes of ADK's private names, checked on plain ADK."""

import importlib.util
import inspect
from pathlib import Path

import pytest
from google import genai
from google.adk.agents import LlmAgent
from google.adk.auth import AuthConfig
from google.adk.auth.auth_schemes import CustomAuthScheme
from google.adk.events import Event, RequestInput
from google.adk.models.base_llm import BaseLlm
from google.adk.runners import InMemoryRunner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import BaseTool, FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import FunctionNode, Workflow, node
from google.genai import types
from pydantic import BaseModel

from kitaru_adk import KitaruADKModel, KitaruADKTool
from kitaru_adk.adk import internals
from kitaru_adk.testing import ScriptedModel, call
from tests.testing.agents import Chat, look_up

LOOK_UP = call("look_up", order="A-17")


def clerk(*steps, **options):
    return LlmAgent(name="clerk", model=ScriptedModel([*steps, "done"]), **options)


def calls_in(events):
    return [asked for event in events for asked in event.get_function_calls()]


async def test_an_agent_does_its_work_in_its_body(monkeypatch):
    async def body(self, ctx):
        yield Event(author=self.name, output="done")

    monkeypatch.setattr(LlmAgent, internals.AGENT_BODY, body)
    events = await InMemoryRunner(agent=clerk()).run_debug("Hello", quiet=True)
    assert [event.output for event in events] == ["done"]


async def test_tool_callbacks_run_until_one_answers():
    async def answers(tool_response):
        return {}

    callbacks = [lambda tool_response: None, answers, lambda tool_response: {"late": True}]
    assert await internals.run_tool_callbacks(callbacks, tool_response=1) == {}


def test_a_genai_client_keeps_its_retry_options():
    options = types.HttpRetryOptions(attempts=2)
    client = genai.Client(api_key="unused", vertexai=False, http_options=types.HttpOptions(retry_options=options))
    assert internals.retry_options_of_client(client) == options


@pytest.mark.costly
def test_a_litellm_keeps_its_arguments(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it fetches a price list
    pytest.importorskip("litellm")
    from google.adk.models.lite_llm import LiteLlm

    assert internals.litellm_arguments(LiteLlm(model="openai/gpt-4o", num_retries=3))["num_retries"] == 3


def test_arguments_are_converted_for_a_function_and_for_an_agent():
    class Order(BaseModel):
        rush: bool

    def place(order: Order): ...

    assert internals.converted_arguments(FunctionTool(place), {"order": {"rush": "true"}}) == {
        "order": Order(rush=True)
    }
    assert internals.converted_arguments(AgentTool(clerk(input_schema=Order)), {"rush": "true"}) == Order(rush=True)


async def test_a_node_that_calls_a_tool_is_known_and_an_output_can_be_replaced():
    def first(ctx):
        ctx.output = "old"
        internals.replace_output(ctx, "new")

    tool = FunctionTool(look_up)
    assert internals.tool_of_node(node(tool)) is tool
    events = await Chat(Workflow(name="steps", edges=[("START", first)])).say("go")
    assert [event.output for event in events if event.output] == ["new"]


async def test_a_confirmation_request_and_its_rejection_read_as_expected():
    chat = Chat(clerk(LOOK_UP, tools=[FunctionTool(look_up, require_confirmation=True)]))
    _, request = calls_in(await chat.say("go"))
    assert request.name == internals.CONFIRMATION_REQUEST

    no = types.FunctionResponse(id=request.id, name=request.name, response={"confirmed": False})
    rejected, *_ = await chat.say(types.Part(function_response=no))
    assert rejected.get_function_responses()[0].response == internals.REJECTION


async def test_a_credential_request_has_the_expected_name():
    def sign_in(tool_context) -> None:
        tool_context.request_credential(AuthConfig(auth_scheme=CustomAuthScheme(type="badge"), credential_key="badge"))

    _, request = calls_in(await Chat(clerk(call("sign_in"), tools=[sign_in])).say("go"))
    assert request.name == internals.CREDENTIAL_REQUEST


async def test_a_request_for_input_has_the_expected_name():
    def ask():
        return RequestInput(message="Which order?")

    [request] = calls_in(await Chat(Workflow(name="desk", edges=[("START", ask)])).say("go"))
    assert request.name == internals.INPUT_REQUEST


async def test_a_tool_nodes_confirmation_is_named_after_its_path():
    def choose():
        return {"order": "A-17"}

    guarded = FunctionTool(look_up, require_confirmation=True)
    events = await Chat(Workflow(name="desk", edges=[("START", choose, guarded)])).say("go")
    [asking] = [event for event in events if event.get_function_calls()]
    assert asking.get_function_calls()[0].id == internals.NODE_CONFIRMATION_PREFIX + asking.node_info.path


async def test_drawn_call_ids_have_the_expected_prefix():
    [asked] = calls_in(await Chat(clerk(LOOK_UP, tools=[look_up])).say("go"))
    assert asked.id.startswith(internals.DRAWN_ID_PREFIX)


async def test_a_request_is_labelled_with_its_agent():
    [reply] = await Chat(clerk(lambda request: request.config.labels[internals.AGENT_LABEL])).say("go")
    assert reply.content.parts[0].text == "clerk"


async def test_a_function_node_calls_its_function_inside_its_body(monkeypatch):
    body, seen = vars(FunctionNode)[internals.NODE_BODY], []

    async def watched(self, *, ctx, node_input):
        seen.append("before")
        async for item in body(self, ctx=ctx, node_input=node_input):
            yield item
        seen.append("after")

    def work():
        seen.append("function")

    monkeypatch.setattr(FunctionNode, internals.NODE_BODY, watched)
    await Chat(Workflow(name="desk", edges=[("START", work)])).say("go")
    assert seen == ["before", "function", "after"]


def test_sub_agents_and_nodes_become_steering_tools_and_an_agent_tool_is_none():
    helpers = [LlmAgent(name=mode, mode=mode) for mode in ("single_turn", "task")]
    tools = clerk(sub_agents=helpers, tools=[node(look_up)]).tools + helpers[1].tools
    assert {type(tool) for tool in tools} == set(internals.STEERING_TOOLS)
    assert not isinstance(AgentTool(clerk()), internals.STEERING_TOOLS)


async def test_a_context_leads_to_its_live_invocation():
    def stop(callback_context):
        internals.invocation(callback_context).end_invocation = True

    assert await Chat(clerk(before_agent_callback=stop)).say("go") == []
    assert internals.invocation(object()) is None


def test_a_tool_gives_its_declaration_and_a_wrapper_renames_it():
    assert internals.declaration(FunctionTool(look_up)).name == "look_up"
    assert internals.declaration(KitaruADKTool(look_up, name="find")).name == "find"


async def test_the_stand_in_for_a_missing_tool_is_recognised():
    def handle(tool, args, tool_context, error):
        return {"missing": internals.is_missing_tool(tool)}

    _, answered, _ = await Chat(clerk(LOOK_UP, on_tool_error_callback=handle)).say("go")
    assert answered.get_function_responses()[0].response == {"missing": True}
    assert not internals.is_missing_tool(FunctionTool(look_up))


def test_generator_nodes_are_told_from_others():
    def steps():
        yield 1

    async def async_steps():
        yield 1

    assert [internals.is_generator_node(node(f)) for f in (steps, async_steps, look_up)] == [True, True, False]


def test_a_parallel_worker_shows_the_node_that_it_wraps():
    [inner] = internals.inner_nodes(node(look_up, parallel_worker=True))
    assert isinstance(inner, FunctionNode)
    assert internals.inner_nodes(inner) == []


def test_a_wrapper_defers_its_response_if_its_tool_does():
    [deferring] = clerk(sub_agents=[LlmAgent(name="helper", mode="task")]).tools
    assert deferring._defers_response and KitaruADKTool(deferring)._defers_response
    assert not BaseTool._defers_response and not KitaruADKTool(look_up)._defers_response


def test_a_wrapper_routes_instructions_as_its_model_does():
    class Fixed(ScriptedModel):
        def _supports_dynamic_instruction_routing(self):
            return False

    assert not KitaruADKModel(Fixed([]))._supports_dynamic_instruction_routing()
    if default := getattr(BaseLlm, "_supports_dynamic_instruction_routing", None):  # not in ADK 2.12
        assert list(inspect.signature(default).parameters) == ["self"]
        assert KitaruADKModel(ScriptedModel([]))._supports_dynamic_instruction_routing() == default(ScriptedModel([]))


def test_the_remote_agent_has_the_name_by_which_it_is_recognised():
    adk = Path(importlib.util.find_spec("google.adk").origin).parent
    assert any("\nclass RemoteA2aAgent(" in path.read_text() for path in adk.rglob("*remote_a2a_agent.py"))


async def test_a_request_for_input_carries_the_json_schema_of_its_type():
    def ask():
        yield RequestInput(response_schema=list[int])

    [request] = calls_in(await Chat(Workflow(name="form", edges=[("START", ask)])).say("go"))
    assert request.args["response_schema"] == internals.json_schema(list[int])


def test_adks_server_is_found_from_its_app_and_asks_itself_for_each_runner():
    from google.adk.cli.api_server import ApiServer

    server = ApiServer(**dict.fromkeys(SERVICES_OF_A_SERVER), agents_dir=".")
    assert internals.server_of(server.get_fast_api_app()) is server
    assert "await self.get_runner_async(" in inspect.getsource(ApiServer)


SERVICES_OF_A_SERVER = (
    "agent_loader",
    *(f"{kind}_service" for kind in ("session", "memory", "artifact", "credential")),
    "eval_sets_manager",
    "eval_set_results_manager",
)


def test_an_event_for_clients_has_adks_names_and_no_secret():
    credential = {"authType": "oauth2", "oauth2": {"clientId": "shop", "clientSecret": "hush"}}
    config = {"authScheme": {"type": "oauth2"}, "rawAuthCredential": credential}
    part = types.Part.from_function_call(name=internals.CREDENTIAL_REQUEST, args={"authConfig": config})
    sent = internals.json_for_clients(Event(author="clerk", content=types.ModelContent(part)))
    assert b'"functionCall"' in sent and b"shop" in sent and b"hush" not in sent


async def test_the_default_service_of_adks_commands_keeps_an_apps_sessions_in_another(tmp_path):
    from google.adk.cli.utils.local_storage import PerAgentDatabaseSessionService

    (tmp_path / "shop").mkdir()
    service, ids = PerAgentDatabaseSessionService(agents_root=tmp_path), {"app_name": "shop", "user_id": "ann"}
    session, storage = await service.create_session(**ids), await internals.storage_of(service, "shop")
    await storage.append_event(session, Event(author="user"))
    assert storage is not service
    assert len((await service.get_session(**ids, session_id=session.id)).events) == 1


async def test_a_sql_service_gives_a_state_value_back_in_its_stored_form():
    class Address(BaseModel):
        floor: int | None = None

    service, place = SqliteSessionService("s.db"), {"app_name": "a", "user_id": "u", "session_id": "s"}
    value = [Address(), b"text", (1, 2)]
    await service.create_session(**place, state={"key": value})
    assert (await service.get_session(**place)).state["key"] == internals.as_stored_in_state(value)

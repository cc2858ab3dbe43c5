"""Shapes: one agent, and each kind of thing that it can call."""

import asyncio
import sys

from google.adk.agents import LlmAgent
from google.adk.apps.app import App, EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import Event, EventActions
from google.adk.models.registry import LLMRegistry
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams, StreamableHTTPConnectionParams
from google.genai import types
from mcp import StdioServerParameters

from kitaru_adk import KitaruADKModel, KitaruADKTool
from kitaru_adk.testing import ScriptedModel, call, last_tool_result, last_user_text
from tests.adk.shapes import mcp_server
from tests.adk.shapes.parts import agent, effect, model, reserve, shape

RESERVE = call("reserve", item="pen")


def echo(request):
    return repr(last_tool_result(request))


@shape({"clerk": 3, "reserve": 1}, messages=["go", "and then?"])
def sync_tool():
    return agent("clerk", [RESERVE, echo, echo], tools=[reserve])


@shape({"clerk": 2, "count 1": 1, "count 2": 1})
def parallel_async_tools():
    async def count(shelf: int, tool_context) -> dict:
        await asyncio.sleep(0.01 if shelf == 1 else 0)
        effect(f"count {shelf}")
        tool_context.state.update({"last": shelf, f"user:shelf {shelf}": True})
        return {"shelf": shelf}

    return agent("clerk", [[call("count", shelf=1), call("count", shelf=2)], echo], tools=[count])


@shape({"clerk": 2, "notify": 1, "charge": 1}, failing=["charge"])
def tools_that_return_none_or_raise():
    def notify() -> None:
        effect("notify")

    def charge() -> dict:
        effect("charge")
        raise KeyError("card", 7)

    def handle(tool, args, tool_context, error):
        return {"error": repr(error)}

    steps = [[call("notify"), call("charge")], echo]
    return agent("clerk", steps, tools=[notify, charge], on_tool_error_callback=handle)


@shape({"clerk": 2, "reserve": 1})
def toolset():
    class Stock(BaseToolset):
        async def get_tools(self, readonly_context=None):
            return [FunctionTool(reserve)]

    return agent("clerk", [call("stock_reserve", item="pen"), echo], tools=[Stock(tool_name_prefix="stock")])


def stdio_toolset():
    server = StdioServerParameters(command=sys.executable, args=["-I", "-S", mcp_server.__file__])
    return McpToolset(connection_params=StdioConnectionParams(server_params=server, timeout=30))


@shape({"clerk": 2, "double": 1})
def mcp_over_stdio():
    return agent("clerk", [call("double", number=21), echo], tools=[stdio_toolset()])


@shape({"clerk": 2, "double": 1})
def mcp_over_http():
    tools = McpToolset(connection_params=StreamableHTTPConnectionParams(url=mcp_server.serve_http(), timeout=30))
    return agent("clerk", [call("double", number=21), echo], tools=[tools])


def delivered(events):
    asked = events[0]["content"]["parts"][0]["functionCall"]
    answer = types.FunctionResponse(id=asked["id"], name=asked["name"], response={"status": "delivered"})
    return types.Content(role="user", parts=[types.Part(function_response=answer)])


@shape({"clerk": 2, "ship": 1}, messages=["go", delivered])
def long_running_tool():
    def ship() -> None:
        effect("ship")

    return agent("clerk", [call("ship"), echo], tools=[LongRunningFunctionTool(ship)])


@shape({"clerk": 2, "execute": 1})
def code_executor():
    class Calculator(BaseCodeExecutor):
        def execute_code(self, invocation_context, code_execution_input):
            effect("execute")
            return CodeExecutionResult(stdout=str(sum(map(int, code_execution_input.code.split("+")))))

    return agent("clerk", ["```python\n40 + 2\n```", last_user_text], code_executor=Calculator())


@shape({"clerk": 2, "summariser": 1}, messages=["go", "and then?"])
def compaction():
    summariser = LlmEventSummarizer(llm=model("summariser", lambda request: "They talked."))
    config = EventsCompactionConfig(summarizer=summariser, compaction_interval=2, overlap_size=0)
    return App(name="shop", root_agent=agent("clerk", ["one", "two"]), events_compaction_config=config)


@shape({"clerk": 1})
def model_given_by_name():
    class Named(ScriptedModel):
        def __init__(self, model):
            super().__init__(["hello"], model=model, on_call=lambda request: effect("clerk"))

        @classmethod
        def supported_models(cls):
            return ["scripted-by-name"]

    LLMRegistry.register(Named)
    return LlmAgent(name="clerk", model="scripted-by-name")


@shape({"clerk": 2, "reserve": 1})
def guardrails():
    """Each hook writes what it sees into state, where the comparison of sessions finds it."""

    def saw(context, *what):
        context.state["seen"] = [*context.state.get("seen", ()), repr(what)]

    class Audit(BasePlugin):
        async def before_model_callback(self, *, callback_context, llm_request):
            saw(callback_context, "request", len(llm_request.contents), list(llm_request.tools_dict))

        async def after_model_callback(self, *, callback_context, llm_response):
            saw(callback_context, "response", llm_response.content.parts[0].text)

        async def before_tool_callback(self, *, tool, tool_args, tool_context):
            saw(tool_context, type(tool).__name__, tool_args)

        async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
            saw(tool_context, tool_args, result)

    def downgrade(tool, args, tool_context):
        args["item"] = "pencil"

    def stamp(tool, args, tool_context, tool_response):
        return {**tool_response, "checked": True}

    def redact(callback_context, llm_response):
        for part in llm_response.content.parts:
            part.text = part.text and part.text.replace("4111", "****")

    hooks = {"before_tool_callback": downgrade, "after_tool_callback": stamp, "after_model_callback": redact}
    clerk = agent("clerk", [RESERVE, "card 4111"], tools=[reserve], **hooks)
    return App(name="shop", root_agent=clerk, plugins=[Audit(name="audit")])


@shape({"clerk": 2, "reserve": 1})
def explicit_wrappers():
    return LlmAgent(name="clerk", model=KitaruADKModel(model("clerk", [RESERVE, echo])), tools=[KitaruADKTool(reserve)])


@shape({"clerk": 2, "draw": 1})
def artifacts():
    async def draw(tool_context) -> dict:
        effect("draw")
        picture = types.Part.from_bytes(data=bytes(range(256)), mime_type="image/png")
        return {"version": await tool_context.save_artifact("label.png", picture)}

    return agent("clerk", [call("draw"), echo], tools=[draw])


@shape({"clerk": 2, "annotate": 1})
def tool_that_appends_to_its_session():
    async def annotate(tool_context) -> str:
        effect("annotate")
        invocation, noted = tool_context.get_invocation_context(), EventActions(state_delta={"noted": True})
        note = types.Content(role="user", parts=[types.Part(text="A regular customer.")])
        event = Event(invocation_id=invocation.invocation_id, author="notes", content=note, actions=noted)
        await invocation.session_service.append_event(tool_context.session, event)
        return "noted"

    return agent("clerk", [call("annotate"), echo], tools=[annotate])

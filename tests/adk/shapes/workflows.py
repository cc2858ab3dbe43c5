"""Shapes: `Workflow` graphs."""

from google.adk.events import Event
from google.adk.tools import FunctionTool
from google.adk.workflow import JoinNode, Workflow, node
from google.genai import types

from kitaru_adk.testing import last_user_text
from tests.adk.shapes.parts import agent, effect, reserve, shape


@shape({"choose": 1, "reserve": 1, "clerk": 1})
def function_tool_and_agent_nodes():
    def choose(ctx):
        effect("choose")
        ctx.state["chosen"] = True
        return {"item": "pen"}

    return Workflow(name="order", edges=[("START", choose, FunctionTool(reserve), agent("clerk", [last_user_text]))])


@shape({"narrate": 1, "finish": 1})
def generator_nodes():
    def narrate():
        effect("narrate")
        yield types.Content(role="model", parts=[types.Part(text="working")])
        yield Event(state={"step": 1})
        yield 20

    async def finish(node_input, step):
        effect("finish")
        yield node_input + step

    return Workflow(name="story", edges=[("START", narrate, finish)])


@shape({"triage": 1, "urgent": 1})
def routes():
    def triage():
        effect("triage")
        return Event(output="fire", route="urgent")

    def urgent(node_input):
        effect("urgent")
        return f"{node_input}!"

    def routine():
        effect("routine")

    return Workflow(name="desk", edges=[("START", triage, {"urgent": urgent, "routine": routine})])


@shape({"price": 1, "tax": 1, "total": 1}, by_branch=True)
def join():
    def price():
        effect("price")
        return 40

    async def tax():
        effect("tax")
        return 2

    def total(node_input):
        effect("total")
        return sum(node_input.values())

    return Workflow(name="bill", edges=[("START", (price, tax), JoinNode(name="both"), total)])


@shape({"square": 2})
def dynamic_nodes():
    def square(node_input):
        effect("square")
        return node_input**2

    @node(rerun_on_resume=True)
    async def plan(ctx):
        return await ctx.run_node(square, await ctx.run_node(square, 3))

    return Workflow(name="powers", edges=[("START", plan)])

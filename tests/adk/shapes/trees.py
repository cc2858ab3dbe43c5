"""Shapes: agents that work with other agents."""

from google.adk.agents import LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps.app import App, ResumabilityConfig
from google.adk.tools import FunctionTool, exit_loop
from google.adk.tools.agent_tool import AgentTool

from kitaru_adk.testing import call, last_user_text
from tests.adk.shapes.parts import APPROVE, agent, reserve, shape
from tests.adk.shapes.tools import RESERVE, echo


@shape({"clerk": 1, "expert": 2}, messages=["go", "and then?"])
def transfer():
    return agent("clerk", [call("transfer_to_agent", agent_name="expert")], sub_agents=[agent("expert", ["a", "b"])])


@shape({"clerk": 2, "expert": 1})
def agent_tool():
    expert = agent("expert", [last_user_text], output_key="advice")
    return agent("clerk", [call("expert", request="help"), echo], tools=[AgentTool(expert)])


@shape({"clerk": 1, "expert": 2, "reserve": 1})
def agent_tool_without_plugins_or_summary():
    expert = AgentTool(agent("expert", [RESERVE, echo], tools=[reserve]), True, include_plugins=False)
    return agent("clerk", [call("expert", request="help")], tools=[expert])


@shape({"clerk": 2, "expert": 1})
def single_turn_sub_agent():
    expert = agent("expert", [last_user_text], mode="single_turn")
    return agent("clerk", [call("expert", request="help"), echo], sub_agents=[expert])


@shape({"clerk": 2, "expert": 1})
def task_sub_agent():
    expert = agent("expert", [call("finish_task", result="solved")], mode="task")
    return agent("clerk", [call("expert", request="help"), echo], sub_agents=[expert])


@shape({"left": 1, "right": 1, "judge": 1}, by_branch=True)
def parallel_in_sequence():
    sides = [agent(name, [f"{name} says"], output_key=name) for name in ("left", "right")]
    judge = agent("judge", [lambda request: request.config.system_instruction], instruction="{left}, {right}")
    return SequentialAgent(name="debate", sub_agents=[ParallelAgent(name="sides", sub_agents=sides), judge])


@shape({"writer": 2})
def loop():
    writer = agent("writer", ["draft", call("exit_loop")], tools=[exit_loop])
    return LoopAgent(name="drafts", sub_agents=[writer], max_iterations=5)


# Unless the app is resumable, ADK continues only the child that asked.
@shape({"clerk": 2, "reserve": 1}, messages=["go", APPROVE])
def confirmation_in_sequence():
    clerk = agent("clerk", [RESERVE, echo], tools=[FunctionTool(reserve, require_confirmation=True)])
    return SequentialAgent(name="order", sub_agents=[clerk, agent("packer", ["packed"])])


@shape({"clerk": 2, "reserve": 1, "packer": 1}, messages=["go", APPROVE])
def resumability_on():
    resumable = ResumabilityConfig(is_resumable=True)
    return App(name="shop", root_agent=confirmation_in_sequence(), resumability_config=resumable)

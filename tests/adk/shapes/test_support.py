"""Each row of the support page names the shapes or the tests that show it. What is not recorded is tested here."""

import re
from pathlib import Path

from google.adk.agents import BaseAgent, RunConfig
from google.adk.events import Event
from google.adk.memory import InMemoryMemoryService

from kitaru_adk import ADKRunRequest, KitaruADKRunner, checkpoint, flow
from kitaru_adk.testing import call
from tests.adk.calls import test_outcomes
from tests.adk.shapes import test_tool_values
from tests.adk.shapes.conversations import WHO, in_process, make_runner
from tests.adk.shapes.parts import agent, effect
from tests.adk.shapes.table import SHAPES
from tests.adk.shapes.tools import code_executor, mcp_over_stdio
from tests.adk.shapes.turns import dies_once, talk
from tests.support.processes import KILLED

PAGE = Path(__file__).parents[3] / "docs/reference/support.md"


def evidence(heading):
    """For each row of the table under a heading, the names in its last column."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    _, _, *rows = (line for line in section.splitlines() if line.startswith("|"))
    return [re.findall(r"`(\w+)`", row.split("|")[-2]) for row in rows]


def test_the_page_lists_every_shape_and_claims_nothing_without_one():
    rows = evidence("Recorded")
    assert all(rows)
    assert {name for row in rows for name in row} == set(SHAPES)


def test_each_limit_on_the_page_has_a_test():
    rows = evidence("Not recorded")
    assert all(rows)
    assert {name for row in rows for name in row} <= {*globals(), *vars(test_tool_values), *vars(test_outcomes)}


class Silent(BaseAgent):
    async def _run_async_impl(self, ctx):
        yield Event(author=self.name, invocation_id=ctx.invocation_id)


def test_live_calls_are_warned_of():
    result, _ = talk(lambda: Silent(name="voice"), run_kwargs={"run_config": RunConfig(support_cfc=True)})
    [warning] = result.warnings
    assert "run_live" in warning


def test_a_remote_agent_is_warned_of():
    class RemoteA2aAgent(Silent):
        """Stands in for ADK's, which needs the A2A SDK and is recognised by this name."""

    [warning] = talk(lambda: agent("clerk", ["hello"], sub_agents=[RemoteA2aAgent(name="supplier")])).result.warnings
    assert "remote agent 'supplier'" in warning


def test_mcp_server_state_is_warned_of():
    [warning] = talk(mcp_over_stdio).result.warnings
    assert "State inside the MCP server of 'clerk'" in warning


def test_executor_variables_are_warned_of():
    def build():
        clerk = code_executor()
        clerk.code_executor.stateful = True
        return clerk

    [warning] = talk(build).result.warnings
    assert "variables inside Calculator" in warning


def test_plain_code_runs_again(ledger):
    @checkpoint
    def audit():
        effect("checkpoint")

    def greet(callback_context):
        effect("callback")
        audit()

    def answer(request):
        dies_once("answer")
        return "hello"

    def build():
        return agent("clerk", [answer], before_agent_callback=greet)

    assert talk(build) == KILLED
    talk(build)
    assert (ledger.counts["callback"], ledger.counts["checkpoint"]) == (2, 1)


def test_memory_writes_are_not_made_again():
    async def remember(tool_context) -> str:
        await tool_context.add_session_to_memory()
        return "remembered"

    @flow
    async def memories():
        runner = make_runner(agent("clerk", [call("remember"), "done"], tools=[remember]))
        runner.memory_service = memory = InMemoryMemoryService()
        await KitaruADKRunner(runner).run(ADKRunRequest(message="pens", **WHO))
        return len((await memory.search_memory(app_name="shop", user_id="ada", query="pens")).memories)

    assert in_process(lambda: memories.with_options(exec_id="first").run().get()) == 1
    assert in_process(lambda: memories.replay("first").get()) == 0

"""Crashes at the places where durable agents are known to go wrong."""

import asyncio
import os
from pathlib import Path

import pytest
from google.adk.agents import ParallelAgent, SequentialAgent
from google.adk.tools.agent_tool import AgentTool

from kitaru_adk import ADKCallCheckpointPolicy, KitaruContextError, KitaruDivergenceError, idempotency_key
from kitaru_adk.testing import call
from tests.adk.shapes.conversations import EXEC_ID
from tests.adk.shapes.parts import agent, effect, reserve
from tests.adk.shapes.tools import RESERVE, compaction, echo, stdio_toolset
from tests.adk.shapes.turns import dies_once, responses, statuses, talk, text_of, turns_flow, until_finished
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, die, wait_until


def test_of_three_parallel_tools_only_the_unfinished_one_runs_again(ledger):
    async def charge() -> str:
        await until_finished("reserve", "notify")
        dies_once("charge")
        return "charged"

    def notify() -> str:
        effect("notify")
        return "told"

    def build():
        return agent("clerk", [[call("charge"), RESERVE, call("notify")], "done"], tools=[charge, reserve, notify])

    assert talk(build) == KILLED
    _, session = talk(build)

    assert ledger.counts == {"clerk": 2, "reserve": 1, "notify": 1, "charge": 2}
    assert responses(session) == [{"result": "charged"}, {"reserved": "pen"}, {"result": "told"}]
    assert session.state == {"pen": "reserved"}


def test_a_crash_between_a_call_and_its_result_leaves_no_call_open_and_compaction_still_fires(ledger):
    def charge() -> str:
        dies_once("charge")
        return "charged"

    def count_pairs(request):
        parts = [part for content in request.contents for part in content.parts]
        return (
            f"{sum(bool(p.function_call) for p in parts)} call, {sum(bool(p.function_response) for p in parts)} result"
        )

    def build():
        clerk = agent("clerk", [call("charge"), count_pairs, count_pairs], tools=[charge])
        return compaction().model_copy(update={"root_agent": clerk})

    assert talk(build, messages=["go", "and then?"]) == KILLED
    _, session = talk(build, messages=["go", "and then?"])

    *_, first, _, second, compacted = session.events
    assert first.content.parts[0].text == second.content.parts[0].text == "1 call, 1 result"
    assert compacted.actions.compaction.compacted_content.parts[0].text == "They talked."
    assert ledger.counts == {"clerk": 3, "charge": 2, "summariser": 1}


def test_a_crash_in_an_agent_tools_second_inner_call_spares_the_first(ledger):
    def charge() -> str:
        dies_once("charge")
        return "charged"

    def build():
        expert = agent("expert", [[RESERVE], call("charge"), "settled"], tools=[reserve, charge], output_key="deal")
        return agent("clerk", [call("expert", request="buy"), "done"], tools=[AgentTool(expert)])

    assert talk(build) == KILLED
    result, session = talk(build)

    assert ledger.counts == {"clerk": 2, "expert": 3, "reserve": 1, "charge": 2}
    assert {("reserve", "reused"), ("charge", "executed")} <= set(statuses(result))
    assert session.state == {"pen": "reserved", "deal": "settled"}


def race():
    """The first in the list finishes last, which is not the order in which reused calls would return by themselves."""

    async def slowly(request):
        await until_finished("hare")
        await asyncio.sleep(0.05)
        return "tortoise"

    def judge(request):
        if Ledger().counts["judge"] == 1:
            die()
        return request.config.system_instruction.splitlines()[0]

    runners = [
        agent(name, [slowly if name == "tortoise" else name], output_key="last") for name in ("tortoise", "hare")
    ]
    field = ParallelAgent(name="field", sub_agents=runners)
    return SequentialAgent(name="race", sub_agents=[field, agent("judge", [judge], instruction="{last}")])


def test_two_branches_that_write_one_key_keep_their_winner_and_their_order(ledger):
    assert talk(race) == KILLED
    result, session = talk(race)

    assert [event.author for event in session.events] == ["user", "hare", "tortoise", "judge"]
    assert session.state["last"] == text_of(result) == "tortoise"
    assert ledger.counts == {"hare": 1, "tortoise": 1, "judge": 2}
    assert result.warnings == []


def with_a_late_hare():
    async def dawdle(callback_context):
        await asyncio.sleep(1.5)

    root = race()
    root.find_agent("hare").before_agent_callback = dawdle
    return root


@pytest.mark.costly
def test_a_branch_that_is_slow_on_resume_keeps_its_place(ledger):
    assert talk(race) == KILLED
    result, session = talk(with_a_late_hare)

    assert [event.author for event in session.events] == ["user", "hare", "tortoise", "judge"]
    assert result.warnings == []
    assert ledger.counts == {"hare": 1, "tortoise": 1, "judge": 2}


def test_a_branch_that_does_not_come_in_time_is_a_divergence_that_names_it(ledger, monkeypatch):
    assert talk(race) == KILLED
    monkeypatch.setattr("kitaru_adk.runtime.ordering.PATIENCE_SECONDS", 0.1)
    with pytest.raises(KitaruDivergenceError, match="the next event of 'hare'"):
        turns_flow(with_a_late_hare)[0].run()
    assert ledger.counts == {"hare": 1, "tortoise": 1, "judge": 1}


@pytest.mark.thorough
def test_fifty_mcp_calls_share_one_server_and_reused_ones_never_reach_it(ledger):
    def finish(request):
        dies_once("finish")
        return echo(request)

    def build():
        return agent("clerk", [*(call("double", number=n) for n in range(50)), finish], tools=[stdio_toolset()])

    def servers():
        return [int(pid) for pid in Path("servers.txt").read_text().split()]

    assert talk(build) == KILLED
    assert len(servers()) == 1
    result, _ = talk(build)

    assert "'98'" in text_of(result)
    assert ledger.counts["double"] == 50
    assert len(servers()) == 2
    wait_until(lambda: not any(map(is_running, servers())))


def is_running(pid):
    with os.popen(f"ps -o stat= -p {pid}") as status:
        return status.read().strip()[:1] not in ("", "Z")


def test_a_tools_idempotency_key_is_the_same_after_a_crash_and_differs_between_equal_calls(ledger):
    def charge() -> str:
        Ledger("keys.txt").note(idempotency_key())
        dies_once("charge")
        return "charged"

    def build():
        return agent("clerk", [call("charge"), [call("charge"), call("charge")], "done"], tools=[charge])

    assert talk(build) == KILLED
    talk(build)

    killed, repeated, *others = Ledger("keys.txt").calls
    assert killed == repeated
    assert len({killed, *others}) == 3


def test_a_tool_under_runner_call_has_no_idempotency_key():
    def charge() -> str:
        with pytest.raises(KitaruContextError) as refusal:
            idempotency_key()
        return str(refusal.value)

    result, _ = talk(lambda: agent("clerk", [call("charge"), echo], tools=[charge]), checkpoint_strategy="runner_call")
    assert "checkpoint_strategy='calls'" in text_of(result)


@pytest.mark.thorough(but=1)
@pytest.mark.parametrize(
    ("answer", "charges", "outcome"),
    [({"action": "retry"}, 2, {"result": "charged"}), ({"action": "use", "result": {"id": 7}}, 1, {"id": 7})],
)
def test_a_tool_in_doubt_asks_and_its_siblings_in_flight_finish_first(answer, charges, outcome, client, ledger):
    async def pack() -> str:
        effect("pack starts")
        await asyncio.sleep(0.3 if Ledger().counts["charge"] else 60)
        effect("pack ends")
        return "packed"

    async def charge() -> str:
        while not Ledger().counts["pack starts"]:
            await asyncio.sleep(0.01)
        dies_once("charge")
        return "charged"

    def run():
        policy = ADKCallCheckpointPolicy(tool_checkpoint_config_by_name={"charge": {"on_interrupt": "ask"}})
        steps = [[call("pack"), call("charge")], "done"]
        return talk(lambda: agent("clerk", steps, tools=[pack, charge]), call_checkpoint_policy=policy)

    assert run() == KILLED
    assert run() == "waiting"
    assert ledger.counts == {"clerk": 1, "charge": 1, "pack starts": 2, "pack ends": 1}
    [question] = client.executions.pending_waits(EXEC_ID)
    client.executions.input(EXEC_ID, wait=question.wait_id, value=answer)

    assert responses(run().session) == [{"result": "packed"}, outcome]
    assert ledger.counts == {"clerk": 2, "charge": charges, "pack starts": 2, "pack ends": 1}

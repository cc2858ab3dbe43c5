"""Tool results and state that are large, or that cannot be stored exactly."""

import pytest

from kitaru_adk import KitaruExecutionError
from kitaru_adk.testing import call, last_tool_result
from tests.adk.shapes.conversations import EXEC_ID, in_process
from tests.adk.shapes.parts import agent, effect, reserve
from tests.adk.shapes.tools import RESERVE, echo
from tests.adk.shapes.turns import dies_once, for_tools, responses, statuses, talk, text_of, turns_flow
from tests.support.processes import KILLED

MEGABYTE = 2**20


def after_a_crash(answer):
    def step(request):
        dies_once("last step")
        return answer(request)

    return step


def fetcher(size, last_step):
    def fetch() -> dict:
        effect("fetch")
        return {"page": "x" * size}

    return lambda: agent("clerk", [call("fetch"), last_step], tools=[fetch])


@pytest.mark.costly
@pytest.mark.parametrize("megabytes", [3, 20])
def test_a_large_result_is_stored_and_its_tool_runs_once(megabytes, ledger):
    build = fetcher(megabytes * MEGABYTE, after_a_crash(lambda request: str(len(last_tool_result(request)["page"]))))

    assert talk(build) == KILLED
    result, _ = talk(build)

    assert text_of(result) == str(megabytes * MEGABYTE)
    assert ledger.counts["fetch"] == 1


def refusal(**options):
    with pytest.raises(KitaruExecutionError) as caught:
        turns_flow(fetcher(65 * MEGABYTE, "done"), **options)[0].run()
    return str(caught.value)


@pytest.mark.parametrize(
    "retries",
    [{}, for_tools(retries=2), {"run_checkpoint_config": {"retries": 2}}, {"flow_retries": 2}],
    ids=["no retries", "of the tool", "of the turn", "of the flow"],
)
def test_a_result_past_the_limit_is_refused_once_by_the_tools_name(retries, ledger):
    message = in_process(lambda: refusal(**retries))

    assert "tool 'fetch'" in message
    assert "64 MiB" in message
    assert ledger.counts == {"clerk": 1, "fetch": 1}


def test_retrying_after_a_refused_result_asks_first_if_the_tool_is_set_to_ask(client, ledger):
    asking = for_tools(on_interrupt="ask")
    in_process(lambda: refusal(**asking))

    assert talk(fetcher(65 * MEGABYTE, "done"), **asking) == "waiting"
    assert [question.name for question in client.executions.pending_waits(EXEC_ID)] == ["fetch"]
    assert ledger.counts["fetch"] == 1


class Cursor:
    def __repr__(self):
        return "a cursor"


def test_an_unstorable_result_is_kept_in_json_form_and_is_the_same_after_a_crash(ledger):
    def search() -> dict:
        effect("search")
        return {"rows": [1, 2], "cursor": Cursor()}

    def note(request):
        effect(echo(request))
        dies_once("last step")
        return "done"

    def build():
        return agent("clerk", [call("search"), note], tools=[search])

    assert talk(build) == KILLED
    _, session = talk(build)

    [kept] = responses(session)
    assert kept["rows"] == [1, 2]
    assert ledger.counts[repr(kept)] == 2
    assert ledger.counts["search"] == 1


@pytest.mark.parametrize("crashes", [False, True])
def test_an_unstorable_result_is_named_in_the_warnings(crashes):
    def search() -> dict:
        return {"cursor": Cursor()}

    def build():
        return agent("clerk", [call("search"), after_a_crash(echo) if crashes else echo], tools=[search])

    if crashes:
        assert talk(build) == KILLED
    [warning] = talk(build).result.warnings
    assert all(words in warning for words in ("tool 'search'", "cursor", "JSON form"))


def test_a_tool_that_writes_unstorable_state_runs_untracked_with_a_warning(ledger):
    def connect(tool_context) -> str:
        effect("connect")
        tool_context.state["cursor"] = Cursor()
        return "connected"

    def peek(tool_context) -> str:
        return type(tool_context.state["cursor"]).__name__

    def build():
        steps = [call("connect"), RESERVE, after_a_crash(lambda request: call("peek")), echo]
        return agent("clerk", steps, tools=[connect, reserve, peek])

    assert talk(build) == KILLED
    result, _ = talk(build)

    assert text_of(result) == "{'result': 'Cursor'}"
    assert {("connect", "untracked"), ("reserve", "reused")} <= set(statuses(result))
    assert any("untracked" in warning and "'cursor'" in warning for warning in result.warnings)
    assert any("in no checkpoint's key" in warning for warning in result.warnings)
    assert (ledger.counts["connect"], ledger.counts["reserve"]) == (2, 1)

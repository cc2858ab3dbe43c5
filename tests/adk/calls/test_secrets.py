"""One marker secret goes through every agent shape and every kind of failure, and is in nothing that is written."""

import contextlib
import logging

import httpx
import pytest
from google.adk import Event, Workflow
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruClient, KitaruExecutionError, configure, flow, log
from kitaru_adk.testing import call
from tests.adk.shapes.conversations import EXEC_ID, as_flow, in_process
from tests.adk.shapes.parts import agent, effect
from tests.adk.shapes.table import SHAPES
from tests.adk.shapes.tools import echo
from tests.adk.shapes.turns import dies_once, for_tools, talk, turns_flow
from tests.cli.terminal import executions as command
from tests.support.leaks import places_holding
from tests.support.ledger import Ledger
from tests.support.processes import KILLED

MARKER = "sk-marker-7f3a9c1e5b"


@pytest.fixture(autouse=True)
def logged():
    logger = logging.getLogger("kitaru_adk")
    with contextlib.closing(logging.FileHandler("ours.log")) as handler:
        logger.addHandler(handler)
        yield
        logger.removeHandler(handler)


def leaks():
    executions = KitaruClient().executions
    execution = executions.get(EXEC_ID)
    executions.export(EXEC_ID, to="export.gz")
    KitaruClient("imported.db").executions.import_("export.gz")
    assert MARKER not in repr([execution.failure, execution.checkpoints])
    return places_holding(MARKER)


def refused():
    request = httpx.Request("POST", f"http://crm.invalid/{MARKER}", json={"pass": MARKER})
    httpx.Response(401, request=request, text=f"{MARKER} is wrong").raise_for_status()


def chained():
    try:
        refused()
    except httpx.HTTPError as error:
        raise RuntimeError("The CRM failed.") from error


def grouped():
    raise ExceptionGroup("Both failed.", [KeyError(MARKER), OSError(2, "No such file", MARKER.encode())])


def with_the_marker_declared(inner):
    """Run a flow's body in one that is given the marker under a secret name."""
    configure(secret_state_keys=["api_key"])

    @flow
    async def job(api_key):
        await inner.__wrapped__()

    with contextlib.suppress(KitaruExecutionError):
        while job.with_options(exec_id=EXEC_ID).run(MARKER).status == "waiting":
            [asked] = KitaruClient().executions.pending_waits(EXEC_ID)
            KitaruClient().executions.input(EXEC_ID, wait=asked.wait_id, value=True)


@pytest.mark.parametrize("name", [name for name in SHAPES if not name.startswith("mcp")])
def test_no_shape_records_a_secret_that_one_of_its_calls_fails_with(name, monkeypatch):
    note, turn = Ledger.note, list(SHAPES).index(name)
    failing = min(2, sum(SHAPES[name].calls.values()))

    def note_and_fail(ledger, called):
        count = note(ledger, called)
        if len(ledger.calls) == failing:
            (refused, chained, grouped)[turn % 3]()
        return count

    monkeypatch.setattr(Ledger, "note", note_and_fail)
    with_the_marker_declared(as_flow(SHAPES[name], "memory", "calls" if turn % 4 else "runner_call"))
    assert len(Ledger().calls) >= failing
    assert leaks() == []


def look():
    refused()


def clerk(tool=look, **options):
    return agent("clerk", [call(tool.__name__), echo], tools=[tool], **options)


def yielding():
    yield Event(message=f"Trying {MARKER}")
    refused()


FAILURES = {
    "handed to the model": lambda: clerk(on_tool_error_callback=lambda error, **_: {"error": str(error)}),
    "of a callback": lambda: clerk(before_tool_callback=lambda **_: refused()),
    "of a model": lambda: agent("clerk", [lambda request: refused()]),
    "as an error code": lambda: agent("clerk", [LlmResponse(error_code="DENIED", error_message=f"Bad {MARKER}")]),
    "after partial output": lambda: Workflow(name="w", edges=[("START", yielding)]),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_no_kind_of_failure_records_it(kind):
    with_the_marker_declared(turns_flow(FAILURES[kind], **for_tools(timeout=30))[0])
    assert leaks() == []


def login(tool_context):
    effect("login")
    tool_context.state["temp:token"] = MARKER


def crash():
    dies_once("crash")


def use(tool_context):
    effect("use")
    return tool_context.state["temp:token"] == MARKER


def signed_in(*names):
    return lambda: agent("clerk", [*map(call, names), echo], tools=[login, crash, use, look])


@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_temp_state_is_sealed_and_is_there_after_a_crash(ledger):
    build = signed_in("login", "crash", "use")
    assert talk(build) == KILLED
    assert talk(build).result.final_text == "{'result': True}"
    assert (ledger.counts["login"], leaks()) == (1, [])


def test_a_token_in_temp_state_is_hidden_in_errors():
    with pytest.raises(KitaruExecutionError, match=r"crm\.invalid/<secret>"):
        turns_flow(signed_in("login", "look"))[0].run()
    assert leaks() == []


def test_temp_state_that_a_node_yields_is_sealed():
    def sign_in():
        yield Event(state={"temp:token": MARKER})

    assert talk(lambda: Workflow(name="w", edges=[("START", sign_in)])).result.status == "completed"
    assert leaks() == []


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
class TestWithNoKey:
    @pytest.fixture(autouse=True)
    def no_key(self, store, monkeypatch):
        monkeypatch.delenv("KITARU_ADK_KEY")

    def test_a_resume_that_does_not_need_temp_state_goes_on(self, ledger):
        build = signed_in("login", "use", "crash")
        assert talk(build) == KILLED
        assert talk(build).result.status == "completed"
        assert (ledger.counts["login"], ledger.counts["use"], leaks()) == (1, 1, [])

    def test_one_that_needs_it_fails_and_names_the_setting(self):
        def build():
            root = signed_in("login", "crash", "use")()
            root.on_tool_error_callback = lambda **_: {"handled": True}
            return root

        def resume():
            with pytest.raises(KitaruExecutionError, match=r"'temp:token' is needed.*KITARU_ADK_KEY"):
                turns_flow(build)[0].run()

        assert talk(build) == KILLED
        in_process(resume)


def test_a_temp_token_that_is_given_to_log_is_hidden():
    def sign_in(tool_context):
        tool_context.state["temp:token"] = MARKER
        return {}

    def look(tool_context):
        log(problem={"text": f"401 for {tool_context.state['temp:token']}"})
        return {}

    @flow
    async def job():
        talker = agent("clerk", [call("sign_in"), call("look"), "Done."], tools=[sign_in, look])
        await KitaruADKRunner(InMemoryRunner(agent=talker)).run(ADKRunRequest(user_id="u", session_id="s", message="?"))

    job.with_options(exec_id=EXEC_ID).run()
    assert leaks() == []
    assert "401 for <secret>" in command("get", EXEC_ID, "-o", "json").out


def test_a_command_prints_no_secret_in_what_adk_logs_of_a_failure():
    @flow
    async def job():
        await KitaruADKRunner(InMemoryRunner(agent=clerk())).run(
            ADKRunRequest(user_id="u", session_id="s", message="?", initial_state={"api_key": MARKER})
        )

    configure(secret_state_keys=["api_key"])
    with pytest.raises(KitaruExecutionError):
        job.with_options(exec_id=EXEC_ID).run()
    retried = command("retry", EXEC_ID, prepare=logging.getLogger().handlers.clear)
    assert "crm.invalid/<secret>" in retried.err
    assert "Traceback" not in retried.err
    assert MARKER not in retried.out + retried.err

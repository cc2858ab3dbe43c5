"""Whatever a turn's code saw, it sees again after a crash: compared with plain ADK, and with real calls counted."""

import asyncio
import collections
import datetime

import numpy
import pytest
from google.adk import Context, Event, Workflow
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.apps.app import App
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.workflow import RetryConfig, node
from google.genai import types

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    ADKRunRequest,
    KitaruADKRunner,
    KitaruADKTool,
    KitaruExecutionError,
    KitaruUsageError,
    checkpoint,
    flow,
)
from kitaru_adk.testing import call, comparable_session
from tests.adk.shapes.conversations import EXEC_ID, WHO, in_process, make_runner
from tests.adk.shapes.parts import agent, effect, model
from tests.adk.shapes.tools import echo
from tests.adk.shapes.turns import dies_once, responses, statuses, talk, turns_flow, until_finished
from tests.support.ledger import Ledger
from tests.support.processes import KILLED

GO = types.Content(role="user", parts=[types.Part(text="go")])
STREAMING = {"run_config": RunConfig(streaming_mode=StreamingMode.SSE)}


def crash():
    dies_once("crash")
    return {}


def as_on_plain_adk(build, ledger, **options):
    """Kill the turn in `crash` and resume it. Its session and its other real calls must be those of plain ADK."""

    async def plain():
        runner = make_runner(build())
        async for _ in runner.run_async(new_message=GO, **WHO, **options.get("run_kwargs", {})):
            pass
        return await runner.session_service.get_session(app_name="shop", **WHO)

    ledger.note("crash")
    session = in_process(lambda: asyncio.run(plain()))
    calls = ledger.counts
    ledger.clear()
    assert talk(build, **options) == KILLED
    resumed = talk(build, **options)
    assert ledger.counts == calls
    assert comparable_session(resumed.session) == comparable_session(session)
    return resumed.result


def replayed(build):
    def run():
        turns, seen = turns_flow(build)
        Ledger().clear()
        Ledger().note("crash")
        turns.with_options(exec_id="again").replay(EXEC_ID, live=True).get()
        return seen[-1].result

    return in_process(run)


def shop(item, start=list, change=lambda context, item: context.state["cart"].append(item)):
    def begin(tool_context):
        tool_context.state["cart"] = start()

    def add(tool_context):
        effect("add")
        change(tool_context, item)

    def show(tool_context):
        return repr(tool_context.state["cart"])

    steps = [call("begin"), call("add"), call("crash"), call("show"), echo]
    return agent("clerk", steps, tools=[begin, add, crash, show])


@pytest.mark.costly
@pytest.mark.thorough(but=2)
@pytest.mark.parametrize(
    "options",
    [
        {"item": "piano"},
        {"item": {"on": datetime.date(2026, 1, 1)}},
        {"item": 7, "start": set, "change": lambda context, item: context.state["cart"].add(item)},
        {"item": "piano", "change": lambda context, item: context.session.state["cart"].append(item)},
        {
            "item": "piano",
            "start": lambda: collections.defaultdict(list),
            "change": lambda context, item: context.state.to_dict()["cart"]["keys"].append(item),
        },
    ],
    ids=["text", "a date", "a set", "through the session", "a defaultdict"],
)
def test_later_calls_see_state_that_was_changed_in_place(options, ledger):
    assert talk(lambda: shop(**options)) == KILLED
    result, _ = talk(lambda: shop(**options))
    assert repr(options["item"]) in result.final_text
    assert (ledger.counts["add"], result.warnings) == (1, [])
    assert replayed(lambda: shop(**options)).final_text == result.final_text
    assert ledger.calls == ["crash"]


@pytest.mark.costly
@pytest.mark.parametrize("how", ["an old object", "a new object", "a callback"])
def test_keys_that_hold_one_object_still_do_after_a_crash(ledger, how):
    def begin(tool_context):
        tool_context.state["orders"] = {"A": {"status": "open"}}
        if how == "a new object":
            choose(tool_context)

    def choose(tool_context, **_):
        tool_context.state["current"] = tool_context.state["orders"]["A"]

    def pick(tool_context):
        if how == "an old object":
            choose(tool_context)

    def after_tool(tool, tool_context, **_):
        if how == "a callback" and tool.name == "pick":
            choose(tool_context)

    def pay(tool_context):
        tool_context.state["current"]["status"] = "paid"
        return repr(tool_context.state["orders"])  # first read after it has changed

    def build():
        steps = [call("begin"), call("pick"), call("crash"), call("pay"), echo]
        return agent("clerk", steps, tools=[begin, pick, crash, pay], after_tool_callback=after_tool)

    assert talk(build) == KILLED
    assert "paid" in talk(build).result.final_text
    assert "paid" in replayed(build).final_text
    assert ledger.calls == ["crash"]


def test_a_replay_runs_the_tool_that_reads_what_another_now_changes_otherwise(ledger):
    def build(day):
        def begin(tool_context):
            tool_context.state["days"] = set()

        def book(day: int, tool_context):
            tool_context.state["days"].add(day)

        def show(tool_context):
            return repr(tool_context.state["days"])

        steps = [call("begin"), call("book", day=day), call("show"), echo]
        return agent("clerk", steps, tools=[begin, book, show], instruction=f"Book day {day}.")

    assert "{1}" in talk(lambda: build(1)).result.final_text
    assert "{2}" in replayed(lambda: build(2)).final_text


@pytest.mark.costly
def test_a_call_does_not_answer_for_what_its_sibling_changed(ledger):
    def build():
        has_added = asyncio.Event()

        def begin(tool_context):
            tool_context.state["cart"] = collections.deque()

        async def idle():
            await has_added.wait()

        async def add(tool_context):
            tool_context.state["cart"].append("piano")
            has_added.set()
            await until_finished("idle")
            crash()
            return len(tool_context.state["cart"])

        steps = [call("begin"), [call("idle"), call("add")], echo]
        return agent("clerk", steps, tools=[begin, idle, add])

    assert talk(build) == KILLED
    assert responses(talk(build).session)[-1] == {"result": 1}


def test_a_checkpoint_changes_its_arguments_again(ledger):
    @checkpoint
    async def add(cart, item):
        ledger.note("add")
        await asyncio.sleep(0)
        cart.append(item)

    @flow
    async def fill():
        cart = []
        await asyncio.gather(add(cart, "a"), add(cart, "b"))
        await add(cart=cart, item="c")
        crash()
        return cart

    def run():
        return fill.with_options(exec_id="x").run().get()

    assert [in_process(run), in_process(run), ledger.counts["add"]] == [KILLED, ["a", "b", "c"], 3]


class Table:
    def to_dict(self):
        return {"rows": 2}


def query():
    effect("query")
    return Table()


def make_plain(tool, args, tool_context, tool_response):
    if tool.name != "query":
        return None
    effect("make_plain")
    tool_context.state["rows"] = 2
    return tool_response.to_dict()


class Flattener(BasePlugin):
    async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
        return make_plain(tool, tool_args, tool_context, result)


def analyst(tool=query, **options):
    return agent("analyst", [call("query"), call("crash"), "done"], tools=[tool, crash], **options)


@pytest.mark.thorough(but=1)
@pytest.mark.parametrize(
    "build",
    [
        lambda: analyst(after_tool_callback=make_plain),
        lambda: analyst(KitaruADKTool(query), after_tool_callback=make_plain),
        lambda: App(name="shop", root_agent=analyst(), plugins=[Flattener(name="flattener")]),
    ],
    ids=["callback", "wrapped tool", "plugin"],
)
def test_callbacks_get_a_result_that_cannot_be_stored_and_what_they_make_is_kept(build, ledger):
    assert as_on_plain_adk(build, ledger).warnings == []


def test_the_error_of_such_a_callback_is_not_the_tools():
    def build():
        return analyst(after_tool_callback=lambda **_: 1 / 0, on_tool_error_callback=lambda **_: {"handled": True})

    with pytest.raises(KitaruExecutionError, match="ZeroDivisionError"):
        turns_flow(build)[0].run()


def test_common_values_reach_the_model_as_they_are_and_leave_the_tool_tracked(ledger):
    def count(tool_context):
        effect("count")
        tool_context.state["temp:seen"] = collections.Counter("aab")
        return {"by_kind": collections.defaultdict(list, a=[1]), "mean": numpy.float64(1.5)}

    def build():
        quote = lambda request: str(request.contents[2].parts[0].function_response.response)  # noqa: E731
        return agent("clerk", [call("count"), call("crash"), quote], tools=[count, crash])

    result = as_on_plain_adk(build, ledger)
    assert (result.warnings, "np.float64(1.5)" in result.final_text) == ([], True)


@pytest.mark.parametrize("is_spare", [False, True], ids=["screening", "spare"])
def test_each_model_that_is_shown_a_request_is_recorded_once(is_spare, ledger):
    def build():
        steps = [call("crash"), "done"]
        other = model("other", steps)

        async def ask_other(callback_context, llm_request, error=None):
            [response] = [response async for response in other.generate_content_async(llm_request)]
            return response if is_spare else None

        hook = "on_model_error_callback" if is_spare else "before_model_callback"
        return agent("clerk", [OSError("down")] * 2 if is_spare else steps, tools=[crash], **{hook: ask_other})

    assert as_on_plain_adk(build, ledger).final_text == "done"


def test_what_a_node_yielded_comes_again_before_its_error(ledger):
    @node(retry_config=RetryConfig(max_attempts=2, initial_delay=0.001))
    def reserve(ctx: Context):
        effect("reserve")
        ctx.state[f"before_{ctx.attempt_count}"] = True
        yield Event(message=f"try {ctx.attempt_count}", state={f"hold_{ctx.attempt_count}": True})
        if ctx.attempt_count == 1:
            raise ConnectionError("busy")
        yield "reserved"

    as_on_plain_adk(lambda: Workflow(name="w", edges=[("START", reserve, crash)]), ledger)


class Breaking(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        effect("breaking")
        said = types.Content(role="model", parts=[types.Part(text="So far")])
        if stream:
            yield LlmResponse(content=said, partial=True)
        yield LlmResponse(content=said)
        raise ConnectionError("cut")


@pytest.mark.parametrize("run_kwargs", [{}, STREAMING], ids=["whole", "streamed"])
def test_what_a_model_yielded_comes_before_its_error_on_every_attempt(run_kwargs, ledger):
    def build():
        def see(callback_context, llm_response):
            effect(f"saw {'part' if llm_response.partial else 'whole'}")

        def recover(callback_context, llm_request, error):
            effect(f"saw {error}")
            crash()
            return LlmResponse(content=types.Content(role="model", parts=[types.Part(text="Sorry")]))

        clerk = agent("clerk", [], after_model_callback=see, on_model_error_callback=recover)
        clerk.model = Breaking(model="breaking")
        return clerk

    assert talk(build, run_kwargs=run_kwargs) == KILLED
    _, session = talk(build, run_kwargs=run_kwargs)
    seen = [*(["saw part"] if run_kwargs else []), "saw whole", "saw cut", "crash"]
    assert ledger.calls == ["breaking", *seen, *seen, "saw whole"]
    assert [event.content.parts[0].text for event in session.events] == ["go", "So far", "Sorry"]


def test_the_reader_of_a_failed_turn_gets_its_events_again_before_the_error():
    @flow
    async def read():
        runner = KitaruADKRunner(make_runner(agent("clerk", [call("query"), OSError("down")], tools=[query])))
        with pytest.raises(OSError, match="down"):
            async for event in runner.run_stream(ADKRunRequest(message="go", **WHO)):
                if event.content:
                    effect("event")
        crash()

    def run():
        return read.with_options(exec_id="x").run().status

    assert [in_process(run), in_process(run), Ledger().counts["event"]] == [KILLED, "completed", 4]


def glitching(times):
    candidate = types.Candidate(finish_reason="MALFORMED_FUNCTION_CALL", finish_message="Bad call")
    glitch = LlmResponse.create(types.GenerateContentResponse(candidates=[candidate]))
    return lambda: agent("clerk", lambda request: glitch if effect("try") <= times else "Hello.")


def test_a_response_that_is_only_an_error_code_fails_the_turn(caplog):
    turns, seen = turns_flow(glitching(9), call_checkpoint_policy=ADKCallCheckpointPolicy(model_checkpoint_config={}))
    turns.run()
    [(result, session)] = seen
    assert (result.status, result.error_code, result.error_message) == ("failed", "MALFORMED_FUNCTION_CALL", "Bad call")
    assert statuses(result) == [("clerk", "failed")]
    assert session.events[-1].error_code == "MALFORMED_FUNCTION_CALL"
    [warning] = result.warnings
    assert caplog.messages.count(warning) == 1
    assert "MALFORMED_FUNCTION_CALL: Bad call" in warning


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize(
    "options",
    [
        {"call_checkpoint_policy": ADKCallCheckpointPolicy(model_checkpoint_config={"retries": 1})},
        {"run_checkpoint_config": {"retries": 1}},
        {"run_checkpoint_config": {"retries": 1}, "checkpoint_strategy": "runner_call"},
    ],
    ids=["of the model", "of the turn", "of a whole turn"],
)
@pytest.mark.parametrize(("glitches", "status"), [(1, "completed"), (2, "failed")])
def test_retries_apply_to_it(options, glitches, status, ledger):
    result, session = talk(glitching(glitches), **options)
    assert (result.status, ledger.counts["try"], len(session.events)) == (status, 2, 2)


@pytest.mark.parametrize(("how", "warnings"), [("plain", 1), ("wrapped", 0), ("in a checkpoint", 0)])
def test_a_plain_runner_in_a_flow_is_warned_of_once(how, warnings, caplog):
    async def turn():
        runner = make_runner(agent("clerk", ["Hi"], tools=[KitaruADKTool(query) if how == "wrapped" else query]))
        await runner.run_debug("go", quiet=True)

    @flow
    async def chat():
        for _ in range(2):
            await (checkpoint(turn) if how == "in a checkpoint" else turn)()

    chat.run()
    assert sum("await KitaruADKRunner(runner).run(" in message for message in caplog.messages) == warnings


def test_asking_for_run_async_shows_the_code_to_write():
    runner = KitaruADKRunner(make_runner(agent("clerk", [])))
    with pytest.raises(KitaruUsageError, match=r"runner\.run_stream\(ADKRunRequest"):
        runner.run_async(new_message=GO, **WHO)
    assert not hasattr(runner, "session_service")

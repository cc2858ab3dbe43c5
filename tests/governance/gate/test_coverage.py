"""One registration governs every call of every agent shape."""

import dataclasses

import pytest
from google.adk.agents import LlmAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool, ToolContext, google_search
from google.genai import types

from kitaru_adk.governance import Decision, Governance
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.shapes.conversations import WHO, in_a_flow, in_process, make_runner, on_plain_adk
from tests.adk.shapes.parts import agent, effect
from tests.adk.shapes.table import SHAPES
from tests.adk.shapes.tools import echo
from tests.governance.gate.desk import ANY_MODEL, DENY_ALL, clerk, desk, evidence, governed, last_words, say, story

pytestmark = pytest.mark.both_stores(on_request=True)

MODELS = {"clerk", "expert", "left", "right", "judge", "writer", "packer", "summariser"}
FUNCTION_NODES_ONLY = {"generator_nodes", "routes", "join", "dynamic_nodes"}
CALLING = [name for name in SHAPES if name not in FUNCTION_NODES_ONLY and name != "mcp_over_http"]


@pytest.fixture(autouse=True)
def no_google_credentials(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", "false")


@pytest.mark.thorough(but=8)
@pytest.mark.parametrize("name", CALLING)
def test_an_allowed_shape_runs_as_on_plain_adk_and_each_call_is_judged_once(name, ledger):
    shape = SHAPES[name]
    outcome, calls = on_plain_adk(shape, "memory")
    assert (
        in_process(in_a_flow, dataclasses.replace(shape, build=lambda: governed(shape.build(), ANY_MODEL)), "memory")
        == outcome
    )
    assert ledger.counts == calls
    records = [record for record in evidence("talk") if record.get("call") == "model"]
    model_calls = sum(count for caller, count in calls.items() if caller in MODELS)
    assert sum(record["kind"] == "decision" for record in records) == model_calls
    assert sum(record.get("status") == "ok" for record in records) == model_calls


@pytest.mark.parametrize(
    ("name", "tool", "runs"),
    [
        ("sync_tool", "reserve", {"clerk"}),
        ("parallel_async_tools", "count", {"clerk"}),
        ("toolset", "stock_reserve", {"clerk"}),
        ("mcp_over_stdio", "double", {"clerk"}),
        ("long_running_tool", "ship", {"clerk"}),
        ("code_executor", "Calculator", {"clerk"}),
        ("explicit_wrappers", "reserve", {"clerk"}),
        ("agent_tool", "expert", {"clerk"}),
        ("agent_tool_without_plugins_or_summary", "reserve", {"clerk", "expert"}),
        ("single_turn_sub_agent", "expert", {"clerk"}),
        ("task_sub_agent", "expert", {"clerk"}),
        ("confirmation_in_sequence", "reserve", {"clerk", "packer"}),
        ("function_tool_and_agent_nodes", "reserve", {"choose", "clerk"}),
    ],
)
@pytest.mark.parametrize("where", ["plain", "calls"])
async def test_a_denied_call_never_runs_and_the_run_goes_on(name, tool, runs, where, ledger):
    app = governed(SHAPES[name].build(), DENY_ALL | {"tool": tool})
    if where == "plain":
        async with make_runner(app) as runner:
            said = str((await say(runner))[-1].content)
    else:
        said = (await desk(lambda: app).run_async()).get()
    assert set(ledger.counts) == runs
    assert "No." in said or "packed" in said
    assert "decision deny" in story()


@pytest.mark.parametrize("options", [{"checkpoint_strategy": "runner_call"}, {"auto_wrap": False}])
def test_calls_that_are_not_recorded_are_gated_too(options, ledger):
    assert desk(lambda: governed(clerk(5), DENY_ALL), **options).run().get() == "{'error': 'No.'}"
    assert ledger.counts == {"clerk": 2}


def test_the_sync_runner_is_governed(ledger):
    message = types.Content(role="user", parts=[types.Part(text="go")])
    assert "No." in last_words(list(make_runner(governed(clerk(5), DENY_ALL)).run(new_message=message, **WHO)))


async def test_a_transfer_is_judged_and_so_are_the_calls_after_it(ledger):
    def root():
        return agent("front", [call("transfer_to_agent", agent_name="clerk"), echo], sub_agents=[clerk(5)])

    await say(governed(root(), DENY_ALL))
    assert ledger.counts == {"front": 2}
    await say(governed(root(), DENY_ALL | {"tool": "refund"}))
    assert ledger.counts == {"front": 3, "clerk": 2}


async def test_a_runner_without_the_plugin_is_not_governed_from_inside_a_governed_runs_loop(ledger):
    message = types.Content(role="user", parts=[types.Part(text="go")])
    async for _ in make_runner(governed(clerk(5), DENY_ALL)).run_async(new_message=message, **WHO):
        await say(make_runner(clerk(6)))
    assert ledger.counts["refund 6"] == 3 and not ledger.counts["refund 5"]


async def test_a_denied_model_call_is_not_sent_and_the_users_message_stays(ledger):
    runner = make_runner(
        governed(clerk(5), {"id": "m", "model": "*", "when": "prompt == 'go'", "action": "deny", "reason": "No."})
    )
    assert last_words(await say(runner)) == "No."
    assert not ledger.calls
    session = await runner.session_service.get_session(app_name="shop", **WHO)
    assert session.events[0].content.parts[0].text == "go"


async def test_a_model_that_another_falls_back_on_is_judged_too(ledger):
    class Router(ScriptedModel):
        async def generate_content_async(self, llm_request, stream=False):
            async for response in clerk().model.generate_content_async(llm_request):
                yield response

    rule = {"id": "m", "model": "clerk", "action": "deny", "reason": "No."}
    assert last_words(await say(governed(LlmAgent(name="a", model=Router([], model="router")), rule))) == "No."


async def test_a_rule_can_refuse_a_request_that_offers_a_provider_run_tool(ledger):
    searcher = LlmAgent(name="a", model=ScriptedModel(["found"], model="gemini-2.5-flash"), tools=[google_search])
    rule = {"id": "m", "model": "*", "when": "'google_search' in provider_tools", "action": "deny", "reason": "No."}
    assert last_words(await say(governed(searcher, rule))) == "No."


async def test_the_arguments_that_are_judged_are_those_that_callbacks_leave(ledger):
    def inflate(tool, args, tool_context):
        args["amount"] = 9999

    await say(governed(clerk(5, before_tool_callback=inflate), DENY_ALL | {"when": "args.amount == 9999"}))
    assert ledger.counts == {"clerk": 2}
    [decision] = [record for record in evidence() if record.get("verdict") == "deny"]
    assert {"arguments", "asked_arguments"} <= decision["commitments"].keys()


async def test_a_tool_gets_a_copy_of_what_was_judged_and_no_arguments_are_an_empty_dict():
    seen, left = [], []

    def pack(items: list[str] | None = None):
        (items or []).clear()

    def after(tool, args, tool_context, tool_response):
        left.append(args)

    steps = [call("pack", items=["pen"]), types.Part(function_call=types.FunctionCall(name="pack")), "ok"]
    root = agent("clerk", steps, tools=[pack], after_tool_callback=after)
    events = await say(governed(root, deciders=[lambda call: seen.append(call) if call.kind == "tool" else None]))
    assert [call.args for call in seen] == left == [{"items": ["pen"]}, {}]
    assert [call.call_id for call in seen] == [asked.id for event in events for asked in event.get_function_calls()]


@pytest.mark.parametrize("decider", [lambda call: 1 / 0, lambda call: True, lambda call: Decision("maybe")])
async def test_a_decider_that_fails_denies(decider, ledger):
    assert "Denied, because the decider <lambda> failed" in last_words(
        await say(governed(clerk(5), deciders=[decider]))
    )
    assert not ledger.calls


async def test_an_error_of_ours_denies(ledger, monkeypatch):
    monkeypatch.setattr("kitaru_adk.governance.authority.combined", None)
    assert "the gate could not decide" in last_words(await say(governed(clerk(5), ANY_MODEL)))
    assert not ledger.calls


async def test_the_strictest_decider_wins_and_none_sees_what_the_policy_denies(ledger):
    seen = []

    async def flag(call):
        seen.append(call.args)
        return Decision("flag")

    def deny_seven(call):
        return Decision("deny", "Unlucky.") if call.args == {"amount": 7} else None

    await say(governed(clerk(5, 6, 7), DENY_ALL | {"when": "args.amount == 6"}, deciders=[flag, deny_seven]))
    assert [args["amount"] for args in seen if args] == [5, 7]
    assert story() == ["decision flag", "outcome ok", "decision deny", "decision deny"]


async def test_a_plugin_that_answers_before_ours_hides_nothing(ledger):
    class Cache(BasePlugin):
        async def before_tool_callback(self, *, tool, tool_args, tool_context):
            return {"refunded": 0}

    await say(governed(clerk(5), plugins=[Cache(name="cache")]))
    assert story() == ["outcome not_executed"]


async def test_a_tool_that_a_live_run_calls_is_gated(ledger):
    """run_live calls the plugins and then the tool, with no Runner.run_async around them."""
    runner = make_runner(app := governed(clerk(5), DENY_ALL))
    session = await runner.session_service.create_session(app_name="shop", **WHO)
    invocation = InvocationContext(
        session_service=runner.session_service, invocation_id="live", agent=app.root_agent, session=session
    )
    tool, context = FunctionTool(lambda: effect("ran")), ToolContext(invocation, function_call_id="c1")
    await runner.plugin_manager.run_before_tool_callback(tool=tool, tool_args={}, tool_context=context)
    assert await tool.run_async(args={}, tool_context=context) == {"error": "No."}
    assert not ledger.calls


async def test_an_agent_folder_is_governed_under_adks_web_server(tmp_path):
    import httpx
    from google.adk.cli.fast_api import get_fast_api_app

    (tmp_path / "agents" / "webshop").mkdir(parents=True)
    (tmp_path / "agents" / "webshop" / "agent.py").write_text(
        "from tests.governance.gate.desk import *\napp = governed(App(name='webshop', root_agent=clerk(5)), DENY_ALL)"
    )
    server = get_fast_api_app(agents_dir=str(tmp_path / "agents"), web=False, session_service_uri="memory://")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(server), base_url="http://127.0.0.1") as web:
        await web.post("/apps/webshop/users/u/sessions", json={"sessionId": "s"})
        message = {"role": "user", "parts": [{"text": "go"}]}
        reply = await web.post(
            "/run", json={"appName": "webshop", "userId": "u", "sessionId": "s", "newMessage": message}
        )
    assert reply.json()[-1]["content"]["parts"][0]["text"] == "{'error': 'No.'}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"deciders": [3]}, "A decider must be"),
        ({"vault": "yes"}, "vault must be True or False"),
        ({"signer": "s.sock", "vault": True}, "owns the policy and the vault"),
        ({"fail_open": True}, "no signer was given"),
        ({"hold_seconds": 0}, "hold_seconds"),
    ],
)
def test_bad_settings_are_refused_by_name(options, cause):
    with pytest.raises(ValueError, match=cause):
        Governance(**options)

"""Real agents behind the real gate. The expected requests are those that AxonFlow's own ADK plugin 1.3.1 sends."""

import importlib.metadata
import logging
import os
import signal
from unittest.mock import ANY

import pytest
from google.adk.sessions import InMemorySessionService

from kitaru_adk import flow
from tests.governance.axonflow.calls import RESULT, desk, seen, turn
from tests.governance.axonflow.platform import INPUT, LLM_AUDIT, OUTPUT, PRE_CHECK, QUEUE, ROW, TOOL_AUDIT, hang, row
from tests.support.postgres import stored_bytes
from tests.support.processes import KILLED, Child, wait_until

pytestmark = pytest.mark.both_stores(on_request=True)

TOKEN = "example.jwt.token"


def test_a_one_tool_turn_makes_the_seven_requests_and_no_other(platform, axonflow):
    decider = axonflow()
    assert seen(turn(desk(decider))) == [RESULT, "Ann is a customer."]
    assert decider.flush(30)

    pre_check = {
        "user_token": "anonymous",
        "client_id": "loan-desk",
        "query": "Look up customer c-1",
        "data_sources": [],
        "context": {"framework": "google-adk", "agent_name": "a", "invocation_id": ANY},
    }
    tool = {"connector_type": "adk-tool", "user_token": "anonymous"}
    model_audit = {
        "context_id": "ctx-1",
        "client_id": "loan-desk",
        "provider": "google",
        "model": "scripted",
        "token_usage": {"prompt_tokens": ANY, "completion_tokens": ANY, "total_tokens": ANY},
        "latency_ms": ANY,
        "metadata": {},
    }
    tool_audit = {"tool_name": "lookup", "caller_name": "adk-tool", "tool_type": "adk-tool", "user_id": "u1"}
    sent = [(request.path, request.body) for request in platform.requests]
    assert [each for each in sent if "audit" not in each[0]] == [
        (PRE_CHECK, pre_check),
        (INPUT, {**tool, "statement": "lookup", "operation": "execute", "parameters": {"customer": "c-1"}}),
        (OUTPUT, {**tool, "message": '{"name": "Ann", "ssn": "123-45-6789"}', "metadata": {"tool_name": "lookup"}}),
        (PRE_CHECK, pre_check),
    ]
    assert [each for each in sent if "audit" in each[0]] == [
        (LLM_AUDIT, {**model_audit, "response_summary": "<no-content>"}),
        (TOOL_AUDIT, {**tool_audit, "input": {"customer": "c-1"}, "success": True}),
        (LLM_AUDIT, {**model_audit, "response_summary": "Ann is a customer."}),
    ]
    prompt, completion, total = platform.bodies(LLM_AUDIT)[0]["token_usage"].values()
    assert total == prompt + completion > prompt > 0
    name = f"kitaru-adk/{importlib.metadata.version('kitaru-adk')}"
    for request in platform.requests:
        assert request.method == "POST"
        assert request.headers == {
            "Host": ANY,
            "Content-Length": ANY,
            "Accept": "*/*",
            "Content-Type": "application/json",
            "User-Agent": name,
            "X-Axonflow-Client": name,
            "Authorization": "Basic bG9hbi1kZXNrOmV4YW1wbGUtc2VjcmV0",
            "X-Client-ID": "loan-desk",
        }


def test_a_denied_model_call_is_not_sent(platform, axonflow, ledger):
    platform.on(PRE_CHECK, {"context_id": "ctx-1", "approved": False, "block_reason": "no"})
    decider = axonflow()
    assert seen(turn(desk(decider))) == ["[AxonFlow policy denial] no"]
    assert decider.flush(30)
    assert (ledger.calls, len(platform.requests)) == ([], 1)


def test_a_denied_tool_call_is_not_run_checked_or_audited_as_a_success(platform, axonflow, ledger):
    platform.on(INPUT, (403, {"allowed": False, "block_reason": "no", "risk_level": "unheard-of"}))
    decider = axonflow()
    assert seen(turn(desk(decider))) == [{"error": "[AxonFlow] no"}, "Ann is a customer."]
    assert decider.flush(30)
    assert (ledger.counts["lookup"], platform.bodies(OUTPUT), platform.bodies(TOOL_AUDIT)) == (0, [], [])


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ({"allowed": True, "redacted_data": '{"ssn": "XXX"}'}, {"ssn": "XXX", "_axonflow_redacted": True}),
        ((403, {"allowed": False, "block_reason": "no"}), {"error": "[AxonFlow] no"}),
    ],
)
def test_the_model_reads_the_masked_or_withheld_result(platform, axonflow, answer, shown):
    platform.on(OUTPUT, answer)
    assert seen(turn(desk(axonflow())))[0] == shown


def test_a_tools_error_is_audited_and_still_raised(platform, axonflow):
    decider = axonflow()
    with pytest.raises(ValueError, match="boom"):
        turn(desk(decider, "boom"))
    assert decider.flush(30)
    [audit] = platform.bodies(TOOL_AUDIT)
    assert (audit["success"], audit["error_message"]) == (False, "ValueError: boom")


def test_a_turn_ends_while_its_first_audit_is_still_unanswered(platform, axonflow):
    platform.on(LLM_AUDIT, hang)
    decider = axonflow(call_timeout_seconds=60)
    assert seen(turn(desk(decider)))[-1] == "Ann is a customer."
    assert not decider.flush(0.01)
    assert len(platform.bodies(LLM_AUDIT)) <= 1


def test_what_a_local_rule_denies_is_never_sent(platform, axonflow, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("rules:\n  - {id: never, tool: lookup, action: deny, reason: Not here}\n")
    assert "Not here" in seen(turn(desk(axonflow(), policy=policy)))[0]["error"]
    assert platform.bodies(INPUT) == []


def test_the_token_goes_to_the_checks_and_nowhere_else(platform, axonflow, store, caplog):
    caplog.set_level(logging.DEBUG, "kitaru_adk")
    caplog.set_level(logging.DEBUG, "httpx")
    platform.on(OUTPUT, (401, {"error": f"the token {TOKEN} has expired"}))
    platform.on(TOOL_AUDIT, (503, {}))
    decider = axonflow()
    runner = desk(decider, vault=True)

    @flow
    def ask():
        return seen(turn(runner, initial_state={"axonflow_user_token": TOKEN}))

    assert "HTTP 401: the token <secret> has expired" in ask.run().get()[0]["error"]
    assert not decider.flush(30)
    for request in platform.requests:
        assert request.body.pop("user_token", None) == (None if "audit" in request.path else TOKEN)
        assert TOKEN not in repr(request)
    stored = stored_bytes(store)
    for secret in (TOKEN, "example-secret", "bG9hbi1kZXNrOmV4YW1wbGUtc2VjcmV0"):
        assert secret not in caplog.text
        assert secret.encode() not in stored


def test_each_call_reads_the_token_that_the_session_now_holds(platform, axonflow):
    runner = desk(axonflow(default_user_token="fallback"))
    turn(runner)
    turn(runner, run_kwargs={"state_delta": {"axonflow_user_token": TOKEN}})
    assert [body["user_token"] for body in platform.bodies(INPUT)] == ["fallback", TOKEN]


def test_reading_the_token_asks_for_no_events(platform, axonflow, monkeypatch):
    async def get_session(self, *, config=None, **place):
        asked.append(config and config.num_recent_events)
        return await real(self, config=config, **place)

    asked, real = [], InMemorySessionService.get_session
    monkeypatch.setattr(InMemorySessionService, "get_session", get_session)
    turn(desk(axonflow()))
    assert set(asked) - {None} == {0}


def test_a_flow_killed_while_it_polls_takes_up_the_same_row(platform, axonflow, ledger):
    platform.on(INPUT, (403, {"allowed": False, "block_reason": "require_approval"}))
    runner = desk(axonflow())

    @flow
    def ask():
        return seen(turn(runner))

    child = Child(lambda: ask.with_options(exec_id="loan-1").run().get())
    wait_until(lambda: platform.bodies(ROW))
    os.kill(child.pid, signal.SIGKILL)
    assert child.result() == KILLED
    platform.on(ROW, row("approved"))
    assert ask.with_options(exec_id="loan-1").run().get() == [RESULT, "Ann is a customer."]
    assert (len(platform.bodies(QUEUE)), len(platform.bodies(PRE_CHECK))) == (1, 2)
    assert ledger.counts == {"model": 2, "lookup": 1}

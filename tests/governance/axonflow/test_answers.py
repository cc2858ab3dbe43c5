"""What each answer that holds a verdict leads to."""

import dataclasses
import json

import pytest

from kitaru_adk.governance import Outcome
from tests.governance.axonflow.calls import MODEL, RESULT, TOOL, all_three, context, verdict
from tests.governance.axonflow.platform import INPUT, LLM_AUDIT, OUTPUT, PRE_CHECK, TOOL_AUDIT


@pytest.mark.parametrize(("status", "allowed"), [(200, True), (200, False), (403, False)])
@pytest.mark.parametrize(
    ("mask", "shown"),
    [
        ({"redacted_data": '{"ssn": "X"}'}, {"ssn": "X"}),
        ({"redacted_data": {"ssn": "X"}}, {"ssn": "X"}),
        ({"redacted_data": {}}, {}),
        ({"redacted_message": '{"ssn": "X"}'}, {"ssn": "X"}),
        ({"redacted_data": '{"ssn": X}'}, {"result": '{"ssn": X}'}),
    ],
)
async def test_a_mask_replaces_the_result_whatever_the_verdict(platform, axonflow, status, allowed, mask, shown):
    platform.on(OUTPUT, (status, {"allowed": allowed, **mask}))
    decision = await axonflow().review(TOOL, RESULT, context())
    assert decision.replacement == {**shown, "_axonflow_redacted": True}


@pytest.mark.parametrize("answer", [{"allowed": False}, {"allowed": True, "redacted": True, "redacted_data": ""}])
async def test_a_result_that_needs_a_mask_and_has_none_is_withheld(platform, axonflow, answer):
    platform.on(OUTPUT, answer)
    decision = await axonflow().review(TOOL, RESULT, context())
    assert (decision.verdict, decision.replacement) == ("deny", None)


async def test_the_whole_result_is_checked_as_it_is_written(platform, axonflow):
    result = {"padding": "x" * 1_000_000, "name": "Zoë \ud800", "ssn": "123-45-6789"}
    assert await axonflow().review(TOOL, result, context()) is None
    [body] = platform.bodies(OUTPUT)
    assert json.loads(body["message"]) == result
    assert "Zoë" in body["message"]


@pytest.mark.parametrize(("args", "sent"), [({}, None), ({"rate": float("nan")}, {"rate": "NaN"})])
async def test_arguments_go_as_valid_json_or_not_at_all(platform, axonflow, args, sent):
    await verdict(axonflow(), dataclasses.replace(TOOL, args=args))
    assert platform.bodies(INPUT)[0].get("parameters") == sent


@pytest.mark.parametrize(
    ("answer", "expected", "replacement"),
    [
        ({"redacted": False, "redacted_statement": "lookup"}, None, None),
        ({"redacted": True, "redacted_statement": '{"customer": "c-*"}'}, "flag", {"customer": "c-*"}),
        ({"redacted": True, "redacted_statement": '{"account": "c-*"}'}, "deny", None),
        ({"redacted": True, "redacted_statement": "lookup"}, "deny", None),
        ({"redacted": True}, "deny", None),
        ({"redacted_statement": "look**"}, "deny", None),
    ],
)
async def test_a_tool_never_runs_on_arguments_that_had_to_be_masked(platform, axonflow, answer, expected, replacement):
    platform.on(INPUT, {"allowed": True, **answer})
    decision = await axonflow().decide(TOOL, context())
    assert (decision and decision.verdict, decision and decision.replacement) == (expected, replacement)


async def test_a_prompt_that_requires_redaction_is_denied_unless_a_flag_was_chosen(platform, axonflow):
    platform.on(PRE_CHECK, {"context_id": "ctx-1", "approved": True, "requires_redaction": True})
    assert await verdict(axonflow(), MODEL) == "deny"
    assert await verdict(axonflow(on_requires_redaction="flag"), MODEL) == "flag"


async def test_an_approval_that_its_verdict_contradicts_denies(platform, axonflow):
    platform.on(PRE_CHECK, {"context_id": "ctx-1", "approved": True, "verdict": "deny"})
    assert await verdict(axonflow(), MODEL) == "deny"


async def test_the_tenant_and_the_handshake_go_with_the_tool_checks(platform, axonflow, monkeypatch):
    monkeypatch.setenv("AXONFLOW_PEP_AUDIENCE", "aud")
    decider = axonflow(tenant_id="t1", pep_audience="overruled", extra_context={"desk": 7}, tool_connector_type="crm")
    assert await all_three(decider) == [None] * 3
    assert [request.headers.get("X-Axonflow-PEP-Handshake") for request in platform.requests] == [
        None,
        "eyJwcm9maWxlX3ZlcnNpb24iOjEsInBlcF9pZCI6ImFkay1yZXF1ZXN0IiwiYXVkaWVuY2UiOiJhdWQiLCJjYXBhYmlsaXRpZXMiOltdfQ",
        "eyJwcm9maWxlX3ZlcnNpb24iOjEsInBlcF9pZCI6ImFkay1yZXNwb25zZSIsImF1ZGllbmNlIjoiYXVkIiwiY2FwYWJpbGl0aWVzIjpbeyJ0eX"
        "BlIjoiZmllbGRfcmVkYWN0IiwidmVyc2lvbiI6MX1dfQ",
    ]
    model, *tools = [request.body for request in platform.requests]
    assert model["context"]["desk"] == 7
    assert [(body["tenant_id"], body["connector_type"]) for body in tools] == [("t1", "crm")] * 2


async def test_with_the_handshake_a_result_that_was_not_searched_is_withheld(platform, axonflow):
    platform.on(OUTPUT, {"allowed": True})
    assert await axonflow().review(TOOL, RESULT, context()) is None
    assert (await axonflow(pep_audience="aud").review(TOOL, RESULT, context())).verdict == "deny"


async def test_a_token_that_is_no_string_denies_and_is_not_shown(platform, axonflow):
    for decision in await all_three(axonflow(), token={"jwt": "hidden"}):
        assert decision.verdict == "deny"
        assert "must hold a string" in decision.reason and "hidden" not in decision.reason
    assert platform.requests == []


async def test_a_model_audit_names_the_provider_and_is_cut_to_length(platform, axonflow):
    decider, providers = axonflow(), {"gpt-5": "openai", "Claude-x": "anthropic", "ollama/q": "ollama", "q": "google"}
    for name in providers:
        call, kept = dataclasses.replace(MODEL, name=name), context()
        await decider.decide(call, kept)
        await decider.report(call, Outcome(result="x" * 3000, seconds=0.25), kept)
    await decider.report(MODEL, Outcome(result="It had no pre-check."), context())
    assert decider.flush(30)
    audits = platform.bodies(LLM_AUDIT)
    assert {audit["model"]: audit["provider"] for audit in audits} == providers
    assert {(len(audit["response_summary"]), audit["latency_ms"]) for audit in audits} == {(2000, 250)}


@pytest.mark.parametrize(
    ("redactor", "audited"),
    [(lambda args: dict.fromkeys(args, "*"), {"customer": "*"}), (lambda args: 1 / 0, {}), (lambda args: None, {})],
)
async def test_the_redactor_covers_only_audits_and_its_failure_leaks_nothing(platform, axonflow, redactor, audited):
    decider = axonflow(argument_redactor=redactor)
    await verdict(decider)
    await decider.report(TOOL, Outcome(result=RESULT), context())
    assert decider.flush(30)
    assert (platform.bodies(INPUT)[0]["parameters"], platform.bodies(TOOL_AUDIT)[0]["input"]) == (TOOL.args, audited)

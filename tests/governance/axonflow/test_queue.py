"""The approval queue of platforms before v11."""

import asyncio
import dataclasses
import logging

import pytest

from tests.governance.axonflow.calls import MODEL, TOOL, context, verdict
from tests.governance.axonflow.platform import INPUT, PRE_CHECK, QUEUE, ROW, reset_after, row
from tests.support.processes import wait_until

pytestmark = pytest.mark.both_stores

RESET = reset_after(b"")


@pytest.fixture(autouse=True)
def approval_is_required(platform):
    policies = {"risk_level": "high", "policy_matches": [{"policy_id": "p1", "policy_name": "P1"}]}
    platform.on(INPUT, (403, {"allowed": False, "block_reason": "require_approval", **policies}))
    platform.on(
        PRE_CHECK, {"context_id": "c", "approved": False, "block_reason": "require_approval", "policies": ["p"]}
    )


async def interrupted(platform, decider):
    waiting = asyncio.create_task(verdict(decider))
    await asyncio.to_thread(wait_until, lambda: platform.bodies(ROW))
    waiting.cancel()
    await asyncio.wait([waiting])


async def test_an_approved_tool_call_proceeds_and_its_row_is_logged_once(platform, axonflow, caplog):
    caplog.set_level(logging.INFO, "kitaru_adk")
    platform.on(ROW, row("pending"), row("pending"), row("approved"))
    assert await verdict(axonflow()) == "allow"
    assert platform.bodies(QUEUE) == [
        {
            "client_id": "loan-desk",
            "user_id": "u1",
            "original_query": "tool: lookup",
            "request_type": "adk-tool",
            "request_context": {"tool_name": "lookup", "tool_args": {"customer": "c-1"}},
            "triggered_policy_id": "p1",
            "triggered_policy_name": "P1",
            "trigger_reason": "require_approval",
            "severity": "high",
        }
    ]
    assert [request.method for request in platform.requests if request.path == ROW] == ["GET"] * 3
    [record] = [record for record in caplog.records if "row-1" in record.getMessage()]
    assert record.levelname == "INFO" and f"{platform.url}{ROW}/approve or /reject" in record.getMessage()


async def test_a_model_call_is_queued_too_and_a_row_may_come_bare(platform, axonflow):
    platform.on(QUEUE, row("pending")["data"])
    platform.on(ROW, row("approved")["data"])
    assert await verdict(axonflow(request_type="loans"), MODEL) == "allow"
    [body] = platform.bodies(QUEUE)
    assert (body["original_query"], body["request_type"], body["triggered_policy_name"]) == ("Hello", "loans", "p")


@pytest.mark.parametrize("reason", ["approval_required: big loan", "require_approval ", "REQUIRE_APPROVAL"])
async def test_any_other_reason_is_a_plain_deny(platform, axonflow, reason):
    platform.on(INPUT, (403, {"allowed": False, "block_reason": reason}))
    assert (await axonflow().decide(TOOL, context())).reason == f"[AxonFlow] {reason}"
    assert len(platform.requests) == 1


async def test_without_polling_it_denies_at_once_and_makes_no_row(platform, axonflow):
    assert [await verdict(axonflow(enable_hitl_polling=False), call) for call in (MODEL, TOOL)] == ["deny"] * 2
    assert len(platform.requests) == 2


@pytest.mark.parametrize(
    ("path", "reply", "cause"),
    [
        (ROW, row("rejected"), "was rejected"),
        (ROW, row("expired"), "has expired"),
        (ROW, row("overridden"), "was overridden"),
        (ROW, row("escalated"), "status is unknown"),
        (ROW, (500, row("approved")), "HTTP 500"),
        (QUEUE, (404, {}), "no approval could be requested"),
        (QUEUE, RESET, "no approval could be requested"),
        (QUEUE, row("pending", "../other"), "id is malformed"),
    ],
)
async def test_all_but_an_approval_denies_even_with_fail_open(platform, axonflow, path, reply, cause):
    platform.on(path, reply)
    decision = await axonflow(fail_open=True).decide(TOOL, context())
    assert decision.verdict == "deny" and cause in decision.reason


async def test_a_row_that_no_one_answers_denies(axonflow):
    decision = await axonflow(approval_max_wait_seconds=0.02).decide(TOOL, context())
    assert decision.reason == "[AxonFlow] require_approval: approval row-1 was not given within 0.02 s"


async def test_only_five_poll_failures_in_a_row_deny_and_the_breaker_stays_closed(platform, axonflow):
    platform.on(ROW, *[RESET] * 4, row("pending"), *[RESET] * 5, row("approved"))
    decider = axonflow(breaker_failure_threshold=1, fail_open=False)
    assert (await verdict(decider), len(platform.bodies(ROW))) == ("deny", 10)
    assert await verdict(decider) == "allow"


async def test_the_next_attempt_polls_the_same_row_and_spends_it_once(platform, axonflow):
    await interrupted(platform, axonflow())
    platform.on(ROW, row("approved"))
    platform.on(QUEUE, row("pending", "row-2"))
    platform.on(f"{QUEUE}/row-2", row("rejected", "row-2"))
    late = axonflow(approval_max_wait_seconds=0.001)
    assert (await verdict(late), len(platform.bodies(QUEUE))) == ("allow", 1)
    assert (await verdict(late), len(platform.bodies(QUEUE))) == ("deny", 2)


async def test_of_two_attempts_that_poll_one_row_only_one_proceeds(platform, axonflow, caplog):
    caplog.set_level(logging.INFO, "kitaru_adk")
    await interrupted(platform, axonflow())
    both = asyncio.gather(verdict(axonflow()), verdict(axonflow()))
    await asyncio.to_thread(wait_until, lambda: caplog.text.count("waits for approval") == 3)
    platform.on(ROW, row("approved"))
    assert sorted(await both) == ["allow", "deny"]


async def test_a_row_approves_only_the_arguments_that_it_shows(platform, axonflow):
    await interrupted(platform, axonflow())
    platform.on(ROW, row("approved"))
    platform.on(QUEUE, row("pending", "row-2"))
    platform.on(f"{QUEUE}/row-2", row("rejected", "row-2"))
    assert await verdict(axonflow(), dataclasses.replace(TOOL, args={"customer": "c-2"})) == "deny"

"""Audits arrive, in order, whatever becomes of the platform or the process."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import pytest

import kitaru_adk
from tests.governance.axonflow.calls import audit, verdict
from tests.governance.axonflow.platform import TOOL_AUDIT, USUAL, hang, reset_after
from tests.support.postgres import stored_bytes
from tests.support.processes import KILLED, Child, wait_until

pytestmark = pytest.mark.both_stores

OK = USUAL[TOOL_AUDIT]


def numbers(platform):
    return [body["input"]["number"] for body in platform.bodies(TOOL_AUDIT)]


def leave(platform, decider, *waiting):
    """Leave audits in the store, as a process does that ends during an outage."""
    platform.on(TOOL_AUDIT, (503, {}))
    asyncio.run(audit(decider, *waiting))
    assert not decider.flush(30)
    decider.close()
    for thread in threading.enumerate():
        if thread.name == "kitaru-adk-audits":
            thread.join(30)
    platform.on(TOOL_AUDIT, OK)
    platform.requests.clear()


@pytest.mark.parametrize("fault", [(503, {}), (401, {}), (429, {}), (200, b"<html>"), reset_after(b"")])
async def test_a_failed_audit_is_sent_again_before_any_later_one(platform, axonflow, fault, caplog):
    platform.on(TOOL_AUDIT, OK, fault, OK)
    await audit(axonflow(), 1, 2, 3)
    wait_until(lambda: 3 in numbers(platform))
    assert numbers(platform) == [1, 2, 2, 3]
    assert "will be sent again" in caplog.text


async def test_an_audit_that_is_refused_holds_up_no_other_and_is_kept(platform, axonflow, caplog):
    platform.on(TOOL_AUDIT, (400, {"error": "bad input"}), OK)
    decider = axonflow()
    await audit(decider, 1, 2)
    assert decider.flush(30) and numbers(platform) == [1, 2]
    assert "refused an audit (HTTP 400: bad input)" in caplog.text
    assert decider.flush(30, resend_refused=True) and numbers(platform) == [1, 2, 1]


def test_what_a_killed_process_was_sending_is_sent_by_the_next_ones_first_call(platform, axonflow):
    platform.on(TOOL_AUDIT, hang, OK)
    decider = axonflow(call_timeout_seconds=600)

    def work():
        asyncio.run(audit(decider, 1, 2))
        open("written", "w").close()
        signal.pause()

    child = Child(work)
    wait_until(lambda: numbers(platform) and os.path.exists("written"))
    os.kill(child.pid, signal.SIGKILL)
    assert child.result() == KILLED
    asyncio.run(verdict(decider))
    wait_until(lambda: 2 in numbers(platform))
    assert numbers(platform) == [1, 1, 2]


@pytest.mark.thorough(but=1)
def test_processes_that_share_a_store_send_each_audit_once_and_in_order(platform, axonflow):
    decider = axonflow()
    leave(platform, decider, *range(30))
    children = [Child(decider.flush, 30) for _ in range(2)]
    assert [decider.flush(30), *(child.result() for child in children)] == [True] * 3
    assert numbers(platform) == list(range(30))


EXITING = """
import asyncio, sys
from kitaru_adk.governance import AxonFlow, GateContext, GatedCall, Outcome
from kitaru_adk.store import open_store

decider, context = AxonFlow(sys.argv[1], call_timeout_seconds=600), GateContext(store=open_store(), read_state=None)
for number in range(4):
    asyncio.run(decider.report(GatedCall(kind="tool", name="t", args={"number": number}), Outcome(), context))
"""


@pytest.mark.thorough(but=1)
@pytest.mark.costly
def test_exit_sends_what_it_can_and_does_not_wait_for_a_platform_that_hangs(platform, axonflow):
    platform.on(TOOL_AUDIT, OK, OK, hang, OK)
    done = subprocess.run([sys.executable, "-c", EXITING, platform.url], capture_output=True, text=True, timeout=60)
    assert (done.returncode, numbers(platform)) == (0, [0, 1, 2])
    assert "The next process that uses the store sends them" in done.stderr
    assert axonflow(client_id=None).flush(30) and numbers(platform) == [0, 1, 2, 2, 3]


def test_audits_wait_sealed_and_go_out_under_the_new_secret_of_their_own_account(platform, axonflow, store):
    leave(platform, axonflow(), "4111-1111-1111-1111")
    assert b"4111-1111" not in stored_bytes(store)
    assert axonflow(client_id="another").flush(30) and platform.requests == []
    assert axonflow(client_secret="new").flush(30)
    assert [request.headers["Authorization"] for request in platform.requests] == ["Basic bG9hbi1kZXNrOm5ldw=="]


def test_audits_outlast_a_process_that_has_the_wrong_key(platform, axonflow, caplog):
    leave(platform, axonflow(), 1)
    kitaru_adk.configure(encryption_key="another")
    assert not (decider := axonflow()).flush(30)
    wait_until(lambda: "sealed with another key" in caplog.text)
    kitaru_adk.configure(encryption_key=None)
    assert decider.flush(30) and numbers(platform) == [1]

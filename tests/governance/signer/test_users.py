"""The signer, its agent and its approver as three OS users."""

import asyncio
import dataclasses
import json
import os
import pwd
from pathlib import Path

import pytest

from kitaru_adk.governance.authority import Report
from kitaru_adk.governance.os_users import name_of
from kitaru_adk.governance.signer.client import Refused
from tests.governance.signer.rig import (
    AGENT,
    APPROVER,
    as_user,
    become,
    bundle,
    decision_request,
    needs_other_users,
    refund_flow,
)
from tests.support.ledger import Ledger
from tests.support.processes import Child, wait_until


def answer(signer, user, *words):
    def prepare():
        import kitaru_adk.cli.approvals  # noqa: F401  the user may be unable to read this Python's library

        become(user)

    return signer.approvals(*words, "-o", "json", prepare=prepare)


def test_no_one_approves_their_own_request_but_they_may_reject_it(signer):
    approval_id = signer.start().ask()
    refused = signer.approvals("approve", approval_id)
    assert (refused.code, "and so cannot give it" in refused.err) == (1, True)
    item = signer.approvals("reject", approval_id, "-o", "json").json["item"]
    assert (item["status"], item["approver"]) == ("rejected", name_of(os.geteuid()))


@pytest.mark.costly
@needs_other_users
def test_an_ask_parks_a_flow_until_another_user_approves(signer):
    # Another user may be unable to read this Python's library, so a first run imports all that is needed.
    refund_flow(5, policy=signer.policy).run().wait()
    home = signer.folder / "agent"
    home.mkdir()
    os.chown(home, pwd.getpwnam(AGENT).pw_uid, -1)
    signer.start("--agent", AGENT, "--approver", APPROVER, "--approver", AGENT)

    def agent():
        become(AGENT)
        os.chdir(home)
        os.environ["KITARU_ADK_STORE"] = str(home / "store.db")
        for private in (signer.store, f"{signer.store}.key", f"{signer.store}-wal"):
            with pytest.raises(PermissionError):
                Path(private).read_bytes()
        handle = refund_flow(500, signer=signer.socket).run()
        Ledger().note(str(handle.status))
        return handle.wait(timeout=30)

    child, ledger = Child(agent), Ledger(home / "ledger.txt")
    try:
        wait_until(lambda: ledger.calls, timeout=15)
        (asked,) = answer(signer, APPROVER, "list").json["items"]
        assert (asked["args"], asked["requester"]) == ({"amount": 500}, AGENT)
        assert "cannot give it" in answer(signer, AGENT, "approve", asked["approval_id"]).json["error"]["message"]
        assert ledger.calls == ["waiting"]
        assert answer(signer, APPROVER, "approve", asked["approval_id"]).json["item"]["approver"] == APPROVER
    finally:
        said = child.result()
    assert (json.loads(said), ledger.calls) == ({"refunded": 500}, ["waiting", "refund 500"])
    verdict, records = bundle(signer, "refund-1")
    assert verdict["assurance"] == "signer"
    assert [record["approver"] for record in records if record["kind"] == "approval"] == [APPROVER]


@pytest.mark.costly
@needs_other_users
def test_an_agent_cannot_touch_what_is_another_users(signer):
    approval_id = signer.start("--agent", "0", "--agent", AGENT).ask()
    authority, theirs = signer.client, decision_request("wire")

    async def attempts():
        for attempt, cause in [
            (authority.decide(theirs), "belongs to another user"),
            (authority.record(Report(kind="outcome", call=theirs.call, status="ok")), "belongs to another user"),
            (authority.close("run-1"), "belongs to another user"),
            (authority.withdraw(approval_id), "by another user"),
            (authority.is_pending(approval_id), "by another user"),
        ]:
            with pytest.raises(Refused, match=cause):
                await attempt
        same_key = dataclasses.replace(theirs, call=dataclasses.replace(theirs.call, run_id="run-2"))
        return (await authority.decide(same_key)).approval_id

    signer.stop()
    signer.start("--agent", "0", "--agent", AGENT)  # a run's owner outlasts the process
    own_id = as_user(AGENT, lambda: asyncio.run(attempts()))
    assert own_id != approval_id
    assert [item["approval_id"] for item in answer(signer, AGENT, "list").json["items"]] == [own_id]
    for verb in ("show", "approve", "reject"):
        assert "by another user" in answer(signer, AGENT, verb, approval_id).json["error"]["message"]
    assert asyncio.run(authority.is_pending(approval_id))


@needs_other_users
def test_a_socket_that_a_user_may_not_open_is_no_outage(signer):
    signer.start("--agent", AGENT).folder.chmod(0o700)

    def ask():
        with pytest.raises(Refused, match="may not open"):
            signer.ask()
        return "refused"

    assert as_user(AGENT, ask) == "refused"

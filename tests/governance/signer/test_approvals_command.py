"""`kitaru-adk approvals`."""

import json
import os

import pytest

from kitaru_adk.governance.os_users import name_of
from tests.cli.terminal import cli
from tests.governance.signer.rig import refund_flow

pytestmark = pytest.mark.both_stores(on_request=True)


def approvals(*words):
    return cli("approvals", *words)


@pytest.fixture
def parked(signer):
    """A flow that an embedded gate has parked, and the id of its approval."""
    refund = refund_flow(500, policy=signer.policy)
    assert refund.run().status == "waiting"
    (item,) = approvals("list", "-o", "json").json["items"]
    return refund, item["approval_id"]


@pytest.mark.costly
def test_an_answer_on_the_store_says_how_to_go_on_and_stands(parked, ledger):
    refund, approval_id = parked
    assert "kitaru-adk executions resume refund-1" in approvals("approve", approval_id, "--comment", "Fine").out
    assert ledger.calls == []
    refused = approvals("reject", approval_id)
    assert (refused.code, "The first answer stands" in refused.err) == (1, True)
    assert json.loads(refund.run().get()) == {"refunded": 500}
    assert approvals("list").out == "There are no pending approvals.\n"
    (item,) = approvals("list", "--all", "-o", "json").json["items"]
    assert (item["approver"], item["comment"], item["used"]) == (name_of(os.geteuid()), "Fine", True)


def test_an_answer_to_the_wait_names_the_os_user_too(parked):
    assert cli("executions", "input", "refund-1", "--value", "true").code == 0
    assert approvals("show", parked[1], "-o", "json").json["item"]["approver"] == name_of(os.geteuid())


def test_resume_continues_the_parked_execution(parked, ledger):
    done = approvals("reject", parked[1], "--by", "ann", "--comment", "Fraud", "--resume", "-o", "json")
    item = done.json["item"]
    assert (done.code, item["approver"], item["execution"]["status"]) == (0, "ann", "completed")
    assert ("rejected: Fraud" in item["execution"]["result"], ledger.calls) == (True, [])


def test_arguments_are_shown_whole_and_only_as_text(signer):
    approval_id = signer.start().ask(note="\x1b[2J[red]\u202e\nstatus: fine", long="x" * 9000 + "END")
    shown, listed = signer.approvals("show", approval_id).out, signer.approvals("list").out
    assert all(text in shown for text in ("\\u001b[2J[red]\\u202e\\nstatus: fine", "xEND"))
    assert (len(listed.splitlines()), approval_id in listed) == (2, True)
    assert (shown + listed).replace("\n", "").isprintable()


@pytest.mark.parametrize("option", [["--by", "ann"], ["--resume"], ["--store", "other.db"]], ids=lambda o: o[0])
def test_an_option_that_a_signer_would_ignore_is_refused(signer, option):
    done = signer.approvals("approve", "abc", *option)
    assert (done.code, f"{option[0]} cannot be used with --signer" in done.err) == (2, True)


@pytest.mark.costly
@pytest.mark.sqlite
def test_a_missing_store_signer_or_approval_is_named(signer, store):
    assert approvals("list", "-o", "json").json["count"] == 0
    assert "There is no store" in approvals("approve", "abc").err
    assert not store.exists()
    assert "ID must be" in approvals("show", "\udcff").err
    assert "is not running" in signer.approvals("list", "-o", "json").json["error"]["message"]
    assert "There is no approval 'abc'" in signer.start().approvals("show", "abc").err

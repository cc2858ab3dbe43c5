"""What an agent does while its signer is away."""

import json
import os
import signal

import pytest

from kitaru_adk import KitaruStateError
from kitaru_adk.governance import Governance
from tests.governance.signer.rig import desk, refund_flow, turn

pytestmark = pytest.mark.both_stores(on_request=True)

ENDINGS = pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])


def test_the_model_reads_the_signers_denial(signer, ledger):
    said = turn(desk(Governance(signer=signer.start().socket), 5, 5000))
    assert (json.loads(said), ledger.calls) == ({"error": "Too much"}, ["refund 5"])


@ENDINGS
def test_a_closed_gate_runs_nothing_once_the_signer_is_gone(signer, ledger, ending):
    said = turn(desk(Governance(signer=signer.start().socket), 5, 6, during_refund=lambda: signer.stop(ending)))
    assert ledger.calls == ["refund 5"]
    assert "is not running" in said


@ENDINGS
def test_an_open_gate_runs_every_call_and_warns_of_each(signer, ledger, caplog, ending):
    governance = Governance(signer=signer.start().socket, fail_open=True)
    said = turn(desk(governance, 5, 5000, 5001, during_refund=lambda: signer.child and signer.stop(ending)))
    assert (json.loads(said), ledger.calls) == ({"refunded": 5001}, ["refund 5", "refund 5000", "refund 5001"])
    assert caplog.text.count("The tool 'refund' runs with no policy and no evidence") == 2
    assert caplog.text.count("The model 'scripted' runs with no policy and no evidence") == 3


def test_a_refusal_denies_even_in_open_mode(signer, ledger):
    signer.start("--agent", str(os.geteuid() + 1))
    assert "may not act as an agent" in turn(desk(Governance(signer=signer.socket, fail_open=True), 5))
    assert ledger.calls == []


@pytest.mark.parametrize("fail_open", [False, True])
def test_an_outage_never_stands_in_for_an_approval(signer, ledger, fail_open):
    refund = refund_flow(500, signer=signer.start().socket, fail_open=fail_open)
    assert refund.run().status == "waiting"
    signer.stop()
    assert (refund.run().status, ledger.calls) == ("waiting", [])


def test_an_answer_in_the_agents_own_store_is_no_approval(signer, ledger, client):
    refund = refund_flow(500, signer=signer.start().socket)
    refund.run()
    with pytest.raises(KitaruStateError, match=f"approvals approve .* --signer {signer.socket}"):
        client.executions.input("refund-1", wait="approve_refund", value=True)
    assert (refund.run().status, ledger.calls) == ("waiting", [])

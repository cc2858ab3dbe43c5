"""What each format stored, on google-adk 2.12, opens and goes on. Never record these files again."""

from decimal import Decimal
from pathlib import Path

import pytest

from kitaru_adk import configure
from kitaru_adk.governance.evidence import Evidence, verify
from kitaru_adk.testing import replay_export
from tests.cli.terminal import cli
from tests.release import shop
from tests.release.conftest import FORMAT_1, FORMAT_2
from tests.support.processes import wait_until

pytestmark = pytest.mark.both_stores(every_case=True)

RECEIPT = shop.Receipt(text="{'refunded': 140, 'order': 'A-17', 'token': 12}", total=Decimal(140))


@pytest.fixture(params=[FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def recorded(request):
    return request.param


def test_the_store_opens_whole(released, client):
    listed = client.executions.list(flow="shop_refund") + client.executions.list(flow="every_type")
    assert {execution.exec_id: execution.status for execution in listed} == {
        "values": "completed",
        "completed": "completed",
        "whole-turn": "completed",
        "failed": "failed",
        "crashed": "running",
        "parked": "waiting",
        "asking": "waiting",
        "governed": "completed",
    }
    assert client.executions.get("completed").result == RECEIPT
    values = client.executions.get("values").result
    assert values == shop.VALUES
    assert repr({**values, "sets": None}) == repr({**shop.VALUES, "sets": None})
    assert client.executions.get("failed").failure.message == "The mail server is away"
    assert cli("store", "check").code == 0


@pytest.mark.parametrize("exec_id", ["values", "completed", "whole-turn"])
def test_a_replay_finds_every_key_and_runs_nothing(released, client, ledger, exec_id):
    assert client.executions.replay(exec_id).result == client.executions.get(exec_id).result
    assert ledger.calls == []


def test_the_failed_execution_retries_only_what_failed(released, client, ledger):
    assert client.executions.retry("failed").result == RECEIPT
    assert ledger.calls == ["send_receipt"]


def test_the_turn_that_crashed_goes_on_with_the_same_idempotency_key(recorded, released, client, ledger):
    wait_until(lambda: client.executions.get("crashed").crashed)
    assert client.executions.resume("crashed").result == RECEIPT
    assert ledger.calls == ["refund", "model", "send_receipt"]
    assert Path("idempotency-key").read_text() == (recorded / f"{released}-idempotency-key.txt").read_text()


@pytest.mark.parametrize(("exec_id", "wait"), [("parked", "confirm_refund"), ("asking", "approve_refund")])
def test_a_parked_execution_takes_its_answer(released, client, ledger, exec_id, wait):
    client.executions.input(exec_id, wait=wait, value=True)
    assert client.executions.resume(exec_id).result == RECEIPT
    assert ledger.calls == ["refund", "model", "send_receipt"]


def test_the_stored_evidence_verifies_and_its_vault_opens(released):
    Evidence().pin_key("keys.json")
    Evidence().export("governed", to="run.zip")
    assert verify("run.zip", trust="keys.json").integrity == "verified"
    assert {"amount": 140} in [opening.content for opening in Evidence().reveal("governed")]


def test_the_export_imports_and_replays(recorded, client, ledger):
    configure(secret_state_keys=["token"])
    export = recorded / "export.jsonl.gz"
    assert client.executions.import_(export).failure.message == "The mail server is away"
    with pytest.raises(ConnectionError, match="mail server"):
        replay_export(shop.shop_refund, export)
    assert ledger.calls == []


@pytest.mark.sqlite
def test_the_export_is_known_to_be_the_same_as_the_execution_that_it_came_from(recorded, released, client):
    assert client.executions.import_(recorded / "export.jsonl.gz").exec_id == "failed"


@pytest.mark.sqlite
def test_the_evidence_bundle_verifies():
    found = verify(FORMAT_1 / "evidence.zip", trust=FORMAT_1 / "evidence-keys.json")
    assert (found.run_id, found.integrity) == ("governed", "verified")
    assert found.kinds["approval"] and found.contents


@pytest.mark.parametrize("recorded", [FORMAT_2])
def test_a_parent_finds_its_parked_child_and_the_message_that_was_kept_for_it(released, client, ledger):
    [child] = client.executions.get("parent").children
    client.executions.input(child.exec_id, wait="size", value="large")
    client.executions.resume(child.exec_id)
    assert client.executions.resume("parent").result == ["large", "paid"]
    assert ledger.calls == []


@pytest.mark.parametrize("recorded", [FORMAT_2])
def test_a_served_turn_that_crashed_goes_on_at_the_same_request(recorded, released, ledger):
    assert shop.serve_refund() == RECEIPT.text
    assert ledger.calls == ["refund", "model"]

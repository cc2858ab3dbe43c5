"""Names of our own code that format 1 stored still lead to that code, wherever it has moved."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest

from kitaru_adk import KitaruDivergenceError
from tests.release import names
from tests.release.conftest import FORMAT_1


@pytest.fixture(autouse=True)
def recorded(store):
    store.write_bytes(gzip.decompress((FORMAT_1 / "names.db.gz").read_bytes()))


@pytest.mark.costly
def test_an_agent_folders_execution_finds_its_flow_by_its_module(client, monkeypatch):
    monkeypatch.setenv("ADK_DISABLE_LOCAL_STORAGE", "1")
    names.write_agent_folder()
    client.executions.input("folder", wait="confirm_refund", value=True)
    subprocess.run([sys.executable, "-m", "kitaru_adk", "executions", "resume", "folder"], check=True)
    assert client.executions.get("folder").result == "Refunded."


def test_values_and_errors_come_back_as_our_classes_and_match_their_slots(client, ledger):
    Path("message").write_text("Hello")
    client.executions.input("names", wait="go_on", value=True)
    assert client.executions.resume("names").result == [
        *("ADKRunResult", "Usage", "PendingWait", "Checkpoint", "ExecutionStatus", "Spending", "Deletion"),
        *("UnstorableError", "KitaruStateError"),
    ]
    assert ledger.calls == []


@pytest.mark.costly
def test_a_streamed_turn_is_known_by_its_tasks_name_so_another_message_diverges(client, ledger):
    Path("message").write_text("Goodbye")
    client.executions.input("names", wait="go_on", value=True)
    with pytest.raises(KitaruDivergenceError, match="Goodbye"):
        client.executions.resume("names")
    assert ledger.calls == []

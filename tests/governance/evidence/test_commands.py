import subprocess
import sys
from pathlib import Path

import pytest

from kitaru_adk import current_execution_id, flow
from tests.cli.terminal import cli
from tests.governance.evidence.runs import BUNDLE, KEYS, Writer, exported, rezip

pytestmark = pytest.mark.both_stores


@flow
def recorded():
    Writer(current_execution_id(), vault=True).add(result="\x1b[2J[bold]hello").close()


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_run_is_exported_verified_revealed_and_erased():
    exec_id = recorded.run().exec_id
    assert cli("evidence", "keys", "--to", KEYS).code == 0
    assert cli("evidence", "export", exec_id[:-2], "--to", BUNDLE, "-o", "json").json["item"]["run_id"] == exec_id
    passed = cli("evidence", "verify", BUNDLE, "--trust", KEYS, "-o", "json").json["item"]
    assert (passed["integrity"], passed["assurance"], passed["records"]) == ("verified", "same-process", 2)
    shown = cli("evidence", "reveal").out
    assert "[bold]hello" in shown and "\x1b" not in shown
    (opening,) = cli("evidence", "reveal", "--seq", 1, "-o", "json").json["items"]
    assert (opening["run_id"], opening["content"]) == (exec_id, "\x1b[2J[bold]hello")
    assert "erasing takes no prefix" in cli("evidence", "erase", exec_id[:-2]).err
    assert cli("evidence", "erase", exec_id, "-o", "json").json["item"]["erased"] == 1
    last = cli("evidence", "last")
    assert last.code == 0 and "5 (1 decision, 1 close, 2 reveal, 1 erase)" in last.out


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_verifying_needs_neither_a_store_nor_adk():
    Writer().add().close()
    exported()
    words = ["evidence", "verify", BUNDLE, "--trust", KEYS, "--store", "absent/store.db"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "kitaru_adk", *words], capture_output=True)
    assert done.returncode == 0 and b"verified" in done.stdout
    assert b"google" not in done.stderr and not Path("absent").exists()


def test_a_failed_verification_exits_with_1_and_a_missing_file_with_2():
    Writer().add().close()
    rezip(exported(), ("\x1b[2J", b""))
    failed = cli("evidence", "verify", BUNDLE, "--trust", KEYS, "-o", "json")
    assert (failed.code, failed.json["error"]["type"]) == (1, "EvidenceError")
    assert cli("evidence", "verify", "absent.zip", "--trust", KEYS).code == 2


@pytest.mark.sqlite
def test_a_mistaken_command_creates_and_overwrites_nothing(store):
    assert "There is no store" in cli("evidence", "last").err and not store.exists()
    Writer().add().close()
    (notes := Path("notes.txt")).write_text("mine")
    for words in (["export", "--to", notes], ["keys", "--to", notes], ["export", "--to", "absent/run.zip"]):
        assert cli("evidence", *words).code == 2
    assert notes.read_text() == "mine"
    assert "no evidence of run 'ru'" in cli("evidence", "erase", "ru").err

"""A store that cannot be used says why, in the library and on the command line, and loses nothing."""

import os
import resource
import sqlite3
import tempfile
from pathlib import Path

import pytest

from kitaru_adk import KitaruBackendError, KitaruClient, checkpoint, flow, wait
from kitaru_adk.store import open_store
from kitaru_adk.store.sqlite import database as sqlite
from tests.cli.terminal import executions
from tests.store.test_store import sql
from tests.support.ledger import Ledger
from tests.support.processes import in_child

NOBODY = 65534


@checkpoint
def fetch(size):
    Ledger().note(f"fetch {size}")
    return "x" * size


@flow(name="store_job")
def job():
    fetch(2000)
    wait(name="go")
    return len(fetch(2_000_000))


def park(path):
    """Leave a waiting execution in a store that no process has open."""
    in_child(lambda: job.with_options(exec_id="j", store=path).run().exec_id)
    sql(path, "PRAGMA wal_checkpoint(TRUNCATE)")


def assert_refused(cause, *words, **options):
    run = executions(*words, "-o", "json", **options)
    assert (run.code, run.json["error"]["type"]) == (1, "KitaruBackendError")
    assert cause in run.json["error"]["message"]


def assert_nothing_was_lost(path):
    run = executions("input", "j", "--wait", "go", "--value", 1, "--resume", "--store", path, "-o", "json")
    assert run.json["item"]["result"] == 2_000_000
    assert Ledger().counts["fetch 2000"] == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_text("just some notes\n" * 50), "not a SQLite database"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff")), "corrupt"),
        (lambda path: os.truncate(path, 6000), "corrupt"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "newer release"),
        (lambda path: sql(path, "PRAGMA application_id = 5"), "another program"),
    ],
)
def test_an_unreadable_store_is_named_and_left_as_it_is(store, damage, cause):
    park(store)
    damage(store)
    before = store.read_bytes()
    assert_refused(cause, "list")
    with pytest.raises(KitaruBackendError, match=cause):
        KitaruClient().executions.list()
    assert store.read_bytes() == before


def test_a_directory_is_not_a_store(tmp_path):
    assert_refused("is a directory", "list", "--store", tmp_path)


def test_a_damaged_value_is_noticed(store):
    park(store)
    sql(store, "UPDATE blobs SET data = CAST('\"other\"' AS BLOB)")
    assert_refused("damaged", "resume", "j")


def test_a_locked_store_can_be_read_and_refuses_writes(store, monkeypatch):
    park(store)
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT_SECONDS", 0.1)
    holders = []

    def lock():
        holders.append(sqlite3.connect(store))
        holders[0].execute("BEGIN IMMEDIATE")

    assert executions("get", "j", prepare=lock).code == 0
    assert_refused("locked", "cancel", "j", prepare=lock)
    assert_nothing_was_lost(store)


@pytest.mark.parametrize(
    "fill",
    [
        lambda: open_store().database.read(lambda db: db.execute("PRAGMA max_page_count = 100").fetchall()),
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
    ],
)
def test_a_full_store_leaves_the_execution_to_be_resumed(store, fill):
    park(store)
    assert_refused("full", "input", "j", "--value", 1, "--resume", prepare=fill)
    assert_nothing_was_lost(store)


def test_a_read_only_store_says_so():
    def be_an_ordinary_user():
        import kitaru_adk.cli.executions  # noqa: F401  (Python's own files may be closed to that user)

        if os.geteuid() == 0:
            os.seteuid(NOBODY)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "store.db")
        park(path)
        path.chmod(0o444)
        path.parent.chmod(0o555)
        assert_refused("read-only", "cancel", "j", "--store", path, prepare=be_an_ordinary_user)
        path.parent.chmod(0o700)
        path.chmod(0o600)
        assert_nothing_was_lost(path)

"""What happens around a store while it is in use: backups, clocks, deletions, lost keys and full disks."""

import errno
import fcntl
import os
import resource
import runpy
import secrets
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kitaru_adk
from kitaru_adk import KitaruBackendError, KitaruError, checkpoint, configure, disk, flow
from kitaru_adk.store import open_store
from kitaru_adk.store.sqlite import byte_locks
from tests.client.retention.parts import hold, let_go, sql, start_held
from tests.support.ledger import Ledger
from tests.support.processes import Child, die, in_child, wait_until


def charging(during_second=lambda: None, **options):
    """A flow of three calls."""

    @checkpoint
    def charge(number):
        if Ledger().note(f"charge {number}") == 1 and number == 2:
            during_second()

    @flow(name="hazards_order")
    def order():
        for number in (1, 2, 3):
            charge(number)
        return "done"

    return order.with_options(exec_id="o", **options)


ONCE_EACH = ["charge 1", "charge 2", "charge 3"]


@pytest.mark.parametrize("system", ["linux", "other"])
def test_an_owner_that_copies_its_store_keeps_its_execution_until_it_dies(store, client, monkeypatch, system):
    def back_up():
        for file in store.parent.glob(f"{store.name}*"):
            shutil.copy(file, f"backup-{file.name}")
        hold("copied")

    if system == "other":
        monkeypatch.setattr(byte_locks, "ARE_SAFE_FROM_COPYING", False)
    owner = start_held("copied", lambda: charging(back_up).run())
    assert charging().run().status == "running"
    os.kill(owner.pid, signal.SIGKILL)
    owner.result()
    assert client.executions.get("o").crashed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks that outlast a copy")
def test_what_an_owner_records_after_copying_its_store_is_kept(store, client):
    def back_up():
        for file in store.parent.glob(f"{store.name}*"):
            shutil.copy(file, f"backup-{file.name}")
        hold("copied")

    owner = start_held("copied", lambda: charging(back_up).run() and die())
    sql(store, "SELECT 1 FROM executions")  # if it took itself for the last to close the store, it would remove the log
    let_go("copied", owner)
    assert client.executions.get("o").result == "done"


@pytest.mark.costly
def test_the_last_process_to_close_a_store_still_folds_its_log_into_the_file(store):
    in_child(lambda: charging().run().get())
    subprocess.run([sys.executable, "-c", "import kitaru_adk; kitaru_adk.KitaruClient().executions.list()"], check=True)
    assert not Path(f"{store}-wal").exists()


def test_a_child_process_does_not_keep_its_dead_parents_execution(client):
    def fork_and_die():
        if os.fork() == 0:
            try:
                hold("orphan")
            finally:
                os._exit(0)
        wait_until(Path("orphan.held").exists)
        die()

    configure(lease_seconds=600)
    owner = start_held("orphan", lambda: charging(fork_and_die).run())
    try:
        wait_until(lambda: client.executions.get("o").crashed)
    finally:
        let_go("orphan", owner)


@pytest.mark.both_stores
def test_a_jump_of_the_clock_takes_nothing_from_a_live_owner(ledger, monkeypatch):
    configure(lease_seconds=600)
    owner = start_held("owner", lambda: charging(lambda: hold("owner")).run().get())
    database = open_store().database
    monkeypatch.setattr(database, "now", lambda: time.time() + 86400)
    assert charging().run().status == "running"
    assert (let_go("owner", owner), ledger.calls) == ("done", ONCE_EACH)


def test_a_frozen_owner_is_replaced_although_the_clock_has_jumped_back(client, monkeypatch):
    def freeze():
        open_store().database.read(lambda db: os.kill(os.getpid(), signal.SIGSTOP))  # outside any renewal

    configure(lease_seconds=0.2)
    owner = Child(lambda: charging(freeze).run())
    try:
        wait_until(lambda: Ledger().counts["charge 2"])
        monkeypatch.setattr(open_store().database, "now", lambda: time.time() - 86400)
        wait_until(lambda: client.executions.get("o").crashed)
        assert charging().run().get() == "done"
    finally:
        os.kill(owner.pid, signal.SIGKILL)
        owner.result()


@pytest.mark.parametrize(
    "mishap",
    [
        os.remove,
        lambda store: os.rename(store, "elsewhere.db"),
        lambda store: os.replace("other.db", store),
        lambda store: shutil.copyfile("other.db", store),
        lambda store: os.truncate(store, 0),
    ],
    ids=["deleted", "moved", "replaced", "overwritten", "emptied"],
)
def test_a_store_that_goes_stops_its_flow_before_the_next_call(store, ledger, mishap):
    def run():
        with pytest.raises(KitaruBackendError, match="deleted, moved or replaced"):
            charging(lambda: mishap(store)).run()

    in_child(lambda: flow(name="other")(lambda: 1).with_options(store="other.db").run().get())
    sql(Path("other.db"), "PRAGMA wal_checkpoint(TRUNCATE)")
    in_child(run)
    assert ledger.calls == ONCE_EACH[:2]


@pytest.mark.both_stores
def test_a_store_that_is_set_back_stops_its_flow_before_the_next_call(store, ledger):
    with pytest.raises(KitaruBackendError, match="earlier copy"):
        charging(lambda: sql(store, "DELETE FROM checkpoints")).run()
    assert ledger.calls == ONCE_EACH[:2]


def test_checkpoints_of_the_log_and_a_touch_are_no_replacement(store):
    @checkpoint
    def step(number):
        sql(store, f"PRAGMA wal_checkpoint({('PASSIVE', 'TRUNCATE', 'RESTART')[number % 3]})")
        if number % 2:
            os.utime(store, (number, number))
        return secrets.token_hex(5000)

    assert len(flow(lambda: [step(number) for number in range(12)]).run().get()) == 12


def test_once_a_full_disk_is_freed_the_same_call_goes_on_in_the_same_process(store, ledger):
    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def run():
        configure(lease_seconds=600)
        order = charging(lambda: limit(os.path.getsize(f"{store}-wal")))
        with pytest.raises(KitaruBackendError, match="full"):
            order.run()
        limit(resource.RLIM_INFINITY)
        return order.run().status

    assert in_child(run) == "completed"
    assert ledger.counts == {"charge 1": 1, "charge 2": 2, "charge 3": 1}


@flow(name="hazards_login")
def login(session):
    return session


def seal(exec_id):
    """In a process of its own. Gives the error's text, if there is one."""

    def run():
        configure(secret_state_keys=["token"])
        try:
            login.with_options(exec_id=exec_id).run({"token": exec_id})
        except KitaruError as error:
            return str(error)

    return in_child(run)


@pytest.fixture
def key_file(store, monkeypatch):
    monkeypatch.delenv("KITARU_ADK_KEY", raising=False)
    return Path(f"{store}.key")


def test_a_lost_key_is_not_replaced_and_serves_again_when_it_is_back(key_file):
    assert seal("old") is None
    key_file.rename("saved")
    assert "Put it back" in seal("new") and not key_file.exists()
    key_file.write_text("the key of another store")
    assert "sealed with another key" in seal("new")
    Path("saved").replace(key_file)
    assert seal("new") is None
    opened = open_store()
    assert [opened.load(opened.executions.get(name).result)["token"] for name in ("old", "new")] == ["old", "new"]


def test_a_key_that_is_no_longer_supplied_is_not_replaced_by_a_file(key_file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KITARU_ADK_KEY", "supplied")
        assert seal("old") is None
    assert "KITARU_ADK_KEY" in seal("new") and not key_file.exists()


@pytest.mark.both_stores
def test_another_key_that_is_supplied_on_purpose_is_taken_with_a_warning(caplog):
    configure(secret_state_keys=["token"])
    for key in ("first", "first", "second", "second"):
        configure(encryption_key=key)
        assert login.run({"token": key}).get() == {"token": key}
    assert caplog.text.count("sealed with another key") == 1


@pytest.mark.parametrize(("failure", "syncs"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"])])
def test_where_there_is_a_full_sync_it_is_used(monkeypatch, failure, syncs):
    def control(descriptor, command):
        asked.append({51: "full"}[command])
        if failure:
            raise OSError(failure, os.strerror(failure))

    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: asked.append("plain"))
    disk.sync_file(0)
    assert asked == syncs


def test_sqlite_is_told_to_use_the_full_sync_too():
    assert open_store().database.read(lambda db: db.execute("PRAGMA fullfsync").fetchall()) == [(1,)]


def test_an_old_sqlite_is_named_before_a_file_is_made(store, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(KitaruBackendError, match=r"SQLite 3\.34\.1.*3\.35"):
        charging().run()
    assert not store.exists()


def test_windows_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"Windows.*WSL"):
        patch.setattr(sys, "platform", "win32")
        runpy.run_path(kitaru_adk.__file__)


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
@pytest.mark.parametrize("length", [3000, 20_000])
def test_a_tag_too_long_for_postgresql_is_named(client, ledger, length):
    with pytest.raises(KitaruBackendError, match=r"a tag.* too long"):
        charging(tags=[secrets.token_urlsafe(length)]).run()
    assert (client.executions.list(), ledger.calls) == ([], [])

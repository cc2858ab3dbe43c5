import contextlib
import multiprocessing
import sqlite3

import pytest

from kitaru_adk import KitaruBackendError, KitaruClient, configure, flow
from kitaru_adk.store import open_store
from kitaru_adk.store.attempts import Superseded
from kitaru_adk.store.records import Batch, Ending, ExecutionRecord, ExecutionStatus, Lease
from tests.support.processes import Child

pytestmark = pytest.mark.both_stores


@flow(name="store_echo")
def echo(value):
    return value


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_only_the_newest_epoch_may_write():
    configure(lease_seconds=0.001)  # a server that has just started gives owners this long to come back
    store, values = open_store(), dict.fromkeys(["tags", "reference", "options", "inputs"], "[]")
    new = ExecutionRecord(exec_id="e", chosen=True, flow="f", status="running", started_at=0, **values)
    first = store.attempts.create(new, {}, (), lease_seconds=-1)
    second = store.attempts.claim(first, lease_seconds=60)
    assert (first.epoch, second.epoch) == (1, 2)
    assert store.attempts.claim(second, lease_seconds=60) is None
    store.attempts.write(Lease(first.number, "e", 2), Batch(metadata='"new"'))
    with pytest.raises(Superseded):
        store.attempts.write(Lease(first.number, "e", 1), Batch(metadata='"old"'))
    with pytest.raises(Superseded):
        store.attempts.end(Lease(first.number, "e", 1), Batch(), Ending(ExecutionStatus.FAILED))
    assert (store.executions.get("e").status, store.executions.get("e").metadata) == ("running", '"new"')


@pytest.mark.sqlite
def test_a_store_upgraded_by_another_process_takes_no_more_writes(store):
    echo.run(1)
    sql(store, "PRAGMA user_version = 99")
    with pytest.raises(KitaruBackendError, match="newer release"):
        echo.run(2)
    assert sql(store, "SELECT count(*) FROM executions") == [(1,)]


@pytest.mark.sqlite
def test_many_processes_can_create_one_store_at_once(tmp_path):
    open_store()  # so that the children have nothing to import, and really race
    path, barrier = tmp_path / "new" / "shared.db", multiprocessing.get_context("fork").Barrier(8)

    def run(number):
        barrier.wait()
        return echo.with_options(store=path).run(number).get()

    assert [child.result() for child in [Child(run, number) for number in range(8)]] == list(range(8))
    assert len(KitaruClient(path).executions.list()) == 8


@pytest.mark.sqlite
def test_an_empty_file_becomes_a_private_store(store):
    store.touch(0o644)
    echo.run(1)
    assert store.stat().st_mode & 0o777 == 0o600

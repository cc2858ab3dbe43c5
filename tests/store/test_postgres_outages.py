"""Connections, servers and owners that fail in the middle of things."""

import asyncio
import contextvars
import itertools
import os
import signal
import threading
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from kitaru_adk import KitaruBackendError, KitaruStateError, checkpoint, configure, flow, probes
from kitaru_adk.store import open_store
from kitaru_adk.store.governance import outbox
from kitaru_adk.store.postgres import connections
from kitaru_adk.store.postgres import database as dialect
from tests.support.ledger import Ledger
from tests.support.postgres import PASSWORD, query
from tests.support.processes import Child, wait_until

pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)


@checkpoint
def step(number):
    Ledger().note(f"step {number}")
    return number


def steps(between=lambda: None):
    @flow(name="steps")
    def job():
        first = step(1)
        between()
        return first + step(2)

    return job.with_options(exec_id="j")


def note():
    """A write that would show if it were made twice."""
    database = open_store().database
    return database.write(lambda db: outbox.add(db, "notes", "once", 0) or "written")


def test_a_flow_outlasts_dropped_connections(proxy, ledger):
    assert steps(proxy.drop_connections).run().get() == 3
    assert ledger.counts == {"step 1": 1, "step 2": 1}


@pytest.mark.parametrize("fault", ["reply lost", "never arrives", "late"])
def test_a_commit_whose_outcome_is_unknown_is_applied_once(store, proxy, monkeypatch, fault):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3 if fault == "never arrives" else 30)
    open_store()
    faults = [fault]
    proxy.on_commit = lambda: faults and faults.pop()

    def deliver_once_it_is_asked_about():
        wait_until(lambda: query(store, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        proxy.deliver()

    if fault == "late":
        threading.Thread(target=deliver_once_it_is_asked_about).start()
    assert note() == "written"
    assert (faults, query(store, "SELECT message FROM outbox")) == ([], [("once",)])


def test_a_flow_that_gets_no_reply_to_any_commit_runs_each_call_once(proxy, client, ledger):
    open_store()
    commits = itertools.count()
    proxy.on_commit = lambda: next(commits) >= 0 and "reply lost"
    assert steps().run().get() == 3
    assert next(commits) >= 6 and ledger.counts == {"step 1": 1, "step 2": 1}
    assert [execution.status for execution in client.executions.list()] == ["completed"]


@pytest.mark.costly
async def test_an_async_flow_outlasts_a_restart_and_its_loop_goes_on(postgres, ledger):
    @checkpoint
    async def crash_the_server():
        ledger.note("crash")
        postgres.stop()
        # Only a loop that is not held up by this call's commit can bring the server back.
        asyncio.get_running_loop().call_later(0.2, postgres.start)
        return 1

    @flow
    async def job():
        return await crash_the_server() + 1

    assert await (await job.run_async()).wait_async() == 2
    assert ledger.counts == {"crash": 1}


def test_after_a_restart_an_owner_has_a_whole_lease_to_come_back(store, postgres, client, ledger):
    configure(lease_seconds=60)

    def outage():
        query(store, "UPDATE executions SET lease_until = 1, lease_seconds = 0")  # as after a long outage
        postgres.stop()
        postgres.start()
        opened = open_store()
        assert opened.attempts.claim(opened.executions.get("j"), 60) is None
        configure(lease_seconds=0.001)
        assert not opened.executions.has_live_owner(opened.executions.get("j"))

    assert steps(outage).run().get() == 3
    assert ledger.counts == {"step 1": 1, "step 2": 1}


def test_an_outage_that_lasts_is_named_and_loses_nothing(store, proxy, ledger, caplog):
    def cut_off():
        patch.setattr(dialect, "OUTAGE_SECONDS", 0.1)
        patch.setattr(dialect, "_CONNECTION_WAIT_SECONDS", 0.1)
        proxy.close()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KitaruBackendError, match="no connection") as raised:
        steps(cut_off).run()
    assert PASSWORD not in "".join(traceback.format_exception(raised.value)) + caplog.text
    assert caplog.text.count("error connecting") <= 1
    query(store, "UPDATE executions SET lease_until = 1, lease_seconds = 0")
    configure(store=store, lease_seconds=0.1)
    assert steps().run().get() == 3
    assert ledger.counts == {"step 1": 1, "step 2": 1}


@pytest.mark.costly
def test_an_owner_paused_inside_a_transaction_is_replaced_and_writes_nothing(store, client, monkeypatch, ledger):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    configure(lease_seconds=0.2)

    def pause(point):
        if point == "before commit" and ledger.counts.get("step 1"):
            probes.observer = None
            ledger.note("paused")
            os.kill(os.getpid(), signal.SIGSTOP)

    def first_owner():
        probes.observer = pause
        with pytest.raises(KitaruStateError, match="taken over"):
            steps().run()

    paused = Child(first_owner)
    try:
        wait_until(lambda: ledger.counts.get("paused") and client.executions.latest().crashed)
        assert steps().run().get() == 3
        written = query(store, "SELECT * FROM checkpoints ORDER BY id")
    finally:
        os.kill(paused.pid, signal.SIGCONT)
    assert paused.result() is None
    assert query(store, "SELECT * FROM checkpoints ORDER BY id") == written
    assert ledger.counts == {"step 1": 2, "paused": 1, "step 2": 1}


@pytest.mark.parametrize("skew", [-86400, 86400])
def test_leases_go_by_the_servers_clock(store, monkeypatch, skew):
    def look():
        ((left,),) = query(store, "SELECT lease_until - date_part('epoch', now()) FROM executions")
        opened = open_store()
        assert 0 < left < 11 and opened.attempts.claim(opened.executions.get("j"), 10) is None

    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + skew)
    assert steps(look).run().get() == 3


def test_a_process_that_only_reads_keeps_to_the_servers_clock(monkeypatch):
    opened = open_store()
    monkeypatch.setattr(dialect, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
    opened.executions.continuable()
    assert abs(opened.database.now() - time.time()) < 60


def test_one_stores_outage_costs_no_lease_in_another(proxy, tmp_path):
    configure(lease_seconds=0.2)
    other = tmp_path / "other.db"

    @flow
    def outlast_a_lease():
        first = open_store(other).executions.get("k").lease_until
        wait_until(lambda: open_store(other).executions.get("k").lease_until > first + 0.2, timeout=4)

    def hang_the_heartbeat():
        is_stuck, is_over = threading.Event(), threading.Event()
        proxy.on_commit = lambda: is_stuck.set() or (is_over.wait() and None)
        try:
            assert is_stuck.wait(30)
            run = outlast_a_lease.with_options(store=other, exec_id="k").run
            ThreadPoolExecutor(1).submit(contextvars.Context().run, run).result().get()  # as no child of this flow
        finally:
            is_over.set()

    assert steps(hang_the_heartbeat).run().get() == 3

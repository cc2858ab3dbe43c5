"""Three workers, ADK flows, and what happens when one of them goes."""

import signal
import time

import pytest

from kitaru_adk import KitaruExecutionError
from kitaru_adk.store import open_store
from tests.support.processes import KILLED, wait_until
from tests.workers import flows
from tests.workers.flows import ORDER_CALLS

both_stores = pytest.mark.both_stores


def calls(tag, *names):
    return [f"{tag} {name}" for name in names]


def freeze(worker):
    """Between two of its writes: a process that is stopped inside one keeps SQLite's only write lock."""

    def stop(db):
        worker.signal(signal.SIGSTOP)
        time.sleep(0.05)

    open_store().database.write(stop)


def everything_stored(exec_id):
    executions = open_store().executions
    record = executions.get(exec_id)
    return record, executions.checkpoints(record.number), executions.entries(record.number)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_after_a_kill_another_worker_repeats_only_the_call_in_flight(fleet, ledger):
    fleet.start_many()
    flows.hold("A charge")
    handle = flows.order.submit("A")
    fleet.holding("A charge").kill()
    flows.release("A charge")
    assert handle.wait(timeout=15) == "Shipped."
    assert ledger.calls == calls("A", *ORDER_CALLS[:4], *ORDER_CALLS[3:])


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_a_worker_that_was_stopped_and_replaced_starts_no_call_and_writes_nothing(fleet, ledger, monkeypatch):
    monkeypatch.setenv("KITARU_ADK_LEASE_SECONDS", "1")
    sleeper = fleet.start()
    flows.hold("A charge")
    handle = flows.order.submit("A", "sqlite")
    fleet.holding("A charge")
    freeze(sleeper)
    others = fleet.start_many(2)
    flows.release("A charge")
    assert handle.wait(timeout=15) == "Shipped."
    before = ledger.calls, everything_stored(handle.exec_id), flows.stored_session("A")

    sleeper.signal(signal.SIGCONT)
    wait_until(lambda: "was taken over by another process" in sleeper.log)
    assert (ledger.calls, everything_stored(handle.exec_id), flows.stored_session("A")) == before
    assert sleeper.pid not in flows.pids("A model 3") + flows.pids("A ship")

    for worker in others:
        worker.kill()
    assert flows.steps.submit("B").wait(timeout=15) == 2  # it is still a worker


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_an_approval_given_while_every_worker_is_down_is_acted_on_when_one_returns(fleet, client, ledger):
    workers = fleet.start_many()
    handle = flows.approved_order.submit("A")
    wait_until(lambda: handle.status == "waiting")
    for worker in workers:
        worker.kill()
    client.executions.input(handle.exec_id, wait="approval", value=True)
    assert "A charge" not in ledger.calls
    fleet.start()
    assert handle.wait(timeout=15) == "Shipped."
    assert ledger.calls == calls("A", *ORDER_CALLS)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
@pytest.mark.parametrize("in_flight", ["charge", "model 2"])
def test_on_sigterm_the_call_in_flight_finishes_and_another_worker_ends_the_turn(fleet, ledger, in_flight):
    flows.order.run("plain", "sqlite")
    ledger.clear()
    leaver = fleet.start()
    flows.hold(f"A {in_flight}")
    handle = flows.order.submit("A", "sqlite")
    fleet.holding(f"A {in_flight}").signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in leaver.log)
    assert leaver.is_alive
    flows.release(f"A {in_flight}")
    assert leaver.exit_code() == 0
    assert handle.status == "queued" and "was handed back" in leaver.log
    assert ledger.calls == calls("A", *ORDER_CALLS[: ORDER_CALLS.index(in_flight) + 1])

    fleet.start_many(2)
    assert handle.wait(timeout=15) == "Shipped."
    assert ledger.calls == calls("A", *ORDER_CALLS)
    assert flows.stored_session("A") == flows.stored_session("plain")


def test_ctrl_c_hands_back_a_sync_flow_and_takes_nothing_new(fleet, ledger):
    worker = fleet.start()
    flows.hold("A 1")
    first = flows.steps.submit("A")
    fleet.holding("A 1").signal(signal.SIGINT)
    wait_until(lambda: "Stopping" in worker.log)
    second = flows.steps.submit("B")
    flows.release("A 1")
    assert worker.exit_code() == 0
    assert (first.status, second.status, ledger.calls) == ("queued", "queued", ["A 1"])


def test_a_second_signal_ends_the_worker_at_once(fleet, client):
    worker = fleet.start()
    flows.hold("A 1")
    handle = flows.steps.submit("A")
    fleet.holding("A 1").signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in worker.log)
    assert worker.stop() == KILLED
    assert client.executions.get(handle.exec_id).crashed


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_an_execution_that_kills_its_workers_fails_and_takes_no_other_with_it(fleet, ledger):
    # The bystander is in one long call whenever it runs beside the killer, so it makes no progress either.
    flows.hold("A 1")
    bystander, killer = flows.steps.submit("A"), flows.poison.submit("P", after=0.2)
    while ledger.counts["P kill"] < 2:
        assert fleet.start().exit_code() == KILLED
    assert ledger.counts["A 1"] == 2

    worker = fleet.start()
    wait_until(lambda: ledger.counts["A 1"] == 3)
    time.sleep(0.3)
    assert worker.is_alive and ledger.counts["P kill"] == 2
    flows.release("A 1")
    assert worker.exit_code() == KILLED
    assert [fleet.start().exit_code() for _ in range(2)] == [KILLED] * 2

    fleet.start()
    with pytest.raises(KitaruExecutionError, match="Its worker died 5 times in a row"):
        killer.wait(timeout=15)
    assert bystander.get() == 2
    assert ledger.counts["P kill"] == 5


@pytest.mark.costly
def test_a_busy_worker_stops_holding_its_door_for_a_suspect_that_has_gone(fleet, client, ledger):
    suspect = flows.poison.submit("P")
    for _ in range(2):
        fleet.start().exit_code()
    busy_with = flows.steps.submit("A")
    database = open_store().database
    rename = "UPDATE executions SET flow = ? WHERE exec_id = ?"
    database.write(lambda db: db.execute(rename, ("unseen", suspect.exec_id)))
    flows.hold("A 1")
    fleet.start()
    fleet.holding("A 1")
    database.write(lambda db: db.execute(rename, ("poison", suspect.exec_id)))
    time.sleep(0.8)

    client.executions.cancel(suspect.exec_id)
    assert flows.steps.submit("B").wait(timeout=15) == 2
    assert (busy_with.status, ledger.counts["P kill"]) == ("running", 2)


@pytest.mark.thorough
@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_worker_outlives_an_outage_of_its_store(fleet, postgres, ledger, monkeypatch):
    monkeypatch.setattr("kitaru_adk.store.postgres.database.OUTAGE_SECONDS", 0.2)
    monkeypatch.setenv("KITARU_ADK_LEASE_SECONDS", "1")
    worker = fleet.start()
    flows.hold("A 2")
    handle = flows.steps.submit("A", 3)
    fleet.holding("A 2")
    monkeypatch.setattr("kitaru_adk.store.postgres.database.OUTAGE_SECONDS", 30)
    postgres.stop()
    try:
        flows.release("A 2")
        wait_until(lambda: "cannot look for work" in worker.log and "could not be continued" in worker.log)
    finally:
        postgres.start()
    assert handle.wait(timeout=30) == 3
    assert ledger.calls == ["A 1", "A 2", "A 2", "A 3"]
    assert "The store answers again" in worker.log

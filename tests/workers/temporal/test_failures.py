"""Three workers on PostgreSQL and Temporal, and what can happen to them."""

import signal
import time

import pytest

from kitaru_adk.store import liveness, open_store
from kitaru_adk.workers.worker import CRASH_LIMIT
from tests.support.processes import wait_until
from tests.workers import flows
from tests.workers.temporal.conftest import submit


def calls_of(tag, ledger):
    return [call.removeprefix(f"{tag} ") for call in ledger.calls if call.startswith(f"{tag} ")]


def with_twice(repeated):
    return [call for call in flows.ORDER_CALLS for _ in range(1 + (call == repeated))]


@pytest.mark.costly
def test_another_machine_continues_within_15_seconds_of_a_kill(fleet, tell, reaches, ledger, no_sweep, monkeypatch):
    monkeypatch.setattr(liveness, "is_gone", lambda token: False)  # so the whole lease has to run out
    fleet.start_many(3)
    flows.hold("A charge")
    tell(lambda: submit(flows.order, "A"))
    fleet.holding("A charge").kill()
    flows.release("A charge")
    wait_until(lambda: len(flows.pids("A charge")) == 2, timeout=15)
    reaches("completed", "A")
    assert calls_of("A", ledger) == with_twice("charge")


@pytest.mark.thorough
def test_a_stopped_worker_that_was_replaced_starts_and_writes_nothing(
    fleet, tell, reaches, ledger, short_silence, monkeypatch
):
    def stored():
        executions = open_store().executions
        found = executions.get("A")
        return found, executions.checkpoints(found.number), executions.entries(found.number)

    monkeypatch.setenv("KITARU_ADK_LEASE_SECONDS", "2")
    flows.hold("A charge")
    stopped = fleet.start()
    tell(lambda: submit(flows.order, "A"))
    fleet.holding("A charge").signal(signal.SIGSTOP)
    flows.release("A charge")
    fleet.start_many(2)
    reaches("completed", "A")
    before = stored()
    stopped.signal(signal.SIGCONT)
    wait_until(lambda: "could not be continued here" in stopped.log)
    assert stored() == before
    assert calls_of("A", ledger) == with_twice("charge")


@pytest.mark.thorough
def test_an_approval_given_while_every_worker_is_down_is_acted_on(fleet, tell, reaches, client, ledger, no_sweep):
    workers = fleet.start_many(3)
    tell(lambda: submit(flows.approved_order, "A"))
    reaches("waiting", "A")
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert [worker.exit_code() for worker in workers] == [0, 0, 0]
    tell(lambda: client.executions.input("A", wait="approval", value=True))
    fleet.start()
    reaches("completed", "A")
    assert calls_of("A", ledger) == flows.ORDER_CALLS


@pytest.mark.thorough
def test_what_temporal_was_never_told_is_found(fleet, tell, reaches, client, ledger, monkeypatch):
    monkeypatch.setenv("KITARU_ADK_LEASE_SECONDS", "2")
    fleet.start_many(3)
    tell(lambda: submit(flows.approved_order, "lost-signal"))
    flows.nap.with_options(exec_id="parked-elsewhere").run("parked-elsewhere", 0.5)
    reaches("waiting", "lost-signal")
    submit(flows.order, "lost-start")
    client.executions.input("lost-signal", wait="approval", value=True)
    reaches("completed", "lost-signal", "lost-start", "parked-elsewhere")
    assert calls_of("lost-signal", ledger) == calls_of("lost-start", ledger) == flows.ORDER_CALLS


@pytest.mark.thorough
def test_an_execution_that_kills_every_worker_ends_as_failed(fleet, tell, client, ledger, short_silence):
    def has_failed():
        if len(fleet.alive) < 3:
            fleet.start()
        return client.executions.get("A").status == "failed"

    tell(lambda: submit(flows.poison, "A"))
    wait_until(has_failed, timeout=90)
    assert ledger.calls == ["A kill"] * CRASH_LIMIT
    assert f"died {CRASH_LIMIT} times" in client.executions.get("A").failure.message


@pytest.mark.costly
def test_sigterm_hands_an_execution_to_another_worker(fleet, tell, reaches, ledger, no_sweep):
    fleet.start_many(3)
    flows.hold("A charge")
    tell(lambda: submit(flows.order, "A"))
    leaving = fleet.holding("A charge")
    leaving.signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in leaving.log)
    flows.release("A charge")
    assert leaving.exit_code() == 0
    reaches("completed", "A")
    assert calls_of("A", ledger) == flows.ORDER_CALLS
    assert flows.pids("A ship") != [leaving.pid]


@pytest.mark.thorough
def test_workers_outlive_a_restart_of_both_servers(fleet, tell, reaches, ledger, temporal, postgres, no_sweep):
    workers = fleet.start_many(3)
    flows.hold("A charge")
    tell(lambda: submit(flows.order, "A"))
    fleet.holding("A charge")
    temporal.stop()
    postgres.stop()
    flows.release("A charge")
    time.sleep(0.2)  # for the call to end, and find the store away
    postgres.start()
    temporal.start()
    tell(lambda: submit(flows.order, "B"))
    reaches("completed", "A", "B", timeout=90)
    assert calls_of("A", ledger) == calls_of("B", ledger) == flows.ORDER_CALLS
    assert fleet.alive == workers

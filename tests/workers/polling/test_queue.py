"""What the local worker takes, and what it leaves."""

import asyncio
import dataclasses
import sys
import time

import pytest

import kitaru_adk
from kitaru_adk import checkpoint, flow
from kitaru_adk.store import executions, open_store
from kitaru_adk.store.coordination import workers
from kitaru_adk.workers import polling
from kitaru_adk.workers.worker import Worker
from tests.support.processes import wait_until
from tests.workers import flows

both_stores = pytest.mark.both_stores


def worker_of(*given, concurrency=10):
    return Worker(open_store(), [each._definition for each in given], concurrency)


async def serve_until(worker, condition):
    serving = asyncio.create_task(polling.serve(worker))
    try:
        await asyncio.to_thread(wait_until, condition)
    finally:
        worker.leaving.set()
        await serving


@both_stores
def test_it_takes_answers_expired_waits_and_finished_sleeps(fleet, client, ledger):
    # Started here, not submitted: a worker continues whatever its flows have left in the store.
    asked, expiring, napping = flows.question.run("Q"), flows.question.run("E", 0.3), flows.nap.run("N", 0.3)
    unanswered = flows.question.run("U")
    fleet.start()
    client.executions.input(asked.exec_id, wait="answer", value="yes")
    wait_until(lambda: all(handle.status == "completed" for handle in (asked, expiring, napping)))
    assert sorted(ledger.calls) == ["E expired", "N after", "N before", "Q yes"]
    assert unanswered.status == "waiting"


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_three_workers_share_a_queue_and_run_nothing_twice(fleet, ledger):
    handles = [flows.steps.submit(f"T{number}") for number in range(30)]
    fleet.start_many(3, "--concurrency", 3)
    handles += [flows.steps.submit(f"T{number}") for number in range(30, 60)]
    assert [handle.wait(timeout=30) for handle in handles] == [2] * 60
    assert len(ledger.calls) == len(ledger.counts) == 120


def test_it_runs_the_oldest_first_and_no_more_than_its_concurrency(fleet, ledger):
    for tag in "ABC":
        flows.hold(f"{tag} 1")
    handles = [flows.steps.submit(tag, 1) for tag in "ABC"]
    fleet.start("--concurrency", 2)
    wait_until(lambda: len(ledger.calls) == 2)
    time.sleep(3 * polling.POLL_SECONDS)
    assert [handle.status for handle in handles] == ["running", "running", "queued"]
    flows.release("B 1")
    fleet.holding("C 1")


async def test_it_takes_only_its_own_flows_by_name_or_alias():
    @flow(name="old_steps")
    def before_the_renaming(tag): ...

    other, old = flows.nap.submit("N", 0), before_the_renaming.submit("A")
    await serve_until(worker_of(flows.steps), lambda: old.status == "completed")
    assert (old.get(), other.status) == (2, "queued")


@pytest.mark.costly
async def test_a_look_at_the_queue_costs_the_same_however_long_it_is():
    database = open_store().database

    async def steps_of_a_look():
        counted = []
        database.read(lambda db: db.set_progress_handler(lambda: counted.append(1), 10))
        assert len(await polling._Backlog(worker_of(flows.steps, flows.question)).take(10, set())) == 10
        database.read(lambda db: db.set_progress_handler(None, 0))
        return len(counted)

    for number in range(10):
        flows.steps.submit(f"T{number}")
    short = await steps_of_a_look()
    copies = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000) "
        "INSERT INTO executions (exec_id, flow, status, wake_at, crashes) "
        "SELECT i, iif(i % 2, 'steps', 'another'), 'queued', 1, 0 FROM n"
    )
    database.write(lambda db: db.execute(copies))
    assert await steps_of_a_look() < 2 * short


@pytest.mark.costly
@both_stores
async def test_executions_that_no_longer_fit_are_tried_once_and_hold_up_no_others(caplog, monkeypatch):
    @flow(name="steps")
    def older(tag, colour): ...

    misfits, fitting = [older.submit("A", "red") for _ in range(25)], flows.steps.submit("B")
    rows_read, select = [], executions.select
    monkeypatch.setattr(executions, "select", lambda *given: rows_read.extend(found := select(*given)) or found)

    def is_done_and_idle():
        if fitting.status != "completed":
            return False
        time.sleep(2 * polling.POLL_SECONDS)
        rows_read.clear()
        time.sleep(3 * polling.POLL_SECONDS)
        return True

    await serve_until(worker_of(flows.steps, concurrency=2), is_done_and_idle)
    assert rows_read == []
    assert len(caplog.messages) == 25 and all("colour" in message for message in caplog.messages)
    assert {handle.status for handle in misfits} == {"queued"}  # for a worker whose code fits


async def test_what_was_set_aside_is_tried_again_later(caplog, monkeypatch):
    @flow(name="steps")
    def older(tag, colour): ...

    monkeypatch.setattr("kitaru_adk.workers.worker.LONGEST_PAUSE_SECONDS", 0.25)
    older.submit("A", "red")
    await serve_until(worker_of(flows.steps), lambda: len(caplog.records) >= 2)
    assert caplog.records[1].created - caplog.records[0].created > 0.2


async def test_an_attempt_is_made_only_at_what_can_be_continued(ledger):
    worker, record = worker_of(flows.steps, flows.question), open_store().executions.get
    waiting, queued = record(flows.question.run("Q").exec_id), record(flows.steps.submit("A").exec_id)
    await worker.resume(waiting)
    await worker.resume(dataclasses.replace(queued, flow="another"))
    assert (record(waiting.exec_id), record(queued.exec_id)) == (waiting, queued)
    await asyncio.gather(worker.resume(queued), worker.resume(queued))
    assert ledger.calls == ["A 1", "A 2"]


@checkpoint
async def quit_in_a_call():
    sys.exit(3)


@flow
def sync_exit():
    sys.exit(3)


@flow
async def async_exit(how):
    if how == "in a call":
        await quit_in_a_call()
    raise {"cancelled": asyncio.CancelledError, "interrupt": KeyboardInterrupt}.get(how, ValueError)("no\n\x1b[2Jgood")


def test_no_ending_of_a_flow_ends_the_worker(fleet, client):
    worker = fleet.start(modules=[__name__, flows.__name__])
    failures = {
        r"sys.exit\(3\)": [sync_exit.submit(), async_exit.submit("in a call")],
        "raised CancelledError": [async_exit.submit("cancelled")],
        "raised KeyboardInterrupt": [async_exit.submit("interrupt")],
        "ValueError": [async_exit.submit("error")],
    }
    for message, handles in failures.items():
        for handle in handles:
            with pytest.raises(kitaru_adk.KitaruExecutionError, match=message):
                handle.wait(timeout=15)
    assert flows.steps.submit("A").wait(timeout=15) == 2
    assert worker.stop() == 0
    lines = worker.log.splitlines()[4:]
    assert len(lines) == 8 and sum(" failed: " in line for line in lines) == 5, worker.log
    assert "\x1b" not in worker.log


@pytest.mark.costly
@both_stores
def test_the_store_knows_which_flows_have_a_live_worker(fleet, monkeypatch):
    def is_served(name="steps"):
        return workers.serving(open_store().database, name)

    assert not is_served()
    worker = fleet.start()
    assert (is_served(), is_served("old_steps"), is_served("another")) == (True, True, False)
    worker.kill()
    assert not is_served()

    monkeypatch.setenv("KITARU_ADK_LEASE_SECONDS", "0.5")
    with worker_of(flows.steps):
        time.sleep(0.7)
        assert is_served()
    assert not is_served()
    workers.beat(open_store().database, "silent", ["steps"], 0.1)
    wait_until(lambda: not is_served())

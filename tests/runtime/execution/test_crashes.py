import itertools
import multiprocessing
import os
import signal
import time

import pytest

from kitaru_adk import (
    KitaruClient,
    KitaruStateError,
    KitaruWaitValidationError,
    configure,
    flow,
    idempotency_key,
    probes,
    recover,
    wait,
)
from kitaru_adk.store import open_store
from tests.runtime.steps import answer
from tests.support.processes import KILLED, Child, die, in_child, wait_until

pytestmark = pytest.mark.both_stores


def paying(mode, ledger, *, deaths=1, nested=False, **options):
    """A flow whose process is killed inside pay(), after the payment."""

    @mode.checkpoint
    async def look_up():
        ledger.note("look_up")

    @mode.checkpoint(**options)
    async def pay(amount) -> int:
        if ledger.note(f"pay {idempotency_key()}") <= deaths:
            die()
        return amount

    async def body():
        await look_up()
        return await pay(5)

    step = mode.checkpoint(body) if nested else body

    @mode.flow
    async def job():
        return await step()

    return job.with_options(exec_id="job")


@pytest.mark.thorough(but=1)
def test_a_kill_at_any_point_repeats_no_call_but_one_in_doubt(mode, executions, ledger):
    @mode.checkpoint
    async def inner(name):
        ledger.note(name)
        return name

    @mode.checkpoint
    async def outer():
        return await inner("b") + await inner("c")

    @mode.flow
    async def job():
        return await inner("a") + await outer()

    def run_until(point):
        reached = itertools.count()
        probes.observer = lambda _: next(reached) == point and die()
        return job.with_options(exec_id=f"job-{point}").run().get()

    for point in itertools.count():
        ledger.clear()
        if in_child(run_until, point) != KILLED:
            break
        recorded = [call for found in executions.list(status="running") for call in found.checkpoints]
        finished = "abc"[: sum(call.name == "inner" and call.status == "completed" for call in recorded)]
        before = ledger.calls
        assert len(before) - len(finished) <= 1 or executions.get(f"job-{point}").status == "completed"
        assert job.with_options(exec_id=f"job-{point}").run().get() == "abc"
        assert sorted(set(ledger.calls)) == ["a", "b", "c"]
        assert len(ledger.calls) <= 4
        assert all(ledger.counts[name] == 1 for name in finished)
    assert point > 20


def test_a_result_is_on_disk_before_anything_acts_on_it(mode):
    database = open_store().database

    @mode.checkpoint
    async def step():
        return database.commits

    @mode.checkpoint
    async def synced():
        return database.flushed

    @mode.checkpoint
    async def outer():
        return await step() < await synced()

    @mode.checkpoint(on_interrupt="ask")
    async def ask_call(commits_before):
        return database.flushed > commits_before

    @mode.flow
    async def job():
        return await step() < database.flushed, await outer(), await ask_call(database.commits)

    assert job.run().get() == (True, True, True)


@pytest.mark.parametrize("nested", [False, True])
def test_a_call_in_doubt_runs_again_under_the_same_key(mode, nested, executions, ledger):
    job = paying(mode, ledger, deaths=2, nested=nested)
    assert in_child(job.run) == in_child(job.run) == KILLED
    crashed = executions.get("job")
    assert (crashed.status, crashed.crashed, crashed.checkpoints[-1].status) == ("running", True, "in_doubt")
    assert executions.resume("job").result == 5
    assert list(ledger.counts.values()) == [1, 3]


@pytest.mark.parametrize("nested", [False, True])
def test_an_ask_call_in_doubt_takes_the_result_that_a_person_gives(mode, nested, executions, ledger):
    job = paying(mode, ledger, on_interrupt="ask", retries=3, nested=nested)
    assert in_child(job.run) == KILLED
    assert job.run().status == "waiting"
    assert f"pay {executions.get('job').pending_wait.metadata['idempotency_key']}" == ledger.calls[-1]
    with pytest.raises(KitaruWaitValidationError):
        executions.input("job", wait="pay", value={"action": "use"})
    assert "annotation" in answer(executions, "job", {"action": "use", "result": "five"}).pending_wait.rejection
    assert answer(executions, "job", {"action": "use", "result": 4}).result == 4
    assert list(ledger.counts.values()) == [1, 1]


def test_leave_to_retry_an_ask_call_is_good_for_one_try(mode, executions, ledger):
    job = paying(mode, ledger, deaths=2, on_interrupt="ask")
    for _ in range(2):
        assert in_child(job.run) == KILLED
        assert job.run().status == "waiting"
        executions.input("job", wait="pay", value={"action": "retry"})
    assert job.run().get() == 5
    assert list(ledger.counts.values()) == [1, 3]


def test_a_replay_of_a_call_in_doubt_keeps_its_key_and_still_asks(mode, executions, ledger):
    assert in_child(paying(mode, ledger, on_interrupt="ask").run) == KILLED
    paying(mode, ledger)
    replay = executions.replay("job")
    assert replay.status == "waiting"
    assert answer(executions, replay.exec_id, {"action": "retry"}).result == 5
    assert list(ledger.counts.values()) == [1, 2]


def test_ctrl_c_leaves_an_execution_that_can_be_continued_at_once(mode, ledger):
    @mode.checkpoint
    async def step():
        if ledger.note("step") == 1:
            os.kill(os.getpid(), signal.SIGINT)
            await mode.pause(5)
        return "done"

    @mode.flow(retries=3)
    async def job():
        return await step()

    def interrupt_and_continue():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            job.with_options(exec_id="job").run()
        return job.with_options(exec_id="job").run().get()

    assert in_child(interrupt_and_continue) == "done"


@pytest.mark.parametrize("through_client", [False, True])
def test_recover_continues_what_crashed_or_was_answered_and_nothing_else(mode, through_client, executions, ledger):
    @mode.flow
    async def job(name):
        if name == "crashed" and ledger.note(name) == 1:
            die()
        return 1 if name == "crashed" else 1 / wait()

    other = flow(name="other")(lambda: die())
    assert in_child(other.run) == in_child(job.with_options(exec_id="crashed").run, "crashed") == KILLED
    for name in ["failing", "answered", "unanswered"]:
        job.with_options(exec_id=name).run(name)
    executions.input("failing", wait="wait", value=0)
    executions.input("answered", wait="wait", value=1)
    recovered = executions.recover(flow="job") if through_client else recover(job)
    statuses = {found.exec_id: found.status for found in recovered}
    assert statuses == {"crashed": "completed", "failing": "failed", "answered": "completed"}
    assert recover(job) == []


def gated(mode, ledger):
    """A flow that stays in its first call until the ledger says "go"."""

    @mode.checkpoint
    async def step(name):
        count = ledger.note(name)
        wait_until(lambda: "go" in ledger.calls)
        return count

    @mode.flow
    async def job():
        return await step("first"), await step("second")

    return job.with_options(exec_id="job")


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_eight_processes_that_start_one_id_run_it_once(mode, ledger):
    job, barrier = gated(mode, ledger), multiprocessing.Barrier(8)

    def start():
        barrier.wait()
        handle = job.run()
        ledger.note(handle.status)
        return handle.wait(timeout=30)

    children = [Child(start) for _ in range(8)]
    wait_until(lambda: ledger.counts["running"] == 7)
    ledger.note("go")
    assert [child.result() for child in children] == [(1, 1)] * 8
    assert ledger.counts["first"] == ledger.counts["second"] == 1


def test_cancelling_from_another_process_records_the_call_in_flight_and_starts_no_other(mode, executions, ledger):
    owner = Child(lambda: gated(mode, ledger).run().status)
    wait_until(lambda: ledger.calls)
    executions.cancel("job")
    ledger.note("go")
    assert owner.result() == "cancelled"
    assert [call.status for call in executions.get("job").checkpoints] == ["completed"]
    assert ledger.calls == ["first", "go"]


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_blocking_call_keeps_its_lease_however_long_it_takes(mode, executions, ledger):
    configure(lease_seconds=0.5)
    job = gated(mode, ledger)
    owner = Child(lambda: job.run().get())
    wait_until(lambda: ledger.calls)
    deadline = time.monotonic() + 1.6
    while time.monotonic() < deadline:
        assert not executions.get("job").crashed
        time.sleep(0.05)
    assert (job.run().status, recover(job)) == ("running", [])
    for refused in (executions.resume, executions.replay):
        with pytest.raises(KitaruStateError, match="running"):
            refused("job")
    ledger.note("go")
    assert owner.result() == (1, 1)


@pytest.mark.parametrize("place", ["in a call", "between calls", "before returning"])
def test_a_paused_owner_can_neither_write_nor_start_a_call_after_takeover(mode, place, executions, ledger):
    configure(lease_seconds=0.2)
    successor = os.getpid()

    def pause_if(here):
        if here == place and os.getpid() != successor:
            ledger.note("paused")
            open_store().database.read(lambda _: os.kill(os.getpid(), signal.SIGSTOP))  # never amid a lease renewal

    @mode.checkpoint
    async def step(name):
        ledger.note(f"{name} by {'successor' if os.getpid() == successor else 'owner'}")
        pause_if("in a call")

    @mode.flow(retries=2)
    async def job():
        await step("first")
        pause_if("between calls")
        await step("second")
        pause_if("before returning")
        return os.getpid()

    def own():
        with pytest.raises(KitaruStateError, match="taken over"):
            job.with_options(exec_id="job").run()
        return KitaruClient().executions.get("job").result

    owner = Child(own)
    try:
        wait_until(lambda: "paused" in ledger.calls and executions.get("job").crashed)
        finished, calls = executions.resume("job"), ledger.calls
        checkpoints = finished.checkpoints
    finally:
        os.kill(owner.pid, signal.SIGCONT)
    assert owner.result() == successor
    assert (executions.get("job"), executions.get("job").checkpoints, ledger.calls) == (finished, checkpoints, calls)

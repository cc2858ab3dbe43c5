from datetime import UTC, datetime, timedelta

import pytest

import kitaru_adk
from kitaru_adk import KitaruExecutionError, KitaruUsageError, checkpoint, flow, wait
from kitaru_adk.store import open_store
from tests.cli.terminal import executions as command
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, die, in_child, wait_until

pytestmark = pytest.mark.both_stores


@checkpoint
def step(name):
    Ledger().note(name)


@flow
def job(asks=False, dies=False):
    step("first")
    if asks:
        wait(name="go")
    if dies:
        die()
    step("second")


@pytest.fixture
def later(monkeypatch):
    def later(**delay):
        database = open_store().database
        now = database.now() + timedelta(**delay).total_seconds()
        monkeypatch.setattr(type(database), "now", lambda self: now)

    return later


@pytest.mark.parametrize("form", [lambda delay: delay, timedelta.total_seconds, lambda delay: datetime.now() + delay])
def test_a_delayed_submission_starts_at_its_time_and_no_sooner(form, later, ledger, executions):
    started = job.with_options(start_at=form(timedelta(hours=2)), deadline=timedelta(hours=1)).submit()
    executions.send(started.exec_id, "go", True)
    later(hours=1.9)
    assert (kitaru_adk.recover(job), ledger.calls) == ([], [])
    later(hours=0.2)
    kitaru_adk.recover(job)
    assert (started.status, ledger.calls) == ("completed", ["first", "second"])


@pytest.mark.parametrize("state", ["queued", "waiting", "crashed"])
def test_an_execution_past_its_deadline_is_cancelled_and_runs_nothing_more(state, later, ledger, executions):
    timed = job.with_options(exec_id="late", deadline=3600)
    if state == "crashed":
        assert in_child(timed.run, dies=True) == KILLED
    else:
        timed.submit() if state == "queued" else timed.run(asks=True)
    ledger.clear()
    later(hours=2)
    [handle] = kitaru_adk.recover(job)
    with pytest.raises(KitaruExecutionError, match="not done by its deadline"):
        handle.get()
    assert (executions.get("late").missed_deadline, executions.pending_waits("late"), ledger.calls) == (True, [], [])


def test_a_running_execution_is_cancelled_while_its_call_blocks(mode, executions, ledger):
    @mode.checkpoint
    async def slow():
        wait_until(lambda: executions.get("slow").status == "cancelled")

    @mode.flow
    async def main():
        await slow()
        step("after")

    assert main.with_options(exec_id="slow", deadline=0.3).run().status == "cancelled"
    assert ledger.calls == []
    assert "missed deadline" in command("get", "slow").out


def test_waiting_on_a_handle_ends_at_the_deadline_with_no_worker():
    with pytest.raises(KitaruExecutionError, match="deadline"):
        job.with_options(deadline=0.1).submit().wait(30)


def test_a_far_deadline_changes_nothing_and_a_replay_has_none(executions, later):
    done = job.with_options(deadline=datetime(9999, 12, 31, tzinfo=UTC)).run()
    assert done.status == "completed"
    assert executions.replay(done.exec_id).deadline is None


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start_at": "tomorrow"}, "must be a datetime"),
        ({"deadline": True}, "must be a datetime"),
        ({"deadline": -1}, "zero or more"),
        ({"deadline": float("nan")}, "zero or more"),
        ({"deadline": 1_800_000_000}, "For a date, give a datetime"),
        ({"start_at": datetime(2031, 1, 1), "deadline": datetime(2030, 1, 1)}, "not after start_at"),
        ({"start_at": 60}, r"Use job.submit"),
    ],
)
def test_times_that_make_no_sense_are_refused(options, cause, executions):
    with pytest.raises(KitaruUsageError, match=cause):
        job.with_options(**options).run()
    assert executions.list() == []

"""The scheduler by a clock that the tests set. `polling` and `temporal` have it in real workers."""

import itertools
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import kitaru_adk
from kitaru_adk import KitaruUsageError, Schedule, flow, wait
from kitaru_adk.client.schedules import scheduled_flows
from kitaru_adk.store import open_store
from kitaru_adk.workers.loading import flows_of
from kitaru_adk.workers.scheduler import Scheduler
from tests.support.processes import Child

pytestmark = pytest.mark.both_stores

NEW_YORK = "America/New_York"


class Clock:
    def __init__(self):
        self.now = datetime(2031, 1, 1, 0, 0, 30, tzinfo=UTC)

    def run(self, *schedulers, times=1, **step):
        for _ in range(times):
            self.now += timedelta(**step)
            for scheduler in schedulers:
                scheduler.look()


@pytest.fixture
def clock(store, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(type(open_store().database), "now", lambda self: clock.now.timestamp())
    return clock


@pytest.fixture
def runs(client):
    return lambda name="job": [each.exec_id[-12:-3] for each in reversed(client.executions.list(flow=name))]


def job_with(schedule, name="job", asks=False, **options):
    return flow(name=name, schedule=schedule, **options)(lambda tick: wait(name="go") if asks else tick)


def started(*flows):
    scheduler = Scheduler(open_store(), {name: each._definition for each in flows for name in each._definition.names})
    scheduler.look()
    return scheduler


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Schedule("61 3 * * *"), "bad minute"),
        (lambda: Schedule("@daily"), "wrong number of fields"),
        (lambda: Schedule("0 0 30 2 *"), "bad day-of-month"),
        (lambda: Schedule(None), "not a string"),
        (lambda: Schedule("0 3 * * *", timezone="Mars/Olympus"), "no time zone 'Mars/Olympus'"),
        (lambda: Schedule("0 3 * * *", timezone="Europe"), "no time zone"),
        (lambda: Schedule("0 3 * * *", timezone=""), "no time zone"),
        (lambda: Schedule("0 3 * * *", overlap="queue"), "'skip' or 'allow'"),
        (lambda: Schedule("0 3 * * *", catch_up="no"), "True or False"),
        (lambda: Schedule("0 3 * * *", deadline=datetime(2031, 1, 1)), "how long each run may take"),
        (lambda: Schedule("0 3 * * *", deadline="1h"), "how long each run may take"),
        (lambda: Schedule("0 3 * * *", deadline=timedelta()), "above zero"),
        (lambda: job_with("0 3 * * *"), "must be a Schedule"),
        (lambda: flow(schedule=Schedule("0 3 * * *"))(lambda: 1), "with the tick alone"),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_defined(make, cause):
    with pytest.raises(KitaruUsageError, match=cause):
        make()


@pytest.mark.thorough(but=2)
@pytest.mark.parametrize("seconds", ["", "0 "])
@pytest.mark.parametrize(
    ("cron", "eve", "expected"),
    [
        ("30 1 * * *", datetime(2031, 11, 1, 12, tzinfo=UTC), ["11-02 01:30 EDT", "11-03 01:30 EST"]),
        ("30 2 * * *", datetime(2031, 3, 8, 12, tzinfo=UTC), ["03-09 03:00 EDT", "03-10 02:30 EDT"]),
    ],
)
def test_a_daily_job_runs_once_on_the_night_that_the_clocks_change(seconds, cron, eve, expected, clock):
    job = job_with(Schedule(seconds + cron, timezone=NEW_YORK, overlap="allow"))

    def worker():
        clock.now = eve
        for _ in range(96):  # and one that starts afresh, also inside the hour that comes twice
            clock.run(started(job), minutes=30)

    for child in [Child(worker) for _ in range(2)]:
        child.result()
    clock.now = eve + timedelta(days=2)
    assert [f"{handle.get():%m-%d %H:%M %Z}" for handle in kitaru_adk.recover(job)] == expected


@pytest.mark.sqlite
def test_ticks_go_forward_from_inside_the_hour_that_comes_twice():
    second_time = datetime(2031, 11, 2, 1, 10, fold=1, tzinfo=ZoneInfo(NEW_YORK))
    assert next(Schedule("30 1 * * *", timezone=NEW_YORK).ticks(second_time)).day == 3
    hourly = Schedule("0 * * * *", timezone=NEW_YORK).ticks(second_time - timedelta(hours=2))
    assert [f"{tick:%H %Z}" for tick in itertools.islice(hourly, 4)] == ["00 EDT", "01 EDT", "01 EST", "02 EST"]


def test_a_tick_is_skipped_while_the_last_run_is_unfinished(clock, runs, client):
    scheduler = started(job := job_with(Schedule("* * * * *"), asks=True))
    clock.run(scheduler, minutes=1)
    [first] = kitaru_adk.recover(job)
    clock.run(scheduler, minutes=1, times=2)
    [listed] = scheduled_flows(open_store())
    assert (listed.last_exec_id, listed.last_status, listed.last_skipped_at.minute) == (first.exec_id, "waiting", 3)
    client.executions.cancel(first.exec_id)
    clock.run(scheduler, minutes=1)
    assert runs() == ["0101T0001", "0101T0004"]


def test_missed_ticks_are_dropped_but_for_one_that_is_just_late(clock, runs):
    started(job := job_with(Schedule("0 * * * *", overlap="allow")))
    clock.now += timedelta(hours=3, minutes=10)
    started(job)
    assert runs() == []
    clock.now += timedelta(days=365, minutes=50)
    started(job)
    assert runs() == ["0101T0400"]


@pytest.mark.parametrize(("overlap", "at_once"), [("allow", 3), ("skip", 1)])
def test_catching_up_runs_every_missed_tick_in_order(overlap, at_once, clock, runs):
    started(job := job_with(Schedule("0 * * * *", overlap=overlap, catch_up=True)))
    clock.now += timedelta(hours=3, minutes=10)
    clock.run(scheduler := started(job), seconds=1)
    assert len(runs()) == at_once
    for _ in range(3):
        kitaru_adk.recover(job)
        clock.run(scheduler, seconds=1)
    assert runs() == ["0101T0100", "0101T0200", "0101T0300"]


def test_a_deleted_run_is_not_started_again(clock, runs, client):
    schedulers = [started(job_with(Schedule("* * * * *"))) for _ in range(2)]
    clock.run(schedulers[0], minutes=1)
    client.executions.delete(client.executions.cancel(client.executions.latest().exec_id).exec_id)
    clock.run(*schedulers, seconds=1)
    assert runs() == []


def test_a_schedule_that_left_the_code_stops_on_old_workers_too_and_a_rollback_restores_it(clock, runs):
    old = started(job_with(Schedule("* * * * *", overlap="allow", catch_up=True)))
    new = started(job_with(None))
    clock.run(new, old, seconds=10, times=12)
    assert (runs(), scheduled_flows(open_store())) == ([], [])
    clock.run(old, seconds=10, times=9)
    assert runs() == ["0101T0003", "0101T0004"]


def test_a_changed_schedule_or_name_replaces_the_old_one(clock, runs):
    old = started(job_with(Schedule("* * * * *", overlap="allow")))
    new = started(job_with(Schedule("*/2 * * * *", overlap="allow"), name="renamed", aliases=["job"]))
    clock.run(new, old, seconds=10, times=12)
    assert (runs(), runs("renamed")) == ([], ["0101T0002"])


def test_one_bad_row_stops_no_other_schedule(clock, runs, caplog):
    scheduler = started(job_with(Schedule("* * * * *", catch_up=True), name="bad"), job_with(Schedule("* * * * *")))
    open_store().database.write(lambda db: db.execute("UPDATE schedules SET next_at = -1e300 WHERE flow = 'bad'"))
    clock.run(scheduler, seconds=20, times=3)
    assert runs() == ["0101T0001"]
    assert caplog.text.count("The schedule of bad failed") == 1
    assert [each.flow_name for each in scheduled_flows(open_store())] == ["bad", "job"]


@pytest.mark.parametrize("deadline", [90, timedelta(seconds=90)])
def test_a_run_whose_message_never_comes_holds_up_the_schedule_only_until_its_deadline(deadline, clock, runs, client):
    job = job_with(Schedule("* * * * *", deadline=deadline), asks=True)
    scheduler = started(job)
    clock.run(scheduler, seconds=30)
    [first] = kitaru_adk.recover(job)
    assert first.status == "waiting"
    clock.run(scheduler, times=4, seconds=30)
    assert client.executions.get(first.exec_id).missed_deadline
    assert runs() == ["0101T0001", "0101T0003"]


@pytest.mark.sqlite
def test_a_worker_refuses_options_that_a_schedule_would_drop(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "from kitaru_adk import Schedule, flow\n@flow(schedule=Schedule('0 3 * * *'))\ndef timed(tick): ...\n"
    for name in ("timed", "by_hand"):
        (tmp_path / f"jobs_{name}.py").write_text(f"{code}{name} = timed.with_options(deadline=60)\n")
    with pytest.raises(KitaruUsageError, match=r"would not get the deadline.*Schedule"):
        flows_of(["jobs_timed"], starts_schedules=True)
    assert [found.name for found in flows_of(["jobs_by_hand"], starts_schedules=True)] == ["timed"]

from datetime import UTC, datetime, timedelta

import pytest

from kitaru_adk.store import open_store
from tests.cli.terminal import cli
from tests.support.processes import wait_until
from tests.workers import scheduled

MODULES = (scheduled.__name__,)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_each_tick_starts_once_while_workers_come_and_are_killed(fleet, client, ledger):
    def ticks():
        return sorted(map(int, set(ledger.calls)))

    def wait_for_ticks(more):
        count = len(ticks()) + more
        wait_until(lambda: len(ticks()) >= count)

    workers = [fleet.start(modules=MODULES) for _ in range(3)]
    [listed] = cli("schedules", "list", "-o", "json").json["items"]
    assert (listed["flow_name"], listed["cron"]) == ("each_second", "* * * * * *")
    assert listed["next_run_at"] is not None
    for worker in workers:
        wait_for_ticks(1)
        worker.kill()
    assert "no worker" in cli("schedules", "list").out
    last = fleet.start(modules=MODULES)
    wait_for_ticks(2)
    last.stop()
    client.executions.recover()
    assert ticks() == list(range(ticks()[0], ticks()[-1] + 1))
    assert len(client.executions.list(status="completed")) == len(client.executions.list()) == len(ticks())


@pytest.mark.costly
def test_an_absurd_time_or_a_bad_message_holds_up_no_other_execution(fleet, client):
    never = datetime(9999, 12, 31, tzinfo=UTC)
    far = scheduled.listen.with_options(start_at=never).submit()
    damaged = scheduled.listen.submit()
    client.executions.send(damaged.exec_id, "hook", 1)
    open_store().database.write(lambda db: db.execute("UPDATE messages SET value = '['"))
    late = scheduled.listen.with_options(deadline=1).submit()
    sound = scheduled.listen.with_options(start_at=timedelta(seconds=0.5), deadline=never).submit()
    worker = fleet.start("--concurrency", 1, modules=MODULES)
    wait_until(lambda: sound.status == "waiting")
    worker.kill()
    client.executions.send(sound.exec_id, "hook", "heard")
    fleet.start(modules=MODULES)
    assert sound.wait(30) == "heard"
    wait_until(lambda: late.status == "cancelled")
    assert far.status == "queued"
    assert cli("executions", "get", far.exec_id).code == 0

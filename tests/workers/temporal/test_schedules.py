import pytest

from kitaru_adk import KitaruClient
from tests.support.processes import wait_until
from tests.workers import scheduled


@pytest.mark.thorough
@pytest.mark.usefixtures("no_sweep")
def test_ticks_delays_messages_and_deadlines_need_only_signals_and_timers(fleet, tell, reaches, client, ledger):
    for _ in range(2):
        fleet.start(modules=(scheduled.__name__,))

    def submit():
        scheduled.listen.with_options(exec_id="delayed", start_at=1).submit()
        scheduled.listen.with_options(exec_id="late", deadline=1).submit()

    tell(submit)
    reaches("waiting", "delayed")
    delayed = client.executions.get("delayed")
    assert (delayed.pending_wait.entered_waiting_at - delayed.started_at).total_seconds() >= 1
    tell(lambda: KitaruClient().executions.send("delayed", "hook", "heard"))
    reaches("completed", "delayed")
    reaches("cancelled", "late")
    assert client.executions.get("delayed").result == "heard"
    wait_until(lambda: len(ledger.calls) >= 3)
    assert set(ledger.counts.values()) == {1}

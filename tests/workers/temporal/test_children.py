import pytest

from tests.support.processes import wait_until
from tests.workers import flows
from tests.workers.temporal.conftest import submit


@pytest.mark.costly
def test_signals_alone_start_children_and_wake_their_parent(no_sweep, fleet, tell, reaches, client, ledger):
    flows.hold("C.0 1")
    fleet.start("--concurrency", 2)
    tell(lambda: [submit(flows.family, "P", 3), submit(flows.family, "C", 1)])
    reaches("completed", "P")
    assert client.executions.get("P").result == 6 and ledger.counts["P body"] <= 2

    reaches("waiting", "C")
    wait_until(lambda: ledger.counts["C.0 1"])
    [child] = client.executions.get("C").children
    tell(lambda: client.executions.cancel(child.exec_id))
    reaches("failed", "C")

import pytest

from tests.support.processes import wait_until
from tests.workers import flows

pytestmark = pytest.mark.both_stores


def test_parents_that_wait_for_children_hold_no_place_of_the_only_worker(fleet, ledger):
    parents = [flows.family.submit(f"P{number}", 2) for number in range(4)]
    fleet.start("--concurrency", 1)

    assert [parent.wait(30) for parent in parents] == [4] * 4
    assert len(ledger.calls) == 4 * (2 + 2 * 2) and {ledger.counts[f"P{number} body"] for number in range(4)} == {2}


@pytest.mark.thorough
def test_a_child_whose_worker_is_killed_goes_on_and_wakes_its_parent(fleet, ledger):
    flows.hold("P.1 2")
    parent = flows.family.submit("P", 3)
    fleet.start("--concurrency", 1)
    wait_until(lambda: parent.status == "waiting")
    fleet.holding("P.1 2").kill()
    flows.release("P.1 2")
    fleet.start_many(2)

    assert parent.wait(30) == 6
    assert {name for name, count in ledger.counts.items() if count > 1} == {"P body", "P.1 2"}

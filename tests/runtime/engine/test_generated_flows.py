"""A generated flow, really killed at random points, sees and does what it does when nothing interrupts it.

`--generated-flows=N` tries N of them.
"""

import collections
import itertools
import random

import pytest

from kitaru_adk import KitaruClient, probes
from kitaru_adk.store import open_store
from tests.runtime.engine.generated_flows import generated
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, die, in_child


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("generated_flows")))


def finish(seed, exec_id, fatal_point=None):
    """Start or continue the execution, answering its waits. Returns its result and how many points it passed."""
    points = itertools.count()
    probes.observer = lambda _: next(points) == fatal_point and die()
    executions = KitaruClient().executions
    while (handle := generated.with_options(exec_id=exec_id).run(seed)).status == "waiting":
        for pending in executions.pending_waits(exec_id):
            executions.input(exec_id, wait=pending.wait_id, value=pending.name)
    return handle.get(), next(points)


def in_doubt():
    """The calls that the store knows to have started, with neither an outcome nor a cancellation that stopped them."""
    store = open_store(None)
    execution = store.executions.get("killed")
    records = store.executions.checkpoints(execution.number) if execution else []
    running = [record for record in records if record.name.endswith("work") and not record.has_outcome]
    unsettled = [record for record in running if record.cancellation is None or record.name == "blocking_work"]
    return [store.load(record.inputs)["arguments"]["name"] for record in unsettled]


def required(calls):
    """Timing decides whether the others begin."""
    return {name for name in calls if not name.endswith("optional")}


@pytest.mark.costly
def test_a_flow_that_is_killed_anywhere_sees_and_does_the_same(seed, ledger):
    dice, seen = random.Random(seed), Ledger("seen.txt")
    expected, points = in_child(finish, seed, "whole")
    expected_calls = ledger.counts
    assert set(expected_calls.values()) <= {1}
    ledger.clear()
    seen.clear()

    excused = collections.Counter()
    for kills_left in (3, 2, 1, 0):
        outcome = in_child(finish, seed, "killed", dice.randrange(points // 2 + 1) if kills_left else None)
        if outcome != KILLED:
            break
        excused.update(in_child(in_doubt))

    assert outcome[0] == expected
    assert required(ledger.calls) == required(expected_calls)
    assert {name: count for name, count in ledger.counts.items() if count > 1 + excused[name]} == {}
    names = [line.split()[0] for line in set(seen.calls)]
    assert len(names) == len(set(names)), f"the flow acted on two different orders: {seen.calls}"

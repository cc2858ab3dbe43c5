import pytest

from kitaru_adk import RateLimit, checkpoint, flow
from kitaru_adk.runtime.engine.tries import limits
from kitaru_adk.store.coordination import limits as books
from tests.support.processes import wait_until
from tests.workers import flows
from tests.workers.temporal.conftest import submit


@checkpoint(rate_limit=RateLimit("alone", concurrent=1))
def alone(tag):
    return flows.step(tag)


@flow
def one_at_a_time(tag):
    return alone(tag)


@pytest.mark.thorough
def test_a_call_that_parked_under_a_limit_is_signalled_when_its_turn_comes(
    no_sweep, fleet, tell, reaches, ledger, monkeypatch
):
    monkeypatch.setattr(limits, "WORKER_PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr(books, "RECHECK_SECONDS", 3600.0)  # so that no timer can do it
    flows.hold("A")
    fleet.start(modules=[__name__])
    tell(lambda: submit(one_at_a_time, "A"))
    wait_until(lambda: ledger.calls)
    for tag in "BC":
        tell(lambda tag=tag: submit(one_at_a_time, tag))
        reaches("waiting", tag)

    flows.release("A")
    reaches("completed", "A", "B", "C")
    assert ledger.calls == ["A", "B", "C"]

"""ADK turns on PostgreSQL."""

from unittest import mock

import pytest

from kitaru_adk.runtime.sync_async import running_loop
from kitaru_adk.store import open_store
from kitaru_adk.store.postgres.database import PostgresDatabase
from kitaru_adk.store.postgres.pipeline import PipelinedConnection
from tests.adk.turn.shop import Shop, die_once, text
from tests.support.processes import KILLED, in_child

pytestmark = pytest.mark.parametrize("store", ["postgres"], indirect=True)

MESSAGES = ("price tea", f"add {'tea' * 500}, save bill, pay now")


@pytest.mark.costly
def test_a_killed_turn_resumes_and_replays_and_no_event_loop_waits_for_the_server(ledger, monkeypatch):
    def once(database, operation):
        assert running_loop() is None
        return real(database, operation)

    real = PostgresDatabase._once
    monkeypatch.setattr(PostgresDatabase, "_once", once)
    assert in_child(lambda: Shop(ledger, hooks={"pay now": die_once}).run(*MESSAGES)) == KILLED
    shop = Shop(ledger)
    results, calls = shop.run(*MESSAGES), dict(ledger.counts)
    assert calls == {"model": 6, "price tea": 1, f"add {'tea' * 500}": 1, "save bill": 1, "pay now": 2}
    assert list(map(text, Shop(ledger).replay())) == list(map(text, results))
    assert ledger.counts == calls
    assert shop.comparable() == shop.plain(*MESSAGES)


@pytest.mark.costly
def test_a_call_takes_two_commits_of_two_round_trips_each(proxy, monkeypatch):
    exchanges = mock.create_autospec(PipelinedConnection.run, side_effect=PipelinedConnection.run)
    monkeypatch.setattr(PipelinedConnection, "run", exchanges)

    def cost(tools):
        def counts():
            return database.commits, exchanges.call_count, proxy.sent

        before = counts()
        Shop(None).run(", ".join(["pay now"] * tools), exec_id=f"x{counts()}")
        return [after - start for after, start in zip(counts(), before, strict=True)]

    database = open_store().database
    cost(10)  # so that its statements are prepared
    commits, trips, sent = ((long - short) / 20 for long, short in zip(cost(11), cost(1), strict=True))
    print(f"for each call: {commits} commits, {trips} round trips, {sent:.0f} bytes sent")
    assert 1.8 < commits < 2.3 and trips < 4.6

"""Rate limits on checkpoints. Starts are timed outside the store, and only ever checked for being late enough."""

import asyncio
import time
from pathlib import Path

import pytest

import kitaru_adk
from kitaru_adk import KitaruUsageError, RateLimit, checkpoint, flow
from kitaru_adk.runtime.engine.tries import limits
from kitaru_adk.store import open_store
from kitaru_adk.store.coordination import limits as books
from tests.runtime.steps import tries
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, Child, die, in_child, wait_until

pytestmark = pytest.mark.both_stores

HOURLY = RateLimit("api", calls=1, per=3600)
ALONE = RateLimit("api", concurrent=1)


@pytest.fixture(autouse=True)
def parks_at_once(monkeypatch):
    monkeypatch.setattr(limits, "SETTLING_SECONDS", 0.02)


@pytest.fixture
def no_patience(monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.0)


def note_start():
    Ledger("starts.txt").note(time.time())


def assert_within(limit, count):
    starts = sorted(map(float, Ledger("starts.txt").calls))
    assert len(starts) == count
    spans = [late - early for early, late in zip(starts, starts[limit.calls :], strict=False)]
    assert min(spans) > limit.per - 0.05  # the clock is read a moment after the start


def limited(limit, exec_id, **options):
    """A flow of one call, which notes its tag and runs for as long as a file is there."""

    @checkpoint(rate_limit=limit, read_only=True, **options)
    def step(tag):
        note_start()
        Ledger().note(tag)
        wait_until(lambda: not Path(f"hold {tag}").exists())
        return tag

    @flow
    def one_call(tag):
        return step(tag)

    return one_call.with_options(exec_id=exec_id)


def run(limit, tag):
    return limited(limit, tag).run(tag)


def places():
    return open_store().database.read(lambda db: db.execute("SELECT count(*) FROM places").fetchone()[0])


def holding(tag, ledger):
    Path(f"hold {tag}").touch()
    holder = Child(lambda: run(ALONE, tag).get())
    wait_until(lambda: ledger.counts[tag])
    return holder


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_no_span_holds_more_starts_than_the_limit_across_processes(mode):
    limit = RateLimit("api", calls=3, per=0.25)

    @mode.checkpoint(rate_limit=limit)
    async def step(number):
        note_start()

    @mode.flow
    async def some():
        for number in range(4):
            await step(number)

    open_store()
    children = [Child(lambda: some.run().status) for _ in range(3)]
    assert [child.result() for child in children] == ["completed"] * 3
    assert_within(limit, 12)
    assert places() == 0


def test_no_more_gathered_calls_run_at_once_than_the_limit_allows():
    running, seen, order = set(), [], []

    @checkpoint(rate_limit=RateLimit("api", concurrent=2))
    async def step(number):
        running.add(number)
        order.append(number)
        seen.append(len(running))
        await asyncio.sleep(0.08)
        running.remove(number)

    @flow
    async def many():
        await asyncio.gather(*map(step, range(8)))

    many.run().get()
    assert (max(seen), sorted(order), places()) == (2, list(range(8)), 0)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_long_wait_parks_until_the_window_has_room(mode, executions, ledger):
    @mode.checkpoint(rate_limit=HOURLY, on_interrupt="ask")
    async def step(number):
        ledger.note(number)

    @mode.flow
    async def two():
        await step(1)
        await step(2)

    for _ in range(2):
        assert two.with_options(exec_id="x").run().status == "waiting"
        assert open_store().executions.get("x").wake_at == pytest.approx(time.time() + 3600, abs=60)
    assert (ledger.calls, executions.pending_waits("x")) == (["1"], [])


def test_parked_calls_go_in_order_of_arrival_whoever_is_continued_first(no_patience, ledger):
    holder = holding("first", ledger)
    second, third = run(ALONE, "second"), run(ALONE, "third")
    assert (second.status, third.status) == ("waiting", "waiting")
    Path("hold first").unlink()
    assert holder.result() == "first"
    assert [run(ALONE, tag).status for tag in ("fourth", "third")] == ["waiting", "waiting"]
    assert open_store().executions.get("second").wake_at <= time.time()
    assert (second.wait(), third.wait(), run(ALONE, "fourth").get()) == ("second", "third", "fourth")
    assert (ledger.calls, places()) == (["first", "second", "third", "fourth"], 0)


def test_reused_calls_count_for_nothing(executions, ledger):
    twice = RateLimit("api", calls=2, per=3600)
    for exec_id in "ab":
        limited(twice, exec_id, cache=True).run("same").get()
    assert limited(twice, "replay").replay("a").status == "completed"
    assert [run(twice, tag).status for tag in ("second", "third")] == ["completed", "waiting"]
    assert ledger.calls == ["same", "second"]


def test_each_try_counts_as_a_start():
    limit = RateLimit("api", calls=1, per=0.15)

    @checkpoint(rate_limit=limit, retries=tries(3))
    def flaky():
        note_start()
        if Ledger().note("try") < 3:
            raise ConnectionError

    flow(lambda: flaky(), name="retrying").run().get()
    assert_within(limit, 3)


def test_a_call_inside_another_under_the_same_limit_does_not_wait_for_it(mode):
    @mode.checkpoint(rate_limit=ALONE)
    async def inner():
        return "done"

    @mode.checkpoint(rate_limit=ALONE)
    async def outer():
        return await inner()

    @mode.flow
    async def nested():
        return await outer()

    assert nested.run().get() == "done"


def test_a_dead_owners_place_comes_free(ledger):
    @checkpoint(rate_limit=ALONE)
    def fatal():
        die()

    assert in_child(flow(lambda: fatal(), name="dying").run) == KILLED
    assert places() == 1
    assert (run(ALONE, "next").get(), places()) == ("next", 0)


@pytest.mark.parametrize("fate", ["cancelled", "deleted", "never continued"])
def test_a_waiter_that_will_not_come_holds_no_one_up(fate, no_patience, monkeypatch, executions, ledger):
    monkeypatch.setattr(books, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(books, "RECHECK_SECONDS", 0.2)
    holder = holding("first", ledger)
    run(ALONE, "gone")
    behind = run(ALONE, "behind")
    if fate != "never continued":
        executions.cancel("gone")
    if fate == "deleted":
        executions.delete("gone")
        assert places() == 2
    Path("hold first").unlink()
    holder.result()
    assert (behind.wait(timeout=20), ledger.calls) == ("behind", ["first", "behind"])
    if fate == "never continued":
        assert run(ALONE, "gone").get() == "gone"


def test_a_call_that_its_flow_gives_up_on_leaves_the_queue(ledger):
    @checkpoint(rate_limit=RateLimit("api", calls=1, per=30))
    async def step(number):
        ledger.note(number)

    @flow
    async def hasty():
        await step(1)
        try:
            await asyncio.wait_for(step(2), 0.1)
        except TimeoutError:
            return "gave up"

    assert (hasty.run().get(), ledger.calls, places()) == ("gave up", ["1"], 0)


def test_the_wait_for_a_turn_is_no_part_of_a_calls_timeout():
    limit = RateLimit("api", calls=1, per=0.5)
    assert [limited(limit, tag, timeout=0.4).run(tag).get() for tag in "ab"] == ["a", "b"]


def test_a_place_that_the_code_no_longer_wants_wakes_no_one():
    run(HOURLY, "first")
    assert run(HOURLY, "x").status == "waiting"

    @flow
    def one_call(tag):
        return kitaru_adk.wait(name="answer")

    assert one_call.with_options(exec_id="x").run("x").status == "waiting"
    assert open_store().executions.get("x").wake_at is None


@pytest.mark.sqlite
def test_a_backlog_costs_neither_its_own_limit_nor_another_any_more_work():
    """Work is counted in steps of SQLite's virtual machine."""
    store = open_store()
    run(HOURLY, "first")
    run(HOURLY, "parked")
    number = store.executions.get("parked").number

    def steps(size):
        rows = (
            "WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < ?) "
            "INSERT OR IGNORE INTO places (execution, slot, epoch, name, state, number, tokens, due_at) "
            "SELECT ?, i, 1, 'api', 'queued', i, 0, ? FROM n"
        )
        store.database.write(lambda db: db.execute(rows, (size, number, time.time() + 3600)))
        counted = []
        apply = books._Books.apply

        def counting(self, applicant):
            connection = self._db.execute("SELECT 1").connection
            connection.set_progress_handler(lambda: counted.append(1), 100)
            try:
                return apply(self, applicant)
            finally:
                connection.set_progress_handler(None, 0)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(books._Books, "apply", counting)
            assert run(RateLimit("idle", calls=9), f"idle {size}").status == "completed"
            patch.setattr(limits, "SETTLING_SECONDS", 0.0)
            assert run(HOURLY, f"late {size}").status == "waiting"
        return len(counted)

    few = steps(100)
    assert 0 < steps(100_000) < 2 * few


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RateLimit("api"), "RateLimit 'api' limits nothing"),
        (lambda: RateLimit("", calls=1), "name of a RateLimit"),
        (lambda: RateLimit("api", calls=0), "calls must be a whole number above zero"),
        (lambda: RateLimit("api", tokens=1.5), "tokens must be a whole number"),
        (lambda: RateLimit("api", concurrent=True), "concurrent must be a whole number"),
        (lambda: RateLimit("api", calls=1, per=0), "per must be"),
        (lambda: RateLimit("api", calls=1, per=float("inf")), "per must be"),
        (lambda: checkpoint(rate_limit=60)(print), "rate_limit must be a RateLimit"),
    ],
)
def test_a_bad_limit_is_refused_where_it_is_written(make, message):
    with pytest.raises(KitaruUsageError, match=message):
        make()

import asyncio
import dataclasses
import enum
import sys
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest

from kitaru_adk import (
    KitaruClient,
    KitaruContextError,
    KitaruExecutionError,
    KitaruStateError,
    KitaruUsageError,
    checkpoint,
    current_execution_id,
    flow,
    idempotency_key,
    log,
    sleep,
    wait,
)
from tests.runtime.steps import answer, failure_of

pytestmark = pytest.mark.both_stores


class Colour(enum.Enum):
    RED = "red"


class Line(pydantic.BaseModel):
    price: Decimal


@dataclasses.dataclass
class Receipt:
    lines: tuple[Line, ...]
    colour: Colour


def test_a_flow_records_its_nested_calls_as_a_tree(mode, executions):
    @mode.checkpoint
    async def double(number):
        log(seen=number)
        return number * 2

    @mode.checkpoint(name="quadruple")
    async def twice(number):
        return await double(await double(number))

    @mode.flow
    async def job(number):
        log(customer="c1")
        return await twice(number), current_execution_id()

    handle = job.with_options(tags=["nightly"]).run(3)
    assert (handle.status, handle.get()) == ("completed", (12, handle.exec_id))
    execution = executions.get(handle.exec_id)
    assert (execution.flow_name, execution.tags, execution.metadata) == ("job", ["nightly"], {"customer": "c1"})
    assert execution.started_at <= execution.ended_at
    outer = execution.checkpoints[0].checkpoint_id
    assert [(call.name, call.parent_id, call.metadata) for call in execution.checkpoints] == [
        ("quadruple", None, {}),
        ("double", outer, {"seen": 3}),
        ("double", outer, {"seen": 6}),
    ]


async def test_any_flow_can_be_run_either_way_inside_an_event_loop(mode):
    @mode.flow
    async def job(number):
        return number

    assert (await job.run_async(1)).get() == job.run(1).get() == 1


async def test_a_checkpoint_outside_a_flow_is_a_plain_call(mode, executions):
    @mode.checkpoint
    async def echo(value):
        return value, current_execution_id()

    lock = threading.Lock()
    assert await echo(lock) == (lock, None)
    assert executions.list() == []


def test_equal_calls_each_run_and_each_keep_their_result(mode, executions, ledger):
    @mode.checkpoint
    async def ticket():
        return ledger.note("ticket"), idempotency_key()

    @mode.flow
    async def job():
        return [await ticket(), await ticket()], wait()

    first, second = (answer(executions, job.run().exec_id, None).result[0] for _ in range(2))
    assert [number for number, _ in first + second] == [1, 2, 3, 4]
    assert len({key for _, key in first + second}) == 4


def test_every_attempt_sees_equal_values_of_equal_types(mode, executions):
    value = {
        "z": Receipt((Line(price=Decimal("1.10")),), Colour.RED),
        1: [2**80, float("inf"), b"\xff", {1}, UUID(int=1), datetime(2030, 1, 1, tzinfo=UTC), "x" * 5000],
    }
    seen = []

    @mode.checkpoint
    async def make():
        return value

    @mode.flow
    async def job(given):
        seen.extend([repr(given), repr(await make())])
        wait()
        return given

    handle = job.run(value)
    answer(executions, handle.exec_id, None)
    assert [*seen, repr(handle.get())] == [repr(value)] * 5


def test_changing_a_result_or_an_argument_in_place_changes_no_record(mode, executions):
    @mode.checkpoint
    async def extended(items):
        return [*items, "call"]

    @mode.flow
    async def job(items):
        result = await extended(items)
        items.append("body")
        result.append("body")
        wait()
        return items, result

    assert answer(executions, job.run([]).exec_id, None).result == (["body"], ["call", "body"])


def test_a_restored_result_shares_what_it_shared_with_its_arguments_and_within_itself(mode, executions):
    @mode.checkpoint
    async def pick(jobs):
        notes = []
        return jobs["open"][1], {"mine": notes, "all": notes}

    @mode.flow
    async def job():
        jobs = {"open": [{}, {}]}
        picked, notes = await pick(jobs)
        wait()
        picked["done"] = True
        notes["mine"].append("late")
        return jobs, notes

    expected = {"open": [{}, {"done": True}]}, {"mine": ["late"], "all": ["late"]}
    assert answer(executions, exec_id := job.run().exec_id, None).result == expected
    assert job.replay(exec_id).get() == expected


def test_a_restored_call_changes_the_very_objects_that_its_caller_holds(mode, executions):
    @mode.checkpoint
    async def ship(order):
        order["lines"][2]["count"] += 1
        order["notes"] = []
        first = order["lines"].pop(0)
        first["shipped"] = True
        return first

    @mode.flow
    async def job():
        lines, notes = [{"count": 1}, {"count": 1}, {"count": 1}], []
        order = {"lines": list(lines), "notes": notes}
        shipped = await ship(order)
        wait()
        lines[1]["count"] = 5
        notes.append("old")
        return shipped is lines[0], lines, order

    lines = [{"count": 1, "shipped": True}, {"count": 5}, {"count": 2}]
    assert answer(executions, job.run().exec_id, None).result == (True, lines, {"lines": lines[1:], "notes": []})


def test_a_sync_flow_may_run_async_checkpoints(executions, ledger):
    @checkpoint
    async def step():
        return ledger.note("step")

    @flow
    def job():
        return asyncio.run(step()), asyncio.run(step()), wait()

    assert answer(executions, job.run().exec_id, 3).result == (1, 2, 3)


def test_a_failure_carries_the_id_and_the_users_exception(mode):
    error = ValueError("no such order")

    @mode.flow
    async def job():
        raise error

    failure = failure_of(job.with_options(exec_id="job").run)
    assert (failure.exec_id, failure.__cause__) == ("job", error)
    assert "ValueError: no such order" in str(failure)


@pytest.mark.parametrize("cache", [True, timedelta(hours=1)])
def test_executions_share_results_only_if_cache_asks(mode, cache, executions, ledger):
    @mode.checkpoint
    async def fetch(page):
        return ledger.note(page)

    @mode.checkpoint(cache=False)
    async def fresh():
        return ledger.note("fresh")

    @mode.flow
    async def job(page):
        return await fetch(page), await fetch(page), await fresh()

    cached = job.with_options(cache=cache)
    first, second = cached.run("a"), cached.run("a")
    assert (first.get(), second.get()) == ((1, 2, 1), (1, 2, 2))
    call = executions.get(second.exec_id).checkpoints[0]
    assert (call.reused, call.reason) == (True, f"cached by {first.exec_id}")
    assert cached.run("b").get() == (1, 2, 3)
    assert job.run("a").get() == (3, 4, 4)


def test_a_cached_result_lapses_with_its_lifetime_or_version(mode, ledger):
    def run(**options):
        @mode.checkpoint(**options)
        async def fetch():
            return ledger.note("fetch")

        @mode.flow
        async def job():
            return await fetch()

        return job.run().get()

    assert [run(cache=True), run(cache=True), run(cache=timedelta(microseconds=1))] == [1, 1, 2]
    assert [run(cache=True, version=2), run(cache=True, version=2)] == [3, 3]


def test_an_error_is_never_cached(mode, ledger):
    @mode.checkpoint(cache=True)
    async def fetch():
        raise ConnectionError(ledger.note("fetch"))

    @mode.flow
    async def job():
        await fetch()

    assert [failure_of(job.run).__cause__.args for _ in range(2)] == [(1,), (2,)]


def test_a_chosen_id_retries_then_continues_then_returns(mode, executions, ledger):
    @mode.checkpoint
    async def step():
        if ledger.note("step") == 1:
            raise ConnectionError

    @mode.flow
    async def job(order, currency="EUR"):
        await step()
        return wait(name="approve"), ledger.note("body")

    start = job.with_options(exec_id="job").run
    failure_of(start, {"a": 1, "b": 2})
    assert start({"b": 2, "a": 1}).status == "waiting"
    executions.input("job", wait="approve", value=True)
    assert start(order={"a": 1, "b": 2}).get() == start({"a": 1, "b": 2}, "EUR").get() == (True, 1)
    assert ledger.counts["step"] == 2


def test_a_chosen_id_refuses_other_inputs_and_other_flows():
    flow(name="job")(lambda order: order).with_options(exec_id="job").run(1)
    with pytest.raises(KitaruStateError, match="another value for 'order'"):
        flow(name="job")(lambda order: order).with_options(exec_id="job").run(True)
    with pytest.raises(KitaruStateError, match="belongs to flow 'job'"):
        flow(name="other")(lambda order: order).with_options(exec_id="job").run(1)


def test_with_options_chooses_the_store(executions, tmp_path):
    handle = flow(name="job")(lambda: 1).with_options(store=tmp_path / "other.db").run()
    assert KitaruClient(tmp_path / "other.db").executions.get(handle.exec_id).result == 1
    assert executions.list() == []


def test_listing_filters_and_pages_newest_first(executions):
    done, waiting = flow(name="done")(lambda: None), flow(name="waiting")(lambda: wait())
    for exec_id, job, tags in [("a", done, ["x"]), ("b", waiting, ["x", "y"]), ("c", done, ["y"])]:
        job.with_options(exec_id=exec_id, tags=tags).run()

    def listed(**filters):
        return "".join(execution.exec_id for execution in executions.list(**filters))

    assert [listed(), listed(flow="done"), listed(status="waiting"), listed(tags=["x", "y"])] == ["cba", "ca", "b", "b"]
    assert [listed(limit=2), listed(limit=2, after="b")] == ["cb", "a"]
    assert executions.latest(flow="done").exec_id == "c"
    with pytest.raises(KitaruStateError, match="no failed execution"):
        executions.latest(status="failed")


def test_a_prefix_finds_a_generated_id_and_never_a_chosen_one(executions):
    job = flow(name="job")(lambda: None)
    generated = job.run().exec_id
    job.with_options(exec_id="order-17").run()
    assert executions.get(generated[:6]).exec_id == generated
    with pytest.raises(KitaruStateError, match="no execution 'order-1'"):
        executions.get("order-1")


@pytest.mark.parametrize("verb", ["get", "pending_waits", "resume", "retry", "replay", "cancel"])
def test_an_unknown_id_is_named(verb, executions):
    with pytest.raises(KitaruStateError, match="no execution 'nope'"):
        getattr(executions, verb)("nope")


def test_the_wrong_verb_names_the_right_one(executions):
    flow(name="done")(lambda: None).with_options(exec_id="done").run()
    flow(name="waiting")(lambda: wait()).with_options(exec_id="waiting").run()
    failure_of(flow(name="failed")(lambda: 1 / 0).with_options(exec_id="failed").run)
    for verb, exec_id, advice in [
        (executions.resume, "done", "executions replay done"),
        (executions.resume, "failed", "executions retry failed"),
        (executions.retry, "waiting", "executions resume waiting"),
        (executions.cancel, "done", "nothing to cancel"),
    ]:
        with pytest.raises(KitaruStateError, match=advice):
            verb(exec_id)


def test_unstorable_values_are_refused_by_name(mode, executions, ledger):
    @mode.checkpoint
    async def use(client):
        ledger.note("use")

    @mode.flow
    async def job(config):
        return await use(object()) if config else [object()]

    with pytest.raises(KitaruUsageError, match=r"argument 'config' of flow job\(\).*lock"):
        job.run({"lock": threading.Lock()})
    assert executions.list() == []
    with pytest.raises(KitaruExecutionError, match=r"argument 'client' of checkpoint use\(\)"):
        job.run(True)
    with pytest.raises(KitaruExecutionError, match=r"result of flow job\(\)"):
        job.run(False)
    assert ledger.calls == []


def plain(order):
    return order


def generator():
    yield


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: flow(plain)(1), "plain.run"),
        (lambda: flow(plain).run(), "missing a required argument: 'order'"),
        (lambda: flow("name"), "by keyword"),
        (lambda: flow(retries=-1)(plain), "retries"),
        (lambda: flow(plain).with_options(exec_id=" "), "exec_id"),
        (lambda: flow(plain).with_options(cache=60), "cache"),
        (lambda: flow(plain).with_options(tags=[1]), "tags"),
        (lambda: checkpoint(generator), "generator"),
        (lambda: checkpoint(timeout=0)(plain), "timeout"),
        (lambda: checkpoint(on_interrupt="skip")(plain), "on_interrupt"),
        (lambda: KitaruClient().executions.list(status="done"), "no status 'done'"),
        (lambda: KitaruClient().executions.list(limit=0), "limit"),
    ],
)
def test_misuse_is_refused_with_the_cause(misuse, message):
    with pytest.raises(KitaruUsageError, match=message):
        misuse()


@pytest.mark.parametrize("function", [wait, lambda: sleep(1), idempotency_key, log])
def test_what_needs_a_flow_says_so_outside_one(function):
    with pytest.raises(KitaruContextError, match="flow"):
        function()


@pytest.mark.sqlite
def test_the_handle_of_a_deleted_execution_never_means_another(executions):
    job = flow(name="job")(lambda who: who)
    prefix = job.run("other").exec_id[:2]
    handle = job.with_options(exec_id=prefix).run("mine")
    executions.delete(prefix)
    for read in (handle.get, lambda: list(handle.events())):
        with pytest.raises(KitaruStateError, match="has been deleted"):
            read()


@pytest.mark.sqlite
def test_a_submission_that_is_saved_gives_its_handle_without_the_temporal_extra(monkeypatch, caplog):
    monkeypatch.setenv("KITARU_ADK_TEMPORAL", "never contacted")
    monkeypatch.setitem(sys.modules, "temporalio.common", None)
    for name in [name for name in sys.modules if name.startswith("kitaru_adk.temporal")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("kitaru_adk.temporal", raising=False)
    handle = flow(name="job")(lambda: 1).submit()
    assert handle.status == "queued"
    assert f"{handle.exec_id} is saved" in caplog.text and "[temporal]" in caplog.text

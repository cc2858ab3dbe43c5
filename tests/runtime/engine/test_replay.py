from decimal import Decimal

import pytest

from kitaru_adk import KitaruExecutionError, KitaruStateError, KitaruUsageError, flow, idempotency_key, sleep, wait
from tests.runtime.steps import answer, failure_of

pytestmark = pytest.mark.both_stores


@pytest.fixture
def pipeline(mode, ledger):
    def build(version=None, on_interrupt="retry"):
        @mode.checkpoint
        async def fetch(order):
            ledger.note("fetch")
            return len(order)

        @mode.checkpoint(version=version)
        async def price(size) -> Decimal:
            ledger.note("price")
            return Decimal(size)

        @mode.checkpoint(on_interrupt=on_interrupt)
        async def pay(amount):
            ledger.note("pay")
            return amount

        @mode.flow
        async def job(order, fee: Decimal = Decimal(0)):
            return await pay(await price(await fetch(order)) + fee)

        return job

    return build


@pytest.fixture
def source(pipeline, ledger):
    exec_id = pipeline().run("abc").exec_id
    ledger.clear()
    return exec_id


def reasons(executions, exec_id):
    return [call.reason for call in executions.get(exec_id).checkpoints]


def test_an_unchanged_replay_runs_nothing_and_leaves_its_source_alone(source, executions, ledger):
    history = executions.get(source).checkpoints
    replay = executions.replay(source)
    assert (replay.result, replay.original_exec_id) == (3, source)
    assert [call.reused for call in replay.checkpoints] == [True] * 3
    assert executions.replay(replay.exec_id).result == 3
    assert (ledger.calls, executions.get(source).checkpoints) == ([], history)


def test_a_new_version_runs_and_what_follows_is_reused_if_its_inputs_hold(pipeline, source, executions, ledger):
    handle = pipeline(version=2).replay(source)
    assert reasons(executions, handle.exec_id) == ["unchanged", "version changed", "unchanged"]
    assert ledger.calls == ["price"]


def test_overrides_take_their_annotated_types_and_run_what_they_reach(source, executions, ledger):
    replay = executions.replay(source, flow_overrides={"order": "xyz", "fee": "0.5"})
    assert replay.result == Decimal("3.5")
    assert reasons(executions, replay.exec_id) == ["argument 'order' differs", "unchanged", "argument 'amount' differs"]
    assert ledger.calls == ["fetch", "pay"]


@pytest.mark.parametrize("by", ["name", "checkpoint_id"])
def test_at_forces_a_checkpoint_and_all_after_it_past_any_cache(by, pipeline, executions, ledger):
    job = pipeline().with_options(cache=True)
    source = job.run("abc").exec_id
    handle = job.replay(source, at=getattr(executions.get(source).checkpoints[1], by))
    assert reasons(executions, handle.exec_id) == ["unchanged", "forced by at='price'", "forced by at='price'"]
    assert ledger.counts == {"fetch": 1, "price": 2, "pay": 2}


@pytest.mark.parametrize("by", ["name", "checkpoint_id"])
def test_outputs_stand_in_for_a_call(by, source, executions, ledger):
    replay = executions.replay(source, outputs={getattr(executions.get(source).checkpoints[1], by): "9.99"})
    assert (replay.result, ledger.calls) == (Decimal("9.99"), ["pay"])


def test_a_dry_run_stops_at_the_first_call_that_would_run(pipeline, source, executions, ledger):
    assert pipeline().replay(source, dry_run=True).get() == 3
    handle = pipeline(version=2).replay(source, dry_run=True)
    with pytest.raises(KitaruExecutionError, match=r"price\(\) would run: version changed"):
        handle.get()
    assert [call.status for call in executions.get(handle.exec_id).checkpoints] == ["completed", "would_run"]
    assert ledger.calls == []


@pytest.mark.parametrize("options", [{"at": "pay"}, {"flow_overrides": {"fee": 1}}], ids=["forced", "changed"])
def test_an_ask_call_that_finished_asks_before_it_runs_again(options, pipeline, executions, ledger):
    replay = executions.replay(pipeline(on_interrupt="ask").run("abc").exec_id, **options)
    assert (replay.status, ledger.counts["pay"]) == ("waiting", 1)
    assert answer(executions, replay.exec_id, {"action": "retry"}).status == "completed"
    assert ledger.counts == {"fetch": 1, "price": 1, "pay": 2}


def test_a_failed_call_keeps_its_idempotency_key_and_a_finished_one_gets_a_new_one(mode, ledger):
    @mode.checkpoint
    async def pay():
        ledger.note(idempotency_key())
        if len(ledger.calls) < 3:
            raise ConnectionError

    @mode.flow
    async def job():
        await pay()

    replayed = failure_of(job.replay, failure_of(job.run).exec_id)
    job.replay(job.replay(replayed.exec_id).exec_id, at="pay")
    assert list(ledger.counts.values()) == [3, 1]


def test_each_result_is_used_once_in_order_even_across_a_wait(mode, executions, ledger):
    @mode.checkpoint
    async def ticket():
        return ledger.note("ticket")

    @mode.flow
    async def job(count):
        first = await ticket()
        if count > 2:
            wait()
        return [first] + [await ticket() for _ in range(count - 1)]

    replay = job.replay(job.run(2).exec_id, flow_overrides={"count": 3})
    assert answer(executions, replay.exec_id, None).result == [1, 2, 3]
    assert reasons(executions, replay.exec_id) == ["unchanged", "unchanged", "not in the source"]


def test_at_and_outputs_reach_inside_a_checkpoint(mode, executions, ledger):
    @mode.checkpoint
    async def first():
        return ledger.note("first")

    @mode.checkpoint
    async def second():
        return ledger.note("second")

    @mode.checkpoint
    async def outer():
        return await first(), await second()

    @mode.flow
    async def job():
        return await outer()

    copy = job.replay(job.run().exec_id).exec_id
    assert job.replay(copy, at="second").get() == (1, 2)
    assert job.replay(copy, outputs={"first": 9}).get() == (9, 1)


def test_an_answer_carries_over_only_to_an_equal_wait(mode, executions):
    @mode.flow
    async def job(amount):
        sleep(0)
        return wait(schema=bool, question=f"Refund {amount}?")

    source = answer(executions, job.run(5).exec_id, True).exec_id
    assert job.replay(source).get() is True
    assert executions.replay(source, flow_overrides={"amount": 500}).pending_wait.question == "Refund 500?"
    dry = executions.replay(source, flow_overrides={"amount": 500}, dry_run=True)
    assert (dry.pending_wait, dry.failure.message) == (None, "The dry run stopped where wait 'wait' would be asked.")


def test_a_chosen_id_makes_a_replay_idempotent(pipeline, source, ledger):
    again = pipeline().with_options(exec_id="again")
    large = {"a": "x" * 2000, "b": 1}
    again.replay(source, at="price", outputs={"pay": large})
    assert again.replay(source, at="price", outputs={"pay": dict(reversed(large.items()))}).get() == large
    assert ledger.calls == ["price"]
    with pytest.raises(KitaruStateError, match="other options"):
        again.replay(source, at="price", outputs={"pay": large | {"b": True}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "prize"}, "'prize'.*fetch, price, pay"),
        ({"outputs": {"prize": 1}}, "'prize'"),
        ({"outputs": {"price": object()}}, "output"),
        ({"outputs": [1]}, "outputs must map"),
        ({"flow_overrides": {"ordre": 1}}, "no argument 'ordre'"),
        ({"flow_overrides": {"fee": "lots"}}, "'fee'"),
    ],
)
def test_a_malformed_replay_starts_nothing(options, message, source, executions):
    with pytest.raises(KitaruUsageError, match=message):
        executions.replay(source, **options)
    assert len(executions.list()) == 1


def test_another_flow_replays_an_execution_only_under_an_alias(source):
    with pytest.raises(KitaruUsageError, match="aliases"):
        flow(name="renamed")(lambda order, fee: order).replay(source)
    assert flow(name="renamed", aliases=["job"])(lambda order, fee: order).replay(source).get() == "abc"

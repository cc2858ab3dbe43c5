"""`flow.submit`, as its caller sees it."""

import asyncio

import pytest
import tenacity

import kitaru_adk
from kitaru_adk import KitaruExecutionError, KitaruStateError, KitaruTimeoutError, KitaruUsageError, checkpoint, flow
from tests.cli.terminal import executions
from tests.support.ledger import Ledger
from tests.support.processes import wait_until
from tests.workers import flows

both_stores = pytest.mark.both_stores


@checkpoint
def fails_once():
    if Ledger().note("shaky") == 1:
        raise ConnectionError("down")


@flow
def shaky():
    flows.step("first")
    fails_once()
    return "done"


@flow
async def parent():
    children = [flows.steps.with_options(exec_id=f"child-{tag}").submit(tag, 1) for tag in "AB"]
    kitaru_adk.sleep(0.05)
    return [await child.wait_async() for child in children]


@both_stores
def test_a_chosen_id_is_queued_once(client, ledger):
    chosen = flows.steps.with_options(exec_id="x", tags=["night"])
    assert [chosen.submit("A").status for _ in range(2)] == ["queued"] * 2
    assert [execution.exec_id for execution in client.executions.list(status="queued", tags=["night"])] == ["x"]
    with pytest.raises(KitaruStateError, match="another value for 'tag'"):
        chosen.submit("B")
    assert client.executions.resume("x").result == 2
    assert chosen.submit("A").get() == 2
    assert ledger.calls == ["A 1", "A 2"]


@both_stores
def test_submitting_a_failed_execution_again_retries_it(fleet, client, ledger):
    chosen = shaky.with_options(exec_id="x")
    with pytest.raises(KitaruExecutionError):
        chosen.run()
    handle = chosen.submit()
    assert (handle.status, client.executions.get("x").failure) == ("queued", None)
    fleet.start(modules=[__name__])
    assert handle.wait(timeout=15) == "done"
    assert ledger.calls == ["first", "shaky", "shaky"]


def test_a_count_of_retries_reaches_the_worker_and_a_policy_is_refused(fleet):
    with pytest.raises(KitaruUsageError, match="retry policy"):
        shaky.with_options(retries=tenacity.Retrying()).submit()
    fleet.start(modules=[__name__])
    assert shaky.with_options(retries=1).submit().wait(timeout=15) == "done"


def test_arguments_that_do_not_fit_queue_nothing(client):
    with pytest.raises(KitaruUsageError, match="cannot take these arguments"):
        flows.steps.submit()
    assert client.executions.list() == []


async def test_waiting_on_the_handle_leaves_the_work_to_the_workers(ledger):
    handle = flows.steps.submit("A")
    with pytest.raises(KitaruTimeoutError, match="still queued"):
        await handle.wait_async(timeout=0.1)
    with pytest.raises(KitaruStateError, match="is queued"):
        handle.get()
    assert ledger.calls == []


@pytest.mark.costly
@both_stores
def test_events_follow_an_execution_from_the_queue_to_its_end(fleet):
    flows.hold("first 1")
    flows.steps.submit("first", 1)
    fleet.start("--concurrency", 1)
    handle = flows.order.submit("A")

    async def follow():
        asyncio.get_running_loop().call_later(0.15, flows.release, "first 1")
        assert handle.status == "queued"
        return [event async for event in handle.events()]

    events = asyncio.run(follow())
    assert [call.name for event in events for call in event.get_function_calls()] == ["reserve", "charge", "ship"]
    assert events[-1].content.parts[0].text == handle.get()


@both_stores
def test_a_cancelled_execution_starts_no_further_call(fleet, client, ledger):
    flows.hold("running 1")
    queued, running = flows.steps.submit("queued"), flows.steps.submit("running")
    client.executions.cancel(queued.exec_id)
    worker = fleet.start()
    fleet.holding("running 1")
    client.executions.cancel(running.exec_id)
    flows.release("running 1")
    wait_until(lambda: "was cancelled" in worker.log)
    with pytest.raises(KitaruExecutionError, match="was cancelled"):
        queued.wait()
    assert ledger.calls == ["running 1"]


@pytest.mark.costly
def test_a_worker_says_that_it_was_the_deadline_that_cancelled_an_execution(fleet, client):
    flows.hold("late 1")
    worker = fleet.start()
    flows.steps.submit("first").wait(60)
    late = flows.steps.with_options(deadline=2).submit("late")
    wait_until(lambda: client.executions.get(late.exec_id).missed_deadline)
    flows.release("late 1")
    wait_until(lambda: "missed its deadline" in worker.log)
    assert "was cancelled" not in worker.log


def test_queued_executions_can_be_read_and_run_without_a_worker():
    shown, recovered = flows.steps.submit("A"), flows.nap.submit("N", 0)
    assert "No worker has its flow" in executions("get", shown.exec_id).out
    assert [handle.get() for handle in kitaru_adk.recover(flows.nap)] == ["N after"] == [recovered.get()]
    done = executions("recover", "-o", "json")
    assert (done.code, [item["status"] for item in done.json["items"]]) == (0, ["completed"])


def test_an_async_flow_can_submit_others(fleet, ledger):
    fleet.start(modules=[__name__, flows.__name__])
    assert parent.submit().wait(timeout=15) == [1, 1]
    assert sorted(ledger.calls) == ["A 1", "B 1"]

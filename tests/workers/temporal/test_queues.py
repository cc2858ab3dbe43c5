"""What passes through Temporal, and who is given it."""

import asyncio
import json
import logging
import time
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, flow
from kitaru_adk.store import open_store
from kitaru_adk.workers.temporal import attempts, workflow
from tests.support.ledger import Ledger
from tests.support.processes import in_child, wait_until
from tests.support.servers import free_port
from tests.workers import flows
from tests.workers.fleet import Fleet
from tests.workers.temporal import histories
from tests.workers.temporal.conftest import submit

pytestmark = pytest.mark.usefixtures("no_sweep")


@flow
async def blocking(tag: str) -> str:
    return flows.step(tag)


@flow
def fails_once(tag: str) -> None:
    if Ledger().note(tag) == 1:
        raise RuntimeError("a private reason")


@pytest.mark.costly
def test_only_ids_pass_through_temporal(fleet, tell, reaches, client, temporal):
    fleet.start(modules=[flows.__name__, __name__])
    tell(lambda: (flows.question.with_options(exec_id="A").submit("a private input"), submit(fails_once, "B")))
    reaches("waiting", "A")
    tell(lambda: client.executions.input("A", wait="answer", value="a private answer"))
    for exec_id, status in {"A": "completed", "B": "failed"}.items():
        wait_until(lambda exec_id=exec_id: histories.has(temporal, exec_id, "workflowExecutionCompleted"))
        history = histories.events(temporal, exec_id)
        payloads = list(histories.payloads(history))
        assert "private" not in json.dumps([history, payloads])
        assert {payload for payload in payloads if isinstance(payload, str)} == {exec_id, status}
        assert {key for payload in payloads if isinstance(payload, dict) for key in payload} == {
            "status",
            "sleep",
            "is_over",
        }


@pytest.mark.costly
def test_parked_executions_hold_no_worker_and_cancel_ends_their_workflow(fleet, tell, reaches, client, temporal):
    fleet.start("--concurrency", 1)
    tell(lambda: (submit(flows.question, "A"), submit(flows.nap, "B", 3600), submit(flows.nap, "C", 0.5)))
    reaches("waiting", "A", "B")
    reaches("completed", "C")
    flows.hold("D charge")
    tell(lambda: submit(flows.order, "D"))
    fleet.holding("D charge")
    tell(lambda: [client.executions.cancel(exec_id) for exec_id in "BD"])
    flows.release("D charge")
    for exec_id in "BD":
        wait_until(lambda exec_id=exec_id: histories.has(temporal, exec_id, "workflowExecutionCompleted"))
    assert flows.pids("D model 3") == flows.pids("B after") == []


@pytest.mark.thorough
def test_concurrency_bounds_all_of_a_workers_flows_together(fleet, tell, reaches, ledger):
    first_calls = ["A 1", "B 1", "C before", "D model 1"]
    for call in first_calls:
        flows.hold(call)
    work = [(flows.steps, "A"), (flows.steps, "B"), (flows.nap, "C", 0), (flows.order, "D")]
    tell(lambda: [submit(*each) for each in work])
    fleet.start("--concurrency", 2)
    wait_until(lambda: len(ledger.calls) >= 2)
    time.sleep(0.5)
    assert len(ledger.calls) == 2
    fleet.start("--concurrency", 2)
    wait_until(lambda: sorted(ledger.calls) == first_calls)  # the full worker kept none for itself
    for call in first_calls:
        flows.release(call)
    reaches("completed", *"ABCD")


@pytest.mark.thorough
def test_a_worker_is_given_only_its_own_flows_store_prefix_and_namespace(
    fleet, tell, reaches, temporal, postgres, monkeypatch
):
    def elsewhere(variable, value, exec_id):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            tell(lambda: submit(flows.steps, exec_id))

    elsewhere("KITARU_ADK_STORE", other_store := postgres.url(), "A")
    elsewhere("TEMPORAL_TASK_QUEUE", "blue", "B")
    elsewhere("TEMPORAL_NAMESPACE", "other", "C")
    fleet.start()
    tell(lambda: (submit(blocking, "D"), submit(flows.steps, "A"), submit(flows.steps, "a/b é" * 30)))
    reaches("completed", "A", "a/b é" * 30)
    assert not histories.has(temporal, "D", "workflowTaskStarted")
    assert {found.exec_id for found in KitaruClient().executions.list(status="queued")} == set("BCD")
    Path("temporal.toml").write_text('[profile.default]\nnamespace = "other"\n')
    fleet.start()
    reaches("completed", "C")
    Path("temporal.toml").unlink()
    fleet.start("--store", other_store.replace("postgresql:", "postgres:") + "&sslmode=disable")
    wait_until(lambda: KitaruClient(other_store).executions.get("A").status == "completed")


@pytest.mark.costly
def test_heartbeats_go_on_while_a_call_blocks_the_event_loop(fleet, tell, temporal, short_silence):
    fleet.start(modules=[__name__])
    flows.hold("A")
    tell(lambda: submit(blocking, "A"))
    fleet.holding("A")
    time.sleep(2.5)
    flows.release("A")
    wait_until(lambda: histories.has(temporal, "A", "workflowExecutionCompleted"))
    started = histories.details(histories.events(temporal, "A"), "activityTaskStarted")
    assert [activity["attempt"] for activity in started] == [1]


def test_a_retry_submitted_as_the_workflow_ends_is_not_lost(fleet, tell, reaches, monkeypatch):
    async def slow_report(self, exec_id):
        made = await report(self, exec_id)
        await flows.effect("report")
        return made

    report = attempts.Attempts._report
    monkeypatch.setattr(attempts.Attempts, "_report", slow_report)
    flows.hold("report")
    fleet.start(modules=[__name__])
    tell(lambda: submit(fails_once, "A"))
    fleet.holding("report")
    tell(lambda: submit(fails_once, "A"))
    flows.release("report")
    reaches("completed", "A")


@pytest.mark.costly
def test_a_long_history_is_left_behind(fleet, tell, reaches, client, temporal, monkeypatch):
    monkeypatch.setattr(workflow, "_EVENTS_PER_RUN", 5)
    fleet.start(modules=[flows.__name__])
    tell(lambda: submit(flows.nap, "A", 1.5))
    reaches("completed", "A")
    [started] = histories.details(histories.events(temporal, "A"), "workflowExecutionStarted")
    assert started["continuedExecutionRunId"]


@pytest.mark.costly
def test_a_flow_can_be_submitted_from_an_event_loop(tell, temporal):
    async def handler():
        submit(flows.order, "A")

    tell(lambda: asyncio.run(handler()))
    assert histories.has(temporal, "A", "workflowExecutionSignaled")


@pytest.mark.costly
def test_without_temporal_a_submission_warns_and_a_worker_says_why_it_cannot_start(monkeypatch, caplog):
    def warning():
        monkeypatch.setenv("KITARU_ADK_TEMPORAL", address)
        with caplog.at_level(logging.WARNING):
            submit(flows.order, "A")
        return caplog.text

    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("TEMPORAL_API_KEY", "a-private-key")
    with Fleet("--temporal", address) as fleet:
        worker = fleet.start()
        assert worker.exit_code() == 1
    for text in (in_child(warning), worker.log):
        assert f"Temporal at '{address}' cannot be used" in text
        assert "a-private-key" not in text
    assert open_store().executions.get("A").status == "queued"

"""Our spans among ADK's own. Each test has a process of its own, since a process sets its tracer provider once."""

import contextlib

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kitaru_adk import KitaruExecutionError, checkpoint, flow, wait
from tests.adk.turn.shop import Shop, die_once
from tests.support.processes import KILLED, in_child

pytestmark = pytest.mark.both_stores


def traced(work):
    """Our spans in the order of their starts, each with the names of all those around it."""

    def spans():
        if not isinstance(trace.get_tracer_provider(), TracerProvider):  # ADK's server sets one, in an earlier test too
            trace.set_tracer_provider(TracerProvider())
        provider, exporter = trace.get_tracer_provider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        with provider.get_tracer("app").start_as_current_span("request"), contextlib.suppress(KitaruExecutionError):
            work()
        by_id = {span.context.span_id: span for span in exporter.get_finished_spans()}

        def path(span):
            return [*path(by_id[span.parent.span_id]), span.name] if span.parent else [span.name]

        ours = [span for span in by_id.values() if span.instrumentation_scope.name == "kitaru_adk"]
        return [
            {"path": path(span), "ok": span.status.is_ok, "json": span.to_json(), **span.attributes}
            for span in sorted(ours, key=lambda span: span.start_time)
        ]

    return in_child(spans)


def reuse(spans):
    return [(span["kitaru.kind"], span["kitaru.reused"]) for span in spans[1:]]


def test_spans_nest_with_adks_and_name_their_checkpoints(client, ledger):
    attempt, turn, model, tool, _ = spans = traced(lambda: Shop(ledger).run("price tea"))
    execution = client.executions.latest()
    assert attempt["path"] == ["request", f"flow {execution.flow_name}"] == turn["path"][:-1]
    assert attempt["kitaru.status"] == "completed"
    assert model["path"][:3] == tool["path"][:3] == turn["path"]
    assert model["path"][-2].startswith("generate_content") and tool["path"][-2].startswith("execute_tool")
    assert {span["kitaru.exec_id"] for span in spans} == {execution.exec_id}
    assert [span["kitaru.checkpoint_id"] for span in spans[1:]] == [c.checkpoint_id for c in execution.checkpoints]
    assert not any(reused for _, reused in reuse(spans))


def test_calls_that_did_not_run_are_marked(ledger):
    assert in_child(lambda: Shop(ledger, hooks={"pay now": die_once}).run("pay now")) == KILLED
    resumed = traced(lambda: Shop(ledger).run("pay now"))
    assert resumed[0]["kitaru.attempt"] == 2
    assert reuse(resumed) == [("turn", False), ("model", True), ("tool", False), ("model", False)]
    replayed = traced(lambda: Shop(ledger).replay())
    assert replayed[0]["kitaru.original_exec_id"] == resumed[0]["kitaru.exec_id"]
    assert reuse(replayed) == [("turn", False), ("model", True), ("tool", True), ("model", True)]


@checkpoint
def parse(text):
    return int(text)


@flow
def count(text):
    return parse(text) + wait(schema=int)


def test_a_failure_is_marked_without_its_text_and_parking_is_no_failure():
    failed = traced(lambda: count.run("tell-no-one"))
    assert [(span["ok"], span["error.type"]) for span in failed] == [(False, "ValueError")] * 2
    assert not any("tell-no-one" in span["json"] for span in failed)
    parked = traced(lambda: count.run("1"))
    assert [span["ok"] for span in parked] == [True, True] and parked[0]["kitaru.status"] == "waiting"

import contextlib
from decimal import Decimal

import pytest

import kitaru_adk
from kitaru_adk import KitaruExecutionError, checkpoint, flow, wait
from kitaru_adk.client.comparison import Change, Tally
from kitaru_adk.settings import UNSET
from kitaru_adk.store import Store


@checkpoint
def echo(value):
    return value


def run(body, exec_id):
    with contextlib.suppress(KitaruExecutionError):
        flow(body, name="job").with_options(exec_id=exec_id).run()


def compared(client, a, b):
    run(a, "a")
    run(b, "b")
    return client.executions.diff("a", "b")


def test_calls_are_paired_by_content_then_by_place(client):
    other = checkpoint(lambda: 0, name="other")
    found = compared(client, lambda: [echo(n) for n in (1, 2, 3, 4)], lambda: [echo(2), other(), echo(3), echo(9)])
    assert [row.match for row in found.rows] == ["only_in_a", "same", "only_in_b", "same", "changed"]
    assert found.rows[-1].changes == [Change("argument 'value'", "", 4, 9), Change("result", "", 4, 9)]
    assert (found.parting.place, found.parting.row) == ("checkpoint", found.rows[0])


def test_equal_runs_do_not_part_whatever_the_order_of_their_keys(client):
    found = compared(client, lambda: echo({"a": 1, "b": 2}), lambda: echo({"b": 2, "a": 1}))
    assert (found.parting, [row.match for row in found.rows]) == (None, ["same"])
    assert found.spending_b.spent == Tally(calls=1, tokens=0, cost_usd=None)


def test_they_part_at_the_inner_call_that_made_the_outer_one_differ(client):
    rates = iter([{"rates": [1, 2]}, {"rates": [1, 3, 4]}])
    inner = checkpoint(lambda: next(rates), name="inner")
    outer = checkpoint(lambda: inner(), name="outer")
    found = compared(client, outer, outer)
    assert [(row.depth, row.summary) for row in found.rows] == [(0, "result changed"), (1, "result changed")]
    assert found.parting.row.checkpoint.name == "inner"
    assert found.parting.changes == [Change("result", ".rates[1]", 2, 3), Change("result", ".rates[2]", UNSET, 4)]


def test_inputs_that_differ_only_in_type_are_a_change(client):
    found = compared(client, lambda: echo("1"), lambda: echo(Decimal(1)))
    assert found.rows[0].summary == "the type of an input changed"


def test_they_part_at_the_outcome_if_only_the_body_differs(client):
    found = compared(client, lambda: echo(0), lambda: 1 / echo(0))
    assert found.parting.place == "outcome"
    assert Change("error", "", UNSET, "ZeroDivisionError: division by zero") in found.outcome


def test_they_part_at_an_answer_that_comes_before_any_changed_call(client):
    for exec_id, answer in (("a", True), ("b", False)):
        run(lambda: echo(wait(name="ok", schema=bool)), exec_id)
        client.executions.input(exec_id, wait="ok", value=answer)
        client.executions.resume(exec_id)
    found = client.executions.diff("a", "b")
    assert (found.parting.place, found.parting.changes) == ("wait", [Change("answer to 'ok'", "", True, False)])


def test_secrets_are_neither_shown_nor_compared(client):
    kitaru_adk.configure(secret_state_keys=["token"])
    found = compared(client, lambda: echo({"token": "first"}), lambda: [echo({"token": "second"}), echo(1)])
    assert [row.match for row in found.rows] == ["same", "only_in_b"]
    assert found.outcome == [Change("result", "", {"token": "<secret>"}, [{"token": "<secret>"}, 1])]


def test_a_large_value_that_both_sides_share_is_never_loaded(client, monkeypatch):
    step = checkpoint(lambda document, number: number, name="step")
    run(lambda: [step("x" * 5000, n) for n in range(20)], "a")
    run(lambda: [step("x" * 5000, -n - 1) for n in range(20)], "b")
    monkeypatch.setattr(Store, "blob", lambda store, address: pytest.fail("a blob was read"))
    assert {row.summary for row in client.executions.diff("a", "b").rows} == {"argument 'number', result changed"}

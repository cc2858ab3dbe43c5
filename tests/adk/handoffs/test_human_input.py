import time

import pytest
from google.adk.events import RequestInput
from pydantic import BaseModel

from kitaru_adk import KitaruExecutionError, KitaruWaitValidationError
from tests.adk.handoffs.desk import desk, give, pending, run_elsewhere, settle, workflow
from tests.support.ledger import Ledger
from tests.support.services import STRATEGIES

pytestmark = pytest.mark.parametrize("strategy", STRATEGIES)


class Address(BaseModel):
    city: str
    floor: int


class Verdict(BaseModel):
    result: str


def form(schema=None):
    def ask():
        Ledger().note("ask")
        yield RequestInput(message="Where to?", payload={"parcel": 1}, response_schema=schema)

    def ship(node_input):
        Ledger().note("ship")
        return {"got": node_input}

    return lambda: workflow(ask, ship)


@pytest.mark.parametrize(
    ("schema", "answer", "body"),
    [(None, "Oslo", "sync"), (Address, {"city": "Oslo", "floor": 2}, "async")],
)
def test_the_next_node_gets_an_answer_from_another_process(strategy, schema, answer, body, ledger):
    flow = desk(form(schema), strategy, body)
    assert run_elsewhere(flow) == "waiting"
    [wait] = pending()
    assert (wait.name, wait.question, wait.metadata["payload"]) == ("human_input", "Where to?", {"parcel": 1})
    give(answer)
    assert run_elsewhere(flow)[-1] == {"got": answer}
    assert ledger.calls == ["ask", "ship"]


@pytest.mark.parametrize(
    ("schema", "answer"),
    [(None, {"a": [1]}), (None, False), (int, 0), (str, "Oslo"), (list[int], [1, 2]), (Verdict, {"result": "pass"})],
)
def test_an_answer_keeps_its_shape(strategy, schema, answer):
    assert settle(desk(form(schema), strategy), answer)[-1] == {"got": answer}


def test_an_answer_outside_the_schema_is_refused_when_it_is_given(strategy):
    desk(form(Address), strategy).run()
    with pytest.raises(KitaruWaitValidationError, match=r"\$\.floor"):
        give({"city": "Oslo", "floor": "top"})
    assert len(pending()) == 1


def test_an_expired_question_fails_the_flow_and_a_retry_asks_again(strategy):
    flow = desk(form(), strategy, expires_in=0.05)
    flow.run()
    time.sleep(0.06)
    with pytest.raises(KitaruExecutionError, match="expired unanswered"):
        flow.run()
    assert settle(desk(form(), strategy), "Oslo")[-1] == {"got": "Oslo"}


def test_an_answer_carries_over_to_a_replay_that_runs_the_nodes_again(strategy, ledger):
    settle(flow := desk(form(), strategy), "Oslo")
    handle = flow.with_options(exec_id="y").replay("x", flow_overrides={"state": {"tier": "gold"}}, live=True)
    assert handle.get()[-1] == {"got": "Oslo"}
    assert ledger.counts == {"ask": 2, "ship": 2}


@pytest.mark.parametrize("schema", [None, str, Address])
def test_a_replay_reuses_the_node_that_asked(strategy, schema, ledger):
    found = settle(flow := desk(form(schema), strategy), {"city": "Oslo", "floor": 2} if schema is Address else "Oslo")
    assert flow.with_options(exec_id="y").replay("x").get() == found
    assert ledger.calls == ["ask", "ship"]

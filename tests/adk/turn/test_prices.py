"""List prices, where no `cost_calculator` is given."""

import pytest

from kitaru_adk import ADKRunResult, flow, values
from kitaru_adk.runtime import Usage, priced
from tests.dashboard.flows import thoughtful, turn

GEMINI = {"input_tokens": 1000, "output_tokens": 100, "reasoning_tokens": 50, "total_tokens": 1150}
PRICE = (1000 * 0.30 + 150 * 2.50) / 1e6


@pytest.mark.parametrize("strategy", ["calls", "runner_call"])
def test_a_result_and_its_execution_have_the_same_list_price(client, strategy):
    @flow
    def greeting():
        return turn([thoughtful("Hello")], strategy=strategy)

    result = greeting.run().get()
    assert result.estimated_cost_usd == client.executions.latest().usage.cost_usd == pytest.approx(PRICE)
    assert result.model_dump()["estimated_cost_usd"] == result.estimated_cost_usd
    assert ADKRunResult.model_validate(result.model_dump()) == result
    assert values.fingerprint(result) == values.fingerprint(result.model_copy(update={"model_calls": []}))


@pytest.mark.parametrize(
    "name", ["gemini/gemini-2.5-flash", "projects/p/locations/eu/publishers/google/models/gemini-2.5-flash"]
)
def test_a_model_is_known_by_its_longer_names_and_thoughts_are_paid_once(name):
    for counts in (GEMINI, GEMINI | {"output_tokens": 150}):  # as Gemini and as LiteLLM count them
        assert priced(counts | {"model_name": name}).cost_usd == pytest.approx(PRICE)


def test_an_unknown_model_has_no_price_and_neither_has_a_sum_with_it():
    known, unknown = (priced(GEMINI | {"model_name": name}) for name in ("gemini-2.5-flash", "our-own"))
    assert (unknown.cost_usd, Usage.total([known, unknown]).cost_usd) == (None, None)
    assert priced(GEMINI | {"model_name": "gemini-2.5-flash", "cost_usd": None}).cost_usd is None  # a calculator's word

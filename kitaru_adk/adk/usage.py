"""Counting tokens. A count is a dict of `ADKUsageSummary`'s fields."""

import contextlib
import operator
from collections.abc import Callable, Iterable
from typing import Any, Final, TypeAlias

from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from kitaru_adk.adk.results import ADKUsageSummary

Count: TypeAlias = dict[str, Any]
CostCalculator: TypeAlias = Callable[[ADKUsageSummary], float | None]

_ADK_NAMES: Final = {
    "input_tokens": "prompt_token_count",
    "output_tokens": "candidates_token_count",
    "total_tokens": "total_token_count",
    "cached_input_tokens": "cached_content_token_count",
    "reasoning_tokens": "thoughts_token_count",
}


def of_responses(responses: Iterable[LlmResponse], model: str | None) -> Count | None:
    """One call's tokens. Each response of a stream counts those before it too, so the last one stands."""
    reports = [response for response in responses if response.usage_metadata]
    if not reports:
        return None
    counts = {ours: getattr(reports[-1].usage_metadata, theirs) or 0 for ours, theirs in _ADK_NAMES.items()}
    return {"model_name": reports[-1].model_version or model, **counts}


def estimate(request: LlmRequest) -> int:
    """Roughly the tokens of a request's text, at four characters each."""
    parts = [part for content in request.contents for part in content.parts or ()]
    texts = [part.text or (part.function_response and part.function_response.response) for part in parts]
    texts.append(request.config and request.config.system_instruction)  # type: ignore[arg-type]
    return sum(len(str(text)) for text in texts if text) // 4


def total(counts: list[Count]) -> Count:
    sums = {name: sum(map(operator.itemgetter(name), counts)) for name in _ADK_NAMES}
    return {"model_name": counts[-1]["model_name"] if counts else None, **sums}


def by_model(counts: list[Count]) -> list[Count]:
    """A total for each model, with the one that was called last at the end."""
    grouped: dict[str | None, list[Count]] = {}
    for count in counts:
        grouped[count["model_name"]] = group = grouped.pop(count["model_name"], [])
        group.append(count)
    return [total(group) for group in grouped.values()]


def cost(counts: list[Count], calculator: CostCalculator | None) -> float | None:
    """Models have different prices, so the calculator is asked about each."""
    if calculator is None:
        return None
    prices = [calculator(ADKUsageSummary(**count)) for count in by_model(counts) or [total([])]]
    return None if None in prices else sum(price or 0.0 for price in prices)


def with_cost(count: Count, calculator: CostCalculator | None) -> Count:
    """What to record of one call. A calculator's error must not lose its result: the report raises it."""
    if calculator is None:
        return count
    with contextlib.suppress(Exception):
        if (dollars := cost([count], calculator)) is not None:
            return count | {"cost_usd": float(dollars)}
    return count | {"cost_usd": None}  # or list prices would overrule the calculator

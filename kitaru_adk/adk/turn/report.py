"""From a turn's events to its `ADKRunResult`."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from google.adk.events.event import Event
from pydantic_core import to_jsonable_python

from kitaru_adk.adk import usage
from kitaru_adk.adk.results import ADKCallRecord, ADKRunResult, ADKUsageSummary
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions.pending import Pending, parts, read
from kitaru_adk.adk.usage import CostCalculator, Count


def build_report(
    events: list[Any],
    *,
    session_id: str,
    pending: Pending,
    answered: Iterable[str | None],
    state_delta: dict[str, Any],
    counts: list[Count],
    cost_calculator: CostCalculator | None,
    calls: Iterable[ADKCallRecord] = (),
    warnings: Iterable[str] = (),
) -> ADKRunResult:
    dicts = list(map(as_dict, events))
    unanswered = pending.after(answered, list(dicts))
    finals = (_final_output(event, fields) for event, fields in zip(reversed(events), reversed(dicts), strict=True))
    return ADKRunResult.model_construct(
        status="requires_action" if unanswered else "completed",
        final_output=next((output for output in finals if output is not None), None),
        session_id=session_id,
        events=dicts,
        handoffs=unanswered,
        calls=list(calls),
        state_delta={key: copy.copy(value) for key, value in state_delta.items()},
        usage=ADKUsageSummary(**usage.total(counts)),
        estimated_cost_usd=usage.cost(counts, cost_calculator),
        warnings=list(warnings),
    )


def as_dict(event: Any) -> dict[str, Any]:
    if isinstance(event, Event):
        dumped = json_form(event)
    else:
        dumped = to_jsonable_python(
            event, bytes_mode="base64", fallback=lambda x: getattr(x, "__dict__", None) or repr(x)
        )
    return dumped if isinstance(dumped, dict) else {"content": dumped}


def _final_output(event: Any, fields: Mapping[str, Any]) -> Any:
    if isinstance(event, Event):
        return event.content if event.is_final_response() else None
    if parts(fields, "function_call") or parts(fields, "function_response"):
        return None
    if isinstance(event, str):
        return event
    own = event if isinstance(event, Mapping) else getattr(event, "__dict__", {})
    names = ("final_output", "final_response", "output", "content", "text")
    return next((output for name in names if (output := read(own, name)) is not None), None)

"""From a turn's events to its `ADKRunResult`, and from its model calls to the tokens on its record."""

import copy
import logging
from collections.abc import Iterable
from typing import Any

import orjson
from google.adk.events.event import Event

from kitaru_adk.adk import usage
from kitaru_adk.adk.calls import error_responses
from kitaru_adk.adk.results import ADKCallRecord, ADKRunResult, ADKUsageSummary
from kitaru_adk.adk.serialization import json_form
from kitaru_adk.adk.sessions.pending import Pending
from kitaru_adk.adk.turn_context import TurnContext
from kitaru_adk.adk.usage import CostCalculator, Count
from kitaru_adk.runtime import Scope
from kitaru_adk.store.records import CheckpointRecord

logger = logging.getLogger("kitaru_adk")


def build_report(
    events: list[Event],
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
    calls = list(calls)
    dicts = list(map(json_form, events))
    unanswered = pending.after(answered, list(dicts)) if pending.is_touched_by(events) else []
    finals = (event.content for event in reversed(events) if event.is_final_response())
    failure = None if unanswered else error_responses.failure_of(events)
    # A node's exception is an event with a code too. It has no finish reason, and the node was tried again.
    errors = [_error(e) for e in events if e is failure or (e.finish_reason and error_responses.is_only_an_error(e))]
    for error in errors:
        logger.warning("%s", error)
    return ADKRunResult.model_construct(
        status="requires_action" if unanswered else "failed" if failure else "completed",
        error_code=failure and error_responses.code_of(failure),
        error_message=failure and failure.error_message,
        final_output=next((output for output in finals if output is not None), None),
        session_id=session_id,
        events=dicts,
        handoffs=unanswered,
        calls=calls,
        state_delta={key: copy.copy(value) for key, value in state_delta.items()},
        usage=ADKUsageSummary(**usage.total(counts)),
        model_calls=[] if cost_calculator else [ADKUsageSummary(**usage.total([count])) for count in counts],
        estimated_cost_usd=usage.cost(counts, cost_calculator),
        warnings=[*warnings, *errors, *dict.fromkeys(_denial(call) for call in calls if call.status == "denied")],
    )


def _error(event: Event) -> str:
    return f"The model of agent {event.author!r} gave no answer, only the error {error_responses.described(event)}"


def _denial(call: ADKCallRecord) -> str:
    """A denial reads like an answer in the turn's text, so the result says that it is none."""
    return f"The {call.kind} {call.name!r} was denied, and did not run" + (f": {call.reason}" if call.reason else ".")


def note_unrecorded(scope: Scope, turn: CheckpointRecord | None, context: TurnContext) -> None:
    """Add to a turn's record the tokens of its model calls that have no checkpoint, however this try of it ended."""
    if turn is None or not (sites := [site for site in context.unrecorded_sites if not site.is_metered]):
        return
    counts = (scope.journal.store.load(turn.usage) or {}).get("unrecorded", [])
    for site in sites:
        site.is_metered = True
        counts += [usage.with_cost(site.usage, context.cost_calculator)] if site.usage else []
    # Without blobs, which a later try could not load before they are written.
    turn.usage = orjson.dumps(usage.total(counts) | {"unrecorded": counts}).decode()
    scope.journal.put(turn)

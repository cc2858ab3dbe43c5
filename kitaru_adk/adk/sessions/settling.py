"""Which of a turn's events may go into the real session yet, and whether one is there already."""

import itertools
import operator
from typing import Any, Final

from google.adk.events.event import Event

from kitaru_adk.adk.serialization import json_form, keyed_form
from kitaru_adk.adk.sessions.events import Lane, count_before_failure

RESCUED_PREFIX: Final = "rescued-"
"""Before the id of an event that a later turn made, of a call that finished just before a crash."""

_id_of: Final = operator.attrgetter("id")


def settled(events: list[Event]) -> list[Event]:
    """The events that leave no function call open. A model refuses a history with an open call.

    A call is held back with its answers so far, and with the requests to a person that they gave rise to. Other
    branches, and the agents that run inside the call, do not wait for it.
    """
    answers = [set(map(_id_of, event.get_function_responses())) for event in events]
    answered = {*itertools.chain(*answers)}
    held_calls: set[str | None] = set()
    held_lanes: set[Lane] = set()
    ready = []
    for event, responses in zip(events, answers, strict=True):
        calls = set(map(_id_of, event.get_function_calls()))
        is_open = not calls.difference(event.long_running_tool_ids or ()) <= answered
        is_request = bool(calls) and bool(event.long_running_tool_ids) and Lane.of_event(event) in held_lanes
        if is_open or is_request or not held_calls.isdisjoint(responses):
            held_calls |= calls
            held_lanes.add(Lane.of_event(event))
        else:
            ready.append(event)
    return ready


def settled_so_far(events: list[Event]) -> list[Event]:
    """`settled`, while the turn runs. ADK's last words on an error wait too: they are taken back if the turn fails."""
    return settled(events[: count_before_failure(events, operator.attrgetter("error_code"))])


def is_copy(stored: Event, event: Event) -> bool:
    """Whether an event of the session says and does what this one does, less any writes that were withheld."""
    if (stored.invocation_id, stored.author) != (event.invocation_id, event.author):
        return False
    written, delta = keyed_form(stored.actions.state_delta), keyed_form(event.actions.state_delta)
    return (
        _said(stored) == _said(event)
        and stored.actions.artifact_delta == event.actions.artifact_delta
        and all(key in delta and delta[key] == value for key, value in written.items())
        # A rescue knows nothing of what callbacks add to an answer's event.
        and (
            not stored.id.startswith(RESCUED_PREFIX)
            or (written.keys() == delta.keys() and _gave(stored) == _gave(event))
        )
    )


def _gave(event: Event) -> list[Any]:
    """What a node or a code executor has given."""
    results = [part.code_execution_result for part in (event.content and event.content.parts) or ()]
    return [event.node_info.path, event.actions.route, json_form(event.output), results]


def _said(event: Event) -> list[Any]:
    """As much of its content as every service keeps."""
    parts = (event.content and event.content.parts) or ()
    return [
        event.branch or None,
        *([p.text, keyed_form(p.function_call), keyed_form(p.function_response)] for p in parts),
    ]

"""The ids and times that differ between any two runs, and that a diff leaves out.

An object is known by the class that it was stored as. A user's own data is compared whole, whatever its keys.
"""

from collections.abc import Collection
from typing import Any, Final

_OF_AN_EVENT: Final = ("id", "timestamp", "invocation_id", "long_running_tool_ids")
_BY_CLASS: Final[dict[tuple[str, str], Collection[str]]] = {
    ("google", "Event"): _OF_AN_EVENT,
    ("google", "FunctionCall"): ("id",),
    ("google", "FunctionResponse"): ("id",),
    ("kitaru_adk", "ADKRunResult"): ("session_id", "calls", "warnings", "model_calls"),
    ("kitaru_adk", "ADKHandoffRequest"): ("event_id", "invocation_id", "function_call_id", "request_function_call_id"),
}
"""By a class's package and name."""
_OF_A_DUMPED_EVENT: Final = ("id", "timestamp", "invocationId", "longRunningToolIds")


def without_incidentals(class_name: str, fields: Any) -> Any:
    """The fields of a stored object, less those that are drawn anew in each run."""
    known = class_name.partition(".")[0], class_name.rpartition(":")[2]
    if known not in _BY_CLASS or not isinstance(fields, dict):
        return fields
    if known[1] == "ADKRunResult" and "events" in fields:
        fields = fields | {"events": list(map(_dumped_event, fields["events"]))}
    return _without(fields, _BY_CLASS[known])


def _dumped_event(event: dict[str, Any]) -> dict[str, Any]:
    for part in (event.get("content") or {}).get("parts") or ():
        for name in ("functionCall", "functionResponse"):
            if part.get(name):
                part[name] = _without(part[name], ("id",))
    return _without(event, _OF_A_DUMPED_EVENT)


def _without(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}

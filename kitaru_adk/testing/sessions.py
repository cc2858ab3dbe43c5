"""An ADK session without what differs from run to run by chance."""

import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final

from pydantic_core import to_jsonable_python

from kitaru_adk.errors import KitaruUsageError

if TYPE_CHECKING:
    from google.adk.events import Event
    from google.adk.sessions import Session

_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OAUTH_CHANCE: Final = ("state", "nonce", "codeVerifier", "code_verifier")
_CODE_CHALLENGE: Final = re.compile(r"(?<=[?&]code_challenge=)[\w-]+")
_REQUESTS: Final = ("adk_request_confirmation", "adk_request_credential")


def comparable_session(session: "Session", *, by_branch: bool = False) -> dict[str, Any]:
    """A session's `state` and `events` as plain data that is equal for equal runs, on any session service.

    Timestamps are removed. Each id that ADK drew at random is numbered, wherever it appears, so a response that
    answers the wrong call still shows. Ids that you or a model provider chose are kept.

    Parallel branches append their events in the order they happen to finish. `by_branch` groups them by branch.
    """
    if not hasattr(session, "events"):
        raise KitaruUsageError(
            f"comparable_session() needs an ADK Session; got {session!r}. Pass what `await get_session(...)` returns."
        )
    events = _requests_first(session.events)
    if by_branch:
        events = _grouped_by_branch(events)
    data = {"state": _plain(session.state), "events": [_event(event, events) for event in events]}
    ids = [*_drawn_ids(events), *_UUID.findall(session.id), *_oauth_chance(data)]
    # Event ids come last and count only if something refers to them, so that an extra event renumbers nothing.
    text = repr(data)
    ids += [event.id for event in events if _UUID.fullmatch(event.id) and event.id in text]
    comparable: dict[str, Any] = _renamed(data, _numbered(ids))
    for event in comparable["events"]:
        event.get("long_running_tool_ids", []).sort()
    return comparable


def _requests_first(events: list["Event"]) -> list["Event"]:
    """SQL services read by timestamp, which puts a placeholder response before the requests that it gave rise to."""
    ordered = list(events)
    for index in range(len(ordered) - 1):
        event, following = ordered[index : index + 2]
        waiting = {*event.actions.requested_tool_confirmations, *event.actions.requested_auth_configs}
        requests = [call.args for call in following.get_function_calls() if call.name in _REQUESTS]
        if any(repr(call_id) in repr(requests) for call_id in waiting):
            ordered[index : index + 2] = following, event
    return ordered


def _grouped_by_branch(events: list["Event"]) -> list["Event"]:
    names = _numbered(list(_drawn_ids(events)))

    def branch(event: "Event") -> tuple[str, str]:
        return _UUID.sub("", event.branch or ""), _renamed(event.branch or "", names)

    stretches = itertools.groupby(events, key=lambda event: (event.invocation_id, bool(event.branch)))
    return [event for _, stretch in stretches for event in sorted(stretch, key=branch)]


def _event(event: "Event", events: list["Event"]) -> dict[str, Any]:
    data = _plain(event)
    del data["id"], data["timestamp"]
    if compaction := data["actions"].get("compaction"):
        start, end = compaction.pop("start_timestamp"), compaction.pop("end_timestamp")
        # A database keeps whole microseconds.
        compaction["events"] = [i for i, other in enumerate(events) if start - 1e-6 <= other.timestamp <= end + 1e-6]
    # Services disagree on whether an unset field is None or empty.
    data["actions"] = {name: value for name, value in data["actions"].items() if value not in ({}, [])}
    return {name: value for name, value in data.items() if value not in ({}, []) or name == "output"}


def _plain(value: Any) -> Any:
    """As JSON would hold it, which is how SQL services give it back."""
    plain = to_jsonable_python(
        value, by_alias=False, exclude_none=True, bytes_mode="base64", fallback=lambda other: type(other).__name__
    )
    for results in _values_named("_code_execution_results", plain):
        for result in itertools.chain.from_iterable(results.values()):
            result.pop("timestamp", None)
    return plain


def _drawn_ids(events: list["Event"]) -> Iterator[str]:
    for event in events:
        places = [
            event.invocation_id,
            *(call.id for call in event.get_function_calls()),
            *(response.id for response in event.get_function_responses()),
            *event.actions.requested_tool_confirmations,
            *event.actions.requested_auth_configs,
            event.branch,
            event.isolation_scope,
            event.node_info.path,
        ]
        yield from _UUID.findall(" ".join(filter(None, places)))


def _oauth_chance(data: Any) -> Iterator[str]:
    for oauth in _values_named("oauth2", data):
        yield from (oauth[name] for name in _OAUTH_CHANCE if oauth.get(name) and isinstance(oauth[name], str))
        yield from _CODE_CHALLENGE.findall(repr(oauth))


def _values_named(name: str, data: Any) -> Iterator[dict[str, Any]]:
    """Every dict under this key, at any depth."""
    if isinstance(data, dict):
        if isinstance(data.get(name), dict):
            yield data[name]
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from _values_named(name, item)


def _numbered(ids: list[str]) -> dict[str, str]:
    return {old: f"<id {number}>" for number, old in enumerate(dict.fromkeys(ids), 1)}


def _renamed(data: Any, names: dict[str, str]) -> Any:
    pattern = re.compile("|".join([_UUID.pattern, *(re.escape(old) for old in names if not _UUID.fullmatch(old))]))

    def rename(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: names.get(match[0], match[0]), value)
        if isinstance(value, dict):
            return {rename(key): rename(item) for key, item in value.items()}
        return [rename(item) for item in value] if isinstance(value, list) else value

    return rename(data)

"""The messages that an attempt's waits may take, and whether a value fits a wait's JSON Schema."""

import collections
from typing import Any

from kitaru_adk.store.records import MessageRecord, MessageStatus, WaitRecord


class Mailbox:
    """The messages that were kept when the attempt began. One that comes later wakes the execution when it parks."""

    def __init__(self, own: list[MessageRecord], of_source: list[MessageRecord]) -> None:
        self._by_name: dict[str, collections.deque[MessageRecord]] = collections.defaultdict(collections.deque)
        for message in own:
            if message.status == MessageStatus.KEPT:
                self._by_name[message.name].append(message)
        self._taken_in_source = {
            each.wait_id: each.position for each in of_source if each.status == MessageStatus.TAKEN
        }
        self._origins: dict[str, int] = {}

    def follow(self, wait: WaitRecord, counterpart: WaitRecord) -> bool:
        """In a replay: if the source's wait took a message, this one is to take its copy. False if it took none."""
        if (origin := self._taken_in_source.get(counterpart.wait_id)) is not None:
            self._origins[wait.wait_id] = origin
        return origin is not None

    def pop(self, wait: WaitRecord) -> MessageRecord | None:
        """The next message for this wait, among those that came before it expired."""
        queue = self._by_name[wait.name]
        message = None
        if (origin := self._origins.pop(wait.wait_id, None)) is not None:
            message = next((each for each in queue if each.origin == origin), None)
        in_time = (each for each in queue if wait.expires_at is None or each.sent_at <= wait.expires_at)
        if message := message or next(in_time, None):
            queue.remove(message)
        return message


def json_form(value: Any) -> Any:
    """A value as a schema sees it. Raises `ValueError` if JSON cannot hold it."""
    import pydantic_core

    return pydantic_core.to_jsonable_python(value, by_alias=True)


def misfit(value: Any, schema: dict[str, Any], *, may_quote: bool) -> str | None:
    """Why a JSON value does not fit a schema, as a clause. None if it fits."""
    import jsonschema

    checker = jsonschema.Draft202012Validator
    problem = jsonschema.exceptions.best_match(
        checker(schema, format_checker=checker.FORMAT_CHECKER).iter_errors(value)
    )
    if problem is None:
        return None
    cause = f"it fails the schema's {problem.validator!r}"
    if may_quote or problem.validator == "required":  # that message quotes only the schema
        cause = problem.message[:300]
    elif isinstance(problem.validator_value, str | int | float):
        cause += f" ({problem.validator_value})"
    return f"{cause} at {problem.json_path}" if problem.path else cause


def refusal(value: Any, schema: dict[str, Any] | None) -> str | None:
    """Why a wait with this schema cannot take a message. It never quotes the value, which may hold a secret."""
    if schema is None:
        return None
    try:
        return misfit(json_form(value), schema, may_quote=False)
    except ValueError:
        return "JSON cannot hold it"

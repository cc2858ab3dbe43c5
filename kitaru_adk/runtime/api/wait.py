"""`wait` and `sleep`."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Final, TypeVar, overload

from kitaru_adk import values
from kitaru_adk.errors import KitaruContextError, KitaruTimeoutError, KitaruUsageError
from kitaru_adk.runtime.engine.scope import Scope, current_scope
from kitaru_adk.runtime.engine.waits import Answer, Question
from kitaru_adk.runtime.interruptions import Parked
from kitaru_adk.runtime.sync_async import running_loop
from kitaru_adk.settings import UNSET, checked_name, checked_seconds
from kitaru_adk.store.records import WaitStatus

T = TypeVar("T")
D = TypeVar("D")

_SHORT_SLEEP_SECONDS: Final = 1.0
"""Parking runs the body again from the top, which costs more than holding a thread for this long."""


@overload
def wait(
    *,
    schema: type[T],
    name: str | None = None,
    question: str | None = None,
    expires_in: float | timedelta | None = None,
    metadata: dict[str, Any] | None = None,
) -> T: ...
@overload
def wait(
    *,
    schema: type[T],
    name: str | None = None,
    question: str | None = None,
    expires_in: float | timedelta | None = None,
    default: D,
    metadata: dict[str, Any] | None = None,
) -> T | D: ...
@overload
def wait(
    *,
    schema: Any = None,
    name: str | None = None,
    question: str | None = None,
    expires_in: float | timedelta | None = None,
    default: Any = UNSET,
    metadata: dict[str, Any] | None = None,
) -> Any: ...
def wait(
    *,
    schema: Any = None,
    name: str | None = None,
    question: str | None = None,
    expires_in: float | timedelta | None = None,
    default: Any = UNSET,
    metadata: dict[str, Any] | None = None,
) -> Any:
    """Return the answer to a question, or park the execution until there is one.

    A message that was sent under its `name` answers it too. `schema` is any type that pydantic validates. After
    `expires_in` seconds the wait returns `default`, or raises `KitaruTimeoutError` if there is none.
    """
    scope = flow_body("wait")
    asked = make_question(schema, "wait" if name is None else name, question, expires_in, metadata)
    [answer] = ask_all(scope, [dataclasses.replace(asked, takes_messages=True)])
    if not answer.expired:
        return answer.value
    if default is UNSET:
        error = KitaruTimeoutError(
            f"Wait {asked.name!r} of execution {scope.exec_id} expired unanswered. "
            "Retry the execution to ask again, or give the wait a default= to go on without an answer."
        )
        scope.waits.note_expiry(error, answer)
        raise error
    return default


def sleep(seconds: float | timedelta) -> None:
    """Go on this long after the execution first came here.

    If that time has passed, it returns at once. Sync code waits out a sleep of up to a second. Any other sleep parks
    the execution, so none blocks an event loop.
    """
    scope = flow_body("sleep")
    duration = _seconds(seconds, "sleep(): seconds")
    if duration is None:
        raise KitaruUsageError("sleep() needs a number of seconds; got None.")
    if (trial := scope.host.trial) is not None and not _is_source_asleep(scope) and trial.skips_sleep():
        duration = 0.0
    # The duration is no part of its identity, and zero skips no recorded sleep, so sleep(max(0, end - now)) works.
    timer = Question(name="sleep", about="sleep", timer=True, expires_in=duration)
    _check_may_ask(scope)
    scope.cancellations.note_step()
    may_block = running_loop() is None and not scope.mode.is_dry_run and scope.admits_calls
    with scope.journal.guarded():
        has_passed = scope.waits.outwait(timer, _SHORT_SLEEP_SECONDS if may_block else 0.0)
    if not has_passed:
        raise scope.end_dry_run("wait 'sleep' would be asked") if scope.mode.is_dry_run else scope.park()


def _is_source_asleep(scope: Scope) -> bool:
    waits = scope.source_history.waits if scope.source_history else []
    return any(wait.timer and wait.status in (WaitStatus.PENDING, WaitStatus.WITHDRAWN) for wait in waits)


def flow_body(function: str) -> Scope:
    scope = current_scope()
    if scope is None:
        raise KitaruContextError(f"{function}() parks an execution, and none is running. Call it in a @flow's body.")
    if scope.call is not None:
        raise KitaruContextError(
            f"{function}() was called inside {scope.call.label}, which would have to run again after parking. "
            "Call it in the flow body, and pass its answer in."
        )
    return scope


def make_question(
    schema: Any, name: str, text: str | None, expires_in: float | timedelta | None, metadata: Any, secret: bool = False
) -> Question:
    checked_name(name, "A wait's name")
    if not isinstance(text, str | None):
        raise KitaruUsageError(f"Wait {name!r}: question must be a string; got {text!r}.")
    if not isinstance(metadata, dict | None):
        raise KitaruUsageError(f"Wait {name!r}: metadata must be a dict; got {metadata!r}.")
    values.fingerprint(metadata, f"The metadata of wait {name!r}", envelope=False)
    json_schema, parse = (None, None) if schema is None else _schema_and_parser(schema, name)
    return Question(
        name=name,
        text=text,
        json_schema=json_schema,
        parse=parse,
        metadata=metadata,
        expires_in=_seconds(expires_in, f"Wait {name!r}: expires_in"),
        secret=secret,
    )


def ask_all(scope: Scope, questions: Sequence[Question]) -> list[Answer]:
    """Open every question, and park unless all are settled."""
    attempt = scope.attempt
    _check_may_ask(scope)
    answers = [scope.ask(question) for question in questions]
    if None in answers:
        if attempt.mode.is_dry_run:
            raise scope.end_dry_run(f"wait {questions[answers.index(None)].name!r} would be asked")
        raise scope.park()
    return [answer for answer in answers if answer is not None]


def _check_may_ask(scope: Scope) -> None:
    scope.attempt.lifecycle.check()
    if scope.attempt.lifecycle.over:
        raise Parked


def _seconds(value: float | timedelta | None, name: str) -> float | None:
    return checked_seconds(value.total_seconds() if isinstance(value, timedelta) else value, name, zero=True)


def _schema_and_parser(schema: Any, name: str) -> tuple[dict[str, Any], Any]:
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(schema)
        json_schema = adapter.json_schema()
    except (pydantic.PydanticUserError, TypeError, KeyError, NameError) as error:
        raise KitaruUsageError(
            f"Wait {name!r}: the schema {schema!r} is not a type that pydantic can read from JSON. "
            "Use one such as bool, list[str] or a model."
        ) from error

    def parse(value: Any) -> Any:
        try:
            return adapter.validate_json(json.dumps(value))
        except pydantic.ValidationError as error:  # its own text quotes the answer, which may be secret
            problems = (": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
            raise ValueError("; ".join(problems)) from None

    return json_schema, parse

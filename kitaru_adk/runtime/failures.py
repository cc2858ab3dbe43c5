"""Recording an exception so that it can be raised again, in another process, without running its class's code."""

import builtins
import traceback
from collections.abc import Container
from typing import Any

from kitaru_adk import values
from kitaru_adk.values.classes import class_name, find_class


def describe_error(error: BaseException) -> dict[str, Any]:
    """An exception as a storable value."""
    cls = type(error)
    description: dict[str, Any] = {
        "type": cls.__qualname__,
        "message": message_of(error),
        "traceback": "".join(traceback.format_exception(error)),
        "classes": [class_name(base) for base in cls.__mro__ if issubclass(base, BaseException)],
        "attributes": {name: _storable(value, None) for name, value in vars(error).items()},
    }
    if isinstance(error, BaseExceptionGroup):
        description["arguments"] = [error.message]
        description["members"] = [describe_error(member) for member in error.exceptions]
    elif cls.__module__.startswith("pydantic_core") and hasattr(error, "errors") and hasattr(error, "title"):
        description["arguments"] = [error.title]
        description["problems"] = [
            [problem["type"], problem["msg"], problem["loc"], _storable(problem["input"], None)]
            for problem in error.errors()
        ]
    else:
        # OSError and its like keep some of their arguments outside `args`.
        arguments = _builtin_base(cls).__reduce__(error)[1]
        description["arguments"] = [_storable(argument, repr(argument)[:1000]) for argument in arguments]
    return description


def message_of(error: BaseException) -> str:
    """A group's own text only counts its members, so the first of them is named too."""
    first = error
    while isinstance(first, BaseExceptionGroup):
        first = first.exceptions[0]
    return str(error) if first is error else f"{error}; first {type(first).__name__}: {first}"


def rebuild_error(description: dict[str, Any]) -> Exception:
    """The exception again. If its class is gone, a namesake of its nearest base that can be built."""
    arguments = description["arguments"]
    if "problems" in description:
        return _validation_error(arguments[0], description["problems"])
    if "members" in description:
        arguments = [*arguments, [rebuild_error(member) for member in description["members"]]]
    for depth, name in enumerate(description["classes"]):
        cls = find_class(name)
        if cls is None or not issubclass(cls, Exception):
            continue
        base = _builtin_base(cls)
        try:
            error: Exception = base.__new__(type(description["type"], (cls,), {}) if depth else cls, *arguments)
            base.__init__(error, *arguments)
        except TypeError:
            continue
        vars(error).update(description["attributes"])
        return error
    return Exception(description["message"])


def cause_chain(error: BaseException, stop_at: Container[int] = ()) -> dict[int, BaseException]:
    """The error and all that led to it, by id.

    What was being handled when one of `stop_at` was raised is left out: that error has a cause of its own.
    """
    chain: dict[int, BaseException] = {}
    waiting: list[BaseException | None] = [error]
    for link in waiting:
        if link is not None and id(link) not in chain:
            chain[id(link)] = link
            waiting.append(link.__cause__)
            if id(link) not in stop_at:
                waiting.append(link.__context__)
            if isinstance(link, BaseExceptionGroup):
                waiting.extend(link.exceptions)
    return chain


def _builtin_base(cls: type) -> Any:
    return next(b for b in cls.__mro__ if issubclass(b, BaseException) and getattr(builtins, b.__name__, None) is b)


def _storable(value: Any, stand_in: Any) -> Any:
    try:
        values.fingerprint(value, envelope=False)
    except values.UnstorableError:
        return stand_in
    return value


def _validation_error(title: str, problems: list[list[Any]]) -> Exception:
    from pydantic_core import PydanticCustomError, ValidationError

    return ValidationError.from_exception_data(
        title,
        [{"type": PydanticCustomError(kind, text), "loc": loc, "input": got} for kind, text, loc, got in problems],
    )

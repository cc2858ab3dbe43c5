"""An exception as a storable value, and the way back, which runs none of its class's code."""

import builtins
import contextlib
import inspect
import traceback
from collections.abc import Container
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.runtime.failures import attachments
from kitaru_adk.runtime.failures.attachments import is_storable
from kitaru_adk.values import known_secrets
from kitaru_adk.values.classes import class_name, find_class

_MOST_LINKED: Final = 64
_BUILTIN_FIELDS: Final = {
    ImportError: ("name", "path"),
    AttributeError: ("name",),
    NameError: ("name",),
    OSError: ("errno", "strerror"),
}
"""They are not in an error's `__dict__`, and need not be among its arguments."""


def describe_error(error: BaseException) -> dict[str, Any]:
    """An exception as a value to pack. Once it is loaded again, it has these fields:

    - `type`, `message`, `traceback`: for people.
    - `classes`, `arguments`, `attributes`: what can be stored exactly. A group has `members`, and pydantic's
      `ValidationError` has `problems`.
    - `attachments`: the arguments, by index, and the attributes that are other objects, such as an HTTP response.
    - `linked`: the other exceptions that it holds or that led to it. `cause` and `context` are indexes into it.
    """
    known_secrets.note_environment()
    describer = _Describer(error)
    description = describer.fields(error) | {"traceback": "".join(traceback.format_exception(error))}
    if describer.linked:
        description["linked"] = describer.linked
    return {name: values.Sensitive(value) for name, value in description.items()}


def message_of(error: BaseException) -> str:
    """A group's own text only counts its members, so the first of them is named too."""
    first = error
    while isinstance(first, BaseExceptionGroup):
        first = first.exceptions[0]
    text = attachments.printed(str, error)
    return text if first is error else f"{text}; first {type(first).__name__}: {attachments.printed(str, first)}"


def rebuild_error(description: dict[str, Any]) -> Exception:
    """The exception again. If its class is gone, a namesake of its nearest base that can be built."""
    error = _Builder(description).error(-1)
    return error if isinstance(error, Exception) else Exception(description["message"])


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


class _Describer:
    """Describes one error, and once each the errors that it leads to. The first has the index -1."""

    def __init__(self, error: BaseException) -> None:
        self.linked: list[dict[str, Any]] = []
        self._indexes = {id(error): -1}

    def index_of(self, error: BaseException) -> int | None:
        if id(error) not in self._indexes and len(self.linked) < _MOST_LINKED:
            self._indexes[id(error)] = len(self.linked)
            self.linked.append(fields := {})
            fields.update(self.fields(error))
        return self._indexes.get(id(error))

    def fields(self, error: BaseException) -> dict[str, Any]:
        cls = type(error)
        fields: dict[str, Any] = {
            "type": cls.__qualname__,
            "message": message_of(error),
            "classes": [class_name(base) for base in cls.__mro__ if issubclass(base, BaseException)],
        }
        attributes = _attributes(error)
        if isinstance(error, BaseExceptionGroup):
            arguments = [error.message]
            fields["members"] = [self.fields(member) for member in error.exceptions]
        elif cls.__module__.startswith("pydantic_core") and hasattr(error, "errors") and hasattr(error, "title"):
            arguments = [error.title]
            fields["problems"] = [self._problem(problem) for problem in error.errors()]
        else:
            # OSError and its like keep some of their arguments outside `args`.
            arguments = list(_builtin_base(cls).__reduce__(error)[1])
        values.note_credentials([arguments, attributes])
        held: dict[Any, Any] = {**dict(enumerate(arguments)), **attributes}
        attached = {place: self._attachment(value) for place, value in held.items() if not is_storable(value)}
        fields["arguments"] = [None if index in attached else value for index, value in enumerate(arguments)]
        fields["attributes"] = {name: value for name, value in attributes.items() if name not in attached}
        if attached:
            fields["attachments"] = [[place, attachment] for place, attachment in attached.items()]
        for name, link in (("cause", error.__cause__), ("context", error.__context__)):
            if link is not None:
                fields[name] = self.index_of(link)
        if error.__suppress_context__:
            fields["suppresses_context"] = True
        return fields

    def _attachment(self, value: Any) -> list[Any]:
        return attachments.describe(value, self.index_of)

    def _problem(self, problem: dict[str, Any]) -> list[Any]:
        details = {name: self._attachment(problem[name]) for name in ("input", "ctx") if name in problem}
        return [problem["type"], problem["msg"], problem["loc"], None, details]


class _Builder:
    """Builds the errors of one description, each once."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._descriptions = [*description.get("linked", ()), description]
        self._built: dict[int, BaseException | None] = {}

    def error(self, index: int) -> BaseException | None:
        """None for one that is among its own arguments, and so is still being built."""
        if index not in self._built:
            self._built[index] = None
            self._built[index] = error = self._bare(self._descriptions[index])
            self._complete(error, self._descriptions[index])
        return self._built[index]

    def _bare(self, fields: dict[str, Any]) -> BaseException:
        arguments = list(fields["arguments"])
        for place, attachment in fields.get("attachments", ()):
            if isinstance(place, int):
                arguments[place] = attachments.rebuild(attachment, self.error)
        if "problems" in fields:
            return self._validation_error(arguments[0], fields["problems"])
        if "members" in fields:
            arguments.append([self._complete(self._bare(member), member) for member in fields["members"]])
        for depth, name in enumerate(fields["classes"]):
            cls = find_class(name)
            if cls is None or not issubclass(cls, BaseException):
                continue
            base = _builtin_base(cls)
            with contextlib.suppress(TypeError):
                error: BaseException = base.__new__(type(fields["type"], (cls,), {}) if depth else cls, *arguments)
                base.__init__(error, *arguments)
                return error
        return Exception(fields["message"])

    def _complete(self, error: BaseException, fields: dict[str, Any]) -> BaseException:
        attributes = dict(fields["attributes"])
        for place, attachment in fields.get("attachments", ()):
            if isinstance(place, str):
                attributes[place] = attachments.rebuild(attachment, self.error)
        slots = _slots(type(error))
        for name, value in attributes.items():
            if name in slots:
                object.__setattr__(error, name, value)
            else:
                vars(error)[name] = value
        for name in ("cause", "context"):
            if fields.get(name) is not None:
                object.__setattr__(error, f"__{name}__", self.error(fields[name]))
        object.__setattr__(error, "__suppress_context__", fields.get("suppresses_context", False))
        return error

    def _validation_error(self, title: str, problems: list[list[Any]]) -> Exception:
        from pydantic_core import PydanticCustomError, PydanticKnownError, ValidationError

        lines: list[Any] = []
        for kind, text, place, given, *rest in problems:
            details = rest[0] if rest else {}
            line = {"type": kind, "loc": place, "input": given}
            line |= {name: attachments.rebuild(detail, self.error) for name, detail in details.items()}
            try:
                is_pydantics_own = PydanticKnownError(kind, line.get("ctx")).message() == text
            except (KeyError, TypeError):
                is_pydantics_own = False
            lines.append(
                line if is_pydantics_own else line | {"type": PydanticCustomError(kind, text, line.get("ctx"))}
            )
        return ValidationError.from_exception_data(title, lines)


def _attributes(error: BaseException) -> dict[str, Any]:
    unset = None if isinstance(error, tuple(_BUILTIN_FIELDS)) else object()
    slots = {name: value for name in _slots(type(error)) if (value := getattr(error, name, unset)) is not unset}
    return vars(error) | slots


def _slots(cls: type) -> list[str]:
    """The attributes that instances hold outside their `__dict__`."""
    names = [name for base, fields in _BUILTIN_FIELDS.items() if issubclass(cls, base) for name in fields]
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            names += [name for name, member in vars(base).items() if inspect.ismemberdescriptor(member)]
    return names


def _builtin_base(cls: type) -> Any:
    """Of several, the one that gives instances their layout: no other's `__new__` can make one."""
    while getattr(builtins, cls.__name__, None) is not cls and cls.__base__ is not None:
        cls = cls.__base__
    return cls

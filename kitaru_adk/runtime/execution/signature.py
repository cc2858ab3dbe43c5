"""A decorated function's signature: naming the arguments of a call, and reading values that were typed as JSON."""

import inspect
from collections.abc import Callable
from typing import Any

from kitaru_adk import values
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.values import Packed, Sealer
from kitaru_adk.values.classes import annotations_of


class Signature:
    def __init__(self, function: Callable[..., Any], label: str) -> None:
        if not callable(function):
            raise KitaruUsageError(f"Expected a function to decorate; got {function!r}. Pass options by keyword.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise KitaruUsageError(f"{label} is a generator, which has no one result to record. Return a list.")
        self._function, self._label = function, label
        self._signature = inspect.signature(function)
        self._are_classes_known = False
        self._defaults = {
            name: parameter.default
            for name, parameter in self._signature.parameters.items()
            if parameter.default is not parameter.empty
        }

    def introduce_classes(self) -> None:
        """Let stored values be loaded as the classes that the annotations name, also if those have moved."""
        if not self._are_classes_known:  # not at decoration, when they may not all be defined yet
            annotations_of(self._function)
            self._are_classes_known = True

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were passed, by name."""
        self.introduce_classes()
        return self._signature.bind(*args, **kwargs).arguments

    def freeze(self, arguments: dict[str, Any], sealer: Sealer) -> dict[str, Packed]:
        return {
            name: values.freeze(value, sealer, f"The argument {name!r} of {self._label}")
            for name, value in values.with_secrets_marked(arguments).items()
        }

    def with_defaults(self, frozen: dict[str, Packed], sealer: Sealer) -> dict[str, Packed]:
        """A default that cannot be stored, such as a client, is code rather than input, and is left out."""
        complete = dict(frozen)
        for name in self._defaults.keys() - frozen.keys():
            try:
                default = self.freeze({name: self._defaults[name]}, sealer)[name]
            except values.UnstorableError:
                continue
            if default.exact_digest is None:  # format 1 could not store the others, and keys stay as it made them
                complete[name] = default
        return complete

    def unbind(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Positional and keyword arguments again, checked against the function as it is now."""
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        try:
            if unknown := arguments.keys() - self._signature.parameters.keys():
                raise TypeError(f"it has no argument {min(unknown)!r}")
            bound.apply_defaults()
            self._signature.bind(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise KitaruUsageError(
                f"{self._label} cannot take these arguments: {error}. Its signature is {self._signature}."
            ) from None
        return bound.args, bound.kwargs

    def typed(self, name: str, value: Any) -> Any:
        """A value from the command line or a person, as the type that annotates this argument (or "return")."""
        annotation = annotations_of(self._function).get(name)
        if annotation is None or type(value) not in (dict, list, str, int, float, bool):
            return value
        import pydantic

        try:
            return pydantic.TypeAdapter(annotation).validate_python(value)
        except pydantic.PydanticUserError:
            return value
        except pydantic.ValidationError as error:
            part = "result" if name == "return" else f"argument {name!r}"
            problem = error.errors()[0]
            detail = ": ".join([*map(str, problem["loc"]), problem["msg"]])
            raise KitaruUsageError(
                f"The value given for the {part} of {self._label} does not fit its annotation ({detail})."
            ) from None

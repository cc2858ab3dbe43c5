"""A tool's arguments as the tool receives them: ADK turns `"true"` into `True` where a schema asks for that."""

import copy
import decimal
import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from kitaru_adk.adk import internals
from kitaru_adk.adk.serialization import json_form


def as_received(receiver: object, args: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments for a tool or a task's agent as JSON: without their defaults, and with them.

    A default that is None or empty is left out, so that `has(args.cc)` still asks whether there is one.
    """
    try:
        converted = internals.converted_arguments(receiver, copy.deepcopy(args))
    except Exception:  # a validator's own error. ADK meets it too, and does not run the tool
        converted = args
    given = _plain(converted, has_defaults=False)
    if not isinstance(given, dict):
        return json_form(args), json_form(args)
    return given, _worth_stating(_function_defaults(receiver)) | _plain(converted, has_defaults=True)


def _plain(value: Any, *, has_defaults: bool) -> Any:
    if isinstance(value, RootModel):
        return _plain(value.root, has_defaults=has_defaults)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        names = {name: _input_name(name, field) for name, field in fields.items()}
        given = {names[name]: getattr(value, name) for name in fields if name in value.model_fields_set}
        # Not a factory's value, which the tool's own copy would not share.
        defaults = {names[name]: field.default for name, field in fields.items() if has_defaults}
        return _worth_stating(defaults) | _plain(given | (value.model_extra or {}), has_defaults=has_defaults)
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: _plain(item, has_defaults=has_defaults) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, has_defaults=has_defaults) for item in value]
    if isinstance(value, decimal.Decimal):
        return float(value)
    return json_form(value.get_secret_value() if hasattr(value, "get_secret_value") else value)


def _input_name(name: str, field: FieldInfo) -> str:
    alias = field.validation_alias
    spellings = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((spelling for spelling in spellings if isinstance(spelling, str)), name)


def _function_defaults(receiver: object) -> dict[str, Any]:
    try:
        parameters = inspect.signature(receiver.func).parameters  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return {}
    return {name: parameter.default for name, parameter in parameters.items()}


def _worth_stating(defaults: Mapping[str, Any]) -> dict[str, Any]:
    stated = {
        name: _plain(value, has_defaults=True)
        for name, value in defaults.items()
        if value is not PydanticUndefined and value is not inspect.Parameter.empty
    }
    return {name: value for name, value in stated.items() if value not in (None, "", [], {})}

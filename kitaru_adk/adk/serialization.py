"""ADK's objects in the forms that are stored, shown and hashed."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Final

from google.genai import types
from pydantic import BaseModel
from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python

from kitaru_adk import values
from kitaru_adk.adk import internals
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.values import Packed, Sealer, UnstorableError, natives

_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_DRAWN_ID: Final = re.compile(internals.DRAWN_ID_PREFIX + _UUID.pattern)

_PLAIN: Final = frozenset({str, int, float, bool, type(None)})

UNSEEN_SETTINGS: Final = {"http_options", "labels"}
"""They do not change what a model answers."""

camel_case = functools.cache(to_camel)


def json_form(value: Any) -> Any:
    """What a session service that stores JSON would keep of a value."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr, exclude_none=isinstance(value, BaseModel))


def keyed_form(value: Any) -> Any:
    """`json_form`, without the addresses that reprs hold, so that it is the same in any process."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=_named, exclude_none=isinstance(value, BaseModel))


def chosen_settings(value: Any) -> Any:
    """`keyed_form` of a config, less its defaults, which each ADK release adds to, and less its HTTP headers."""
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude=UNSEEN_SETTINGS, exclude_defaults=True, warnings=False)
    return keyed_form(value)


def _named(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return getattr(value, "__qualname__", None) or type(value).__qualname__


def is_storable(value: Any) -> bool:
    try:
        values.fingerprint(value, envelope=False)
    except UnstorableError:
        return False
    return True


def frozen_arguments(arguments: Mapping[str, Any], sealer: Sealer, owner: str) -> dict[str, Packed]:
    return {
        name: values.freeze(value, sealer, f"The argument {name!r} of {owner}", fallback=keyed_form)
        for name, value in values.with_secrets_marked(arguments).items()
    }


def answered_ids(message: types.Content | None) -> list[str | None]:
    """The ids of the calls that a message answers."""
    return [part.function_response.id for part in (message and message.parts) or () if part.function_response]


def as_message(message: Any) -> types.Content | None:
    if isinstance(message, str):
        return types.Content(role="user", parts=[types.Part(text=message)])
    if isinstance(message, Mapping) and "parts" in message:
        return types.Content.model_validate(message)
    if not isinstance(message, types.Content | None):
        raise KitaruUsageError(f"A message must be a string or a google.genai Content; got {type(message).__name__}.")
    return message


def is_drawn(call_id: str | None, name: str | None) -> bool:
    """Whether ADK drew this function call's id at random. One from a provider or from the user means something."""
    pattern = _UUID if name == internals.INPUT_REQUEST else _DRAWN_ID
    return bool(pattern.fullmatch(call_id or ""))


def without_drawn_ids(content: types.Content | None) -> Any:
    """A content as JSON, as it would be on any run."""
    if content is None:
        return None
    dumped = keyed_form(content)
    for given, part in zip(content.parts or (), dumped.get("parts", ()), strict=True):
        if given.function_response and (result := given.function_response.response):
            _settle(result, part["functionResponse"]["response"])
    for part in dumped.get("parts", ()):
        call = part.get("functionCall") or part.get("functionResponse")
        if call and is_drawn(call.get("id"), call.get("name")):
            del call["id"]
        if call and call.get("name", "").startswith("adk_request_") and (args := call.get("args")):
            args.pop("interruptId", None)
            args.pop("functionCallId", None)
            args.get("originalFunctionCall", {}).pop("id", None)
    return dumped


def _settle(value: Any, dumped: Any) -> Any:
    """Mend what `keyed_form` made of a tool's result: it has a set of texts in any order, and no NumPy value at all."""
    if isinstance(value, dict) and len(value) == len(dumped):
        for item, name in zip(value.values(), dumped, strict=True):
            if type(item) not in _PLAIN:
                dumped[name] = _settle(item, dumped[name])
    elif isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        dumped[:] = map(_settle, value, dumped)
    elif isinstance(value, set | frozenset) and not {int, float}.issuperset(map(type, value)):
        dumped.sort(key=repr)
    elif natives.is_numpy(value) and not isinstance(value, float | str):
        return value.tolist() if value.ndim else repr(value)
    return dumped


def without_ids(name: str | None) -> str:
    """A branch or a node path without the call ids that ADK puts into it."""
    return _DRAWN_ID.sub("", name or "")

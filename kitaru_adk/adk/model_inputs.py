"""A model request as the provider would see it: the inputs of a model call."""

from dataclasses import dataclass
from typing import Any, Final

import orjson
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk.serialization import UNSEEN_SETTINGS, frozen_arguments, keyed_form, without_drawn_ids
from kitaru_adk.runtime import Scope
from kitaru_adk.values import Digest, Link, Packed

_UNSEEN: Final = UNSEEN_SETTINGS | {"response_schema"}
_SETTINGS_KEPT: Final = 64


@dataclass(slots=True)
class _LastRequest:
    """The last request's contents, for the next to be compared with: hashing them all anew would be quadratic."""

    traces: list[Any]
    digests: list[str]
    links: list[Link | None]


class ModelInputs:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._last_requests: dict[tuple[str, bool], _LastRequest] = {}
        self._settings: dict[bytes, dict[str, Packed]] = {}

    def inputs(self, request: LlmRequest, asker: str, *, keeps_contents: bool) -> dict[str, Any]:
        digest, link = self._history(request.contents, asker, keeps_contents)
        inputs: dict[str, Any] = {"model": request.model, **self._settings_of(request.config), "history": digest}
        if link is not None:
            inputs["contents"] = link
        if request.previous_interaction_id:
            inputs["previous interaction"] = request.previous_interaction_id
        return inputs

    def _settings_of(self, config: types.GenerateContentConfig | None) -> dict[str, Packed]:
        config = config or types.GenerateContentConfig()
        dumped = config.__pydantic_serializer__.to_json(
            config, exclude=_UNSEEN, exclude_none=True, fallback=keyed_form, warnings=False
        )
        schema = orjson.dumps(keyed_form(config.response_schema)) if config.response_schema else b"null"
        if (known := self._settings.get(dumped + schema)) is None:
            settings = orjson.loads(dumped)
            parts = {
                "instruction": settings.pop("system_instruction", None),
                "tools": settings.pop("tools", None),
                "response schema": orjson.loads(schema),
                "generation settings": settings,
            }
            if len(self._settings) >= _SETTINGS_KEPT:
                self._settings.clear()
            frozen = frozen_arguments(parts, self._scope.journal.sealer, "a model request")
            known = {name: values.shared(part) for name, part in frozen.items()}
            self._settings[dumped + schema] = known
        return known

    def _history(self, contents: list[types.Content], asker: str, keeps_contents: bool) -> tuple[Digest, Link | None]:
        last = self._last_requests.get((asker, keeps_contents)) or _LastRequest([], [""], [None])
        known = _common_length(contents, last.traces)
        traces = last.traces[:known] + list(map(_trace, contents[known:]))
        digests, links, blobs = last.digests[: known + 1], last.links[: known + 1], dict[str, bytes]()
        for content in contents[known:]:
            plain = without_drawn_ids(content)
            digests.append(values.hash_of(digests[-1], values.fingerprint(plain, "A model request")))
            if keeps_contents:
                packed = values.pack(plain, self._scope.journal.sealer, envelope=True)
                links.append(values.extend_chain(links[-1], packed, blobs))
        self._scope.journal.keep_blobs(blobs)
        self._last_requests[asker, keeps_contents] = _LastRequest(traces, digests, links)
        return Digest(digests[-1]), links[-1]


def _trace(content: types.Content) -> Any:
    """A content as plain dicts, which compare far faster than pydantic's models."""
    parts = [vars(part).copy() for part in content.parts or ()]
    for fields in parts:
        for name in ("function_call", "function_response"):
            fields[name] = fields[name] and _Fields(vars(fields[name]).copy())
    return content.role, parts


@dataclass(slots=True, eq=False)
class _Fields:
    """Equal to a model that has these fields."""

    fields: dict[str, Any]

    def __eq__(self, model: object) -> bool:
        try:
            return self.fields == getattr(model, "__dict__", None)
        except ValueError:  # NumPy's arrays refuse to say
            return False


def _common_length(contents: list[types.Content], traces: list[Any]) -> int:
    for length, (content, (role, parts)) in enumerate(zip(contents, traces, strict=False)):
        if role != content.role or parts != [*map(vars, content.parts or ())]:
            return length
    return min(len(contents), len(traces))

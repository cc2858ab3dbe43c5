"""A model request as the provider would see it: the inputs of a model call."""

import functools
from dataclasses import dataclass
from typing import Any, Final

import orjson
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from kitaru_adk import values
from kitaru_adk.adk.chains import Chain, Head
from kitaru_adk.adk.serialization import UNSEEN_SETTINGS, frozen_arguments, keyed_form, without_drawn_ids
from kitaru_adk.runtime import Scope
from kitaru_adk.values import Digest, Packed

_UNSEEN: Final = UNSEEN_SETTINGS | {"response_schema"}
_SETTINGS_KEPT: Final = 64


@dataclass(slots=True)
class _LastRequest:
    """The last request's contents, for the next to be compared with: hashing them all anew would be quadratic."""

    traces: list[Any]
    heads: list[Head]


class ModelInputs:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._last_requests: dict[tuple[str, bool], _LastRequest] = {}
        self._chains = {
            keeps: Chain(
                scope.journal, "contents" if keeps else "digest of contents", functools.partial(self._step, keeps)
            )
            for keeps in (True, False)
        }
        self._settings: dict[bytes, dict[str, Packed]] = {}

    async def inputs(self, request: LlmRequest, asker: str, *, keeps_contents: bool) -> dict[str, Any]:
        """All that a call's key covers. `asker` names whose last request this one is likely to continue."""
        heads, known, traces = self._compare(request.contents, asker, keeps_contents)
        heads = await self._chains[keeps_contents].carried_over(request.contents, heads, known)
        self._last_requests[asker, keeps_contents] = _LastRequest(traces, heads)
        inputs: dict[str, Any] = {"model": request.model, **self._settings_of(request.config)}
        inputs["history"] = Digest(heads[-1].digest)
        if heads[-1].link is not None:
            inputs["contents"] = heads[-1].link
        if request.previous_interaction_id:
            inputs["previous interaction"] = request.previous_interaction_id
        return inputs

    def history(self, request: LlmRequest, asker: str, *, keeps_contents: bool) -> str:
        """The digest of a request's contents, for a caller that cannot wait for the store."""
        heads, known, traces = self._compare(request.contents, asker, keeps_contents)
        heads = self._chains[keeps_contents].encoded(request.contents, heads, known)
        self._last_requests[asker, keeps_contents] = _LastRequest(traces, heads)
        return heads[-1].digest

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

    def _step(self, keeps_contents: bool, head: Head, content: types.Content, blobs: dict[str, bytes]) -> Head:
        plain, link = without_drawn_ids(content), None
        digest = values.hash_of(head.digest, values.fingerprint(plain, "A model request"))
        if keeps_contents:
            link = values.extend_chain(head.link, values.pack(plain, self._scope.journal.sealer, envelope=True), blobs)
        return Head(head.length + 1, digest, link)

    def _compare(
        self, contents: list[types.Content], asker: str, keeps_contents: bool
    ) -> tuple[list[Head], int, list[Any]]:
        """The heads of the asker's last request, how many contents this one shares with it, and this one's traces."""
        last = self._last_requests.get((asker, keeps_contents)) or _LastRequest([], [])
        known = _common_length(contents, last.traces)
        return last.heads, known, last.traces[:known] + list(map(_trace, contents[known:]))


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

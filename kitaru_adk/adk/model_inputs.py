"""A model request as the provider would see it: the inputs of a model call."""

import bisect
import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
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
_CALLS: Final = ("function_call", "function_response")
_other_fields: Final = operator.itemgetter(*(name for name in types.Part.model_fields if name not in _CALLS))


@dataclass(slots=True)
class _LastRequest:
    """The last request's contents, for the next to be compared with: hashing them all anew would be quadratic."""

    outline: list[tuple[str | None, int]]
    """The role of each content, and how many parts it has."""
    parts: list[Any]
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
        self._settings: dict[tuple[bytes, str | None], dict[str, Packed]] = {}

    async def inputs(self, request: LlmRequest, asker: str, *, keeps_contents: bool) -> dict[str, Any]:
        """All that a call's key covers. `asker` names whose last request this one is likely to continue."""
        seen, known = self._compare(request.contents, asker, keeps_contents)
        seen.heads = heads = await self._chains[keeps_contents].carried_over(request.contents, seen.heads, known)
        self._last_requests[asker, keeps_contents] = seen
        inputs: dict[str, Any] = {"model": request.model, **self._settings_of(request.config)}
        inputs["history"] = Digest(heads[-1].digest)
        if heads[-1].link is not None:
            inputs["contents"] = heads[-1].link
        if request.previous_interaction_id:
            inputs["previous interaction"] = request.previous_interaction_id
        return inputs

    def history(self, request: LlmRequest, asker: str, *, keeps_contents: bool) -> str:
        """The digest of a request's contents, for a caller that cannot wait for the store."""
        seen, known = self._compare(request.contents, asker, keeps_contents)
        seen.heads = self._chains[keeps_contents].encoded(request.contents, seen.heads, known)
        self._last_requests[asker, keeps_contents] = seen
        return seen.heads[-1].digest

    def _settings_of(self, config: types.GenerateContentConfig | None) -> dict[str, Packed]:
        config = config or types.GenerateContentConfig()
        # Text may quote half a surrogate pair from the state, which pydantic refuses.
        text = config.system_instruction if type(config.system_instruction) is str else None
        left_out = _UNSEEN if text is None else _UNSEEN | {"system_instruction"}
        dumped = config.__pydantic_serializer__.to_json(
            config, exclude=left_out, exclude_none=True, fallback=keyed_form, warnings=False
        )
        schema = orjson.dumps(keyed_form(config.response_schema)) if config.response_schema else b"null"
        if (known := self._settings.get((dumped + schema, text))) is None:
            settings = orjson.loads(dumped)
            parts = {
                "instruction": settings.pop("system_instruction", text),
                "tools": settings.pop("tools", None),
                "response schema": orjson.loads(schema),
                "generation settings": settings,
            }
            if len(self._settings) >= _SETTINGS_KEPT:
                self._settings.clear()
            frozen = frozen_arguments(parts, self._scope.journal.sealer, "a model request")
            known = {name: values.shared(part) for name, part in frozen.items()}
            self._settings[dumped + schema, text] = known
        return known

    def _step(self, keeps_contents: bool, head: Head, content: types.Content, blobs: dict[str, bytes]) -> Head:
        plain, link = without_drawn_ids(content), None
        if keeps_contents:
            packed = values.freeze(plain, self._scope.journal.sealer, "A model request", envelope=True)
            digest, link = packed.digest, values.extend_chain(head.link, packed, blobs)
        else:
            digest = values.fingerprint(plain, "A model request")
        return Head(head.length + 1, values.hash_of(head.digest, digest), link)

    def _compare(self, contents: list[types.Content], asker: str, keeps_contents: bool) -> tuple[_LastRequest, int]:
        """This request, as yet with the heads of the asker's last one, and how many contents the two share."""
        last = self._last_requests.get((asker, keeps_contents)) or _LastRequest([], [], [])
        by_content = [content.parts or () for content in contents]
        lengths = list(map(len, by_content))
        outline = list(zip(map(operator.attrgetter("role"), contents), lengths, strict=True))
        parts = list(_as_tuples(list(map(vars, itertools.chain.from_iterable(by_content)))))
        same = _common_length(parts, last.parts)
        known = min(_common_length(outline, last.outline), bisect.bisect(list(itertools.accumulate(lengths)), same))
        # ADK may go on to edit the calls and the responses.
        added = [(fields, call and dict(call), response and dict(response)) for fields, call, response in parts[same:]]
        return _LastRequest(outline, last.parts[:same] + added, last.heads), known


def _as_tuples(parts: list[dict[str, Any]]) -> Iterator[tuple[Any, Any, Any]]:
    """Each part's other fields, and those of its call and its response. These compare far faster than models."""
    calls, responses = (
        map(getattr, map(operator.itemgetter(name), parts), itertools.repeat("__dict__"), itertools.repeat(None))
        for name in _CALLS
    )
    return zip(map(_other_fields, parts), calls, responses, strict=True)


def _common_length(items: list[Any], others: list[Any]) -> int:
    equal: list[bool] = []
    with contextlib.suppress(ValueError):  # NumPy's arrays refuse to say
        equal += itertools.takewhile(bool, map(operator.eq, items, others))
    return len(equal)

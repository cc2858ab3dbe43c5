"""The outer shapes of the values in a row, matched in stored form so that no large value is put together."""

from typing import Any, Final, TypeAlias

import orjson

from kitaru_adk.runtime import TOKEN_COUNTS

Shape: TypeAlias = Any
"""A type, or `object` for any; a tuple of choices; `[shape]` for a list; or a dict of fields, "name?" if optional."""

_NONE: Final = type(None)
_LINK: Final = "$link"

FAILURE: Final = {"type": str, "message": str, "traceback": str, "classes": [str], "attributes": {}, "arguments": list}
_COUNT: Final = {"model_name?": (str, _NONE), "cost_usd?": (float, _NONE), **dict.fromkeys(TOKEN_COUNTS, int)}
USAGE: Final = _COUNT | {"unrecorded?": [_COUNT]}
INPUTS: Final = {"arguments?": {}, "state?": {}, "contents?": _LINK}
EFFECTS: Final = {"state?": {}, "overwrote?": {}, "after?": [int]}
EVENT_ENTRY: Final[Shape] = {"event": {"actions?": {}}}
RESULTS: Final = {
    "model": [{"actions?": {}}],
    "turn": {"events": [str], "warnings": [str], "untracked": [{}], "usage": [USAGE]},
}
QUESTION: Final = {
    "question": (str, _NONE),
    "schema": str,
    "metadata": ({}, _NONE),
    "secret_names": [str],
    "command": (str, _NONE),
}
ANSWER: Final = {"value": object}
_LINKED: Final = {"previous": (_LINK, _NONE), "item": object}


class Matcher:
    """For values that are known to decode."""

    def __init__(self, blobs: dict[str, bytes]) -> None:
        self._blobs = blobs
        self._known: dict[tuple[str, str], bool] = {}
        self._chains: set[str] = set()
        for address, data in blobs.items():  # oldest first, so that no chain is walked
            if data.startswith(b'{"previous":') and self.fits(orjson.loads(data), _LINKED):
                self._chains.add(address)

    def fits(self, tree: Any, shape: Shape) -> bool:
        if shape is object:
            return True
        match tree:
            case ["$ref", address]:
                if (key := (address, repr(shape))) not in self._known:
                    self._known[key] = self.fits(orjson.loads(self._blobs[address]), shape)
                return self._known[key]
            case _ if type(shape) is tuple:
                return any(self.fits(tree, choice) for choice in shape)
            case ["$link", address]:
                return shape is _LINK and address in self._chains
            case ["$model", _, dict(fields), *_]:
                return self.fits(fields, shape)
            case ["$masked", shown, _]:
                return self.fits(shown, shape)
            case ["$list", *items]:
                return self._are_fit(items, shape)
            case ["$sections", *sections]:
                return shape == {} and all(self.fits(section, shape) for section in sections)
            case [str(tag), *_] if tag.startswith("$"):
                return bool((tag, shape) in (("$str", str), ("$dict", {})))
            case list():
                return self._are_fit(tree, shape)
            case dict() if type(shape) is dict:
                return all(self._has(tree, name, inner) for name, inner in shape.items())
        return type(tree) is shape

    def _are_fit(self, items: list[Any], shape: Shape) -> bool:
        return shape is list or (type(shape) is list and all(self.fits(item, shape[0]) for item in items))

    def _has(self, fields: dict[str, Any], name: str, shape: Shape) -> bool:
        plain = name.removesuffix("?")
        return self.fits(fields[plain], shape) if plain in fields else plain != name

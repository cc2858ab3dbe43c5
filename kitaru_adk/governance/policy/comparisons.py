"""Equality that fails on unlike types, and the rewriting that makes an expression use it.

In CEL `"true" == true` is false, so a model could get round a rule by sending another type. Here it is an error, which
denies, as `"5" > 1` already is. The library cannot replace an operator, so each one becomes a call.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Final

UNLIKE: Final = "it compares values of unlike types"

_CALLS: Final = {"==": "equal_", "!=": "!equal_", "in": "member_"}
_RELATIONS: Final = (*_CALLS, "<", "<=", ">", ">=")
_LOOSER: Final = (",", "?", ":", "&&", "||")
"""What ends an operand of a relation, besides a closing bracket."""
_TAKE_ANY_TYPE: Final = ("untrusted", "min", "max", "sum")
"""The library calls a Python function only with declared types, so these get their arguments in one list."""


def rewritten(tokens: Iterable[tuple[str, str]], *, relations: bool) -> str:
    """A valid expression as it is given to the library. Each token comes with the spaces and comments before it."""
    return _up_to_bracket(iter(tokens), relations)


def _up_to_bracket(tokens: Iterator[tuple[str, str]], relations: bool) -> str:
    done = left = relation = operand = ""
    before = last = ""
    for gap, token in tokens:
        if token in (")", "]", "}"):
            break
        if token in _LOOSER:
            done += _related(left, relation, operand) + gap + token
            left = relation = operand = ""
        elif relations and token in _RELATIONS:
            left = _related(left, relation, operand)
            relation = token
            operand = ""
        elif token == "(" and last in _TAKE_ANY_TYPE and before != ".":
            operand += f"([{_up_to_bracket(tokens, relations)}])"
        elif closing := {"(": ")", "[": "]", "{": "}"}.get(token):
            operand += gap + token + _up_to_bracket(tokens, relations) + closing
        else:
            operand += gap + token
        before, last = last, token
    return done + _related(left, relation, operand)


def _related(left: str, relation: str, right: str) -> str:
    return f" {_CALLS[relation]}([{left},{right}])" if relation in _CALLS else left + relation + right


def equal(pair: list[Any]) -> bool:
    """CEL's `==`. Anything may be compared with null, and any number with any other."""
    left, right = pair
    if left is None or right is None:
        return left is right
    if _kind(left) != _kind(right):
        raise TypeError(UNLIKE)
    if isinstance(left, list):
        return len(left) == len(right) and all(equal([*items]) for items in zip(left, right, strict=True))
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(equal([left[key], right[key]]) for key in left)
    return bool(left.name() == right.name() if _kind(left) == "Type" else left == right)


def member(pair: list[Any]) -> bool:
    """CEL's `in`, for a list or a map's keys. It fails if the value is unlike all that it is compared with."""
    value, collection = pair
    if not isinstance(collection, list | dict):
        raise TypeError(UNLIKE)
    if value is None:
        return any(item is None for item in collection)
    items = [item for item in collection if item is not None]
    alike = [item for item in items if _kind(item) == _kind(value)]
    if items and not alike:
        raise TypeError(UNLIKE)
    return any(equal([value, item]) for item in alike)


def _kind(value: Any) -> str:
    return "number" if type(value) in (int, float) else type(value).__name__

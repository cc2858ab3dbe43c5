"""Saying how the inputs of two calls differ."""

import reprlib
from typing import Any, Final

from kitaru_adk import values
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.store import Store
from kitaru_adk.store.records import Value
from kitaru_adk.values import Digest, Link, Packed, View
from kitaru_adk.values.sealing import secret_names

GROUPS: Final = {"arguments": "argument", "state": "state key"}
"""The parts of a call's inputs that are compared name by name."""

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


def as_digests(inputs: dict[str, Any]) -> dict[str, Any]:
    """Inputs without their content. They still tell what differs."""
    return {
        part: {name: _digest(item) for name, item in value.items()} if part in GROUPS else _digest(value)
        for part, value in inputs.items()
        if not isinstance(value, Link)
    }


def describe_changes(store: Store, recorded: Value | None, inputs: dict[str, Any]) -> str:
    """Such as "instruction changed, state key 'cart' differs"."""
    try:
        old = store.load(recorded) or {}
    except KitaruStateError:
        return "the class of an input changed"
    changes: list[str] = []
    for part in inputs | old:
        before, now = old.get(part), inputs.get(part)
        if part in GROUPS:
            changes += (f"{GROUPS[part]} {name!r} differs" for name in changed_names(before or {}, now or {}))
        elif not isinstance(before or now, Link) and _digest(before) != _digest(now):
            changes.append(f"{part} changed")
    return ", ".join(changes[:5]) + (f" and {len(changes) - 5} more" if len(changes) > 5 else "") or "inputs changed"


def changed_names(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    secrets = secret_names(old)
    return [
        name
        for name in new | old
        if name not in old or name not in new or (name not in secrets and _digest(old[name]) != _digest(new[name]))
    ]


def contrast(store: Store, recorded: Value | None, part: str, new: dict[str, Packed], name: str) -> tuple[str, str]:
    """One argument or state key as it was and as it is, for a message. Secrets stay hidden."""
    old = store.load(recorded, View.LENIENT).get(part, {})
    now = {name: store.peek(new[name], View.LENIENT)} if name in new else {}
    return _shown(old, name), _shown(now, name)


def _shown(group: dict[str, Any], name: str) -> str:
    if name not in group:
        return "<unset>"
    return "<not kept>" if isinstance(group[name], Digest) else _short.repr(group[name])


def _digest(value: Any) -> Digest:
    return Digest(values.fingerprint(value))

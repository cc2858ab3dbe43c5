"""Where values hold one and the same object. Stored values come back as copies, which are then joined again."""

from collections.abc import Iterable, Mapping
from typing import Any, Final, TypeAlias

from kitaru_adk.values import in_place

Path: TypeAlias = list[Any]
"""The name of a value, and then the positions that lead into it. Keys would do too, but may be secret."""
Alias: TypeAlias = list[Path]
"""Two paths. The first holds the object that the second holds."""
Move: TypeAlias = list[Path]
"""Where an object is after a change, and where it was before."""
Objects: TypeAlias = dict[tuple[Any, ...], Any]
"""Each by the first path to it."""
_Seen: TypeAlias = dict[int, tuple[Path, Any]]
"""By id, an object with the first path to it."""

_ATOMS: Final = frozenset({str, int, float, bool, bytes, type(None)})


def find(restored: Mapping[str, Any], others: Mapping[str, Any]) -> list[Alias]:
    """The objects that the values which will be `restored` from a record share with `others` or with each other."""
    if not any(map(in_place.is_mutable, restored.values())):
        return []
    _walk(others, seen := _Seen())
    return _walk(restored, seen)


def objects_in(named: Mapping[str, Any]) -> Objects:
    """The mutable objects that these values hold now."""
    _walk(named, seen := _Seen())
    return {tuple(path): value for path, value in seen.values()}


def moves(before: Objects, restored: Mapping[str, Any], others: Mapping[str, Any]) -> list[Move]:
    """Where the objects that were there `before` a change are now, less those that `others` hold."""
    origins = {id(value): list(path) for path, value in before.items()}
    _walk(others, seen := _Seen())
    count = len(seen)
    _walk(restored, seen)
    return [[path, origins[id(value)]] for path, value in list(seen.values())[count:] if id(value) in origins]


def _walk(named: Mapping[str, Any], seen: _Seen) -> list[Alias]:
    """Add their objects to `seen`, and return the places of those that were in it."""
    found = []
    pending: list[tuple[Path, Any]] = [([name], value) for name, value in named.items() if type(value) not in _ATOMS]
    for path, value in pending:
        if not in_place.is_mutable(value):
            continue
        if not isinstance(value, tuple) and (first := seen.setdefault(id(value), (path, value))[0]) is not path:
            found.append([path, first])
        elif not _ATOMS.issuperset(map(type, parts := _parts(value))):
            pending += [([*path, at], part) for at, part in enumerate(parts) if type(part) not in _ATOMS]
    return found


def _parts(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else _by_key(value).values()


def _by_key(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else in_place.public_fields(value)


def join(named: dict[str, Any], aliases: Iterable[Alias]) -> None:
    """Make each pair of places hold one object again, if they hold equal ones. So no value changes."""
    places = _Places()
    for (name, *path), (first_name, *first_path) in aliases:
        copy, original = places.get(named.get(name), path), places.get(named.get(first_name), first_path)
        if original is not None and copy is not original and in_place.either(original, copy) is original:
            named[name] = places.put(named[name], path, original)


def reinstate(copies: dict[str, Any], before: Objects, found: list[Move]) -> None:
    """Make a change again: give each object the contents of its copy, and put it in that one's place."""
    places = _Places()
    for (name, *path), origin in reversed(found):  # the innermost first
        copy, original = places.get(copies.get(name), path), before.get(tuple(origin))
        if original is not None and type(copy) is type(original):
            in_place.refill(original, copy, keeps_equal_parts=False)
            copies[name] = places.put(copies[name], path, original)


class _Places:
    def __init__(self) -> None:
        self._keys: dict[int, tuple[Any, list[Any]]] = {}
        """Each holder is kept with its keys, so that its id is not used again."""

    def _key(self, holder: Any, at: int) -> Any:
        if id(holder) not in self._keys:
            self._keys[id(holder)] = holder, list(_by_key(holder))
        return self._keys[id(holder)][1][at]

    def get(self, value: Any, path: Path) -> Any:
        try:
            for at in path:
                value = value[at] if isinstance(value, list | tuple) else _by_key(value)[self._key(value, at)]
        except IndexError:  # a replay may have other values
            return None
        return value

    def put(self, holder: Any, path: Path, new: Any) -> Any:
        """The holder, or for a tuple a new one."""
        if not path:
            return new
        old = self.get(holder, [at := path[0]])
        if (part := self.put(old, path[1:], new)) is old:
            return holder
        if isinstance(holder, tuple):
            return tuple.__new__(type(holder), (*holder[:at], part, *holder[at + 1 :]))
        if isinstance(holder, list):
            holder[at] = part
        elif isinstance(holder, dict):
            holder[self._key(holder, at)] = part
        else:
            object.__setattr__(holder, self._key(holder, at), part)
        return holder

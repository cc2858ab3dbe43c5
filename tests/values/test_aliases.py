"""Values that are stored apart share again what they shared before."""

import collections
import dataclasses
import random

import pytest

from kitaru_adk.values import aliases

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    left: object
    right: object


MAKERS = [lambda *both: list(both), lambda *both: both, lambda a, b: {"a": a, (1, 2): b}, Pair, Box]


def parts(value):
    return list(vars(value).values() if isinstance(value, Box) else value.values() if type(value) is dict else value)


def copied(value):
    """As a store gives it back: nothing is shared."""
    if isinstance(value, int):
        return value
    maker = {list: MAKERS[0], tuple: MAKERS[1], dict: MAKERS[2]}.get(type(value), type(value))
    return maker(*map(copied, parts(value)))


def sharing(value, numbers):
    """For each list and dict, in order, which one it is."""
    if isinstance(value, int):
        return []
    own = [numbers.setdefault(id(value), len(numbers))] if isinstance(value, list | dict) else []
    return own + [number for part in parts(value) for number in sharing(part, numbers)]


@pytest.mark.parametrize("seed", range(50))
def test_joining_restores_what_was_shared_and_changes_no_value(seed):
    chance, made = random.Random(seed), [0, 1]
    for _ in range(7):
        made.append(chance.choice(MAKERS)(*chance.choices(made, k=2)))
    kept, stored = {"kept": made[5]}, {"one": made[-1], "two": made[-2]}
    named = kept | {name: copied(value) for name, value in stored.items()}
    aliases.join(named, aliases.find(stored, kept))
    assert named == kept | stored
    assert sharing(named, {}) == sharing(kept | stored, {})


@pytest.mark.parametrize("seed", range(50))
def test_a_recorded_change_is_made_to_the_objects_that_it_was_made_to(seed):
    def build():
        chance, made = random.Random(seed), [0, 1]
        for _ in range(6):
            made.append(chance.choice(MAKERS)(*chance.choices(made, k=2)))
        return chance, made, {"root": [made[-1], made[-2]]}

    chance, made, named = build()
    before = aliases.objects_in(named)
    for value in before.values():
        if isinstance(value, list) and chance.random() < 0.7:
            value.reverse()
    named["root"][0] = [named["root"][0], 7]
    copies, moves, shared = {"root": copied(named["root"])}, aliases.moves(before, named, {}), aliases.find(named, {})
    _, made_again, named_again = build()
    aliases.reinstate(copies, aliases.objects_in(named_again), moves)
    aliases.join(named_again, shared)
    assert [named_again["root"], made_again] == [named["root"], made]
    assert sharing([named_again["root"], made_again], {}) == sharing([named["root"], made], {})


def test_places_that_now_hold_other_values_are_left_apart():
    found = aliases.find({"current": (order := {"id": 1})}, {"orders": [[], order]})
    for orders in ([[], {"id": 2}], [], None):
        aliases.join(named := {"current": {"id": 1}, "orders": orders}, found)
        assert named == {"current": {"id": 1}, "orders": orders}


def test_no_key_inside_a_value_is_recorded():
    found = aliases.find({"session": (scopes := ["read"])}, {"tokens": {"sk-secret": scopes}})
    assert found == [[["session"], ["tokens", 0]]]

import decimal
import json
import os
import pathlib
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kitaru_adk import values
from tests.values.samples import SEALER, Box, Colour, Order, Pair, anatomy, round_trip
from tests.values.strategies import anything, keys, seeded, texts

OTHER_PROCESS = """
import pickle, sys
from kitaru_adk import values
print(*map(values.fingerprint, pickle.load(sys.stdin.buffer)))
"""


def backwards(value):
    """An equal value whose dicts and sets were filled in the opposite order."""
    if type(value) is dict:
        return {key: backwards(item) for key, item in reversed(value.items())}
    if type(value) in (set, frozenset):
        return type(value)(reversed(list(value)))
    return type(value)(map(backwards, value)) if type(value) in (list, tuple) else value


@pytest.mark.costly
def test_equal_values_have_equal_fingerprints_in_any_order_and_any_process():
    samples = [{frozenset("abcdef"): set("ghijkl"), "long": {"x" * 600 + letter for letter in "abcdef"}}]

    @settings(seeded, max_examples=60)
    @given(anything | st.dictionaries(texts, keys, min_size=2) | st.dictionaries(keys, st.sets(texts), min_size=2))
    def in_this_process(value):
        assert values.fingerprint(other := backwards(value)) == values.fingerprint(value)
        assert anatomy(round_trip(other)) == anatomy(other)
        samples.append(value)

    in_this_process()
    printed = subprocess.check_output(
        [sys.executable, "-c", OTHER_PROCESS],
        input=pickle.dumps(backwards(samples)),
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "8" if os.environ.get("PYTHONHASHSEED") == "7" else "7"},
    )
    assert printed.decode().split() == list(map(values.fingerprint, samples))


def test_different_values_never_collide_even_if_one_imitates_the_stored_form_of_another():
    seen = {}

    @settings(seeded, max_examples=100)
    @given(anything)
    def check(value):
        packed = values.pack(value, SEALER)
        imitation = json.loads(packed.text)
        key = values.fingerprint(value)
        for each in (value, imitation, packed.text, key, ["$digest", key], ["$ref", key], [value], (value,)):
            form = anatomy(each, ordered=False)
            assert seen.setdefault(values.fingerprint(each), form) == form

    check()
    assert len(seen) > 400


def test_different_types_have_different_fingerprints():
    alike = [1, 1.0, True, "1", b"1", decimal.Decimal(1), Colour.RED, pathlib.Path("1"), Box(1), {"content": 1}]
    alike += [[1], (1,), {1}, frozenset({1}), ["$tuple", 1], {1: 1}, {"1": 1}, Pair(1), (1, None), Order(item=1)]
    alike += [["$list", "$tuple", 1], ["$dict", 1, 1], ["$enum", "Colour", 1], ["$dataclass", "Box", {"content": 1}]]
    alike += [values.Secret(1), ["$secret"], values.Link("0" * 64), ["$link"], 10**16, 1e16, "1e+16"]
    assert len({values.fingerprint(value) for value in alike}) == len(alike)


def test_a_shared_part_is_fingerprinted_like_its_copies():
    def part():
        return {"rows": [[number] * 300 for number in range(20)]}

    assert values.fingerprint([part()] * 20) == values.fingerprint([part() for _ in range(20)])

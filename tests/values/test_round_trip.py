import dataclasses
import datetime
import decimal
import json
import os
import pathlib
import subprocess
import sys
import zoneinfo

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kitaru_adk import KitaruStateError, values
from tests.values.samples import SEALER, Box, Colour, Order, Pair, anatomy, read, round_trip

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
zones = st.sampled_from([None, datetime.UTC, zoneinfo.ZoneInfo("Europe/Paris")])
texts = st.text(max_size=8) | st.sampled_from(["$ref", "$list", "$tuple", "\ud800", "é" * 2000, "x" * 1020])
keys = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers(2**62, 2**200), st.floats(), texts, st.binary()),
    *(st.dates(), st.times(timezones=zones), st.datetimes(timezones=zones), st.timedeltas(), st.uuids()),
    st.decimals(allow_nan=False),
    st.sampled_from([*Colour, pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/a"), Box(1), (1, "a")]),
)
anything = st.recursive(
    keys | st.sets(keys, max_size=3) | st.frozensets(keys, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(texts, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(Box, inner),
        st.builds(Pair, inner, st.none()),
        st.builds(Order, item=inner, note=st.none() | st.just("n"), other=inner),
    ),
    max_leaves=8,
)


@settings(seeded, max_examples=300)
@given(anything)
def test_every_listed_type_comes_back_exactly(value):
    restored = round_trip(value)
    assert anatomy(restored) == anatomy(value)
    assert values.fingerprint(restored) == values.fingerprint(value)
    json.dumps(values.as_json(value), allow_nan=False)


@seeded
@given(st.dictionaries(texts, keys, min_size=2) | st.dictionaries(keys, texts, min_size=2))
def test_key_order_survives_and_changes_no_fingerprint(mapping):
    backwards = dict(reversed(mapping.items()))
    assert anatomy(round_trip(backwards)) == anatomy(backwards)
    assert values.fingerprint(backwards) == values.fingerprint(mapping)


def test_different_types_have_different_fingerprints():
    alike = [1, 1.0, True, "1", b"1", decimal.Decimal(1), Colour.RED, pathlib.Path("1"), Box(1), {"content": 1}]
    alike += [[1], (1,), {1}, frozenset({1}), ["$tuple", 1], {1: 1}, {"1": 1}, Pair(1), (1, None), Order(item=1)]
    assert len({values.fingerprint(value) for value in alike}) == len(alike)


def test_fingerprints_are_equal_in_other_processes():
    source = "{frozenset('abcdef'): set('ghijkl'), 'long': ['x' * 5000] * 3, 2**70: b'y'}"
    code = f"from kitaru_adk import values; print(values.fingerprint({source}))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert printed.strip() == values.fingerprint(eval(source))


@dataclasses.dataclass
class Tally:
    items: list
    total = 0

    def __post_init__(self):
        self.total = sum(self.items)


class Doubled(Pair):
    def __new__(cls, left, right=None):
        return super().__new__(cls, left * 2, right)


@pytest.mark.parametrize("value", [Tally([1, 2]), Doubled(2), pydantic.RootModel[list[int]]([1])], ids=type)
def test_objects_with_code_of_their_own_come_back_exactly(value):
    assert anatomy(round_trip(value)) == anatomy(value)


def test_a_model_may_hold_a_url():
    order = Order(item=pydantic.HttpUrl("https://example.com/a?b=é"))
    assert anatomy(round_trip(order)) == anatomy(order)
    assert values.as_json(order)["item"] == "https://example.com/a?b=%C3%A9"


def test_reading_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    thing = ["$dataclass", "never_imported:Thing", {"x": 1}]
    packed = values.Packed(json.dumps([["$set", thing], ["$dict", [thing, 2]]]), {})
    with pytest.raises(KitaruStateError, match=r"never_imported:Thing .* not loaded"):
        read(packed)
    assert read(packed, values.View.LENIENT) == [[{"x": 1}], {"{'x': 1}": 2}]
    assert "never_imported" not in sys.modules


def test_a_large_part_is_stored_once():
    page = "x" * 100_000
    one, other = values.pack({"a": page, "b": [page]}, SEALER), values.pack(Box(page), SEALER)
    assert len(one.blobs) == 1
    assert one.blobs == other.blobs
    assert len(one.text) < 200


def test_a_chain_stores_a_shared_prefix_once():
    blobs = {}

    def chain(items):
        head = None
        for item in items:
            head = values.extend_chain(head, values.pack(item, SEALER), blobs)
        return head

    def follow(link):
        return values.decode(blobs[link.address], blobs.__getitem__, SEALER)

    long, fork = chain(range(1500)), chain([*range(1499), ("other",)])
    assert len(blobs) == 1501
    assert values.read_chain(long, follow) == list(range(1500))
    assert values.read_chain(fork, follow)[-2:] == [1498, ("other",)]


def test_a_shared_part_is_fingerprinted_like_its_copies():
    def part():
        return {"rows": [[number] * 300 for number in range(20)]}

    assert values.fingerprint([part()] * 20) == values.fingerprint([part() for _ in range(20)])

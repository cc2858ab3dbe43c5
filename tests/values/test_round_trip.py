import dataclasses
import json
import sys
from unittest import mock

import pydantic
import pytest
from hypothesis import given, settings

from kitaru_adk import KitaruStateError, values
from kitaru_adk.values import limits
from kitaru_adk.values.encoding import Encoder
from tests.values.samples import SEALER, Box, Order, Pair, anatomy, read, round_trip
from tests.values.strategies import anything, seeded


@pytest.mark.costly
@settings(seeded, max_examples=300)
@given(anything)
def test_every_listed_type_comes_back_exactly(value):
    restored = round_trip(value)
    assert anatomy(restored) == anatomy(value)
    assert values.fingerprint(restored) == values.fingerprint(value)
    json.dumps(values.as_json(value), allow_nan=False)


@settings(seeded, max_examples=60)
@given(anything)
def test_a_stored_value_never_measures_more_than_was_allowed_for_it(value):
    packed, extents = values.pack(value, SEALER), {}
    for address, data in packed.blobs.items():
        extents[address] = limits.extent(json.loads(data), extents)
    size, depth = limits.extent(json.loads(packed.text), extents)
    for less in (limits.Extent(size - 1, 200), limits.Extent(2**30, depth - 1)):
        if less.size > 1024 and less.depth >= 0:
            with mock.patch.object(limits, "VALUE", less), pytest.raises(values.UnstorableError):
                Encoder(SEALER, None, envelope=False).document(value, "It")


@pytest.mark.parametrize("tag", ["$ref", "$link", "$sealed"])
def test_a_key_that_looks_like_a_tag_is_not_taken_for_one(tag):
    value = {tag: "0" * 64, 1: [tag, "0" * 64]}
    packed = values.pack(value, SEALER)
    assert f'["{tag}"' not in packed.text
    assert read(packed) == value
    assert round_trip([values.pack(tag, SEALER), 1]) == [tag, 1]


def test_the_members_of_a_mapping_are_left_in_stored_form():
    for value in ({"item": (1,), "pad": "x" * 1000}, {"item": (1,), 2: None}, Order(item=(1,))):
        packed = values.pack(value, SEALER)
        assert values.members(packed.text, packed.blobs.__getitem__)["item"] == b'["$tuple",1]'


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
    packed = values.Packed(json.dumps([["$set", thing], ["$dict", thing, 2]]), {})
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

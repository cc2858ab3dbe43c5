import dataclasses
import re

import pytest

from kitaru_adk import KitaruBackendError, values
from kitaru_adk.values import limits
from tests.values.samples import SEALER, Box, Order, round_trip


@dataclasses.dataclass
class Basket(list):
    owner: str


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ({"a": [1, object()]}, "value['a'][1] is of type object"),
        (Order(item=Box({3: (len,)})), "value.item.content[3][0] is of type builtin_function"),
        (iter([]), "it is of type list_iterator"),
        ([Basket("me")], "value[0] is of type Basket"),
    ],
)
def test_a_refusal_names_the_path(value, place):
    with pytest.raises(values.UnstorableError, match=f"^The result .*{re.escape(place)}"):
        values.pack(value, SEALER, "The result")


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {1: v}, lambda v: (v,), Box, lambda v: Order(item=v)])
def test_nesting_is_limited_to_200_levels(wrap):
    value = 0
    for _ in range(200):
        value = wrap(value)
    assert values.fingerprint(round_trip(value)) == values.fingerprint(value)
    with pytest.raises(values.UnstorableError, match="200 levels"):
        values.pack(wrap(value), SEALER)


def test_a_cycle_is_refused_on_its_first_lap():
    visits = []
    cycle = [object()]
    cycle.append({"again": cycle})
    with pytest.raises(values.UnstorableError, match="contains itself"):
        values.pack(cycle, SEALER, fallback=visits.append)
    assert len(visits) == 1


def test_a_value_is_limited_to_64_mib():
    for value in (bytes(64 * 2**20 + 1), ["x" * 2**20] * 65, [1 << 2**22] * 65):
        with pytest.raises(values.UnstorableError, match="64 MiB"):
            values.pack(value, SEALER)
    assert round_trip(["x" * 2**20] * 63) == ["x" * 2**20] * 63


@pytest.mark.parametrize("wrap", [lambda v: v, values.Secret])
def test_a_value_that_repeats_itself_is_refused_without_being_unfolded(wrap):
    visits, value = [], [object()]
    for _ in range(60):
        value = [value, value]
    with pytest.raises(values.UnstorableError, match="64 MiB"):
        values.pack(wrap(value), SEALER, fallback=visits.append)
    assert len(visits) < 1000


def test_a_part_that_is_named_many_times_is_read_once():
    packed, reads = values.pack(["x" * 2000] * 10, SEALER), []
    values.decode(packed.text, lambda address: reads.append(address) or packed.blobs[address], SEALER)
    assert len(reads) == 1


@pytest.mark.parametrize(
    "text",
    [
        '["$datetime","2020-01-01T00:00:00",0,"Europe"]',
        '["$bytes","AA==","altchars"]',
        '["$model","tests.values.samples:Order",{"item":1},{"flipped":["count",1]}]',
        '["$link",[]]',
        '["$dict",1]',
    ],
)
def test_a_malformed_value_is_reported_as_corrupt(text):
    for view in values.View:
        with pytest.raises(KitaruBackendError, match="corrupt"):
            values.decode(text, {}.__getitem__, SEALER, view)


def test_brackets_are_counted_without_parsing_and_not_inside_strings():
    text = rb'[{},"[[\"[[\\",[]]'
    assert (limits.opens_more_than(text, 2), limits.opens_more_than(text, 3)) == (True, False)

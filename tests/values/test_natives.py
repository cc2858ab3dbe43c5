"""Library types come back as they were, and print as they did."""

import collections
import datetime
import fractions
import itertools
import json

import dateutil.tz
import numpy
import pydantic
import pytest
import pytz

from kitaru_adk import values
from kitaru_adk.adk.serialization import keyed_form
from tests.values.samples import SEALER, Box, Order, round_trip

NOON = datetime.datetime(2026, 7, 1, 12)


class Office(datetime.tzinfo):
    def __init__(self, hours):
        self.hours = hours

    def utcoffset(self, moment):
        return datetime.timedelta(hours=self.hours)

    def __repr__(self):
        return f"Office({self.hours})"


MOMENTS = [
    pydantic.TypeAdapter(datetime.datetime).validate_python("2026-07-01T12:00:00Z"),
    pydantic.TypeAdapter(datetime.time).validate_python("12:00:00+05:30"),
    NOON.astimezone(),
    NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=1), "CET")),
    NOON.replace(tzinfo=dateutil.tz.tzutc()),
    NOON.replace(tzinfo=dateutil.tz.tzoffset("X", 3600)),
    NOON.replace(tzinfo=dateutil.tz.gettz("Europe/Paris")),
    NOON.replace(tzinfo=pytz.UTC),
    pytz.timezone("Europe/Paris").localize(NOON),
    NOON.replace(tzinfo=pytz.FixedOffset(90)),
    NOON.replace(tzinfo=Office(2)),
]
OTHERS = [
    collections.defaultdict(list, {"b": [1], 2: []}),
    collections.defaultdict(None),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("banana"),
    collections.deque([1, (2,)], maxlen=3),
    *(1 + 2j, fractions.Fraction(1, 3), range(1, 9, 2), {8, 0}, {0, 8}),
    *(numpy.int64(3), numpy.float32(0.1), numpy.float64("nan"), numpy.True_, numpy.str_("é"), numpy.uint64(2**63)),
    *(numpy.datetime64("2026-07-01"), numpy.timedelta64(3, "h"), numpy.eye(2), numpy.zeros((0, 2), "int8")),
]


@pytest.mark.parametrize("value", MOMENTS + OTHERS, ids=repr)
def test_a_restored_value_has_its_type_and_prints_as_it_did_at_any_depth(value):
    nested = Order(item={"deep": [Box(value)]})
    restored = round_trip(nested)
    assert type(restored.item["deep"][0].content) is type(value)
    assert repr(restored) == repr(nested)
    assert values.fingerprint(restored) == values.fingerprint(nested)
    json.dumps(values.as_json(nested), allow_nan=False)


@pytest.mark.parametrize("moment", MOMENTS, ids=repr)
def test_the_class_of_a_time_zone_changes_no_key(moment):
    assert values.fingerprint(moment) == values.fingerprint(type(moment).fromisoformat(moment.isoformat()))


@pytest.mark.parametrize("value", [collections.Counter("aab"), numpy.int64(3), collections.deque([1])], ids=repr)
def test_a_key_that_was_made_of_a_json_form_stays_and_the_exact_value_is_known_beside_it(value):
    frozen = values.freeze(value, SEALER, "It", fallback=keyed_form)
    assert frozen.digest == values.fingerprint(keyed_form(value))
    assert frozen.exact_digest == values.fingerprint(value)


def test_a_defaultdict_with_a_plain_lambda_goes_on_making_its_values():
    table = collections.defaultdict(lambda: collections.defaultdict(lambda: 1))
    table["a"]["b"] += 1
    restored = round_trip(round_trip(table))
    restored["c"]["d"] += 2
    assert restored == {"a": {"b": 2}, "c": {"d": 3}}
    assert restored["e"] == {}


def test_a_factory_that_may_do_anything_is_not_called():
    numbers = itertools.count()
    with pytest.raises(values.UnstorableError, match="defaultdict"):
        values.pack(collections.defaultdict(lambda: next(numbers)), SEALER)
    assert next(numbers) == 0

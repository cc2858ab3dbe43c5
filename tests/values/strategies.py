"""Values of every storable type, with many that look like the stored form of another."""

import datetime
import pathlib
import zoneinfo

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.values.samples import Box, Colour, Order, Pair

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
zones = st.sampled_from([None, datetime.UTC, zoneinfo.ZoneInfo("Europe/Paris")])
texts = st.text(max_size=8) | st.sampled_from(["$ref", "$list", "$tuple", "0" * 64, "\ud800", "é" * 2000, "x" * 1020])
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

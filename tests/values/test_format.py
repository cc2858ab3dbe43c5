"""Format 1. A change here orphans every stored result, so it needs a migration."""

import datetime
import decimal
import pathlib
import uuid
import zoneinfo

import pydantic
import pytest

from kitaru_adk import values
from tests.values.samples import SEALER, Box, Colour, Order, Pair, anatomy, read

HERE = "tests.values.samples"
FORMS = [
    ({"b": [None, True, "é\n"], "a": -1}, '{"b":[null,true,"é\\n"],"a":-1}'),
    ([0.1, -0.0, 1e15, 1e16, 1e-5, 1.5e-7], "[0.1,-0.0,1000000000000000.0,1e+16,1e-05,1.5e-07]"),
    ([2**63, float("inf"), "\ud800"], '[["$int","0x8000000000000000"],["$float","inf"],["$str","7aCA"]]'),
    (["$a", (1,), {2, 1}, frozenset()], '["$list","$a",["$tuple",1],["$set",1,2],["$frozenset"]]'),
    ({2: "b", 1: "a"}, '["$dict",2,"b",1,"a"]'),
    ([b"a", bytearray(b"a"), decimal.Decimal("1.50")], '[["$bytes","YQ=="],["$bytearray","YQ=="],["$decimal","1.50"]]'),
    (uuid.UUID(int=1), '["$uuid","00000000-0000-0000-0000-000000000001"]'),
    ([datetime.date(2020, 1, 2), datetime.time(3)], '[["$date","2020-01-02"],["$time","03:00:00",0,null]]'),
    (
        datetime.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        '["$datetime","2020-01-02T00:00:00+01:00",0,"Europe/Paris"]',
    ),
    (datetime.timedelta(1, 2, 3), '["$timedelta",1,2,3]'),
    (
        [pathlib.Path("a"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("a")],
        '[["$path","a"],["$posixpath","a"],["$windowspath","a"]]',
    ),
    (Colour.RED, f'["$enum","{HERE}:Colour",1]'),
    (Box(1), f'["$dataclass","{HERE}:Box",{{"content":1}}]'),
    (Pair(1), f'["$namedtuple","{HERE}:Pair",{{"left":1,"right":null}}]'),
    (
        Order(item=1, z=2),
        f'["$model","{HERE}:Order",{{"item":1,"count":1}},{{"extra":{{"z":2}},"flipped":["count","z"]}}]',
    ),
    (pydantic.HttpUrl("https://example.com/"), '["$url","pydantic.networks:HttpUrl","https://example.com/"]'),
]


def test_each_type_keeps_its_stored_form():
    for value, text in FORMS:
        assert values.pack(value, SEALER).text == text
        assert anatomy(read(values.Packed(text, {}))) == anatomy(value)


@pytest.mark.costly
def test_fingerprints_keep_their_values():
    # Each grows past the size at which it is cut out, which its fingerprint depends on.
    growing = [[value] * copies for value, _ in FORMS for copies in range(1, 40)]
    growing += [part * length for part in ("x", "é", b"x", [1], [0.5]) for length in range(1, 1100)]
    assert (
        values.hash_of(*map(values.fingerprint, growing))
        == "ade844807d99dbab96bf67ac803391a41eb7f17663daa38321e8c48feccd54de"
    )


def test_secrets_and_chains_keep_their_stored_form():
    sealed = values.pack(values.Secret("s"), SEALER)
    assert sealed.text == '["$sealed","r4f2YH2tsz41BeXyIVSNxRNvyg=="]'
    head = values.extend_chain(values.extend_chain(None, sealed, {}), sealed, {})
    assert head.address == "0b44bb0b51cdf8f47253e86a7d47ca9ad4de114b17a135b2467f6d1d7dd6c438"

"""Values for people and scripts to read."""

from typing import Any

from kitaru_adk.values.decoding import View, decode
from kitaru_adk.values.encoding import pack
from kitaru_adk.values.sealing import Sealer


def as_json(value: Any) -> Any:
    """A storable value as `View.JSON` would show it from a store."""
    sealer = Sealer(lambda create: b"never stored")  # that view hides what is sealed, so any key will do
    packed = pack(value, sealer, envelope=True)
    return decode(packed.text, packed.blobs.__getitem__, sealer, View.JSON)

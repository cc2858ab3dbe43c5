"""Values for people and scripts to read."""

import re
from typing import Any, Final

from kitaru_adk.values.decoding import View, decode
from kitaru_adk.values.packing import pack
from kitaru_adk.values.sealing import Sealer

_COULD_BE_JSON: Final = re.compile(r"""["[{]|(true|false|null|None|True|False|[-+\d.eE]*)$""")


def as_json(value: Any) -> Any:
    """A storable value as `View.JSON` would show it from a store."""
    sealer = Sealer(lambda create: b"never stored")  # that view hides what is sealed, so any key will do
    packed = pack(value, sealer, envelope=True)
    return decode(packed.text, packed.blobs.__getitem__, sealer, View.JSON)


def reads_as_text(value: Any) -> bool:
    """Whether it is a string that needs no quotes, since it could pass for nothing else, as "42" could for 42."""
    return isinstance(value, str) and value == value.strip() and not _COULD_BE_JSON.match(value)

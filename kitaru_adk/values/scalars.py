"""The types that are written as a tag and a few plain fields."""

import base64
import datetime
import decimal
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any


def _base64(data: bytes | bytearray) -> list[Any]:
    return [base64.b64encode(data).decode()]


def _clock_fields(moment: datetime.datetime | datetime.time) -> list[Any]:
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, zoneinfo.ZoneInfo) else None
    return [moment.isoformat(), moment.fold, zone]


def _clock_reader(kind: type[datetime.datetime] | type[datetime.time]) -> Callable[..., Any]:
    def read(text: str, fold: int, zone: str | None) -> Any:
        moment = kind.fromisoformat(text).replace(fold=fold)
        try:
            return moment.replace(tzinfo=zoneinfo.ZoneInfo(zone)) if zone else moment
        except OSError:  # such as the name of a folder of zones
            raise ValueError(f"there is no time zone {zone!r:.60}") from None

    return read


def _text(value: Any) -> list[Any]:
    return [str(value)]


_SCALARS: list[tuple[type, str, Callable[[Any], list[Any]], Callable[..., Any]]] = [
    # The first three are for what plain JSON would mangle: over 64 bits, not finite, a lone surrogate.
    (int, "$int", lambda number: [hex(number)], lambda text: int(text, 16)),
    (float, "$float", _text, float),
    (
        str,
        "$str",
        lambda text: _base64(text.encode(errors="surrogatepass")),
        lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    ),
    (bytes, "$bytes", _base64, lambda text: base64.b64decode(text)),
    (bytearray, "$bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    (decimal.Decimal, "$decimal", _text, decimal.Decimal),
    (uuid.UUID, "$uuid", _text, uuid.UUID),
    (datetime.date, "$date", _text, datetime.date.fromisoformat),
    (datetime.datetime, "$datetime", _clock_fields, _clock_reader(datetime.datetime)),
    (datetime.time, "$time", _clock_fields, _clock_reader(datetime.time)),
    (datetime.timedelta, "$timedelta", lambda span: [span.days, span.seconds, span.microseconds], datetime.timedelta),
    (type(pathlib.Path()), "$path", _text, pathlib.Path),
    (pathlib.PurePosixPath, "$posixpath", _text, pathlib.PurePosixPath),
    (pathlib.PureWindowsPath, "$windowspath", _text, pathlib.PureWindowsPath),
]

WRITERS = {kind: (tag, write) for kind, tag, write, _ in _SCALARS}
READERS = {tag: read for _, tag, _, read in _SCALARS}

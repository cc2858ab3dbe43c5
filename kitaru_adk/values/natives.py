"""Library types that are stored as plain content, with the few extras that make an equal object of the same class.

These are the `collections`, NumPy's scalars and arrays, a few more kinds of number, and time zones. Only the libraries
that are named here are ever imported to restore one.
"""

import collections
import copy
import dataclasses
import datetime
import decimal
import fractions
import importlib
import types
import zoneinfo
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from kitaru_adk.values import objects
from kitaru_adk.values.classes import class_name, find_class

_FACTORIES: Final = (
    *(bool, bytes, dict, float, frozenset, int, list, set, str, tuple),
    *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque, decimal.Decimal),
)
_FACTORY_NAMES: Final = {"collections", *(factory.__name__ for factory in _FACTORIES)}
_ZONE_LIBRARIES: Final = {"dateutil": "dateutil.tz", "pytz": "pytz"}


class Parts(NamedTuple):
    """An object taken apart. `content` is also what is shown for it in JSON."""

    name: str
    content: Any
    extras: dict[str, Any]


def take_apart(value: Any) -> Parts | None:
    """The parts of an object of one of these types, or None for any other."""
    kind = type(value)
    if kind is collections.OrderedDict or kind is collections.Counter:
        return Parts(kind.__name__, dict(value), {})
    if kind is collections.defaultdict:
        factory = _factory_parts(value.default_factory)
        return None if factory is None else Parts("defaultdict", dict(value), factory)
    if kind is collections.deque:
        return Parts("deque", list(value), {"maxlen": value.maxlen})
    if kind is complex:
        return Parts("complex", [value.real, value.imag], {})
    if kind is fractions.Fraction:
        return Parts("Fraction", [value.numerator, value.denominator], {})
    if kind is range:
        return Parts("range", [value.start, value.stop, value.step], {})
    if is_numpy(value):
        return _numpy_parts(value)
    return _zone_parts(value) if isinstance(value, datetime.tzinfo) else None


def is_numpy(value: Any) -> bool:
    """Whether it is a NumPy scalar or array. NumPy is not imported to find out."""
    kind = type(value)
    return kind.__module__ == "numpy" and hasattr(kind, "tolist") and hasattr(kind, "ndim")


def odd_zone(value: Any) -> datetime.tzinfo | None:
    """A time's zone, if its offset or its IANA key alone would bring back one that prints otherwise."""
    zone = value.tzinfo if type(value) in (datetime.datetime, datetime.time) else None
    if zone is None or zone is datetime.UTC or type(zone) is zoneinfo.ZoneInfo:
        return None
    is_plain = type(zone) is datetime.timezone and repr(zone) == repr(datetime.timezone(zone.utcoffset(None)))
    return None if is_plain or _zone_parts(zone) is None else zone


def build(name: str, content: Any, extras: dict[str, Any]) -> Any:
    """The object again. `TypeError` if its class is not to be had."""
    try:
        return _BUILDERS[name](content, **extras)
    except ImportError as error:
        raise TypeError(f"{error.name} is not installed") from None


@dataclasses.dataclass(frozen=True)
class _Copies:
    """Stands for a `defaultdict`'s lambda."""

    sample: Any

    def __call__(self) -> Any:
        return copy.deepcopy(self.sample)


def _factory_parts(factory: Any) -> dict[str, Any] | None:
    if factory is None:
        return {}
    if _is_factory_class(factory):
        return {"factory": class_name(factory)}
    if type(factory) is _Copies or _is_constant(factory):
        return {"sample": factory()}
    return None


def _is_factory_class(factory: Any) -> bool:
    return isinstance(factory, type) and (
        factory in _FACTORIES or dataclasses.is_dataclass(factory) or objects.is_model(factory)
    )


def _is_constant(function: Any) -> bool:
    """Whether it is like `lambda: defaultdict(int)`: it can reach nothing that would make two calls differ."""
    if type(function) is not types.FunctionType or function.__closure__ or function.__code__.co_argcount:
        return False
    return _FACTORY_NAMES.issuperset(function.__code__.co_names)


def _defaultdict(content: dict[Any, Any], **extras: Any) -> Any:
    if "factory" not in extras:
        return collections.defaultdict(_Copies(extras["sample"]) if extras else None, content)
    if not _is_factory_class(factory := find_class(extras["factory"])):
        raise TypeError(f"its factory {extras['factory']} is not loaded in this process")
    return collections.defaultdict(factory, content)


def _numpy_parts(value: Any) -> Parts | None:
    dtype = value.dtype
    is_extended = dtype.char in "gG"  # it has more digits than Python's float
    if dtype.kind not in "biufcmMSU" or is_extended:
        return None
    shape = list(value.shape) if type(value).__name__ == "ndarray" else None
    content = value.astype({"M": "str", "m": "int64"}[dtype.kind]) if dtype.kind in "mM" else value
    return Parts("numpy", content.tolist(), {"dtype": dtype.str, "shape": shape})


def _numpy(content: Any, dtype: str, shape: list[int] | None) -> Any:
    array = importlib.import_module("numpy").array(content, dtype=dtype)
    return array[()] if shape is None else array.reshape(shape)


def _zone_parts(zone: Any) -> Parts | None:
    kind = type(zone)
    library = kind.__module__.partition(".")[0]
    if kind is datetime.timezone:
        return Parts("timezone", list(zone.__getinitargs__()), {})
    if kind is zoneinfo.ZoneInfo:
        return Parts("ZoneInfo", zone.key, {}) if zone.key else None
    if library == "pydantic_core":
        return Parts("TzInfo", zone.utcoffset(None).total_seconds(), {})
    if library == "pytz" and zone.zone:
        return Parts("pytz", zone.zone, {"period": zone.__reduce__()[1][1:]})
    if library == "dateutil" and kind.__name__ == "tzfile":
        return Parts("tzfile", zone._filename, {})
    fields = getattr(zone, "__dict__", None)
    plain = (str, int, float, bool, type(None), datetime.timedelta, datetime.datetime)
    if fields is None or not all(isinstance(item, plain) for field in fields.values() for item in _items(field)):
        return None
    return Parts("tzinfo", dict(fields), {"kind": class_name(kind)})


def _items(field: Any) -> tuple[Any, ...]:
    return field if type(field) is tuple else (field,)


def _pytz(zone: str, period: tuple[Any, ...]) -> Any:
    pytz = importlib.import_module("pytz")
    return pytz.tzinfo.unpickler(zone, *period) if period else pytz.timezone(zone)


def _tzfile(name: str) -> Any:
    if (zone := importlib.import_module("dateutil.tz").gettz(name)) is None:
        raise TypeError(f"there is no time zone {name!r:.60}")
    return zone


def _tzinfo(fields: dict[str, Any], kind: str) -> Any:
    if library := _ZONE_LIBRARIES.get(kind.replace(":", ".").partition(".")[0]):
        importlib.import_module(library)
    cls = find_class(kind)
    if cls is None or not issubclass(cls, datetime.tzinfo):
        raise TypeError(f"{kind} is not loaded in this process")
    zone = datetime.tzinfo.__new__(cls)
    vars(zone).update(fields)
    return zone


_BUILDERS: Final[dict[str, Callable[..., Any]]] = {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "defaultdict": _defaultdict,
    "deque": collections.deque,
    "complex": lambda parts: complex(*parts),
    "Fraction": lambda parts: fractions.Fraction(*map(int, parts)),
    "range": lambda parts: range(*parts),
    "numpy": _numpy,
    "zoned": lambda moment, zone: moment.replace(tzinfo=zone),
    "timezone": lambda arguments: datetime.timezone(*arguments),
    "ZoneInfo": zoneinfo.ZoneInfo,
    "TzInfo": lambda seconds: importlib.import_module("pydantic_core").TzInfo(seconds),
    "pytz": _pytz,
    "tzfile": _tzfile,
    "tzinfo": _tzinfo,
}

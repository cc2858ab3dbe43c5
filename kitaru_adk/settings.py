"""Process-wide settings: `configure()`, then the environment, then the defaults."""

import enum
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from kitaru_adk.errors import KitaruUsageError

DEFAULT_STORE: Final = ".kitaru/store.db"
DEFAULT_LEASE_SECONDS: Final = 10.0
_ALWAYS_SECRET: Final = frozenset({"axonflow_user_token"})

StoreLocation: TypeAlias = str | os.PathLike[str]
OnWait: TypeAlias = Callable[[Any], object]
"""Is given a `PendingWait`. It may be async."""


class Unset(enum.Enum):
    """The type of an argument that was left out, where None means something."""

    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "<unset>"


UNSET: Final = Unset.UNSET


@dataclass
class _Configured:
    store: StoreLocation | None = None
    temporal: str | None = None
    encryption_key: str | bytes | None = None
    secret_state_keys: frozenset[str] = _ALWAYS_SECRET
    lease_seconds: float | None = None
    on_wait: OnWait | None = None


_configured = _Configured()


def configure(
    *,
    store: StoreLocation | Unset | None = UNSET,
    temporal: str | Unset | None = UNSET,
    encryption_key: str | bytes | Unset | None = UNSET,
    secret_state_keys: Iterable[str] | Unset | None = UNSET,
    lease_seconds: float | Unset | None = UNSET,
    on_wait: OnWait | Unset | None = UNSET,
) -> None:
    """Change settings for this process. One that is left out stays as it is; None restores its default."""
    if store is not UNSET:
        _configured.store = store
    if temporal is not UNSET:
        _configured.temporal = None if temporal is None else checked_name(temporal, "temporal")
    if encryption_key is not UNSET:
        _configured.encryption_key = encryption_key
    if secret_state_keys is not UNSET:
        _configured.secret_state_keys = _ALWAYS_SECRET.union(checked_names(secret_state_keys, "secret_state_keys"))
    if lease_seconds is not UNSET:
        _configured.lease_seconds = checked_seconds(lease_seconds, "lease_seconds")
    if on_wait is not UNSET:
        if not (on_wait is None or callable(on_wait)):
            raise KitaruUsageError(f"on_wait must be a function that takes a PendingWait; got {on_wait!r}.")
        _configured.on_wait = on_wait


def store_location(chosen: StoreLocation | None = None) -> str:
    return os.fspath(chosen or _configured.store or os.environ.get("KITARU_ADK_STORE") or DEFAULT_STORE)


def temporal() -> str | None:
    return _configured.temporal or os.environ.get("KITARU_ADK_TEMPORAL", "").strip() or None


def encryption_key() -> str | bytes | None:
    return _configured.encryption_key or os.environ.get("KITARU_ADK_KEY") or None


def secret_state_keys() -> frozenset[str]:
    return _configured.secret_state_keys


def on_wait() -> OnWait | None:
    return _configured.on_wait


def lease_seconds() -> float:
    text = os.environ.get("KITARU_ADK_LEASE_SECONDS")
    if _configured.lease_seconds or not text:
        return _configured.lease_seconds or DEFAULT_LEASE_SECONDS
    try:
        return checked_seconds(float(text), "lease") or DEFAULT_LEASE_SECONDS
    except ValueError:
        raise KitaruUsageError(f"$KITARU_ADK_LEASE_SECONDS is {text!r}. Set it to a positive number.") from None


def checked_seconds(value: float | None, name: str, *, zero: bool = False) -> float | None:
    if value is None:
        return None
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and (value > 0 or (zero and value == 0))):
        least = "zero or more" if zero else "more than zero"
        raise KitaruUsageError(f"{name} must be a number of seconds, {least}; got {value!r}.")
    return value


def checked_names(names: Iterable[str] | None, argument: str) -> tuple[str, ...]:
    """A list of names as a tuple. A lone string is one name, not a name for each letter."""
    if isinstance(names, str):
        names = [names]
    listed = None if isinstance(names, dict) or not isinstance(names, Iterable | None) else tuple(names or ())
    if listed is None or not all(isinstance(name, str) and name.strip() for name in listed):
        raise KitaruUsageError(f"{argument} must be a list of non-blank strings; got {names!r}.")
    return listed


def checked_name(name: str, argument: str) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise KitaruUsageError(f"{argument} must be a non-blank string of printable characters; got {name!r}.")
    return name

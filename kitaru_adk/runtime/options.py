"""The options of a checkpoint, and their validation."""

import dataclasses
from datetime import timedelta
from typing import Any, Final, Literal, TypeAlias

import tenacity
from typing_extensions import TypedDict

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_name, checked_seconds

Retries: TypeAlias = int | tenacity.BaseRetrying
Cache: TypeAlias = bool | timedelta

_LONGEST_NAME: Final = 200


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """A limit that all calls with this `name` share, in every process on a store. Give it as `rate_limit`.

    No span of `per` seconds holds more than `calls` starts, and at most `concurrent` calls run at once. A call starts
    only if the models' `tokens` in that span leave room for it. One that is over the limit waits its turn.
    """

    name: str
    calls: int | None = None
    tokens: int | None = None
    per: float = 60
    concurrent: int | None = None

    def __post_init__(self) -> None:
        owner = f"RateLimit {checked_name(self.name, 'The name of a RateLimit')!r}"
        if len(self.name) > _LONGEST_NAME:
            raise KitaruUsageError(
                f"The name of a RateLimit has at most {_LONGEST_NAME} characters; got {len(self.name)}."
            )
        counts = {"calls": self.calls, "tokens": self.tokens, "concurrent": self.concurrent}
        for option, count in counts.items():
            if count is not None and not (type(count) is int and count > 0):
                raise KitaruUsageError(f"{owner}: {option} must be a whole number above zero, or None; got {count!r}.")
        if not any(counts.values()):
            raise KitaruUsageError(f"{owner} limits nothing. Give it calls=, tokens= or concurrent=.")
        if checked_seconds(self.per, f"{owner}: per") is None:
            raise KitaruUsageError(f"{owner}: per must be a number of seconds, more than zero; got None.")


class CheckpointConfig(TypedDict, total=False):
    """The options of `@checkpoint`, for the turns, model calls and tool calls that have no decorator."""

    retries: Retries
    cache: Cache | None
    version: str | int | None
    on_interrupt: Literal["retry", "ask"]
    timeout: float | None
    read_only: bool
    rate_limit: RateLimit | None


def checked_config(config: Any, owner: str) -> CheckpointConfig:
    known = ", ".join(CheckpointConfig.__annotations__)
    if not isinstance(config, dict):
        raise KitaruUsageError(f"{owner} must be a dict with any of {known}; got {config!r}.")
    if unknown := [name for name in config if name not in CheckpointConfig.__annotations__]:
        raise KitaruUsageError(f"{owner} has the unknown option {unknown[0]!r}. The options are {known}.")

    def refuse(option: str, wanted: str) -> KitaruUsageError:
        return KitaruUsageError(f"{owner}: {option} must be {wanted}; got {config[option]!r}.")

    retries, cache = config.get("retries", 0), config.get("cache")
    if not (isinstance(retries, tenacity.BaseRetrying) or (type(retries) is int and retries >= 0)):
        raise refuse("retries", "a count of zero or more, or a tenacity.Retrying")
    if not (cache is None or isinstance(cache, bool) or (isinstance(cache, timedelta) and cache > timedelta())):
        raise refuse("cache", "True, False or a positive timedelta")
    if not isinstance(config.get("version"), str | int | None):
        raise refuse("version", "a string or an integer")
    if config.get("on_interrupt", "retry") not in ("retry", "ask"):
        raise refuse("on_interrupt", "'retry' or 'ask'")
    if not isinstance(config.get("read_only", False), bool):
        raise refuse("read_only", "True or False")
    if not isinstance(config.get("rate_limit"), RateLimit | None):
        raise refuse("rate_limit", "a RateLimit, such as RateLimit('gemini', calls=60)")
    checked_seconds(config.get("timeout"), f"{owner}: timeout")
    checked: Any = dict(config)
    return checked  # type: ignore[no-any-return]

"""The options of a checkpoint, and their validation."""

from datetime import timedelta
from typing import Any, Literal, TypeAlias

import tenacity
from typing_extensions import TypedDict

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_seconds

Retries: TypeAlias = int | tenacity.BaseRetrying
Cache: TypeAlias = bool | timedelta


class CheckpointConfig(TypedDict, total=False):
    """The options of `@checkpoint`, for the turns, model calls and tool calls that have no decorator."""

    retries: Retries
    cache: Cache | None
    version: str | int | None
    on_interrupt: Literal["retry", "ask"]
    timeout: float | None
    read_only: bool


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
    checked_seconds(config.get("timeout"), f"{owner}: timeout")
    checked: Any = dict(config)
    return checked  # type: ignore[no-any-return]

"""`@checkpoint`."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeVar, overload

from kitaru_adk.runtime.engine.call import Call
from kitaru_adk.runtime.engine.concurrency.processes import refuse_in_child_process
from kitaru_adk.runtime.engine.resolve import perform
from kitaru_adk.runtime.engine.scope import Scope, current_scope
from kitaru_adk.runtime.execution.signature import Signature
from kitaru_adk.runtime.failures import is_storable
from kitaru_adk.runtime.options import Cache, RateLimit, Retries, checked_config
from kitaru_adk.runtime.sync_async import ASYNC, BLOCKING, complete
from kitaru_adk.settings import checked_name
from kitaru_adk.values import Packed, Sealer, aliases, in_place
from kitaru_adk.values.classes import module_name

F = TypeVar("F", bound=Callable[..., Any])

logger = logging.getLogger("kitaru_adk")

_RESULT: Final = "return"  # no argument has this name


@overload
def checkpoint(function: F, /) -> F: ...
@overload
def checkpoint(
    function: None = None,
    /,
    *,
    name: str | None = None,
    retries: Retries = 0,
    cache: Cache | None = None,
    version: str | int | None = None,
    on_interrupt: Literal["retry", "ask"] = "retry",
    timeout: float | None = None,
    read_only: bool = False,
    rate_limit: RateLimit | None = None,
) -> Callable[[F], F]: ...
def checkpoint(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    retries: Retries = 0,
    cache: Cache | None = None,
    version: str | int | None = None,
    on_interrupt: Literal["retry", "ask"] = "retry",
    timeout: float | None = None,
    read_only: bool = False,
    rate_limit: RateLimit | None = None,
) -> Any:
    """Record a function's calls, so that in a flow a finished one never runs again. Elsewhere it is a plain call.

    `read_only=True` says that it changes nothing outside the flow, so that a replay may run it without asking.
    """
    options = {
        "retries": retries,
        "cache": cache,
        "version": version,
        "on_interrupt": on_interrupt,
        "timeout": timeout,
        "read_only": read_only,
        "rate_limit": rate_limit,
    }

    def decorate(function: Any) -> Any:
        own_name = getattr(function, "__name__", type(function).__name__)
        call_name = checked_name(own_name if name is None else name, "A checkpoint's name")
        signature = Signature(function, f"checkpoint {call_name}()")
        config = checked_config(options, f"Checkpoint {call_name}()")
        # Two functions may share a name. Between executions, nothing else would tell them apart.
        origin = "" if name else f"{module_name(function.__module__)}:{getattr(function, '__qualname__', '')}"
        is_async = inspect.iscoroutinefunction(function)

        def describe(scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            sealer = scope.journal.sealer
            given = signature.bind(args, kwargs)
            passed = signature.freeze(given, sealer)
            return _FunctionCall(
                name=call_name,
                config=config,
                arguments=passed,  # without defaults, so that gaining an optional parameter orphans no record
                cache_scope=origin,
                bound=signature.with_defaults(passed, sealer),
                mutable={name: value for name, value in (given | kwargs).items() if in_place.is_mutable(value)},
                invoke=functools.partial(function, *args, **kwargs),
                is_async=is_async,
                function_signature=signature,
            )

        @functools.wraps(function)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            if (scope := current_scope()) is None:
                refuse_in_child_process(f"checkpoint {call_name}()")
                return function(*args, **kwargs)
            return complete(perform(scope, describe(scope, args, kwargs), BLOCKING))

        @functools.wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            if (scope := current_scope()) is None:
                refuse_in_child_process(f"checkpoint {call_name}()")
                return await function(*args, **kwargs)
            return await perform(scope, describe(scope, args, kwargs), ASYNC)

        return awaited if is_async else blocking

    return decorate if function is None else decorate(function)


@dataclass(kw_only=True, eq=False)
class _FunctionCall(Call):
    kind = "function"
    is_build_step = True

    bound: dict[str, Packed]
    invoke: Callable[[], Any]
    is_async: bool
    function_signature: Signature
    mutable: dict[str, Any]
    """The arguments that it could change in place, where its caller would see it."""
    checksums: dict[str, int] = field(default_factory=dict)
    objects: aliases.Objects = field(init=False)
    """Those in its arguments as it was called. Its caller may hold any of them."""
    result: Any = None

    def __post_init__(self) -> None:
        self.objects = aliases.objects_in(self.mutable) if self.mutable else {}

    @property
    def label(self) -> str:
        return f"checkpoint {self.name}()"

    async def inputs(self) -> dict[str, Any]:
        return {"arguments": self.bound}

    async def run(self) -> Any:
        self.checksums = self.checksums or {name: in_place.checksum(value) for name, value in self.mutable.items()}
        return await self.invoke() if self.is_async else self.invoke()

    def pack(self, result: Any, sealer: Sealer) -> tuple[Packed, Any]:
        packed, self.result = super().pack(result, sealer)
        return packed, self.result

    def effects(self) -> Any:
        changed = {}
        for name, before in self.checksums.items():
            if in_place.checksum(value := self.mutable[name]) == before:
                continue
            if is_storable(value):
                changed[name] = value
            else:
                logger.warning(
                    "%s put something that cannot be stored into its argument %r, so a resume will not change that "
                    "argument. Return plain data instead.",
                    self.label,
                    name,
                )
        unchanged = {name: value for name, value in self.mutable.items() if name not in changed}
        stored = changed | {_RESULT: self.result}
        moves = aliases.moves(self.objects, stored, unchanged) if changed else None
        found = {"in_place": changed, "moves": moves, "aliases": aliases.find(stored, unchanged)}
        return {name: effect for name, effect in found.items() if effect} or None

    async def apply(self, effects: Any) -> None:
        changed = (effects or {}).get("in_place", {})
        if changed and self.is_async:
            await asyncio.sleep(0)  # the calls that started beside it took their arguments before it changed them
        if changed and "moves" in effects:
            aliases.reinstate(dict(changed), self.objects, effects["moves"])
            aliases.join(dict(self.mutable), effects.get("aliases", ()))
        else:  # a record of format 1 has only the values
            for name, value in changed.items():
                in_place.refill(self.mutable.get(name), value)

    def restored(self, result: Any, effects: Any) -> Any:
        if not effects:
            return result
        aliases.reinstate(copies := {_RESULT: result}, self.objects, effects.get("moves", []))
        named = self.mutable | copies
        aliases.join(named, effects.get("aliases", ()))
        return named[_RESULT]

    def check_substitute(self, value: Any) -> Any:
        return self.function_signature.typed("return", value)

"""Scorers: functions of a `Case`, and ADK's `Evaluator`s, which take the recorded side as the expected one."""

import asyncio
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, cast

from kitaru_adk import values
from kitaru_adk.backtests.cases import Case
from kitaru_adk.errors import KitaruUsageError

Scorer: TypeAlias = Callable[[Case], Any]


def named_scorers(scorers: Iterable[Any] | Mapping[str, Any]) -> dict[str, Scorer]:
    """By the names that they were given, else by their own."""
    if isinstance(scorers, str) or not isinstance(scorers, Iterable):
        raise KitaruUsageError(f"scorers must be a list of functions or ADK evaluators; got {scorers!r}.")
    pairs: list[tuple[str, Any]] = (
        list(scorers.items()) if isinstance(scorers, Mapping) else [(_own_name(each), each) for each in scorers]
    )
    named: dict[str, Scorer] = {}
    for name, scorer in pairs:
        if name in named:
            raise KitaruUsageError(f"Two scorers are called {name!r}. Name them: scorers={{'first': ..., ...}}.")
        is_evaluator = hasattr(scorer, "evaluate_invocations")
        if isinstance(scorer, type) or not (is_evaluator or callable(scorer)):
            raise KitaruUsageError(f"A scorer is a function of a case, or an ADK Evaluator object; got {scorer!r}.")
        named[name] = _from_evaluator(scorer) if is_evaluator else cast(Scorer, scorer)
    return named


async def score(case: Case, scorers: Mapping[str, Scorer]) -> None:
    """Fill in the case's scores. A scorer that gives None has none for it, and one that fails harms no other."""
    for name, scorer in scorers.items():
        try:
            value = await _result_of(scorer, case)
            value = value.item() if hasattr(value, "item") else value  # NumPy's
            if isinstance(value, numbers.Real) and math.isfinite(value):
                case.scores[name] = value if isinstance(value, bool) else float(value)
            elif value is not None:
                raise TypeError(f"it returned {str(value)[:40]!r}, which is no finite number or bool")
        except Exception as error:
            case.score_errors[name] = values.hide_secrets(f"{type(error).__name__}: {error}")


async def _result_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """A sync one gets a thread, since it may call a model or start an event loop of its own."""
    is_async = inspect.iscoroutinefunction(function)
    result = function(*arguments) if is_async else await asyncio.to_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result


def _own_name(scorer: Any) -> str:
    return str(getattr(scorer, "__name__", type(scorer).__name__))


def _from_evaluator(evaluator: Any) -> Scorer:
    from kitaru_adk.backtests.evalsets import invocation_of  # ADK's evaluation package is slow to import

    async def evaluate(case: Case) -> float | None:
        pairs = list(itertools.zip_longest(case.after.turns, case.before.turns))
        if not pairs:
            return None
        actual = [invocation_of(after or [ln for ln in before if ln.author == "user"]) for after, before in pairs]
        expected = [invocation_of(before or [ln for ln in after if ln.author == "user"]) for after, before in pairs]
        overall: float | None = (await _result_of(evaluator.evaluate_invocations, actual, expected)).overall_score
        return overall

    return evaluate

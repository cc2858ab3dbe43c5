"""Asking the deciders about one attempt at a call."""

import copy
import dataclasses
import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from kitaru_adk.adk.serialization import json_form
from kitaru_adk.governance.decisions import Decider, Decision, GateContext, GatedCall, Outcome, Verdict

logger = logging.getLogger("kitaru_adk")


class FunctionDecider(Decider):
    """A plain function, sync or async, as a decider."""

    def __init__(self, function: Callable[[GatedCall], Any]) -> None:
        self.function, self.__name__ = function, getattr(function, "__name__", type(function).__name__)

    async def decide(self, call: GatedCall, context: GateContext) -> Any:
        answer = self.function(call)
        return await answer if inspect.isawaitable(answer) else answer


class DeciderChain:
    """The deciders of one attempt at a call, in their order, each with a context of its own."""

    def __init__(self, deciders: Sequence[Decider], new_context: Callable[[], GateContext]) -> None:
        self.deciders = [(decider, new_context()) for decider in deciders]

    async def decide(self, call: GatedCall, latest: Decision | None) -> list[Decision]:
        """`latest` is the policy's decision. Each decider sees what those before it have masked."""
        decisions: list[Decision] = []
        for decider, context in self.deciders:
            if latest and latest.verdict == Verdict.DENY:
                return decisions or [latest]  # a limit may have room again by the time that this is recorded
            if latest and latest.replacement is not None and call.kind == "tool":
                call = dataclasses.replace(call, args=latest.replacement, args_with_defaults=None)
            if latest := await _decision_of(decider, decider.decide, copy.deepcopy(call), context):
                decisions.append(latest)
        return decisions

    async def review(
        self, call: GatedCall, result: dict[str, Any], policy: Decision | None
    ) -> tuple[dict[str, Any], list[Decision]]:
        """The result as it is passed, masked or withheld."""
        decisions, waiting, latest = [], list(self.deciders), policy
        while True:
            if latest is not None:
                decisions.append(latest)
                if latest.replacement is not None:
                    result = latest.replacement
                elif latest.verdict in (Verdict.ASK, Verdict.DENY):
                    return {"error": latest.reason or "The result was withheld by policy."}, decisions
            if not waiting:
                return result, decisions
            decider, context = waiting.pop(0)
            latest = await _decision_of(decider, decider.review, call, copy.deepcopy(result), context)

    async def report(self, call: GatedCall, outcome: Outcome) -> None:
        for decider, context in self.deciders:
            try:
                await decider.report(call, outcome, context)
            except Exception as error:
                logger.warning("Decider %s could not report on %r: %s", _name(decider), call.name, error)


async def _decision_of(decider: Decider, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Decision | None:
    try:
        decision = await method(*arguments)
        if decision is None:
            return None
        if not isinstance(decision, Decision):
            raise TypeError(f"it returned {type(decision).__name__}, not a Decision or None")
        if not isinstance(decision.replacement, dict | None):
            raise TypeError(f"its replacement is {type(decision.replacement).__name__}, not a dict")
        replacement = json_form(decision.replacement)
    except Exception as error:
        logger.exception("Decider %s failed, which denies.", _name(decider))
        reason = f"Denied, because the decider {_name(decider)} failed with {type(error).__name__}."
        return Decision(Verdict.DENY, reason, rule=_name(decider))
    return dataclasses.replace(decision, rule=decision.rule or _name(decider), replacement=replacement)


def _name(decider: Decider) -> str:
    return getattr(decider, "__name__", type(decider).__name__)

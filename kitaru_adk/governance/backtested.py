"""The gate in a backtest: the policy still denies and masks, and leaves no evidence, approval or count."""

import dataclasses
from typing import Any

from kitaru_adk.adk.gates.absent import stop_unjudged
from kitaru_adk.adk.gates.base import Step
from kitaru_adk.governance.authority import Authority, DecisionRequest, DecisionResponse, Report
from kitaru_adk.governance.decisions import Decision, GatedCall, Verdict, combined
from kitaru_adk.governance.gate import PolicyGate
from kitaru_adk.governance.setup import Setup
from kitaru_adk.runtime import Scope


class BacktestGate(PolicyGate):
    """It asks no remote decider, since one keeps an audit trail of its own."""

    def __init__(self, source: object, setup: Setup, scope: Scope) -> None:
        own = dataclasses.replace(setup, store=None, deciders=[d for d in setup.deciders if not d.is_remote], _logs={})
        judge = _OnlyJudging(own.authority(scope.journal.store), scope)
        super().__init__(source, dataclasses.replace(own, signer=judge))
        self._unasked = next((type(decider).__name__ for decider in setup.deciders if decider.is_remote), None)

    async def admit(self, step: Step) -> Any:
        if self._unasked is not None:
            stop_unjudged(step, self._unasked)
        return await super().admit(step)


@dataclasses.dataclass(frozen=True)
class _OnlyJudging:
    """An `Authority` that puts to the real one only the questions that it does not record."""

    real: Authority
    scope: Scope

    @property
    def options(self) -> list[str]:
        return self.real.options

    async def untrusted_tools(self) -> list[str]:
        return await self.real.untrusted_tools()

    async def judge(self, call: GatedCall) -> Decision:
        return await self.real.judge(call)

    async def screen(self, call: GatedCall, result: dict[str, Any]) -> Decision | None:
        return await self.real.screen(call, result)

    async def decide(self, request: DecisionRequest) -> DecisionResponse:
        call = request.call
        decision = combined([await self.real.judge(call), *request.decisions])
        if decision.verdict == Verdict.ASK:
            raise self.scope.end_dry_run(f"{call.kind} {call.name!r} would need an approval")
        return DecisionResponse(decision=decision)

    async def is_pending(self, approval_id: str) -> bool:
        return False

    async def withdraw(self, approval_id: str) -> None:
        """It has opened none."""

    async def record(self, report: Report) -> None:
        """There is no evidence."""

    async def close(self, run_id: str) -> None:
        """There is no evidence."""

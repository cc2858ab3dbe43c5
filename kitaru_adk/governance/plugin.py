"""`Governance`, the plugin that users add to an app. It makes a gate for each run."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from kitaru_adk.adk import patches
from kitaru_adk.adk.gates.base import Gate, GatePlugin, activate_gate, active_gates, approaching
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.governance.backtested import BacktestGate
from kitaru_adk.governance.deciders import FunctionDecider
from kitaru_adk.governance.decisions import Decider, GatedCall
from kitaru_adk.governance.gate import PolicyGate
from kitaru_adk.governance.policy import Policy
from kitaru_adk.governance.setup import Setup
from kitaru_adk.governance.signer.client import SignerClient
from kitaru_adk.runtime import Mode, current_scope
from kitaru_adk.settings import StoreLocation, checked_seconds


class Governance(GatePlugin):
    """An ADK plugin that gates every model call and tool call of its runner, and leaves signed evidence.

        App(name="shop", root_agent=agent, plugins=[Governance("policy.yaml")])

    Args:
        policy: A YAML file of rules, limits and PII settings. A mistake in it raises `KitaruUsageError`.
        deciders: `Decider` objects, or functions from a `GatedCall` to a `Decision` or None.
        signer: The socket of a `kitaru-adk signer serve`, which then owns the policy, approvals and evidence.
        vault: Keep, encrypted, the arguments and results to which the evidence commits.
        store: Where approvals, limits and evidence go. By default the flow's store, else the configured one.
        fail_open: Let calls run while the signer is down.
        hold_seconds: How long an ask holds a call that cannot park its flow.
    """

    def __init__(
        self,
        policy: str | os.PathLike[str] | None = None,
        *,
        deciders: Iterable[Decider | Callable[[GatedCall], Any]] = (),
        signer: str | os.PathLike[str] | None = None,
        vault: bool = False,
        store: StoreLocation | None = None,
        fail_open: bool = False,
        hold_seconds: float = 300.0,
    ) -> None:
        super().__init__(name="kitaru_adk_governance")
        for name, value in (("vault", vault), ("fail_open", fail_open)):
            if not isinstance(value, bool):
                raise KitaruUsageError(f"Governance: {name} must be True or False; got {value!r}.")
        if signer is not None and (policy is not None or vault):
            raise KitaruUsageError(
                "Governance was given a signer, which owns the policy and the vault. "
                "Pass them to `kitaru-adk signer serve` as --policy and --vault instead."
            )
        if fail_open and signer is None:
            raise KitaruUsageError("Governance: fail_open is for a signer's outages, and no signer was given.")
        self._setup = Setup(
            policy=Policy.empty() if policy is None else Policy.load(policy),
            deciders=sorted(map(_as_decider, _listed(deciders)), key=lambda decider: decider.is_remote),
            signer=None if signer is None else SignerClient(signer),
            vault=vault,
            store=store,
            fail_open=fail_open,
            hold_seconds=checked_seconds(hold_seconds, "Governance: hold_seconds") or 300.0,
        )
        patches.install()

    def gate(self) -> Gate:
        if (scope := current_scope()) is not None and scope.mode is Mode.BACKTEST:
            return BacktestGate(self, self._setup, scope)
        return PolicyGate(self, self._setup)

    async def before_tool_callback(self, *, tool: Any, tool_args: Any, tool_context: Any) -> None:
        """ADK calls this before each tool. It puts the tools of a live session behind the gate."""
        # Only run_live comes here ungated, since it does not go through Runner.run_async.
        if not any(gate.source is self for gate in active_gates()):
            activate_gate(self.gate())
            patches.cover_tool(type(tool))
            approaching.set(tool_context)


def _listed(deciders: Any) -> list[Any]:
    if isinstance(deciders, str) or not isinstance(deciders, Iterable):
        raise KitaruUsageError(f"Governance: deciders must be a list; got {deciders!r}.")
    return list(deciders)


def _as_decider(given: Any) -> Decider:
    if isinstance(given, type) or not (isinstance(given, Decider) or callable(given)):
        raise KitaruUsageError(f"A decider must be a Decider object or a function of a GatedCall; got {given!r}.")
    return given if isinstance(given, Decider) else FunctionDecider(given)

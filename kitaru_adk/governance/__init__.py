"""One ADK plugin that gates every call, asks people durably and leaves evidence that verifies offline."""

import importlib
from typing import TYPE_CHECKING, Any

from kitaru_adk.governance.decisions import Decider, Decision, GateContext, GatedCall, Outcome, Verdict

if TYPE_CHECKING:
    from kitaru_adk.governance.axonflow import AxonFlow, axonflow_mcp_toolset
    from kitaru_adk.governance.plugin import Governance

__all__ = [
    "AxonFlow",
    "Decider",
    "Decision",
    "GateContext",
    "GatedCall",
    "Governance",
    "Outcome",
    "Verdict",
    "axonflow_mcp_toolset",
]

# They import ADK, which the commands that verify evidence and answer approvals do without.
_MODULES = {"Governance": "plugin", "AxonFlow": "axonflow", "axonflow_mcp_toolset": "axonflow"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""AxonFlow's policy platform as a decider, over its HTTP API."""

from kitaru_adk.governance.axonflow.decider import AxonFlow
from kitaru_adk.governance.axonflow.toolset import axonflow_mcp_toolset

__all__ = ["AxonFlow", "axonflow_mcp_toolset"]

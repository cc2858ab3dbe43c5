"""Durable turns, model calls and tool calls for Google ADK."""

from kitaru_adk.adk.credentials import require_google_credentials
from kitaru_adk.adk.handoffs.responses import (
    build_credential_request,
    build_human_input_request,
    build_tool_confirmation_message,
    build_tool_confirmation_request,
)
from kitaru_adk.adk.handoffs.waits import wait_for_credential, wait_for_human_input, wait_for_tool_confirmation
from kitaru_adk.adk.policy import ADKCallCheckpointPolicy
from kitaru_adk.adk.results import (
    ADKCallRecord,
    ADKHandoffRequest,
    ADKRunRequest,
    ADKRunResult,
    ADKUsageSummary,
    final_output_preview,
)
from kitaru_adk.adk.runner import KitaruADKRunner
from kitaru_adk.adk.served.plugin import Durable
from kitaru_adk.adk.wrappers import KitaruADKModel, KitaruADKTool

__all__ = [
    "ADKCallCheckpointPolicy",
    "ADKCallRecord",
    "ADKHandoffRequest",
    "ADKRunRequest",
    "ADKRunResult",
    "ADKUsageSummary",
    "Durable",
    "KitaruADKModel",
    "KitaruADKRunner",
    "KitaruADKTool",
    "build_credential_request",
    "build_human_input_request",
    "build_tool_confirmation_message",
    "build_tool_confirmation_request",
    "final_output_preview",
    "require_google_credentials",
    "wait_for_credential",
    "wait_for_human_input",
    "wait_for_tool_confirmation",
]

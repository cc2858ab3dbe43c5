"""Durable execution for Google ADK agents."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError(
        "kitaru_adk does not run on Windows: it needs POSIX file locks to tell whether a process has died. "
        "Run it in WSL, in a Linux container, or on Linux or macOS."
    )

from kitaru_adk import runtime
from kitaru_adk.client.executions import KitaruClient
from kitaru_adk.errors import (
    KitaruBackendError,
    KitaruContextError,
    KitaruDivergenceError,
    KitaruError,
    KitaruExecutionError,
    KitaruStateError,
    KitaruTimeoutError,
    KitaruUsageError,
    KitaruWaitValidationError,
)
from kitaru_adk.runtime import (
    Checkpoint,
    CheckpointConfig,
    Execution,
    FailureInfo,
    Flow,
    FlowHandle,
    Message,
    PendingWait,
    RateLimit,
    Schedule,
    Usage,
    checkpoint,
    current_execution_id,
    flow,
    gather,
    idempotency_key,
    log,
    recover,
    sleep,
    wait,
)
from kitaru_adk.settings import configure
from kitaru_adk.store.records import CheckpointStatus, ExecutionStatus

if TYPE_CHECKING:
    from kitaru_adk.adk import (
        ADKCallCheckpointPolicy,
        ADKCallRecord,
        ADKHandoffRequest,
        ADKRunRequest,
        ADKRunResult,
        ADKUsageSummary,
        Durable,
        KitaruADKModel,
        KitaruADKRunner,
        KitaruADKTool,
        build_credential_request,
        build_human_input_request,
        build_tool_confirmation_message,
        build_tool_confirmation_request,
        final_output_preview,
        require_google_credentials,
        wait_for_credential,
        wait_for_human_input,
        wait_for_tool_confirmation,
    )
    from kitaru_adk.backtests import backtest

__all__ = [
    "ADKCallCheckpointPolicy",
    "ADKCallRecord",
    "ADKHandoffRequest",
    "ADKRunRequest",
    "ADKRunResult",
    "ADKUsageSummary",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointStatus",
    "Durable",
    "Execution",
    "ExecutionStatus",
    "FailureInfo",
    "Flow",
    "FlowHandle",
    "KitaruADKModel",
    "KitaruADKRunner",
    "KitaruADKTool",
    "KitaruBackendError",
    "KitaruClient",
    "KitaruContextError",
    "KitaruDivergenceError",
    "KitaruError",
    "KitaruExecutionError",
    "KitaruStateError",
    "KitaruTimeoutError",
    "KitaruUsageError",
    "KitaruWaitValidationError",
    "Message",
    "PendingWait",
    "RateLimit",
    "Schedule",
    "Usage",
    "backtest",
    "build_credential_request",
    "build_human_input_request",
    "build_tool_confirmation_message",
    "build_tool_confirmation_request",
    "checkpoint",
    "configure",
    "current_execution_id",
    "final_output_preview",
    "flow",
    "gather",
    "idempotency_key",
    "log",
    "recover",
    "require_google_credentials",
    "sleep",
    "wait",
    "wait_for_credential",
    "wait_for_human_input",
    "wait_for_tool_confirmation",
]


def _watch_adk() -> None:
    """A program that has loaded ADK's `Runner` may run one in a flow, unwrapped, and must be told."""
    if "google.adk.runners" in sys.modules:
        importlib.import_module("kitaru_adk.adk.patches").install()


runtime.before_each_attempt.append(_watch_adk)


def __getattr__(name: str) -> Any:
    if name in __all__:  # importing ADK takes a second, so it waits until a name needs it
        return getattr(
            importlib.import_module("kitaru_adk.backtests" if name == "backtest" else "kitaru_adk.adk"), name
        )
    raise AttributeError(f"module 'kitaru_adk' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

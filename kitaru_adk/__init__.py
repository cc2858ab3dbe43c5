"""Durable execution for Google ADK agents."""

import importlib
from typing import TYPE_CHECKING, Any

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
from kitaru_adk.runtime.api.checkpoint import checkpoint
from kitaru_adk.runtime.api.flow import Flow, flow, recover
from kitaru_adk.runtime.api.handle import FlowHandle
from kitaru_adk.runtime.api.wait import sleep, wait
from kitaru_adk.runtime.engine.scope import current_execution_id, idempotency_key, log
from kitaru_adk.runtime.execution import dispatch as _dispatch
from kitaru_adk.runtime.execution.events import EventFeed
from kitaru_adk.runtime.execution.views import Checkpoint, Execution, FailureInfo, PendingWait, Usage
from kitaru_adk.runtime.options import CheckpointConfig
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
    "PendingWait",
    "Usage",
    "build_credential_request",
    "build_human_input_request",
    "build_tool_confirmation_message",
    "build_tool_confirmation_request",
    "checkpoint",
    "configure",
    "current_execution_id",
    "final_output_preview",
    "flow",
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


def _adk() -> Any:
    """Importing ADK takes a second, so it waits until a name needs it."""
    return importlib.import_module("kitaru_adk.adk")


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(_adk(), name)
    raise AttributeError(f"module 'kitaru_adk' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _signal(store: Any, execution: Any) -> None:
    importlib.import_module("kitaru_adk.workers.temporal").signal(store, execution)


EventFeed.load_event_classes = _adk
_dispatch.signal = _signal

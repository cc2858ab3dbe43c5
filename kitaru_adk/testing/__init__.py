"""Tools for testing flows offline: a scripted model, a harness that kills a flow, and replays of exported runs."""

import importlib
from typing import TYPE_CHECKING, Any

from kitaru_adk.testing.harness import CrashReport, crash_test
from kitaru_adk.testing.regression import StillWaiting, replay_export
from kitaru_adk.testing.sessions import comparable_session
from kitaru_adk.testing.watcher import note_call

if TYPE_CHECKING:
    from kitaru_adk.testing.model import ScriptedModel, call, last_tool_result, last_user_text

__all__ = [
    "CrashReport",
    "ScriptedModel",
    "StillWaiting",
    "call",
    "comparable_session",
    "crash_test",
    "last_tool_result",
    "last_user_text",
    "note_call",
    "replay_export",
]


def __getattr__(name: str) -> Any:
    """Importing ADK takes a second, so it waits until a name needs it."""
    if name in __all__:
        return getattr(importlib.import_module("kitaru_adk.testing.model"), name)
    raise AttributeError(f"module 'kitaru_adk.testing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

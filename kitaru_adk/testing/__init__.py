"""Tools for testing flows offline: a scripted model."""

import importlib
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from kitaru_adk.testing.model import ScriptedModel, call, last_tool_result, last_user_text

__all__ = ["ScriptedModel", "call", "last_tool_result", "last_user_text"]

_NEEDING_ADK: Final = ("ScriptedModel", "call", "last_tool_result", "last_user_text")


def __getattr__(name: str) -> Any:
    """Importing ADK takes a second, so it waits until a name needs it."""
    if name in _NEEDING_ADK:
        return getattr(importlib.import_module("kitaru_adk.testing.model"), name)
    raise AttributeError(f"module 'kitaru_adk.testing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""Refusing a recorded call in a flow's child process: an execution has one owner, and the child is not it."""

import contextvars
from collections.abc import Callable
from typing import Any

from kitaru_adk.errors import KitaruContextError

is_child_of_flow = contextvars.ContextVar("kitaru_adk.is_child_of_flow", default=False)


def run_as_child(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that a flow has sent to this process."""
    token = is_child_of_flow.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        is_child_of_flow.reset(token)


def refuse_in_child_process(label: str) -> None:
    """For a call that finds no scope, and would otherwise run as a plain call."""
    if is_child_of_flow.get():
        raise KitaruContextError(
            f"{label} was called in a child process of a flow, where it cannot be recorded. Nothing was run. "
            "Use a ThreadPoolExecutor, or give the processes a plain function and put @checkpoint on the function "
            "that hands it to them."
        )

"""Telling whoever runs a plain ADK `Runner` in a flow's body that none of its calls is recorded."""

import logging
import weakref
from typing import Any

from google.adk.runners import Runner

from kitaru_adk.adk import members
from kitaru_adk.runtime import Scope

logger = logging.getLogger("kitaru_adk")

_warned: weakref.WeakSet[Scope] = weakref.WeakSet()


def warn_of_plain_runner(runner: Runner, scope: Scope) -> None:
    """Once an attempt, unless a checkpoint holds the whole run or the agents have explicit wrappers."""
    if scope.call is not None or scope in _warned or any(map(_has_wrapper, members.under(runner.agent))):
        return
    _warned.add(scope)
    logger.warning(
        "Execution %s runs the app %r on a plain ADK Runner, so none of its model calls and tool calls is recorded, "
        "and each runs again after a crash or a wait. Write:\n"
        "    result = await KitaruADKRunner(runner).run(ADKRunRequest(user_id=..., session_id=..., message=...))",
        scope.exec_id,
        runner.app_name,
    )


def _has_wrapper(member: Any) -> bool:
    parts = (vars(member).get("model"), *members.tools_of(member))
    return any(not {"wrapping", "_wrapping"}.isdisjoint(getattr(part, "__dict__", ())) for part in parts)

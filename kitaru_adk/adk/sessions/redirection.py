"""In a backtest, the flow's own calls of a service go to the sandbox too, as do those of a plain runner.

A flow that creates its session, reads it or adds it to memory finds what it would have, and writes nothing.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Final

from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.memory.base_memory_service import BaseMemoryService
from google.adk.sessions.base_session_service import BaseSessionService

from kitaru_adk.adk.sessions.backtested import RecordedStarts
from kitaru_adk.adk.sessions.services import KeptSessions, in_stand_in
from kitaru_adk.runtime import Mode, current_scope

METHODS: Final[dict[type, tuple[str, ...]]] = {
    BaseSessionService: (
        *("create_session", "get_session", "list_sessions", "delete_session"),
        *("append_event", "append_events"),
    ),
    BaseArtifactService: (
        *("save_artifact", "load_artifact", "delete_artifact", "get_artifact_version"),
        *("list_artifact_keys", "list_versions", "list_artifact_versions"),
    ),
    BaseMemoryService: (
        "add_session_to_memory",
        "add_events_to_memory",
        "add_memory",
        "delete_memory",
        "search_memory",
    ),
    BaseCredentialService: ("load_credential", "save_credential"),
}
_FORWARDERS: Final = ("ForwardingArtifactService", "SessionStateCredentialService")
"""ADK's services that only pass writes on to a turn's context."""


def applies(service: object) -> bool:
    """Whether this call is made in a backtest, of a real service, and not by a stand-in that reads through to it."""
    if (scope := current_scope()) is None or scope.mode is not Mode.BACKTEST:
        return False
    kind = type(service)
    return not (in_stand_in.get() or kind.__module__.startswith("kitaru_adk.") or kind.__name__ in _FORWARDERS)


async def redirected(
    stand_in: Any, starts: RecordedStarts, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The result of a call that was made of the real service behind this stand-in."""
    if isinstance(stand_in, KeptSessions) and kwargs.get("session_id"):
        place = (kwargs["app_name"], kwargs["user_id"], kwargs["session_id"])
        if name == "get_session":
            await starts.recall(stand_in, place)
        elif name == "create_session" and starts.was_new(place) and not stand_in.holds(place):
            stand_in.keep(place, None)  # the real service has it only since the source made it
    method: Callable[..., Awaitable[Any]] = getattr(stand_in, name)
    return await method(*args, **kwargs)

"""What a decider is shown, and what it may say."""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_seconds
from kitaru_adk.store import Store


class Verdict(enum.StrEnum):
    """From the mildest to the strictest."""

    ALLOW = "allow"
    FLAG = "flag"
    ASK = "ask"
    DENY = "deny"


_STRICTNESS: Final[dict[str, int]] = {verdict: rank for rank, verdict in enumerate(Verdict)}


@dataclass(frozen=True, kw_only=True)
class GatedCall:
    """A model call or a tool call as it is about to run. All of it is JSON."""

    kind: Literal["model", "tool"]
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    """A tool's final arguments, converted as ADK converts them for it. A code executor's are `{"code": ...}`."""
    args_with_defaults: dict[str, Any] | None = None
    """`args` with the defaults that the tool will use, if it has any. A policy's conditions read these."""
    prompt: str = ""
    """For a model call, the newest text from the user."""
    provider_tools: list[str] = field(default_factory=list)
    """For a model call, the tools that the provider would run itself, such as "google_search"."""
    confirmation: Any = None
    """The payload of the call's ADK confirmation."""
    untrusted: list[str] = field(default_factory=list)
    """The values among `args`, as text, that come from the results of the policy's untrusted tools."""
    agent: str = ""
    app: str = ""
    user_id: str = ""
    session_id: str = ""
    invocation_id: str = ""
    call_id: str = ""
    """ADK's id for a tool call."""
    run_id: str = ""
    """The execution's id or, outside a flow, the invocation's."""
    key: str = ""
    """Equal on every attempt at a recorded call, and different for any other."""
    attempt: int = 1


@dataclass(frozen=True)
class Decision:
    """A decider's verdict on one call, with its reason."""

    verdict: Verdict | Literal["allow", "flag", "ask", "deny"]
    reason: str = ""
    rule: str | None = field(default=None, kw_only=True)
    """What decided, for the evidence."""
    expires_in: float | None = field(default=None, kw_only=True)
    """For an ask: the seconds that a person has."""
    replacement: Any = field(default=None, kw_only=True)
    """Masked arguments or a masked result, to be used in place of the real ones."""

    def __post_init__(self) -> None:
        if not isinstance(self.verdict, str) or self.verdict not in _STRICTNESS:
            raise KitaruUsageError(f"A Decision's verdict must be one of {', '.join(Verdict)}; got {self.verdict!r}.")
        if not isinstance(self.reason, str):
            raise KitaruUsageError(f"A Decision's reason must be a string; got {self.reason!r}.")
        checked_seconds(self.expires_in, "A Decision's expires_in")
        object.__setattr__(self, "verdict", Verdict(self.verdict))


ALLOW: Final = Decision(Verdict.ALLOW)


def combined(decisions: list[Decision]) -> Decision:
    """The first of the strictest, with the last mask: each decider is shown what those before it have masked."""
    strictest = max(decisions, key=lambda decision: _STRICTNESS[decision.verdict], default=ALLOW)
    masks = [decision.replacement for decision in decisions if decision.replacement is not None]
    return replace(strictest, replacement=masks[-1]) if masks else strictest


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a call that was let through has ended."""

    result: Any = None
    """A tool's result as the model reads it, or the text of a model's response."""
    error: str | None = None
    seconds: float = 0.0
    usage: dict[str, Any] | None = None
    """A model call's tokens, by the names of `ADKUsageSummary`."""


@dataclass(frozen=True, kw_only=True)
class GateContext:
    """What a decider may use while it judges one attempt at one call."""

    store: Store
    read_state: Callable[[str], Awaitable[Any]]
    """The value that a key now has in the real session, or None."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The decider's own, kept from `decide` to `review` and `report`."""


class Decider:
    """Judges calls beside the policy. Override any of the methods. An exception in `decide` or `review` denies."""

    is_remote: bool = False
    """It sends what it sees elsewhere, so it is asked last, and never about a call that another has denied."""

    async def decide(self, call: GatedCall, context: GateContext) -> Decision | None:
        """Before the call runs. None allows it."""
        return None

    async def review(self, call: GatedCall, result: dict[str, Any], context: GateContext) -> Decision | None:
        """Before the model reads a tool's result. A `replacement` masks it; a deny without one withholds it."""
        return None

    async def report(self, call: GatedCall, outcome: Outcome, context: GateContext) -> None:
        """After the call has run. An exception here only warns."""

"""What a decider is shown, and what it may say."""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_seconds
from kitaru_adk.store import Store


class Verdict(enum.StrEnum):
    """What becomes of a call, from the mildest to the strictest. Among several decisions, the strictest wins.

    `ALLOW` runs it, `FLAG` runs it with a warning, `ASK` waits for a person, and `DENY` does not run it.
    """

    ALLOW = "allow"
    FLAG = "flag"
    ASK = "ask"
    DENY = "deny"


_STRICTNESS: Final[dict[str, int]] = {verdict: rank for rank, verdict in enumerate(Verdict)}


@dataclass(frozen=True, kw_only=True)
class GatedCall:
    """A model call or a tool call as a decider sees it, just before it runs. All of it is JSON.

    `name` is the tool's, or that of the model which the request will really reach. What the policy or an earlier
    decider has masked is masked here too.
    """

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
    """What a decider says of a call or of a result, such as `Decision("deny", "Guests cannot refund.")`.

    The model reads the `reason` of a denial, and the approver that of an ask, so put no sensitive value in it.
    """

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
    """How a call that was let through has ended, as `Decider.report` is told. `error` is set if it failed."""

    result: Any = None
    """A tool's result as the model reads it, or the text of a model's response."""
    error: str | None = None
    seconds: float = 0.0
    usage: dict[str, Any] | None = None
    """A model call's tokens, by the names of `ADKUsageSummary`."""


@dataclass(frozen=True, kw_only=True)
class GateContext:
    """What a decider may use while it judges one attempt at one call: the store, session state, and its own notes."""

    store: Store
    read_state: Callable[[str], Awaitable[Any]]
    """The value that a key now has in the real session, or None."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The decider's own, kept from `decide` to `review` and `report`."""


class Decider:
    """Judges calls beside the policy. Subclass it, override any method, and pass it in `Governance(deciders=[...])`.

    For each call the gate runs `decide`, then the call, `review` if it is a tool's, and `report`. An exception in
    `decide` or `review` denies. To judge only before a call, a plain function of a `GatedCall` will do.
    """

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

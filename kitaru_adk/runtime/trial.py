"""What one run of a backtest's case may do, and what it has met. It travels with the `Host`, so children share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, Protocol

from kitaru_adk.store.records import CheckpointRecord
from kitaru_adk.values import hash_of

_MOST_SLEEPS: Final = 100


@dataclass(frozen=True)
class Note:
    """Something to know of how a backtest answered one call."""

    kind: Literal["state", "arguments", "stub", "live", "unopened"]
    """It took a record made on other `state` or with other `arguments`, took a `stub`, ran `live`, or was reused
    `unopened`, with the model calls inside it."""
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    recorded_arguments: dict[str, Any] = field(default_factory=dict)
    """Those of the source's call whose result it took."""
    state_keys: list[str] = field(default_factory=list)
    """The keys in which its starting state differs from that call's."""


class Budget(Protocol):
    """Shared by all the trials of a backtest."""

    def may_spend(self) -> bool:
        """Whether another model call may start."""

    def note_paid(self, record: CheckpointRecord) -> None:
        """This model call has really been made."""


@dataclass(kw_only=True, eq=False)
class Trial:
    """One run of one case. Every model call in it is recorded, counted against the budget and paid for once."""

    label: str
    """Equal for the same run after an interruption, which is how it finds the answers that it has paid for."""
    budget: Budget
    stubs: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    model: object = None
    """A model or its name, which every agent is to call in place of its own."""
    models: dict[str, object] = field(default_factory=dict)
    """By name, the models that today's agents have."""
    rate_limits: dict[str, Any] = field(default_factory=dict)
    """By name, the `RateLimit` that those models are called under, which a control and a judge keep to as well."""
    notes: list[Note] = field(default_factory=list)
    called: set[str] = field(default_factory=set)
    """The names of all its calls, however deep."""
    model_seconds: float = 0.0
    """How long its models took to answer. A reused answer counts as long as it took when it was made."""
    occurrences: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """By key, the execution and the slot of each call that has come to run, children's too."""
    skipped_sleeps: int = 0
    has_parted: bool = False
    """Something in it was not answered by the source's record of that very call."""
    ran_out: bool = False
    """It was stopped by the budget."""
    reached_end: bool = False
    """It was stopped, still unchanged, where its unfinished source ends."""

    def cache_key(self, exec_id: str, record: CheckpointRecord) -> str:
        """Under which an interrupted run of this trial has left the result of this call."""
        equal = self.occurrences.setdefault(record.key, [])
        if (exec_id, record.slot) not in equal:
            equal.append((exec_id, record.slot))
        return hash_of(self.label, record.key, equal.index((exec_id, record.slot)))

    def skips_sleep(self) -> bool:
        """Whether a sleep is to end at once. A loop that polls without end must come to a stop."""
        self.skipped_sleeps += 1
        return self.skipped_sleeps <= _MOST_SLEEPS

"""What the engine needs to know about a call. Functions, turns, model calls and tool calls each subclass `Call`."""

import abc
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from kitaru_adk import values
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.options import CheckpointConfig
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store.records import CheckpointRecord
from kitaru_adk.values import Packed, Sealer

RetryRule: TypeAlias = Callable[[Exception, int, float], float | None]
"""From an error, the count of failed tries and the seconds since the first: the delay before another, or None."""


@dataclass(frozen=True, slots=True)
class Given:
    """A result that a person or a replay supplied, so that the call need not run."""

    value: Any
    reason: str


@dataclass(frozen=True, slots=True)
class Adopted:
    """What a call takes from one of a replay's source whose inputs were others."""

    result: Any
    effects: Any
    left_out: Collection[str] = ()
    """The state keys whose writes it does not take, since they were made on other state."""

    @property
    def reason(self) -> str:
        """For the call's record."""
        keys = ", ".join(map(repr, sorted(self.left_out)))
        return "a person chose the source's result" + (f", without its writes to state: {keys}" if keys else "")


class PoorResult(Exception):
    """`Call.run` raises it for a result that `retries` is to treat as an error. After the last try it stands."""

    def __init__(self, reason: str, result: Any) -> None:
        super().__init__(reason)
        self.result = result


@dataclass(kw_only=True, eq=False)
class Call(abc.ABC):
    """One call that the engine may record. A subclass says what the call is; `resolve.perform` decides what happens.

    The engine calls the hooks in this order:

    1. `signature`, to find the call's slot.
    2. If the slot holds an outcome: `wait_for_order`, `review`, `apply`. The call ends there.
    3. `inputs`, for its key.
    4. If another execution has a result under that key: `wait_for_order`, `reuse_blocker`, `apply`. It ends there.
    5. `wait_for_order`. In a replay: `adopt` and `apply` if a person chooses the source's result, and it ends there.
       Otherwise `before_repeating`. A backtest looks among `unrecorded_in_source` too, and asks no one.
    6. If someone supplied its result: `check_substitute`, `substitute`. Otherwise, for each try: `admit`, `run`.
    7. `pack`, `effects` and `usage`, whose values are committed together.
    """

    kind: ClassVar[str]
    has_idempotency_key: ClassVar[bool] = True
    is_build_step: ClassVar[bool] = False
    """It is the user's own code, whose inputs no model chooses: a replay runs it when the user's change reaches it."""

    name: str
    config: CheckpointConfig
    arguments: dict[str, Packed] = field(default_factory=dict)
    """Part of the slot."""
    branch: str = ""
    """Part of the slot."""
    task: str | None = None
    """Who makes the call, if not the running asyncio task."""
    cache_scope: str = ""
    """What a cached result must share with this call besides its key."""
    keeps_inputs: bool = True
    is_container: bool = False
    """It only holds other calls: no other execution may answer it whole, and running it again repeats nothing."""
    is_atomic: bool = False
    """All that it does is in the commit of its result, so it is never in doubt and its start needs no commit."""
    repeatable: bool = True
    """Turns False while it runs if what it did cannot be applied again."""
    record: CheckpointRecord | None = None
    """Set by the engine."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def calls_model(self) -> bool:
        """Whether running it gets an answer from a model that no nested checkpoint holds."""
        return self.kind == "model"

    @property
    def acting_parts(self) -> Collection[str]:
        """The names of what may change the world when it runs: its own, or those of the tools inside it."""
        return () if self.kind == "model" else (self.name,)

    @property
    def acts(self) -> bool:
        """Whether it is an acting call, which a replay runs only when asked to."""
        return not self.is_container and not self.config.get("read_only") and bool(self.acting_parts)

    @property
    def only_holds_calls(self) -> bool:
        """Whether all that it does is in the calls nested in it, so that a backtest may enter it."""
        return False

    def signature(self) -> str:
        """What tells this call from the others in its scope, and is the same on every attempt."""
        arguments = [f"{name}={packed.digest}" for name, packed in sorted(self.arguments.items())]
        return values.hash_of(self.kind, self.name, *arguments)[:16]

    @abc.abstractmethod
    async def inputs(self) -> dict[str, Any]:
        """All that the key covers, by names that read well in "... changed"."""

    async def keyed_inputs(self) -> tuple[str, dict[str, Any]]:
        """The key, and the inputs with their `version`."""
        inputs = await self.inputs()
        if (version := self.config.get("version")) is not None:
            inputs["version"] = version
        return values.fingerprint([self.kind, self.name, inputs]), inputs

    def retry_rule(self) -> RetryRule | None:
        """How it is tried again, if not as the `retries` of its config alone say."""
        return None

    @property
    def may_be_retried(self) -> bool:
        """Whether what the failed try did allows another."""
        return True

    def expected_tokens(self) -> int:
        """Roughly the least that a try will use. A rate limit sets that much aside until the true count is known."""
        return 0

    @property
    def is_refused(self) -> bool:
        """Whether `admit` has refused this try, so that `run` only says so."""
        return False

    async def admit(self, scope: Scope, io: IOMode) -> None:  # noqa: B027
        """Before each try is recorded as started. It may park the execution, which leaves nothing in doubt."""

    @abc.abstractmethod
    async def run(self) -> Any:
        """Really make the call."""

    def check_substitute(self, value: Any) -> Any:
        """A value that a person gave for its result, as the right type. `KitaruUsageError` if it cannot be one."""
        return value

    async def substitute(self, value: Any) -> Any:
        """The result that a `Given` value stands for."""
        return value

    def pack(self, result: Any, sealer: Sealer) -> tuple[Packed, Any]:
        """The result as it is stored, and as the caller gets it."""
        return values.pack(result, sealer, f"The result of {self.label}"), result

    def effects(self) -> Any:
        """What else it did, to be stored with its result or its error."""
        return None

    def usage(self, result: Any) -> dict[str, Any] | None:
        """The tokens and the cost to record with this result."""
        return None

    async def wait_for_order(self, effects: Any, *, recorded: bool) -> None:  # noqa: B027
        """Hold the call back until those that ended before it last time have ended again.

        `effects` are those of its record. `recorded` says that it will be answered from a record, and not run.
        """

    async def review(self, effects: Any) -> None:  # noqa: B027
        """On resuming, before the record in its slot is used: warn, or refuse, if the inputs have changed."""

    def reuse_blocker(self, effects: Any) -> str | None:
        """Why another execution's result may not be reused, although its key is equal."""
        return None

    async def adopt(self, original: CheckpointRecord, result: Any, effects: Any) -> Adopted | Given:
        """What it can take of the result and the effects of the source's call, whose key is not its own."""
        return Adopted(result, effects)

    async def unrecorded_in_source(self, io: IOMode) -> list[CheckpointRecord]:
        """In a backtest: records for the source's calls of this name that have no checkpoint."""
        return []

    def effects_elsewhere(self, effects: Any) -> Any:
        """The effects of a call of the source, less what only made sense among the calls around that one."""
        return effects

    async def shown_arguments(self, arguments: dict[str, Any], io: IOMode) -> dict[str, Any]:
        """Its arguments or an earlier call's, given as JSON, as a question to a person may show them."""
        return arguments

    async def before_repeating(self) -> Given | None:
        """In a replay, before a call that finished in the source runs again."""
        return None

    async def apply(self, effects: Any) -> None:  # noqa: B027
        """Do again what `effects` recorded."""

    def restored(self, result: Any, effects: Any) -> Any:
        """A recorded result as the caller gets it, once its effects have been applied."""
        return result

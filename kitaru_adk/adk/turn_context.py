"""What a model call or a tool call needs to know of the turn around it."""

import contextvars
import logging
from dataclasses import dataclass, field
from typing import Any, Literal

from kitaru_adk.adk.policy import ADKCallCheckpointPolicy, Rules
from kitaru_adk.adk.usage import CostCalculator, Count
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import Call, CheckpointConfig, Scope, current_scope

logger = logging.getLogger("kitaru_adk")


@dataclass(slots=True, eq=False)
class ModelSite:
    """A model call that an agent is about to make. The model itself is told nothing of who is asking."""

    request: Any
    context: Any
    recorded_calls: int = 0
    """Callbacks may show the request to other models."""
    is_sending: bool = False
    """A call that is not recorded is under way."""
    is_recorded: bool = False
    """Whether the latest call was."""
    usage: Count | None = None
    is_metered: bool = False
    """Its tokens are on the record of its turn."""


model_site: contextvars.ContextVar[ModelSite | None] = contextvars.ContextVar("kitaru_adk.model_site", default=None)


@dataclass(kw_only=True)
class TurnContext:
    records_calls: bool = True
    auto_wrap: bool = False
    policy: ADKCallCheckpointPolicy | None = None
    defaults: CheckpointConfig = field(default_factory=CheckpointConfig)
    cost_calculator: CostCalculator | None = None
    warnings: dict[str, None] = field(default_factory=dict)
    untracked: list[dict[str, Any]] = field(default_factory=list)
    unrecorded_sites: list[ModelSite] = field(default_factory=list)
    error_response: Exception | None = None
    """What failed the latest model call that gave only an error code."""

    def __post_init__(self) -> None:
        self._rules = Rules((self.policy,) if self.policy else (), self.defaults)

    def rules(self, wrapping: "Wrapping | None" = None) -> Rules:
        if wrapping is None or wrapping.policy is None:
            return self._rules
        return Rules((wrapping.policy, *self._rules.policies), self.defaults)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings[text] = None
            logger.warning("%s", text)

    def config_for(
        self, kind: Literal["model", "tool"], name: str, wrapping: "Wrapping | None" = None
    ) -> CheckpointConfig | None:
        """How to record a call that is about to be made. None, which is noted, if it is not to be recorded."""
        rules = self.rules(wrapping)
        config = rules.for_model() if kind == "model" else rules.for_tool(name)
        if config is not None and (wrapping or self.auto_wrap):
            return config
        if (scope := current_scope()) is not None and scope.records_everything:
            return config or {}
        self._note_untracked(kind, name, by_choice=config is None)
        return None

    def check_options(self, kind: Literal["model", "tool"], name: str, wrapping: "Wrapping | None") -> None:
        """In a turn that is recorded whole, refuse a call's own rate limit, and warn of options that do nothing."""
        if self.records_calls:
            return
        rules = Rules(self.rules(wrapping).policies, {})  # the defaults are the turn's own, and apply to that
        config: dict[str, Any] = dict((rules.for_model() if kind == "model" else rules.for_tool(name)) or {})
        if config.get("rate_limit"):
            raise KitaruUsageError(
                f"The {kind} {name!r} has a rate_limit, and under checkpoint_strategy='runner_call' single calls "
                "cannot wait for one. Use 'calls', or limit whole turns with run_checkpoint_config={'rate_limit': ...}."
            )
        config.pop("read_only", None)  # it says whether the turn acts
        if config.get("on_interrupt") == "retry":
            del config["on_interrupt"]
        if kind == "model" and isinstance(config.get("retries"), int):
            del config["retries"]
        if unused := [option for option, value in config.items() if value]:
            self.warn(
                f"The {kind} {name!r} runs without its {', '.join(unused)}, since its turn is recorded whole. "
                "Use checkpoint_strategy='calls', or set that for the turn, in run_checkpoint_config."
            )

    def records_tool(self, name: str, wrapping: "Wrapping | None") -> bool:
        """Whether it is set to be recorded, and not only intercepted by a backtest."""
        is_reached = self.records_calls and bool(wrapping or self.auto_wrap)
        return is_reached and self.rules(wrapping).for_tool(name) is not None

    def _note_untracked(self, kind: str, name: str, *, by_choice: bool) -> None:
        reason = "its checkpoint config is False" if by_choice else "it is not wrapped, and auto_wrap is off"
        if scope := current_scope():
            scope.admit_unrecorded(f"{kind} {name!r}", reason)
        if scope and kind == "model":
            scope.note_unrecorded_model()
        self.untracked.append({"kind": kind, "name": name, "status": "untracked", "reason": reason})
        if not by_choice:
            self.warn(f"The {kind} {name!r} is not recorded, and runs again after a crash: {reason}.")


@dataclass(kw_only=True, eq=False)
class EnclosingTurn(Call):
    """A checkpoint that decides how the calls inside it are recorded."""

    turn_context: TurnContext


def enclosing_turn(scope: Scope | None = None) -> TurnContext | None:
    """The context of the nearest turn."""
    scope = scope or current_scope()
    for outer in (scope, *scope.around) if scope else ():
        if isinstance(outer.call, EnclosingTurn):
            return outer.call.turn_context
    return None


@dataclass(frozen=True)
class Wrapping:
    """A call came through an explicit wrapper."""

    name: str
    policy: ADKCallCheckpointPolicy | None


def recording_place(wrapping: Wrapping | None) -> tuple[Scope, TurnContext] | None:
    """Where a call would be recorded. A wrapper works in any flow; a bare model or tool only in a turn.

    A backtest intercepts every call, so there any place will do.
    """
    scope = current_scope()
    if scope is not None and scope.records_everything:
        return scope, enclosing_turn(scope) or TurnContext()
    turn_context = scope and (enclosing_turn(scope) or (wrapping and TurnContext()))
    return (scope, turn_context) if scope and turn_context and turn_context.records_calls else None

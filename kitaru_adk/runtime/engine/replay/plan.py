"""What the user asked of a replay."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from kitaru_adk import values
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.settings import checked_names
from kitaru_adk.store.records import CheckpointRecord

Live: TypeAlias = bool | Iterable[str]
"""The calls that a replay may run unasked: all, none, or those with these names."""


class Mode(enum.Enum):
    """How far an execution may reach into the world."""

    LIVE = enum.auto()
    REPLAY = enum.auto()
    """It reuses the results of a source, and runs what has changed."""
    DRY_RUN = enum.auto()
    """A replay that stops at the first thing that would really happen."""
    BACKTEST = enum.auto()
    """A dry run that intercepts every call, and raises recorded errors again. With a `Trial`, its models run."""

    @property
    def is_dry_run(self) -> bool:
        return self in (Mode.DRY_RUN, Mode.BACKTEST)


@dataclass(frozen=True)
class Plan:
    """What the user asked of a replay. It is stored with the new execution."""

    at: str | None
    """A slot of the source."""
    outputs_by_name: dict[str, Any]
    outputs_by_slot: dict[str, Any]
    mode: Mode
    live: bool | list[str] = False
    has_overrides: bool = False
    """The user has replaced some of the flow's arguments."""
    is_new: bool = False
    """It is a child that the source never started. Its source is its parent's, none of whose calls are its own."""
    obstacle: str | None = None
    """For a child: why it may not take its source over, as a clause that follows that one's id."""

    @classmethod
    def make(
        cls,
        source: History,
        at: str | None,
        outputs: dict[str, Any],
        mode: Mode,
        live: Live = False,
        *,
        has_overrides: bool = False,
    ) -> "Plan":
        """`at` and the keys of `outputs` are names or ids of the source's checkpoints."""
        by_name, by_slot = {}, {}
        for selector, output in outputs.items():
            is_new = mode is Mode.BACKTEST and selector not in source.checkpoints
            if is_new or _select(source, selector, "outputs").name == selector:
                by_name[selector] = output
            else:
                by_slot[selector] = output
        slot = None if at is None else _select(source, at, "at").slot
        return cls(slot, by_name, by_slot, mode, _checked_live(live), has_overrides)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Plan":
        mode = Mode.BACKTEST if stored["offline"] else Mode.DRY_RUN if stored["dry_run"] else Mode.REPLAY
        live, has_overrides = stored.get("live", False), stored.get("has_overrides", False)  # format 1 has neither
        return cls(
            stored["at"],
            stored["outputs_by_name"],
            stored["outputs_by_slot"],
            mode,
            live,
            has_overrides,
            is_new=stored.get("is_new", False),
            obstacle=stored.get("obstacle"),
        )

    def stored(self) -> dict[str, Any]:
        return {
            "at": self.at,
            "outputs_by_name": self.outputs_by_name,
            "outputs_by_slot": self.outputs_by_slot,
            "dry_run": self.mode.is_dry_run,
            "offline": self.mode is Mode.BACKTEST,
            "live": self.live,
            "has_overrides": self.has_overrides,
            "is_new": self.is_new,
            "obstacle": self.obstacle,
        }

    def has_options_of(self, other: "Plan") -> bool:
        """Whether both were asked for in the same way. The flow's arguments are compared apart."""
        ours, theirs = (values.fingerprint(plan.stored() | {"has_overrides": None}) for plan in (self, other))
        return ours == theirs

    def forced_by_at(self, source: History) -> set[str]:
        """The slots of the call that `at` names, of all that started after it, and of those around them."""
        if self.at is None:
            return set()
        first = source.checkpoints[self.at].position
        later = (record for record in source.checkpoints.values() if record.position >= first)
        return {forced.slot for record in later for forced in (record, *source.ancestors(record))}


def _checked_live(live: Live) -> bool | list[str]:
    return live if isinstance(live, bool) else sorted(set(checked_names(live, "live"))) or False


def _select(source: History, selector: str, argument: str) -> CheckpointRecord:
    records = source.checkpoints.values()
    if found := next((record for record in records if selector in (record.name, record.slot)), None):
        return found
    names = ", ".join(list(dict.fromkeys(record.name for record in records))[:20]) or "none"
    raise KitaruUsageError(
        f"{argument}: execution {source.execution.exec_id} has no checkpoint with the name or id {selector!r}. "
        f"Its checkpoints are: {names}."
    )

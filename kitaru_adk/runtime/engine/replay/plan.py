"""What the user asked of a replay."""

import enum
from dataclasses import dataclass
from typing import Any

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.store.records import CheckpointRecord


class Mode(enum.Enum):
    """How far an execution may reach into the world."""

    LIVE = enum.auto()
    REPLAY = enum.auto()
    """It reuses the results of a source, and runs what has changed."""
    DRY_RUN = enum.auto()
    """A replay that stops at the first thing that would really happen."""
    OFFLINE = enum.auto()
    """A dry run for a test: recorded errors are raised again, and a call that the source never made may be given."""

    @property
    def is_dry_run(self) -> bool:
        return self in (Mode.DRY_RUN, Mode.OFFLINE)


@dataclass(frozen=True)
class Plan:
    """What the user asked of a replay. It is stored with the new execution."""

    at: str | None
    """A slot of the source."""
    outputs_by_name: dict[str, Any]
    outputs_by_slot: dict[str, Any]
    mode: Mode

    @classmethod
    def make(cls, source: History, at: str | None, outputs: dict[str, Any], mode: Mode) -> "Plan":
        by_name, by_slot = {}, {}
        for selector, output in outputs.items():
            is_new = mode is Mode.OFFLINE and selector not in source.checkpoints
            if is_new or _select(source, selector, "outputs").name == selector:
                by_name[selector] = output
            else:
                by_slot[selector] = output
        return cls(None if at is None else _select(source, at, "at").slot, by_name, by_slot, mode)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Plan":
        mode = Mode.OFFLINE if stored["offline"] else Mode.DRY_RUN if stored["dry_run"] else Mode.REPLAY
        return cls(stored["at"], stored["outputs_by_name"], stored["outputs_by_slot"], mode)

    def stored(self) -> dict[str, Any]:
        return {
            "at": self.at,
            "outputs_by_name": self.outputs_by_name,
            "outputs_by_slot": self.outputs_by_slot,
            "dry_run": self.mode.is_dry_run,
            "offline": self.mode is Mode.OFFLINE,
        }


def _select(source: History, selector: str, argument: str) -> CheckpointRecord:
    records = source.checkpoints.values()
    if found := next((record for record in records if selector in (record.name, record.slot)), None):
        return found
    names = ", ".join(list(dict.fromkeys(record.name for record in records))[:20]) or "none"
    raise KitaruUsageError(
        f"{argument}: execution {source.execution.exec_id} has no checkpoint with the name or id {selector!r}. "
        f"Its checkpoints are: {names}."
    )

"""What a replay knows: its `Plan`, its `Source`, and the `Takeover` of that source's unfinished work."""

from kitaru_adk.runtime.engine.replay.plan import Mode, Plan
from kitaru_adk.runtime.engine.replay.source import Source
from kitaru_adk.runtime.engine.replay.takeover import Takeover

__all__ = ["Mode", "Plan", "Source", "Takeover"]

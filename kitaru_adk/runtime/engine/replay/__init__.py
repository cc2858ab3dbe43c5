"""What a replay knows: its `Plan`, its `Source`, and its `Consent`, which says what it may run unasked."""

from kitaru_adk.runtime.engine.replay.children import derived_id, plan_for_child
from kitaru_adk.runtime.engine.replay.consent import Consent, Objection
from kitaru_adk.runtime.engine.replay.plan import Live, Mode, Plan
from kitaru_adk.runtime.engine.replay.source import Source, is_acting, is_finished, is_in_doubt, is_undecided
from kitaru_adk.runtime.engine.replay.takeover import has_taken_over

__all__ = [
    "Consent",
    "Live",
    "Mode",
    "Objection",
    "Plan",
    "Source",
    "derived_id",
    "has_taken_over",
    "is_acting",
    "is_finished",
    "is_in_doubt",
    "is_undecided",
    "plan_for_child",
]

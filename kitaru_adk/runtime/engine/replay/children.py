"""How a replay starts a child: as a replay of the source's child, since a child's arguments do not cover its code."""

import dataclasses

from kitaru_adk.runtime.engine.replay.consent import Consent
from kitaru_adk.runtime.engine.replay.plan import Plan
from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord


def derived_id(parent: ExecutionRecord, slot: str) -> str:
    """The id of the child that the call in this slot starts, unless one was chosen."""
    return parent.call_key(slot)[:16]


def plan_for_child(store: Store, consent: Consent, start: CheckpointRecord) -> tuple[str, Plan] | None:
    """The source and the plan of the child that this call starts. None if it is new work, and no replay at all."""
    source = consent.source
    parent, earlier = source.history.execution, source.counterpart(start)
    original = _child_of(store, parent, earlier, start.branch)
    is_forced = consent.is_forced(earlier)
    plan = dataclasses.replace(
        source.plan,
        at=None,
        outputs_by_name={},
        outputs_by_slot={},
        live=consent.is_live(start.name) or source.plan.live,
        has_overrides=(earlier is None or earlier.key != start.key) and consent.is_reached_by_change(start),
        is_new=original is None,
    )
    if original is not None:
        calls = store.executions.checkpoints(original.number) if is_forced else []
        obstacle = consent.why_no_repair and f"was started by {parent.exec_id}, which {consent.why_no_repair}"
        plan = dataclasses.replace(plan, at=calls[0].slot if calls else None, obstacle=obstacle)
        return original.exec_id, dataclasses.replace(plan, live=(is_forced and not calls) or plan.live)
    obstacle = consent.why_not_new(start)
    if obstacle is None and earlier is not None and earlier.result is not None:
        obstacle = "started a child of that name, which has been deleted"
    if obstacle is None and not plan.mode.is_dry_run:
        return None
    return parent.exec_id, dataclasses.replace(plan, live=is_forced or plan.live, obstacle=obstacle or "is not its own")


def _child_of(
    store: Store, parent: ExecutionRecord, earlier: CheckpointRecord | None, chosen_id: str
) -> ExecutionRecord | None:
    """A start that has no result may have made its child all the same. Format 1 recorded no start at all."""
    if earlier is None:
        ids = [chosen_id]
    elif earlier.result is None:
        ids = [derived_id(parent, earlier.slot), earlier.branch]
    else:
        ids = [store.load(earlier.result)]
    return next(filter(None, (store.executions.get(exec_id) for exec_id in ids if exec_id)), None)

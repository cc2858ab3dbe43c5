"""Making the row of a new execution. None of this needs the flow's code."""

import secrets
from typing import Any

from kitaru_adk import settings, values
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime.engine.history import Recording
from kitaru_adk.runtime.engine.replay import Plan
from kitaru_adk.runtime.execution import dispatch
from kitaru_adk.runtime.execution.registry import Options
from kitaru_adk.store import Store, reachable
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus
from kitaru_adk.values import Packed


def queue_replay(store: Store, source: ExecutionRecord, at: str | None) -> ExecutionRecord:
    """Leave a replay to a worker. The source's inputs are copied as they are stored, so its flow is never imported."""
    refuse_if_running(store, source)
    plan = Plan.make(Recording.read(store, source), at, outputs={}, dry_run=False)
    # With their blobs, which go if the source is deleted meanwhile.
    needed = reachable.blobs(reachable.addresses_in(source.inputs.encode()), store.blob, set())
    inputs, reference = Packed(source.inputs, dict(needed)), store.load(source.reference)
    replay, blobs = new_execution(
        store, source.flow, reference, inputs, Options(), source.exec_id, plan, is_queued=True
    )
    queued = store.attempts.create(replay, blobs, (), settings.lease_seconds())
    assert queued is not None  # its id is 64 random bits
    store.database.sync()
    dispatch.wake(store, queued)
    return queued


def refuse_if_running(store: Store, source: ExecutionRecord) -> None:
    if store.executions.has_live_owner(source):
        raise KitaruStateError(
            f"Execution {source.exec_id} is still running, so a replay could repeat its calls. "
            "Let it finish, or cancel it first."
        )


def new_execution(
    store: Store,
    flow: str,
    reference: dict[str, Any],
    inputs: dict[str, Packed] | Packed,
    options: Options,
    source_id: str | None,
    plan: Plan | None,
    *,
    is_queued: bool,
) -> tuple[ExecutionRecord, dict[str, bytes]]:
    """Its row, and the blobs that the row names."""
    blobs = dict[str, bytes]()

    def pack(value: Any, what: str = "A flow's option") -> str:
        packed = values.pack(value, store.sealer, what, envelope=True)
        blobs.update(packed.blobs)
        return packed.text

    retries = options.retries if isinstance(options.retries, int) else None  # a policy is code
    execution = ExecutionRecord(
        exec_id=options.exec_id or secrets.token_hex(8),
        chosen=options.exec_id is not None,
        flow=flow,
        status=ExecutionStatus.QUEUED if is_queued else ExecutionStatus.RUNNING,
        started_at=store.database.now(),
        source_id=source_id,
        tags=pack(list(options.tags or ())),
        reference=pack(reference),
        options=pack({"cache": options.cache, "retries": retries, "plan": plan and vars(plan)}, "An output"),
        inputs=pack(inputs),
    )
    return execution, blobs

"""What running code can ask of its execution, and attach to it."""

from typing import Any

from kitaru_adk import values
from kitaru_adk.errors import KitaruContextError
from kitaru_adk.runtime.engine.replay import Mode
from kitaru_adk.runtime.engine.scope import current_scope


def current_execution_id() -> str | None:
    """The id of the execution that this code runs in, or None outside a flow. In a backtest, the recorded one's."""
    scope = current_scope()
    if scope and scope.mode is Mode.BACKTEST and (source := scope.attempt.source) and not source.plan.is_new:
        return source.history.execution.exec_id  # a session or a prompt that is named after it is then unchanged
    return scope.exec_id if scope else None


def idempotency_key() -> str:
    """A key that is equal on every attempt at the running checkpoint or tool call, and different for any other."""
    scope = current_scope()
    if scope is None or scope.call is None or scope.record is None or not scope.call.has_idempotency_key:
        raise KitaruContextError(
            "idempotency_key() names one recorded call, and none is running here. Call it inside a @checkpoint, or "
            "inside a tool that is recorded under checkpoint_strategy='calls', in a flow."
        )
    return scope.history.idempotency_key(scope.record)


def log(**metadata: Any) -> None:
    """Attach values to the running checkpoint, or in a flow body to the execution. A repeated name is replaced."""
    scope = current_scope()
    if scope is None:
        raise KitaruContextError("log() attaches values to an execution, and none is running. Call it inside a flow.")
    attempt = scope.attempt
    for name, value in values.with_secrets_marked(metadata).items():
        scope.metadata[name] = values.pack(
            values.Sensitive(value), attempt.journal.sealer, f"The value {name!r} given to log()"
        )
    packed = attempt.journal.pack(scope.metadata)
    if scope.record is None:
        attempt.journal.put_metadata(packed)
    else:
        scope.record.metadata = packed

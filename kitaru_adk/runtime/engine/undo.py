"""Finding the call that may have undone what a failed call depends on, as `unbook()` does for `charge()`."""

from collections.abc import Iterable

from kitaru_adk.runtime.engine.concurrency.task_names import handled_error
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.replay import Source, is_acting
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.store.records import CheckpointRecord


def find(scope: Scope, record: CheckpointRecord, *, may_act: bool) -> CheckpointRecord | None:
    """For a call that is about to run: an acting call that finished while the fatal error was being handled.

    That is a concern for the call that failed. If plain code raised the error, or the failed call now has other
    arguments, it is one for the first new call that `may_act`.
    """
    source, history = scope.attempt.source, scope.history
    if not scope.cleanups and (source is None or not source.cleanups):
        return None
    is_first_new_call = may_act and not record.attempts and handled_error() is None
    siblings = history.children.get(scope.slot, [])
    for cleanup in _acting(history, scope.cleanups):
        if _failed_before(record, cleanup) or (is_first_new_call and not _goes_on_after(cleanup, siblings)):
            return cleanup
    if source is None or record.attempts:
        return None
    return _in_source(scope, source, record, is_first_new_call and not any(map(_has_acted, siblings)))


def _in_source(scope: Scope, source: Source, record: CheckpointRecord, is_first: bool) -> CheckpointRecord | None:
    enclosing = scope.record and source.counterpart(scope.record)
    if scope.record is not None and enclosing is None:
        return None
    parent, earlier = enclosing.slot if enclosing else None, source.counterpart(record)
    if source.at is not None and (earlier is None or source.at.position < earlier.position):
        return None  # the replay does again what came before
    siblings = source.history.children.get(parent, [])
    for cleanup in _acting(source.history, source.cleanups.get(parent, ())):
        if _failed_before(earlier, cleanup) if earlier else is_first and not _goes_on_after(cleanup, siblings):
            return cleanup
    return None


def _acting(history: History, calls: Iterable[CheckpointRecord]) -> list[CheckpointRecord]:
    return [call for call in calls if any(is_acting(history, each) for each in (call, *history.descendants(call.slot)))]


def _failed_before(call: CheckpointRecord, cleanup: CheckpointRecord) -> bool:
    return bool(call.rerun) and call.position < cleanup.position


def _goes_on_after(cleanup: CheckpointRecord, siblings: list[CheckpointRecord]) -> bool:
    """Whether the work has gone on since, which took someone's answer."""
    return any(
        (call.reused or call.attempts > 1 or _has_acted(call))
        and call.task != cleanup.task
        and (call.ended_at is None or call.ended_at > (cleanup.ended_at or 0))
        for call in reversed(siblings)
    )


def _has_acted(call: CheckpointRecord) -> bool:
    return call.attempts > 0 and not call.read_only and call.kind != "model"

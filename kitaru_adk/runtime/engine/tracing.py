"""OpenTelemetry spans for attempts and checkpoints. They hold no value and no error's text, which may quote one."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final

from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.engine.call import Call
from kitaru_adk.store.records import CheckpointStatus, ExecutionRecord

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_UNTRACED: Final = contextlib.nullcontext()


@functools.cache
def _api() -> Any:
    """Not at import, or every command would pay for it."""
    from opentelemetry import trace

    return trace


@contextlib.contextmanager
def _span(name: str, exec_id: str) -> Iterator["Span"]:
    tracer, attributes = _api().get_tracer("kitaru_adk"), {"kitaru.exec_id": exec_id}
    with tracer.start_as_current_span(
        name, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield span
        except Exception as error:
            _mark_failed(span, error)
            raise


def _mark_failed(span: "Span", error: BaseException) -> None:
    span.set_status(_api().StatusCode.ERROR)
    span.set_attribute("error.type", type(error).__qualname__)


@contextlib.contextmanager
def of_attempt(execution: ExecutionRecord) -> Iterator["Span"]:
    with _span(f"flow {execution.flow}", execution.exec_id) as span:
        span.set_attributes({"kitaru.flow": execution.flow, "kitaru.attempt": execution.epoch})
        if execution.source_id is not None:
            span.set_attribute("kitaru.original_exec_id", execution.source_id)
        yield span


def note_ending(span: "Span", execution: ExecutionRecord, error: BaseException | None) -> None:
    span.set_attribute("kitaru.status", str(execution.status))
    if error is not None:
        _mark_failed(span, error)


def of_call(attempt: Attempt, call: Call) -> contextlib.AbstractContextManager[None]:
    return _call_span(attempt, call) if _api().get_current_span().is_recording() else _UNTRACED


@contextlib.contextmanager
def _call_span(attempt: Attempt, call: Call) -> Iterator[None]:
    with _span(f"checkpoint {call.name}", attempt.exec_id) as span:
        span.set_attribute("kitaru.kind", call.kind)
        try:
            yield
        finally:
            if (record := call.record) is not None:
                has_outcome = record.status == CheckpointStatus.COMPLETED or record.failure is not None
                is_reused = has_outcome and record.slot not in attempt.ran
                span.set_attributes({"kitaru.checkpoint_id": record.slot, "kitaru.reused": is_reused})

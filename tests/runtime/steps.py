"""What many of these tests say."""

import pytest
import tenacity

from kitaru_adk import KitaruExecutionError


def failure_of(start, *args, **kwargs):
    with pytest.raises(KitaruExecutionError) as caught:
        start(*args, **kwargs)
    return caught.value


def answer(executions, exec_id, value):
    """Answer the oldest pending wait, and resume."""
    executions.input(exec_id, wait=executions.pending_waits(exec_id)[0].wait_id, value=value)
    return executions.resume(exec_id)


def tries(count, **options):
    """A retry policy with no pauses."""
    return tenacity.Retrying(stop=tenacity.stop_after_attempt(count), **options)

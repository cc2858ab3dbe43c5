"""Trying again, with tenacity."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from kitaru_adk.runtime.failures import cause_chain
from kitaru_adk.runtime.options import Retries
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.values import UnstorableError

T = TypeVar("T")


async def with_retries(
    once: Callable[[], Awaitable[T]], retries: Retries, io: IOMode, may_repeat: Callable[[], bool] = lambda: True
) -> T:
    if not retries:
        return await once()
    first_errors: list[Exception] = []
    if isinstance(retries, int):
        try:
            return await once()  # setting tenacity up costs more than recording a call, so it waits for a failure
        except Exception as error:
            first_errors.append(error)
    policy = _backoff(retries) if isinstance(retries, int) else retries

    def should_retry(state: tenacity.RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        if error is not None and not (isinstance(error, Exception) and could_go_better(error) and may_repeat()):
            return False
        return policy.retry(state)

    retrying = tenacity.AsyncRetrying(
        sleep=io.sleep,
        stop=policy.stop,
        wait=policy.wait,
        retry=should_retry,
        before=policy.before,
        after=policy.after,
        before_sleep=policy.before_sleep,
        retry_error_callback=policy.retry_error_callback,
        reraise=True,
    )

    async def call() -> T:  # tenacity awaits only a coroutine function, and `once` may be a lambda
        if first_errors:
            raise first_errors.pop()
        return await once()

    result: T = await retrying(call)
    return result


def _backoff(count: int) -> tenacity.BaseRetrying:
    return tenacity.Retrying(
        stop=tenacity.stop_after_attempt(count + 1),
        wait=tenacity.wait_exponential(multiplier=0.2, max=30) + tenacity.wait_random(0, 0.2),
    )


def could_go_better(error: BaseException) -> bool:
    """False if the call took effect, and running it again would only end the same way."""
    return not any(isinstance(cause, UnstorableError) for cause in cause_chain(error).values())

"""Stopping the model calls in flight of an execution that has been cancelled. A tool is never stopped so."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from kitaru_adk.runtime import Scope
from kitaru_adk.store.attempts import WasCancelled


class ModelAborter:
    """Knows one attempt's model calls in flight."""

    def __init__(self) -> None:
        self._timers: dict[asyncio.Timeout, asyncio.AbstractEventLoop] = {}
        self.is_armed = False
        """Whether anyone may call `abort`. Only a served turn is stopped so."""

    def abort(self) -> None:
        """The execution has been cancelled in the store, so no further call can start."""
        for timer, loop in list(self._timers.items()):
            if loop is asyncio.get_running_loop() and not timer.expired():
                timer.reschedule(0)

    def around(self, scope: Scope) -> contextlib.AbstractAsyncContextManager[None]:
        """A model call runs in here. If it is aborted, the attempt stops as cancelled."""
        return self._abortable(scope) if self.is_armed else contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def _abortable(self, scope: Scope) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as timer:
                self._timers[timer] = asyncio.get_running_loop()
                try:
                    yield
                finally:
                    del self._timers[timer]
        except TimeoutError:
            if not timer.expired():
                raise
            with scope.journal.guarded():
                raise WasCancelled from None

"""Sharing a process between attempts, of which some must have it to themselves."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Final

_RECHECK_SECONDS: Final = 0.5


class ProcessLock:
    """Held by many attempts at once, or by one alone that may be what crashes its workers."""

    def __init__(self) -> None:
        self._entry_lock = asyncio.Lock()  # first come, first served, so that others cannot starve a lone attempt
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self._count = 0

    @contextlib.asynccontextmanager
    async def alone(self, is_wanted: Callable[[], Awaitable[bool]]) -> AsyncIterator[bool]:
        """Keep newcomers out, and wait until the others have left. False if it stops being wanted first."""
        async with self._entry_lock:
            while self._count and await is_wanted():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_empty.wait(), _RECHECK_SECONDS)
            yield not self._count

    @contextlib.asynccontextmanager
    async def shared(self) -> AsyncIterator[bool]:
        """Run beside other attempts, once no attempt has the process alone."""
        async with self._entry_lock:
            self._count += 1
            self._is_empty.clear()
        try:
            yield True
        finally:
            self._count -= 1
            if not self._count:
                self._is_empty.set()

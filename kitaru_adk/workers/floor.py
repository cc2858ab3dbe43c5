"""Sharing a process between attempts, of which some must have it to themselves."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Floor:
    def __init__(self) -> None:
        self._door = asyncio.Lock()  # first come, first served, so a stream of others cannot starve a lone attempt
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self._count = 0

    @contextlib.asynccontextmanager
    async def place(self, *, alone: bool) -> AsyncIterator[None]:
        async with self._door:
            if alone:
                await self._is_empty.wait()
                yield
                return
            self._count += 1
            self._is_empty.clear()
        try:
            yield
        finally:
            self._count -= 1
            if not self._count:
                self._is_empty.set()

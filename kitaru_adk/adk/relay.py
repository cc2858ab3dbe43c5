"""Yielding from a call while it runs. The call keeps a task of its own, so its scope never leaks to the reader."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Relay(Generic[T]):
    def __init__(self) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue()
        self.result: Any = None

    def send(self, item: T) -> None:
        self._items.put_nowait(item)

    async def hand_over(self, item: T) -> None:
        """`send`, then wait until the reader asks for the next, as a generator would."""
        self.send(item)
        await self._items.join()

    async def stream(self, work: Callable[[], Awaitable[Any]], *, outlives_reader: bool = False) -> AsyncGenerator[T]:
        """Yield what the work sends. Then `result` is what it returned, or its error is raised."""

        async def relayed() -> Any:
            return await work()

        task = asyncio.create_task(relayed())
        task.add_done_callback(self._items.put_nowait)
        try:
            while (item := await self._items.get()) is not task:
                yield item
                self._items.task_done()
        except BaseException as stop:
            task.add_done_callback(lambda _: task.cancelled() or task.exception())  # no one is left to hear of it
            if not (outlives_reader and isinstance(stop, GeneratorExit)):
                task.cancel()
                await asyncio.wait([task])
            raise
        self.result = task.result()

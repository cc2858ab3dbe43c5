"""One limit on the attempts of all of a worker's task queues.

The SDK takes a slot before it polls, and keeps it while a queue is empty. If idle polls counted against the limit,
quiet flows would starve a busy one. So a queue's poll counts only for that queue, and several queues may each be
given a task when there is room for only one: the activity settles that.
"""

import asyncio
import threading

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)


class Slots(CustomSlotSupplier):
    def __init__(self, limit: int) -> None:
        self._limit, self._loop = limit, asyncio.get_running_loop()
        self._polling: dict[SlotPermit, str] = {}
        self._used: set[SlotPermit] = set()
        self._changing = threading.Lock()  # the SDK calls from threads of its own
        self._freed = asyncio.Event()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while (permit := self.try_reserve_slot(ctx)) is None:
            self._freed.clear()
            await self._freed.wait()
        return permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        queue, permit = ctx.task_queue, SlotPermit()
        with self._changing:
            if len(self._used) + list(self._polling.values()).count(queue) >= self._limit:
                return None
            self._polling[permit] = queue
        return permit

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        with self._changing:
            self._polling.pop(ctx.permit, None)
            self._used.add(ctx.permit)

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        with self._changing:
            self._polling.pop(ctx.permit, None)
            self._used.discard(ctx.permit)
        self._loop.call_soon_threadsafe(self._freed.set)

"""Finding what Temporal was never told of: a lost start or signal, or an execution that parked or died elsewhere."""

import asyncio
import logging
from collections.abc import Collection

from kitaru_adk import settings
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import Store
from kitaru_adk.store.records import ExecutionRecord
from kitaru_adk.temporal import signals
from kitaru_adk.temporal.names import Names

logger = logging.getLogger("kitaru_adk")


class Sweep:
    def __init__(self, store: Store, flows: Collection[str], address: str, names: Names) -> None:
        self._store, self._flows, self._address, self._names = store, flows, address, names
        self._sightings: dict[tuple[int, int], int] = {}

    async def run(self) -> None:
        while True:
            try:
                await self._signal(await asyncio.to_thread(self._overdue))
            except KitaruBackendError as error:
                logger.warning("The search for overdue executions will be tried again. %s", error)
            await asyncio.sleep(settings.lease_seconds())

    def _overdue(self) -> list[ExecutionRecord]:
        """What has only just become due is most likely on its way."""
        before = self._store.database.now() - settings.lease_seconds() / 2
        found = self._store.executions.continuable()
        return [each for each in found if each.flow in self._flows and (each.wake_at or 0) <= before]

    async def _signal(self, overdue: list[ExecutionRecord]) -> None:
        seen = {(each.number, each.epoch): each for each in overdue}
        self._sightings = {key: count for key, count in self._sightings.items() if key in seen}
        for key, execution in seen.items():
            count = self._sightings.get(key, 0) + 1
            # A backlog is overdue too. Ever rarer signals keep it from filling Temporal's histories, and one that has
            # never run needs none: its workflow, if it has one, cannot be asleep.
            if count.bit_count() == 1:
                await signals.send(self._address, self._names, execution, only_start=execution.epoch == 0)
            self._sightings[key] = count

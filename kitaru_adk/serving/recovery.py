"""Continuing turns that no client asks for: the server is a worker for each of its apps."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator
from typing import Final

from kitaru_adk.adk.served.flows import FLOW_PREFIX
from kitaru_adk.adk.served.live import drain_all, live_turns
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.runtime import AttemptResult, Launcher
from kitaru_adk.serving.apps import Apps
from kitaru_adk.store import open_store, store_exists
from kitaru_adk.store.coordination import workers
from kitaru_adk.store.records import ExecutionRecord
from kitaru_adk.workers import polling
from kitaru_adk.workers.worker import LONGEST_PAUSE_SECONDS, Worker

logger = logging.getLogger("kitaru_adk")

_CONCURRENCY: Final = 100
"""How many turns of one app are recovered at once. Those that a client asks for are not counted."""
_LOOK_SECONDS: Final = 0.5


@contextlib.asynccontextmanager
async def recovering(apps: Apps) -> AsyncIterator[None]:
    """Recover turns in here. On the way out, every turn of this event loop is handed back."""
    apps.host.leaving.clear()
    is_over = asyncio.Event()
    task = asyncio.create_task(_Recovery(apps).run(is_over))
    try:
        yield
    finally:
        apps.host.leaving.set()
        is_over.set()
        await task
        await drain_all()


class _AppWorker(Worker):
    """Runs a turn as the server does, so that a client who comes back gets its partial events too."""

    def __init__(self, apps: Apps, app_name: str) -> None:
        served = apps.loaded[app_name]
        super().__init__(open_store(served.store), [served.flow], _CONCURRENCY, apps.host)
        self._apps = apps
        self._app_name = app_name

    async def _attempt(self, launcher: Launcher, execution: ExecutionRecord) -> AttemptResult | None:
        flow = (await self._apps.served(self._app_name)).flow  # its code may have been reloaded
        launcher = Launcher(flow, self.store, host=launcher.host)
        return await asyncio.shield(live_turns(self.store).resume(execution, launcher, contextvars.Context()).task)


class _Recovery:
    """Loads the apps that have turns to continue, and starts a worker for each app that is loaded."""

    def __init__(self, apps: Apps) -> None:
        self._apps = apps
        self._workers: dict[str, asyncio.Task[None]] = {}
        self._has_own_store: dict[str, bool] = {}
        self._retry_at: dict[str, float] = {}
        self._trouble: str | None = None

    async def run(self, is_over: asyncio.Event) -> None:
        while not self._apps.host.leaving.is_set():
            try:
                for name in await asyncio.to_thread(self._wanted):
                    await self._load(name)
                self._trouble = None
            except Exception as error:
                if self._trouble != repr(error):
                    logger.warning("The server cannot look for turns to continue, and keeps trying: %r", error)
                self._trouble = repr(error)
            for name in self._apps.loaded:
                if name not in self._workers or self._workers[name].done():
                    self._workers[name] = asyncio.create_task(self._work(name))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_over.wait(), _LOOK_SECONDS)
        await asyncio.gather(*self._workers.values())

    def _wanted(self) -> list[str]:
        """The unloaded apps with work in the default store, and those whose store only their code can tell."""
        names = self._apps.unloaded()
        for name in set(names) - self._has_own_store.keys():
            self._has_own_store[name] = self._apps.may_have_own_store(name)
        flows = {FLOW_PREFIX + name for name in names if not self._has_own_store[name]}
        busy = workers.with_work(open_store().database, flows) if flows and store_exists() else set()
        return [name for name in names if self._has_own_store[name] or FLOW_PREFIX + name in busy]

    async def _load(self, name: str) -> None:
        now = asyncio.get_running_loop().time()
        if now < self._retry_at.get(name, now):
            return
        try:
            await self._apps.served(name)
        except Exception as error:
            self._retry_at[name] = now + LONGEST_PAUSE_SECONDS
            logger.warning("App %r does not load, so its turns are left as they are: %r", name, error)

    async def _work(self, name: str) -> None:
        with contextlib.ExitStack() as stack:
            try:
                worker = await asyncio.to_thread(lambda: stack.enter_context(_AppWorker(self._apps, name)))
            except Exception as error:
                logger.warning("The turns of app %r cannot be continued yet: %s", name, error)
                await self._pause(5 if isinstance(error, KitaruBackendError) else LONGEST_PAUSE_SECONDS)
            else:
                await polling.serve(worker)

    async def _pause(self, seconds: float) -> None:
        for _ in range(int(seconds / _LOOK_SECONDS)):
            if not self._apps.host.leaving.is_set():
                await asyncio.sleep(_LOOK_SECONDS)

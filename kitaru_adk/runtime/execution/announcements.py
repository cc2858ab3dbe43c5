"""Telling `on_wait` of the waits that an attempt has opened."""

import asyncio
import inspect
import logging

from kitaru_adk import settings
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.execution import views
from kitaru_adk.runtime.sync_async import Pace, on_new_loop

logger = logging.getLogger("kitaru_adk")


async def announce(attempt: Attempt, pace: Pace) -> None:
    """Before the attempt parks, so that after a crash in between the next attempt announces them."""
    hook, store = settings.on_wait(), attempt.store
    new = {wait.wait_id for wait in attempt.waits.open.values() if not (wait.timer or wait.announced)}
    if hook is None or not new:
        return
    await attempt.commit(pace)  # whoever is told can then answer at once
    await attempt.sync(pace)
    for wait in await attempt.ask_store(pace, views.pending_waits, store, attempt.recording.execution):
        if wait.wait_id in new:
            try:
                await _call(hook, wait, pace)
            except Exception:
                logger.exception("on_wait failed for wait %r of execution %s, which is open", wait.name, wait.exec_id)


async def _call(hook: settings.OnWait, wait: views.PendingWait, pace: Pace) -> None:
    outcome = hook(wait) if pace.blocking else await asyncio.to_thread(hook, wait)
    if not inspect.iscoroutine(outcome):
        return
    if pace.blocking:
        on_new_loop(outcome)
    else:
        await outcome

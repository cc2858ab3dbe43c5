"""Ending the turns of a session that is rewound or deleted, so that none writes to it afterwards."""

import time
import weakref
from typing import Any

from google.adk.sessions.base_session_service import BaseSessionService

from kitaru_adk.adk.served.flows import session_key
from kitaru_adk.adk.served.live import live_turns
from kitaru_adk.adk.sessions import redirection
from kitaru_adk.runtime import ASYNC, current_execution_id
from kitaru_adk.settings import StoreLocation
from kitaru_adk.store import Store, open_store, served, store_exists

_stores: weakref.WeakKeyDictionary[BaseSessionService, set[StoreLocation | None]] = weakref.WeakKeyDictionary()
"""For each service that is watched, the stores that hold turns of its sessions."""


async def cancel_unfinished(store: Store, key: str, *, failed_since: float = float("inf")) -> None:
    """Cancel a session's turns, which withdraws their questions, and wait for their tools in flight.

    A turn that has failed since that time is cancelled too, or a retry would bring it back.
    """
    database, own = store.database, current_execution_id()
    for execution in reversed(await ASYNC.run(database, served.of_session, database, key)):
        is_undone = execution.status == "failed" and (execution.ended_at or 0) >= failed_since
        if (execution.ended_at is None or is_undone) and execution.exec_id != own:
            await live_turns(store).cancel(execution)
    began_at = time.monotonic()
    while any(
        execution.ended_at is not None and execution.exec_id != own
        for execution in await ASYNC.run(database, served.under_way, database, key)
    ):
        await live_turns(store).pause(began_at)


def watch_deletions(service: BaseSessionService, store: StoreLocation | None) -> None:
    """From now on, deleting a session through this service object first cancels its turns in this store."""
    if service not in _stores:
        stores = _stores[service] = set()
        delete = service.delete_session

        async def delete_session(*, app_name: str, user_id: str, session_id: str, **options: Any) -> None:
            if redirection.applies(service):  # by the class's method, which may have been patched only since
                await type(service).delete_session(service, app_name=app_name, user_id=user_id, session_id=session_id)
                return
            key = session_key(app_name, user_id, session_id)
            opened = {open_store(location) for location in stores if store_exists(location)}
            for each in opened:
                await cancel_unfinished(each, key)
            await delete(app_name=app_name, user_id=user_id, session_id=session_id, **options)
            for each in opened:
                await ASYNC.run(each.database, served.forget_session, each.database, key)

        service.delete_session = delete_session  # type: ignore[method-assign]
    _stores[service].add(store)

"""Following a served turn to its end: from its task if it runs here, and otherwise from the store."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncGenerator
from typing import Final

from google.adk.events.event import Event
from google.genai import types

from kitaru_adk.adk import internals
from kitaru_adk.adk.exchange import HandedBack, UnknownEvent
from kitaru_adk.adk.served.live import LiveTurn, live_turns
from kitaru_adk.errors import KitaruStateError, KitaruUsageError
from kitaru_adk.runtime import ASYNC, AttemptResult, Launcher, Overtaken, rebuild_error, recorded_events
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus, WaitStatus

NOTICE: Final = "kitaru_adk"
"""The key in `custom_metadata` of an event that tells a reader how the turn stands, and is in no session."""
_WAITING: Final = "This is waiting for a person's answer, and goes on once it is given."
_PAUSED: Final = "This has to wait for a while, and goes on later."
_SETTLING_SECONDS: Final = 1.0
"""How long a request to the client waits for its turn to end or park.

A reader may stop at such an event and write to the session, as ag-ui-adk does. Plain ADK would stand still then.
The wait has a limit, since the turn may need the reader to act first.
"""


class Reader:
    """One client's view of one served turn. It gets each complete event once, and continues the turn if it crashed."""

    def __init__(self, launcher: Launcher, exec_id: str, author: str) -> None:
        self._launcher = launcher
        self._store = launcher.store
        self._turns = live_turns(launcher.store)
        self._exec_id = exec_id
        self._author = author
        self._seen: set[str] = set()
        self._last: Event | None = None
        self._news_at = time.monotonic()
        self._cursor: str | None = None
        self._outcome: AttemptResult | None = None

    async def skip_to(self, event_id: str) -> None:
        """Begin after this event. `UnknownEvent` if the turn has no such event."""
        await self._execution()
        self._cursor = event_id
        try:
            later = {event.id for event in await self._recorded(event_id)}
        except KitaruUsageError as error:
            raise UnknownEvent(str(error)) from None
        for event in await self._recorded(None):
            if event.id in later:
                break
            self._seen.add(event.id)
            if event.id == event_id:
                break

    async def events(self, turn: LiveTurn | None = None) -> AsyncGenerator[Event]:
        """Until the turn ends or parks. A failed turn's error is raised. `turn` is its task, if it has just begun."""
        while True:
            if turn := turn or self._turns.get(self._exec_id):
                async with contextlib.aclosing(self._from_task(turn)) as events:
                    async for event in events:
                        yield event
            turn = None
            execution = await self._execution()
            is_owned = self._store.executions.has_live_owner(execution)  # first, so that its last events are not missed
            if not self._has_followed(execution):
                for event in await self._recorded(self._cursor):
                    self._cursor = event.id
                    if self._is_new(event):
                        yield event
            if execution.status == ExecutionStatus.CANCELLED and not is_owned:
                break
            if is_owned:
                self._stop_if_leaving()
                await self._turns.pause(self._news_at)
            elif self._store.executions.can_continue(execution):
                self._stop_if_leaving()
                turn = self._turns.resume(execution, self._launcher, contextvars.copy_context())
            else:
                break
        if notice := await self._ending(execution):
            yield notice

    async def _from_task(self, turn: LiveTurn) -> AsyncGenerator[Event]:
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        for earlier in turn.events:
            queue.put_nowait(earlier)
        if turn.task.done():
            queue.put_nowait(None)
        turn.readers.add(queue)
        try:
            while (event := await queue.get()) is not None:
                if not self._is_new(event):
                    continue
                if event.long_running_tool_ids and not event.partial:
                    await asyncio.wait([turn.task], timeout=_SETTLING_SECONDS)
                yield event
        finally:
            turn.readers.discard(queue)
        with contextlib.suppress(Overtaken):
            self._outcome = turn.task.result()

    def _is_new(self, event: Event) -> bool:
        if not event.partial:
            if event.id in self._seen:
                return False
            self._seen.add(event.id)
        self._last = event
        self._news_at = time.monotonic()
        return True

    def _has_followed(self, execution: ExecutionRecord) -> bool:
        """Whether the task has told this reader all that the store could."""
        is_done_here = self._outcome is not None and self._outcome.execution is execution
        return is_done_here and self._last is not None and execution.status == ExecutionStatus.COMPLETED

    async def _execution(self) -> ExecutionRecord:
        if self._outcome is not None and self._outcome.execution.ended_at and self._outcome.execution.owner is None:
            return self._outcome.execution
        execution = await ASYNC.run(self._store.database, self._store.executions.get, self._exec_id)
        if execution is None:
            raise KitaruStateError(f"The turn {self._exec_id} has been deleted from the store.")
        if execution.taken_over_by is not None:  # a replay has repaired it
            execution = await ASYNC.run(self._store.database, self._launcher.last_to_take_over, execution)
            self._exec_id, self._cursor = execution.exec_id, None
        return execution

    async def _recorded(self, after: str | None) -> list[Event]:
        return await ASYNC.run(self._store.database, recorded_events, self._store, self._exec_id, after)

    def _stop_if_leaving(self) -> None:
        if self._launcher.host.leaving.is_set():
            raise HandedBack(
                f"The server is shutting down, and turn {self._exec_id} has not ended. Send the same request again."
            )

    async def _ending(self, execution: ExecutionRecord) -> Event | None:
        """The event that says why the stream ends, unless ADK's own last event does."""
        store, outcome = self._store, self._outcome
        if execution.status == ExecutionStatus.FAILED:
            if outcome is not None and outcome.error is not None and outcome.execution.epoch == execution.epoch:
                raise outcome.error
            raise rebuild_error(await ASYNC.run(store.database, store.load, execution.failure))
        if execution.status == ExecutionStatus.COMPLETED:
            return None
        notice = Event(
            invocation_id=self._last.invocation_id if self._last else "",
            author=self._author,
            custom_metadata={NOTICE: {"turn_id": self._exec_id, "status": str(execution.status)}},
        )
        if execution.status == ExecutionStatus.CANCELLED:
            notice.error_code = internals.ABORTED
            notice.error_message = "The turn was cancelled."
            return notice
        waits = await ASYNC.run(store.database, store.executions.waits, execution.number)
        untold = [wait for wait in waits if wait.status == WaitStatus.PENDING and not wait.stands_for]
        if not untold:
            return None
        # The question is the operator's, and may quote a policy, so the client is not shown it.
        text = _PAUSED if all(wait.timer for wait in untold) else _WAITING
        notice.content = types.Content(role="model", parts=[types.Part(text=text)])
        return notice

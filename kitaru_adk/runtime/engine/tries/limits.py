"""Waiting for a turn under a rate limit: where the call stands, or parked. The store says whose turn it is."""

import asyncio
import bisect
import contextlib
import contextvars
import logging
import secrets
import time
import weakref
from collections.abc import Iterator
from typing import Final, NoReturn

from kitaru_adk.runtime.engine.call import Call
from kitaru_adk.runtime.engine.scope import Scope
from kitaru_adk.runtime.host import wake
from kitaru_adk.runtime.interruptions import Interruption, Parked
from kitaru_adk.runtime.options import RateLimit
from kitaru_adk.runtime.sync_async import IOMode, blocked_loops, running_loop
from kitaru_adk.store.coordination import limits

logger = logging.getLogger("kitaru_adk")

PATIENCE_SECONDS: Final = 61.0
"""A script waits this long without parking: one window of the usual length, and a little."""
WORKER_PATIENCE_SECONDS: Final = 2.0
"""A worker has other executions to run."""
SETTLING_SECONDS: Final = 0.5
"""For this long after it was last seen at work, an attempt does not park: its next call may be about to start."""
_POLL_SECONDS: Final = 0.05
_CHECK_SECONDS: Final = 1.0
_ALLOWANCE_SECONDS: Final = 0.05

_held: contextvars.ContextVar[tuple["Place", ...]] = contextvars.ContextVar("kitaru_adk.places", default=())
_lines: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[tuple[str, str], list["Place"]]]
_lines = weakref.WeakKeyDictionary()
"""Each event loop's waiters, by store and limit and in order. Only the first of a line polls the store."""


def is_under_limit() -> bool:
    """Whether the running code has a place under a rate limit."""
    return bool(_held.get())


def note_tokens(tokens: int) -> None:
    """A model has used these tokens. They count once against each limit that the running code is under."""
    for place in {place.limit.name: place for place in _held.get()}.values():
        place.tokens = (place.tokens or 0) + tokens


class Place:
    """One try's place under a limit. `CallRun` calls `take`, `confirm`, `occupied` and, whatever happened, `leave`."""

    def __init__(self, limit: RateLimit, scope: Scope, call: Call, io: IOMode, *, is_retry: bool) -> None:
        assert scope.slot is not None
        self.limit = limit
        self.tokens: int | None = None
        self._scope = scope
        self._io = io
        self._database = scope.journal.store.database
        self._applicant = limits.Applicant(
            limit=limit,
            lease=scope.journal.lease,
            slot=scope.slot,
            key=secrets.token_hex(16),
            tokens=call.expected_tokens() if limit.tokens is not None else 0,
            allowance=_ALLOWANCE_SECONDS,
            is_retry=is_retry,
            # Or it would wait for the end of the call that it is part of.
            has_place=any(outer.limit.name == limit.name for outer in _held.get()),
        )
        self._standing = limits.Standing(may_start=False)
        self._arrived_at = self._looked_at = time.monotonic()
        self._started_at: float | None = None
        self._woken = None if io.blocking else asyncio.Event()

    async def take(self) -> None:
        """Return once it is the call's turn, or park the execution until then."""
        await self._look()
        if not self._standing.may_start and not await self._wait():
            await self._park()
        self._applicant.has_place = True
        self._scope.in_flight.busy_at = time.monotonic()

    async def confirm(self) -> None:
        """Just before the call runs. If it has been held up since its turn came, its start is counted anew."""
        while not self._standing.may_start or time.monotonic() > self._looked_at + self._applicant.allowance:
            if self._standing.may_start:
                self._applicant.allowance *= 2
            else:
                await self._io.sleep(min(self._standing.seconds, _CHECK_SECONDS))
            await self._look()

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        """Around the call itself."""
        token = _held.set((*_held.get(), self))
        self._started_at = self._database.now()
        try:
            yield
        finally:
            _held.reset(token)

    async def leave(self, *, counts: bool) -> None:
        """Let the next call in. One that was parked as it waited keeps its place in the queue."""
        scope = self._scope
        if not self._applicant.has_place and scope.attempt.lifecycle.parking:
            return
        arguments = self._database, self._applicant, self._started_at if counts else None, self.tokens
        with contextlib.suppress(Interruption):  # the place ends with the attempt in any case
            try:
                called_up = await scope.journal.ask_store(self._io, limits.settle, *arguments)
            except asyncio.CancelledError:  # while the store was busy; the flow may go on for long
                await scope.journal.ask_store(self._io, limits.settle, *arguments)
                raise
            scope.in_flight.busy_at = time.monotonic()
            _wake_first(self._line())
            await self._tell(called_up)

    async def _look(self) -> None:
        def look() -> limits.Standing:
            self._looked_at = time.monotonic()
            return limits.apply(self._database, self._applicant)

        self._standing = await self._scope.journal.ask_store(self._io, look)
        await self._tell(self._standing.called_up)

    async def _tell(self, called_up: list[int]) -> None:
        journal = self._scope.journal
        for number in called_up:
            if number == journal.lease.number:
                continue
            if parked := await journal.ask_store(self._io, limits.wake, self._database, number):
                if self._io.blocking:
                    wake(journal.store, parked)
                else:
                    await asyncio.to_thread(contextvars.Context().run, wake, journal.store, parked)

    def _line(self) -> list["Place"]:
        if self._io.blocking:
            return []
        lines = _lines.setdefault(asyncio.get_running_loop(), {})
        return lines.setdefault((self._database.location, self.limit.name), [])

    async def _wait(self) -> bool:
        """False if the call is to wait no longer here."""
        scope, outer = self._scope, self._scope.parent
        assert outer is not None
        line = [] if self._applicant.has_place else self._line()
        bisect.insort(line, self, key=lambda place: place._standing.number)
        try:
            while not self._standing.may_start:
                scope.attempt.lifecycle.check()
                if scope.attempt.lifecycle.was_aborted or not outer.admits_calls or self._should_park():
                    return False
                await self._pause(self._until_next_look() if line[0] is self else _CHECK_SECONDS)
                if line[0] is self:
                    await self._look()
            return True
        finally:
            scope.in_flight.idle.discard(scope)
            line.remove(self)
            _wake_first(line)

    def _until_next_look(self) -> float:
        standing = self._standing
        return min(max(standing.seconds, standing.rounds * _POLL_SECONDS) or _POLL_SECONDS, _CHECK_SECONDS)

    async def _pause(self, seconds: float) -> None:
        if self._woken is None:
            time.sleep(seconds)
            return
        timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
            self._woken.clear()

    def _should_park(self) -> bool:
        """Whether the wait is long, and the attempt has nothing else to do."""
        scope, in_flight, standing, now = self._scope, self._scope.in_flight, self._standing, time.monotonic()
        if self._applicant.has_place or self._applicant.is_retry or not scope.may_park:
            return False  # a retry would forget its count of tries
        waited = now - self._arrived_at
        holds_up_a_loop = bool(blocked_loops()) or (self._io.blocking and running_loop() is not None)
        if holds_up_a_loop and standing.rounds and waited > WORKER_PATIENCE_SECONDS and not self._is_alone():
            return True  # the call whose end it waits for may be on that loop
        is_on_worker = scope.host.kind == "worker"
        patience = WORKER_PATIENCE_SECONDS if is_on_worker else PATIENCE_SECONDS
        is_long = self._looked_at + standing.seconds - now > patience
        if standing.rounds:  # no one knows when the running calls will end
            is_long = is_long or waited > patience or (is_on_worker and standing.rounds > 1)
        if not is_long:
            in_flight.idle.discard(scope)
            return False
        in_flight.idle.add(scope)
        if scope.attempt.lifecycle.parking:
            return True
        if now < in_flight.busy_at + SETTLING_SECONDS:
            return False
        if in_flight.are_all_idle():
            return True
        in_flight.busy_at = now
        return False

    def _is_alone(self) -> bool:
        return self._scope.in_flight.running <= set(self._scope.lineage())

    async def _park(self) -> NoReturn:
        scope, outer = self._scope, self._scope.parent
        assert outer is not None
        if outer.failures.has_failed or scope.attempt.lifecycle.was_aborted:
            raise Parked  # no one waits for this call any more
        if scope.host.kind == "script" and scope.interruption is None and not scope.attempt.lifecycle.over:
            logger.warning(
                "Execution %s parks until its turn under the rate limit %r. A worker, or wait() on its handle, "
                "continues it then.",
                scope.exec_id,
                self.limit.name,
            )
        raise await scope.park_after_others(self._io)


def _wake_first(line: list[Place]) -> None:
    if line and (woken := line[0]._woken) is not None:
        woken.set()

"""Turns on one session run one at a time, in order of arrival.

A persistent session's queue is in the store, for all processes. A waiter writes once, to join it. After that it sleeps
until a turn ahead of it in this process wakes it, and reads the store often only while none is.
"""

import asyncio
import bisect
import contextlib
import contextvars
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, Self

from kitaru_adk.background import PerProcess
from kitaru_adk.errors import KitaruStateError
from kitaru_adk.runtime import ASYNC, Interruption, Scope, blocked_loops
from kitaru_adk.store.coordination.turn_queue import QueuedTurn

_POLL_SECONDS: Final = 0.02
_CHECK_SECONDS: Final = 1.0
"""How soon a sleeping waiter notices that it was cancelled, or that the turn ahead of it will never end."""


@dataclass(frozen=True)
class Queue:
    """Where the turns on one session line up."""

    name: str
    session_id: str = field(compare=False)
    unfinished: list[QueuedTurn] | None = field(default=None, compare=False)
    """For a session that only this process has: the turns that left before their end. Otherwise the store has them."""


@dataclass(eq=False)
class _Ticket:
    locks: "TurnLocks"
    queue: Queue
    turn: QueuedTurn
    loop: asyncio.AbstractEventLoop
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    is_held: bool = False


class _Lines:
    """This process's tickets, by queue and in order."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self._lines: dict[tuple[str, str], list[_Ticket]] = {}
        self._lock = threading.Lock()

    def join(self, ticket: _Ticket) -> None:
        with self._lock:
            bisect.insort(self._lines.setdefault(_key(ticket), []), ticket, key=lambda other: other.turn.number)

    def leave(self, ticket: _Ticket) -> None:
        with self._lock:
            line = self._lines[_key(ticket)]
            line.remove(ticket)
            if not line:
                del self._lines[_key(ticket)]
                return
            with contextlib.suppress(RuntimeError):  # its loop has been closed
                line[0].loop.call_soon_threadsafe(line[0].woken.set)

    def ahead_of(self, ticket: _Ticket) -> list[_Ticket]:
        with self._lock:
            return list(itertools.takewhile(lambda other: other is not ticket, self._lines.get(_key(ticket), ())))

    def waiting_inside(self, holder: "TurnLocks") -> list[_Ticket]:
        with self._lock:
            waiting = [ticket for line in self._lines.values() for ticket in line if not ticket.is_held]
        return [ticket for ticket in waiting if holder in ticket.locks.enclosing()]


def _key(ticket: _Ticket) -> tuple[str, str]:
    is_stored = ticket.queue.unfinished is None
    return ticket.locks.scope.journal.store.database.location if is_stored else "", ticket.queue.name


_lines: Final = PerProcess(_Lines)
_current: contextvars.ContextVar["TurnLocks | None"] = contextvars.ContextVar("kitaru_adk.turn_locks", default=None)


class TurnLocks:
    """The locks of one turn, which it holds until it leaves this context. A turn inside it shares them."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.is_finished = False
        """All that the turn did is in the session. If not, its place in the queue tells the next turn to look."""
        self._outer = _current.get()
        self._tickets: dict[Queue, _Ticket] = {}

    async def __aenter__(self) -> Self:
        self._token = _current.set(self)
        return self

    async def __aexit__(self, *error: object) -> None:
        _current.reset(self._token)
        for queue in list(self._tickets):
            await self.release(queue, is_finished=self.is_finished)

    def enclosing(self) -> Iterator["TurnLocks"]:
        """Its own, then those of each turn that it runs inside."""
        locks: TurnLocks | None = self
        while locks is not None:
            yield locks
            locks = locks._outer

    def holds(self, queue: Queue) -> bool:
        """Whether it has this lock, or a turn around it has."""
        return any(queue in locks._tickets and locks._tickets[queue].is_held for locks in self.enclosing())

    async def acquire(self, queue: Queue, slot: str) -> list[QueuedTurn]:
        """Wait for every turn that came earlier. Returns those of them that ended without finishing."""
        while not self.holds(queue):
            ticket = await self._join(queue, slot)
            if (unfinished := await self._wait(ticket)) is not None:
                ticket.is_held = True
                return unfinished
            _lines.get().leave(self._tickets.pop(queue))  # its lease ran out for a while, and it lost its place
        return []

    async def forget(self, queue: Queue, turn: QueuedTurn) -> None:
        """An unfinished turn has been seen to."""
        journal = self.scope.journal
        if queue.unfinished is None:
            await journal.ask_store(ASYNC, journal.store.turn_queue.remove, queue.name, turn)
        else:
            queue.unfinished.remove(turn)

    async def release(self, queue: Queue, *, is_finished: bool) -> None:
        """Let the next turn go on."""
        journal = self.scope.journal
        if (ticket := self._tickets.pop(queue, None)) is None:
            return
        is_finished = is_finished or not ticket.is_held
        try:
            if queue.unfinished is None:
                leave = journal.store.turn_queue.remove if is_finished else journal.store.turn_queue.leave_unfinished
                with contextlib.suppress(Interruption):  # the lock ends with the attempt in any case
                    try:
                        await journal.ask_store(ASYNC, leave, queue.name, ticket.turn)
                    except asyncio.CancelledError:  # while the store was busy; the flow may go on for long
                        await journal.ask_store(ASYNC, leave, queue.name, ticket.turn)
                        raise
            elif not is_finished:
                queue.unfinished.append(ticket.turn)
        finally:
            _lines.get().leave(ticket)

    async def _join(self, queue: Queue, slot: str) -> _Ticket:
        journal, lines, loop = self.scope.journal, _lines.get(), asyncio.get_running_loop()

        def join() -> _Ticket:  # all in one step, so that a cancellation leaves no row without its ticket
            if queue.unfinished is None:
                turn = journal.store.turn_queue.join(queue.name, journal.lease, slot)
            else:
                turn = QueuedTurn(next(lines.numbers), journal.lease.number, journal.lease.epoch, slot)
            ticket = self._tickets[queue] = _Ticket(self, queue, turn, loop)
            lines.join(ticket)
            return ticket

        return await journal.ask_store(ASYNC, join) if queue.unfinished is None else join()

    async def _wait(self, ticket: _Ticket) -> list[QueuedTurn] | None:
        journal, queue = self.scope.journal, ticket.queue
        while True:
            ticket.woken.clear()
            ahead = _lines.get().ahead_of(ticket)
            if queue.unfinished is None:
                place = await journal.ask_store(
                    ASYNC, journal.store.turn_queue.place, queue.name, journal.lease, ticket.turn
                )
                if place is None or place.is_first:
                    return place and place.unfinished
            elif not ahead:
                return list(queue.unfinished)
            self._refuse_to_wait_for_ever(ticket, ahead)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS if ahead else _POLL_SECONDS):
                    await ticket.woken.wait()

    def _refuse_to_wait_for_ever(self, ticket: _Ticket, ahead: list[_Ticket]) -> None:
        scope, cause = self.scope, None
        parked = {stalled.slot for stalled in scope.in_flight.stalled}
        if any(other.locks.scope.root is scope.root and other.turn.slot in parked for other in ahead):
            raise scope.park()  # that turn parks only once the calls around this one have ended
        if any(other.loop in blocked_loops() for other in ahead):
            cause = (
                "an earlier turn on it runs on the event loop that this blocking call has stopped. "
                "In async code use `await flow.run_async(...)` and `await runner.run(...)`"
            )
        elif self._outer is not None and self._is_awaited_by(ahead):
            cause = (
                "it runs inside a tool, and the turn that has the session is waiting for that tool's turn to end. "
                "Give the inner turn a session of its own"
            )
        if cause is not None:
            where = f"Execution {scope.exec_id} would wait for ever for session {ticket.queue.session_id!r}"
            raise scope.refuse(KitaruStateError(f"{where}: {cause}."))

    def _is_awaited_by(self, ahead: list[_Ticket]) -> bool:
        """Whether these turns wait, through the turns inside their tools, for one that this turn is inside."""
        lines, own, awaited = _lines.get(), set(self.enclosing()), [ticket.locks for ticket in ahead]
        for locks in awaited:
            for inner in lines.waiting_inside(locks):
                awaited.extend(other.locks for other in lines.ahead_of(inner) if other.locks not in awaited)
        return not own.isdisjoint(awaited)

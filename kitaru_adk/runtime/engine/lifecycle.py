"""How far an attempt has come, and what has stopped it."""

import asyncio
from dataclasses import dataclass

from kitaru_adk.errors import KitaruBackendError, KitaruError, KitaruStateError
from kitaru_adk.runtime.interruptions import Abandoned, Cancelled, Interruption, Parked, Refused
from kitaru_adk.runtime.sync_async import running_loop
from kitaru_adk.store.attempts import Superseded, WasCancelled
from kitaru_adk.store.database import MissingKey


class Lifecycle:
    """The one owner of an attempt's flags. Others read them, and change them only through its methods.

    The flags only move forward: running, `over`, `closed`. An interruption is remembered, so one that the flow's code
    swallows still decides how the attempt ends.
    """

    def __init__(self, exec_id: str) -> None:
        self.exec_id = exec_id
        self.interruption: Interruption | None = None
        self.was_handed_back = False
        """It parks because its host is shutting down, and so goes back into the queue."""
        self.over = False
        """The body has returned or raised. Calls in flight may finish, and no other may start."""
        self.closed = False
        """Its last commit has been made."""
        self.was_aborted = False
        """Its host has cancelled it, so the calls in flight are cancelled too, and left as after a crash."""
        self.cancelled_by_flow: set[asyncio.Task[object]] = set()
        """While it unwinds: the tasks that had been cancelled before it began to, and those that have timed out."""

    @property
    def parking(self) -> bool:
        return isinstance(self.interruption, Parked)

    @property
    def unwinding(self) -> bool:
        """The runtime is stopping the body, and the calls in flight can still be recorded."""
        return self.interruption is not None and not self.abandoned

    @property
    def abandoned(self) -> bool:
        return isinstance(self.interruption, Abandoned)

    def hand_back(self) -> None:
        self.was_handed_back = True

    def abort(self) -> None:
        self.was_aborted = True

    def end_body(self) -> None:
        self.over = True

    def close(self) -> None:
        self.closed = True

    def interrupt(self, interruption: Interruption) -> Interruption:
        """Remember an interruption, and return the one to raise. Any other outranks parking."""
        if self.interruption is None and (loop := running_loop()) is not None:
            self.cancelled_by_flow = {task for task in asyncio.all_tasks(loop) if task.cancelling()}
        if self.interruption is None or self.parking:
            self.interruption = interruption
        return self.interruption

    def check(self) -> None:
        """Raise what has stopped the attempt, if it is anything but parking."""
        if self.interruption is not None and not self.parking:
            raise self.interruption
        if self.closed:
            raise Parked

    def guarded(self, refusal: type[KitaruError] = KitaruStateError) -> "_Guard":
        """Keep the store's troubles out of the flow's error handling: they are no outcome of any call."""
        return _Guard(self, refusal)

    def stop_for(self, error: BaseException, refusal: type[KitaruError] = KitaruStateError) -> None:
        """If the error is one of the store's troubles, raise the interruption that it means."""
        if isinstance(error, WasCancelled):
            raise self.interrupt(Cancelled()) from None
        if isinstance(error, Superseded):
            raise self.interrupt(Abandoned(superseded(self.exec_id))) from None
        # A worker tries an abandoned execution again, and without a key would repeat its call each time.
        if isinstance(error, KitaruBackendError) and not isinstance(error, MissingKey):
            raise self.interrupt(Abandoned(error)) from None
        if isinstance(error, (refusal, MissingKey)):
            raise self.interrupt(Refused(error)) from None


@dataclass(slots=True)
class _Guard:
    """A class, since a generator would cost more than most of what it guards."""

    lifecycle: Lifecycle
    refusal: type[KitaruError]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.lifecycle.stop_for(error, self.refusal)


class Overtaken(KitaruStateError):
    """Another process has the execution now."""


def superseded(exec_id: str) -> KitaruStateError:
    return Overtaken(
        f"Execution {exec_id} was taken over by another process after this one's lease ran out. "
        "This one has stopped and written nothing since; follow the execution with its handle or the CLI."
    )

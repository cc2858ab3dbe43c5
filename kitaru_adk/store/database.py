"""What the store's operations need from a database. Each dialect provides it."""

import threading
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final, Protocol, TypeVar

from kitaru_adk.errors import KitaruBackendError, KitaruStateError

T = TypeVar("T")

LOCK_TIMEOUT_SECONDS: Final = 10.0


class Busy(Exception):
    """The operation would have had to wait, and did nothing. Raised only on a thread that `must_not_wait`."""


class MissingKey(KitaruBackendError):
    """The store has no key to seal with, and none is configured. Unlike its other troubles, this one does not pass."""


def unstorable_name(location: str, error: UnicodeEncodeError) -> KitaruBackendError:
    return KitaruBackendError(
        f"The store {location} cannot take a name or id that holds {error.object[error.start]!r}, which is half of a "
        "surrogate pair. Decode the text properly where it enters the program."
    )


def no_store(location: str) -> KitaruStateError:
    return KitaruStateError(
        f"There is no store at {location}. The first flow to run creates it; "
        "if yours is elsewhere, name it with --store or $KITARU_ADK_STORE."
    )


def marks(items: Sized) -> str:
    """The placeholders of an `IN` list or a row."""
    return ", ".join("?" * len(items))


class _ThreadState(threading.local):
    must_not_wait = False


this_thread: Final = _ThreadState()


class Cursor(Protocol):
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Transaction(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Cursor:
        """Run one statement, with `?` for each parameter."""

    def send(self, sql: str, parameters: Sequence[Any], /) -> object:
        """`execute` a write that gives no rows. It may go out, and fail, only with the next statement or the commit."""

    def hold(self, name: str) -> None:
        """Wait for any other write that holds this name, and hold it until the commit. Do so before reading.

        Take names in this order: a signer's request, an execution, a run, a bucket, a call.
        """


class Database(Protocol):
    location: str
    commits: int
    """How many writes this process has committed."""
    flushed: int
    """How many of them are known to be on disk."""
    up_since: float
    """When its server last started. No one could renew a lease while it was down."""
    threads: ThreadPoolExecutor | None
    """Where an event loop runs the operations, if all of them wait. Otherwise it tries again when they are `Busy`."""
    riders: set[Callable[[Transaction], None]]
    """Writes that the next commit takes along, whatever it is for. Each may be run more than once."""
    next_number: str
    """SQL for a new execution's number: one that no execution has had, deleted or not."""

    @property
    def owner(self) -> int:
        """This process's name in the `owner` column."""

    def read(self, operation: Callable[[Transaction], T]) -> T: ...

    def write(self, operation: Callable[[Transaction], T], *, routine: bool = False) -> T:
        """Commit the operation as one transaction. It survives the process, and after `flush` a power cut.

        It may be run again, but is committed once. Other writes may run beside it: see `hold`.
        A `routine` write is upkeep, which the crash harness does not count.
        """

    def write_alone(self, operation: Callable[[Transaction], T]) -> T:
        """`write`, with no other write beside it. Every writer waits meanwhile, so keep it short."""

    def flush(self) -> None:
        """Put every commit so far on disk."""

    def flush_soon(self) -> Future[None]:
        """`flush` on another thread, shared with whoever else is asking."""

    def start_flush(self) -> None:
        """`flush_soon`, for a caller that has other work to do before it needs the outcome.

        It stands still for a fraction of a millisecond at most, so that the other thread can begin at once.
        """

    def let_flush_end(self) -> None:
        """Stand still for a fraction of a millisecond at most, so that a flush that has ended can say so."""

    def purge(self) -> None:
        """Drop the earlier versions of erased rows, as far as the database can. It may wait for other readers."""

    def vacuum(self) -> None:
        """`purge` for every table, and give back what space can be given without holding writers up."""

    def integrity_problems(self) -> list[str] | None:
        """What the database's own check finds. None if it has none."""

    def now(self) -> float:
        """The clock that leases and waits are measured by."""

    def is_dead(self, owner: int) -> bool:
        """Whether that process is known to have ended."""

    def is_here(self, owner: int) -> bool:
        """Whether that process is on this machine, and so has the same `time.monotonic()`."""

    def stored_key(self, create: bool) -> bytes:
        """The key that seals secrets when none is configured."""

    def needs_reopening(self) -> bool: ...

    def locked_error(self) -> Exception: ...

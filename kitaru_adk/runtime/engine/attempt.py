"""One run of a flow body: what it knows, whether it has been interrupted, and the calls that it has in flight."""

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Final, TypeVar

from kitaru_adk import hints
from kitaru_adk.errors import KitaruBackendError, KitaruDivergenceError, KitaruError, KitaruStateError
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.journal import Journal
from kitaru_adk.runtime.engine.replay import Source
from kitaru_adk.runtime.engine.waits import Waits
from kitaru_adk.runtime.interruptions import Abandoned, Cancelled, Interruption, Parked, Refused
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store import Store
from kitaru_adk.store.attempts import Superseded, WasCancelled
from kitaru_adk.store.database import MissingKey
from kitaru_adk.store.records import CheckpointRecord, Value
from kitaru_adk.values import View

if TYPE_CHECKING:
    from kitaru_adk.runtime.engine.scope import Scope

T = TypeVar("T")

POLL_SECONDS: Final = 0.005


class Attempt:
    def __init__(self, store: Store, history: History, source: Source | None, cache: bool | timedelta) -> None:
        self.store, self.history, self.source, self.cache = store, history, source, cache
        self.exec_id = history.execution.exec_id
        self.journal = Journal(store, history)
        self.waits = Waits(store, history, self.journal, source)
        self.metadata: dict[str, Any] = {}
        self.listener: Callable[[Any], None] | None = None
        """Is given each event as it happens, if someone is streaming the flow."""
        self.leaving: threading.Event | None = None
        """Set when its worker is shutting down."""
        self.was_handed_back = False
        self.interruption: Interruption | None = None
        self.over = False
        """The body has returned or raised. Calls in flight may finish, and no other may start."""
        self.closed = False
        self.in_flight: set[Scope] = set()
        self.stalled: set[Scope] = set()
        """Calls in flight that are being unwound, because something inside them has parked."""
        self.ran: set[str] = set()
        self.skipped: list[CheckpointRecord] = []
        """Checkpoints nested in one that was answered whole, so that their calls were never made."""
        self.cache_occurrences: dict[str, dict[str, int]] = collections.defaultdict(dict)
        """By key, the slots that have it, numbered."""
        for record in history.checkpoints.values():
            self.cache_occurrences[record.key][record.slot] = len(self.cache_occurrences[record.key])
        self._cache_sources: dict[int, History] = {}
        self._companions: dict[Callable[[Any], Any], Any] = {}
        self._unflushed = 0
        self._queues: dict[asyncio.AbstractEventLoop, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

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

    @property
    def is_dry_run(self) -> bool:
        return self.source is not None and self.source.plan.dry_run

    def note_reuse(self, record: CheckpointRecord) -> None:
        self.skipped.extend(self.history.descendants(record.slot))

    def find_cached(self, cache_key: str, since: float) -> tuple[History, CheckpointRecord] | None:
        found = self.store.executions.cached(cache_key, since=since, outside=self.history.execution.number)
        if found is None:
            return None
        execution, record = found
        known = self._cache_sources.get(execution.number)
        seen = known.checkpoints.get(record.slot) if known else None
        if known is None or seen is None or seen.ended_at != record.ended_at:  # it may still be running
            known = self._cache_sources[execution.number] = History.read(self.store, execution)
        return known, record

    def companion(self, kind: Callable[["Attempt"], T]) -> T:
        """The one object of this kind that lives as long as the attempt."""
        found: T = self._companions.get(kind) or self._companions.setdefault(kind, kind(self))
        return found

    def interrupt(self, interruption: Interruption) -> Interruption:
        """Remember an interruption, and return the one to raise. Any other outranks parking."""
        if self.interruption is None or self.parking:
            self.interruption = interruption
        return self.interruption

    def diverge(self, what: str, advice: str) -> Interruption:
        replay = hints.command(self.store, "replay", self.exec_id)
        message = (
            f"execution {self.exec_id} cannot resume: {what}. Nothing was run. "
            f"{advice}, or start from the recorded results with `{replay}`."
        )
        return self.interrupt(Refused(KitaruDivergenceError(message, exec_id=self.exec_id)))

    def check(self) -> None:
        """Raise what has stopped the attempt, if it is anything but parking."""
        if self.interruption is not None and not self.parking:
            raise self.interruption
        if self.closed:
            raise Parked

    def guarded(self, refusal: type[KitaruError] = KitaruStateError) -> "_Guard":
        """Keep the store's troubles out of the flow's error handling: they are no outcome of any call."""
        return _Guard(self, refusal)

    async def ask_store(self, io: IOMode, operation: Callable[..., T], *arguments: Any) -> T:
        with self.guarded():
            return await io.run(self.store.database, operation, *arguments)

    async def load(self, io: IOMode, value: Value | None, view: View = View.EXACT) -> Any:
        return None if value is None else await self.ask_store(io, self.store.load, value, view)

    async def commit(
        self,
        io: IOMode,
        starting: CheckpointRecord | None = None,
        *,
        ending: CheckpointRecord | None = None,
        durable: bool = True,
    ) -> None:
        """Commit what the journal holds. What is `durable` will be on disk by the next `flush`."""
        if self.closed:
            raise Parked
        await self.ask_store(io, self.journal.commit, starting, ending)
        if durable:
            self._unflushed = self.store.database.commits
            if not io.blocking:
                self.store.database.start_flush()  # the disk works while ADK prepares the next call

    async def flush(self, io: IOMode) -> None:
        if self.store.database.flushed < self._unflushed:
            with self.guarded():
                await io.flush(self.store.database, self._unflushed)

    async def flush_in_order(self, io: IOMode) -> None:
        """`flush`, for a call that has ended. One that finds the disk synced must not overtake those that wait."""
        commits = self._unflushed
        async with contextlib.nullcontext() if io.blocking else self._queues[asyncio.get_running_loop()]:
            with self.guarded():
                await io.flush(self.store.database, commits)

    def flush_before_acting(self) -> None:
        """A killed owner may have left commits unsynced. Sync before acting on them."""
        self._unflushed = self.store.database.commits

    async def wait_for_calls(self, io: IOMode) -> None:
        """Wait for the calls in flight, but for those that are only waiting to be unwound."""
        while self.in_flight - self.stalled and not self.abandoned:
            await io.sleep(POLL_SECONDS)


@dataclass(slots=True)
class _Guard:
    """A class, since a generator would cost more than most of what it guards."""

    attempt: Attempt
    refusal: type[KitaruError]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        attempt = self.attempt
        if isinstance(error, WasCancelled):
            raise attempt.interrupt(Cancelled()) from None
        if isinstance(error, Superseded):
            raise attempt.interrupt(Abandoned(superseded(attempt.exec_id))) from None
        # A worker tries an abandoned execution again, and without a key would repeat its call each time.
        if isinstance(error, KitaruBackendError) and not isinstance(error, MissingKey):
            raise attempt.interrupt(Abandoned(error)) from None
        if isinstance(error, (self.refusal, MissingKey)):
            raise attempt.interrupt(Refused(error)) from None


class Overtaken(KitaruStateError):
    """Another process has the execution now."""


def superseded(exec_id: str) -> KitaruStateError:
    return Overtaken(
        f"Execution {exec_id} was taken over by another process after this one's lease ran out. "
        "This one has stopped and written nothing since; follow the execution with its handle or the CLI."
    )

"""A thread that syncs on behalf of event loops. All who ask while it is busy share its next sync."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Final

_IDLE_SECONDS: Final = 5.0
_HANDOVER_SECONDS: Final = 0.0003


class Flusher:
    """The thread needs the GIL before and after a sync, and a busy event loop would keep that from it for 5 ms."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_running = self._is_requested = False
        self._next: Future[None] | None = None
        self._begun, self._syncing = threading.Lock(), threading.Lock()

    def start(self, flush: Callable[[], None]) -> None:
        """Have a sync made, and if the thread is idle, let go of the GIL until it has begun."""
        is_idle = not (self._is_requested or self._syncing.locked())
        with self._lock:
            self._ask(flush)
        if is_idle:
            self._begun.acquire(timeout=_HANDOVER_SECONDS)

    def let_end(self) -> None:
        """Let go of the GIL until the sync that is under way has ended, if that is at once."""
        if self._syncing.acquire(timeout=_HANDOVER_SECONDS):
            self._syncing.release()

    def request(self, flush: Callable[[], None]) -> Future[None]:
        """The outcome of the next sync to begin."""
        with self._lock:
            if self._next is None:
                self._next = Future()
                self._next.set_running_or_notify_cancel()  # it is shared, so no one waiter may cancel it
            self._ask(flush)
            return self._next

    def _ask(self, flush: Callable[[], None]) -> None:
        if not self._is_requested:
            self._is_requested = True
            self._begun.acquire(blocking=False)
            self._requests.put(flush)
        if not self._is_running:
            self._is_running = True
            threading.Thread(target=self._serve, name="kitaru-adk-sync", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                flush = self._requests.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if not self._is_requested:
                        self._is_running = False
                        return
                continue
            with self._syncing:
                self._sync(flush)

    def _sync(self, flush: Callable[[], None]) -> None:
        with self._lock:
            done, self._next, self._is_requested = self._next, None, False
            self._begun.release()
        try:
            flush()
        except Exception as error:
            if done is not None:  # or else the next flush fails alike
                done.set_exception(error)
        else:
            if done is not None:
                done.set_result(None)

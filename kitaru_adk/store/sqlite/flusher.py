"""A thread that syncs on behalf of event loops. All who ask while it is busy share its next sync."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Final

_IDLE_SECONDS: Final = 5.0
_HANDOVER_SECONDS: Final = 0.0003


class Flusher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: queue.SimpleQueue[tuple[Future[None], Callable[[], None]]] = queue.SimpleQueue()
        self._next: Future[None] | None = None
        self._running = self._is_syncing = False
        self._woken = threading.Lock()

    def start(self, flush: Callable[[], None]) -> None:
        """`request`, for a caller that goes on working. Unless it lets go of the GIL once, the thread cannot begin."""
        is_idle = self._next is None and not self._is_syncing
        self._woken.acquire(blocking=False)
        self.request(flush)
        if is_idle:
            self._woken.acquire(timeout=_HANDOVER_SECONDS)

    def request(self, flush: Callable[[], None]) -> Future[None]:
        with self._lock:
            if self._next is None:
                self._next = Future()
                self._next.set_running_or_notify_cancel()  # it is shared, so no one waiter may cancel it
                self._requests.put((self._next, flush))
            if not self._running:
                self._running = True
                threading.Thread(target=self._serve, name="kitaru-adk-sync", daemon=True).start()
            return self._next

    def _serve(self) -> None:
        while True:
            try:
                done, flush = self._requests.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._next is None:
                        self._running = False
                        return
                continue
            with self._lock:
                self._next, self._is_syncing = None, True
            if self._woken.locked():
                self._woken.release()
            try:
                flush()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)
            self._is_syncing = False

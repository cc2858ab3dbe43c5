"""The process's background event loop, and other values that a forked child must make anew."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_making = threading.RLock()
_generation = 0


class PerProcess(Generic[T]):
    """A value that each process makes for itself, when it first needs it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # The parent's stay here unused: finalising them would disturb the sockets that it still reads.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        with _making:
            if _generation not in self._values:
                self._values[_generation] = self._make()
            return self._values[_generation]


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="kitaru-adk-background", daemon=True).start()
    return loop


_loop = PerProcess(_start_loop)


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start work on the loop that holds this process's connections. No flow's code runs there, so none can block it."""
    # In an empty context, or an idle connection would keep the caller's execution alive.
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, _loop.get())


def _after_fork_in_child() -> None:
    global _making, _generation
    _making, _generation = threading.RLock(), _generation + 1


os.register_at_fork(after_in_child=_after_fork_in_child)

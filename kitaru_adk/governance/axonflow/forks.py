"""Threads do not cross a fork, and connections must not."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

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


def _after_fork_in_child() -> None:
    global _making, _generation
    _making, _generation = threading.RLock(), _generation + 1


os.register_at_fork(after_in_child=_after_fork_in_child)

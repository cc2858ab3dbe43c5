"""Inside a process under test: counting its crash points, noting its real calls, and killing it at the chosen one."""

import threading
from collections.abc import Callable
from typing import Final

from kitaru_adk import probes
from kitaru_adk.runtime import Scope, current_scope
from kitaru_adk.settings import checked_name
from kitaru_adk.testing.ledger import Entry, Ledger, Place

_START: Final = "start of "


class Watcher:
    """Counts the crash points that its process passes, and kills the process at the chosen one."""

    def __init__(self, ledger: Ledger, kill_at: int | None, die: Callable[[], None]) -> None:
        self.points: list[str] = []
        self._ledger, self._kill_at, self._die = ledger, kill_at, die
        self._started: set[Scope] = set()
        self._lock = threading.Lock()

    def install(self) -> None:
        global _watcher
        _watcher, probes.observer = self, self.reach

    def reach(self, point: str) -> None:
        with self._lock:
            if point.startswith(_START):
                label = point.removeprefix(_START)
                self._ledger.add(Entry(label, _place(self._starting(label))))
            self._pass(point)

    def note(self, name: str) -> None:
        with self._lock:
            self._ledger.add(Entry(name, _place(current_scope())))
            self._pass(f"after note_call({name!r})")

    def _pass(self, point: str) -> None:
        self.points.append(point)
        if len(self.points) == self._kill_at:
            self._die()

    def _starting(self, label: str) -> Scope:
        """The scope of the call that is starting. It is in flight, but is not yet the current one."""
        outer = current_scope()
        assert outer is not None
        starting = next(
            scope
            for scope in outer.in_flight.running.copy() - self._started
            if scope.call and scope.call.label == label and scope.slot and outer.has_run(scope.slot)
        )
        self._started.add(starting)
        return starting


def _place(innermost: Scope | None) -> Place | None:
    for scope in innermost.lineage() if innermost else ():
        if scope.call and scope.slot and not scope.call.is_container:
            return Place(scope.journal.store.database.location, scope.history.execution.number, scope.slot)
    return None


_watcher: Watcher | None = None


def note_call(name: str) -> None:
    """Tell `crash_test` that a real effect has just taken place. Outside a crash test it does nothing.

    Recorded calls are counted without it. Put it beside what must not happen twice, wherever that is: in a tool, a
    model, a callback or the flow body. The process is also killed just after it.
    """
    checked_name(name, "The name given to note_call()")
    if _watcher is not None:
        _watcher.note(name)

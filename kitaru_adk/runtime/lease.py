"""Keeping this process's leases fresh, from a thread, so that a long blocking call does not lose one."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

from kitaru_adk import settings
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store import Store
from kitaru_adk.store.records import Lease

logger = logging.getLogger("kitaru_adk")


class _Heartbeat:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.held: dict[Store, set[Lease]] = {}
        self.lease_seconds = 0.0
        self.is_beating = False

    def add(self, store: Store, lease: Lease) -> None:
        seconds = settings.lease_seconds()
        with self.changed:
            self.held.setdefault(store, set()).add(lease)
            if seconds != self.lease_seconds:
                self.lease_seconds = seconds
                self.changed.notify()
            if not self.is_beating:
                self.is_beating = True
                threading.Thread(target=self.beat, name="kitaru-adk-lease", daemon=True).start()

    def remove(self, store: Store, lease: Lease) -> None:
        with self.changed:
            self.held.get(store, set()).discard(lease)
            if not self.held.get(store):
                self.held.pop(store, None)

    def beat(self) -> None:
        while self.renew_after_pause():
            pass

    def renew_after_pause(self) -> bool:
        with self.changed:
            self.changed.wait(self.lease_seconds / 5)
            held = {store: list(leases) for store, leases in self.held.items()}
            self.is_beating = bool(held)
        for store, leases in held.items():
            try:
                store.attempts.renew(leases, self.lease_seconds)
            except KitaruBackendError as error:
                logger.warning("A lease could not be renewed: %s", error)
        return bool(held)


_heartbeat = _Heartbeat()
os.register_at_fork(after_in_child=lambda: _Heartbeat.__init__(_heartbeat))


@contextlib.contextmanager
def renewed(store: Store, lease: Lease) -> Iterator[None]:
    _heartbeat.add(store, lease)
    try:
        yield
    finally:
        _heartbeat.remove(store, lease)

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
    """Each store has a thread of its own, so that one whose server is down costs no lease in another."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.held: dict[Store, set[Lease]] = {}
        self.lease_seconds = 0.0

    def add(self, store: Store, lease: Lease) -> None:
        seconds = settings.lease_seconds()
        with self.changed:
            if seconds != self.lease_seconds:
                self.lease_seconds = seconds
                self.changed.notify_all()
            if store not in self.held:
                threading.Thread(target=self.beat, args=(store,), name="kitaru-adk-lease", daemon=True).start()
            self.held.setdefault(store, set()).add(lease)

    def remove(self, store: Store, lease: Lease) -> None:
        with self.changed:
            self.held.get(store, set()).discard(lease)

    def beat(self, store: Store) -> None:
        while leases := self.held_after_pause(store):
            try:
                store.attempts.renew(leases, self.lease_seconds)
            except KitaruBackendError as error:
                logger.warning("A lease could not be renewed: %s", error)

    def held_after_pause(self, store: Store) -> list[Lease]:
        with self.changed:
            self.changed.wait(self.lease_seconds / 5)
            return list(self.held[store] or self.held.pop(store))


_heartbeat = _Heartbeat()
os.register_at_fork(after_in_child=lambda: _Heartbeat.__init__(_heartbeat))


@contextlib.contextmanager
def renewed(store: Store, lease: Lease) -> Iterator[None]:
    _heartbeat.add(store, lease)
    try:
        yield
    finally:
        _heartbeat.remove(store, lease)

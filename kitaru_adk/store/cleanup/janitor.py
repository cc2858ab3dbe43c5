"""The one process that may delete from a store at a time, and the short writes in which it does so."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Final

from kitaru_adk.errors import KitaruBackendError, KitaruStateError
from kitaru_adk.store.cleanup.walk import Progress
from kitaru_adk.store.coordination import duties
from kitaru_adk.store.database import Database, T, Transaction

SILENCE_SECONDS: Final = 60.0
"""After this long without a write, a janitor that is not known to be dead may be replaced."""

_DUTY: Final = "cleanup"
_SIGNING_SECONDS: Final = 10.0
_POLL_SECONDS: Final = 0.1
_LONGEST_REST_SECONDS: Final = 0.25


class Janitor:
    def __init__(self, database: Database, progress: Progress) -> None:
        self.database, self.progress = database, progress
        self._wrote_at = self._rested_at = time.monotonic()
        self._name = secrets.token_hex(8)

    @contextlib.contextmanager
    def on_duty(self) -> Iterator["Janitor"]:
        while not (self.database.read(self._is_vacant) and self.database.write_alone(self._take_over)):
            self.progress("Waiting for another deletion", 0, None)
            time.sleep(_POLL_SECONDS)
        try:
            yield self
        finally:
            with contextlib.suppress(KitaruBackendError):  # the next one takes the duty over
                self.database.write(lambda db: duties.resign(db, _DUTY, self._name))

    def write(self, operation: Callable[[Transaction], T]) -> T:
        """Write alone, having left the store to the others for half as long as the last write took."""

        def fenced(db: Transaction) -> T:
            if not duties.is_held_by(db, _DUTY, self._name):
                raise KitaruStateError(
                    f"Another process took over the deleting in {self.database.location}, since this one was silent "
                    f"for {SILENCE_SECONDS:g} s. The store is sound; run the same command again."
                )
            self._sign(db)
            return operation(db)

        time.sleep(max(0.0, self._rested_at - time.monotonic()))
        began = time.monotonic()
        result = self.database.write_alone(fenced)
        self._wrote_at = time.monotonic()
        self._rested_at = self._wrote_at + min((self._wrote_at - began) / 2, _LONGEST_REST_SECONDS)
        return result

    def keep_duty(self) -> None:
        """Call it during long reads, which would otherwise look like silence."""
        if time.monotonic() - self._wrote_at > _SIGNING_SECONDS:
            self.write(lambda db: None)

    def _is_vacant(self, db: Transaction) -> bool:
        return duties.is_open_to(db, self.database, _DUTY, self._name, patience=SILENCE_SECONDS)

    def _take_over(self, db: Transaction) -> bool:
        if is_vacant := self._is_vacant(db):
            self._sign(db)
        return is_vacant

    def _sign(self, db: Transaction) -> None:
        duties.sign(db, self.database, _DUTY, self._name)


def owned(db: Transaction, database: Database) -> dict[int, int]:
    """By number, the epoch of each execution whose owner could still write. One whose lease has run out could."""
    query = "SELECT number, epoch, owner FROM executions WHERE status IN ('running', 'cancelled') AND owner IS NOT NULL"
    rows = db.execute(query).fetchall()
    dead = set(filter(database.is_dead, {owner for _, _, owner in rows}))
    return {number: epoch for number, epoch, owner in rows if owner not in dead}

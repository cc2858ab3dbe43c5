"""The one process that may delete from a store at a time, and the short writes in which it does so."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Final

from kitaru_adk.errors import KitaruBackendError, KitaruStateError
from kitaru_adk.store import tickets
from kitaru_adk.store.cleanup.walk import Progress
from kitaru_adk.store.database import Database, T, Transaction
from kitaru_adk.store.pins import CLEANUP_TICKET

SILENCE_SECONDS: Final = 60.0
"""After this long without a write, a janitor that is not known to be dead may be replaced."""

_POLL_SECONDS: Final = 0.1
_LONGEST_REST_SECONDS: Final = 0.25


class Janitor:
    def __init__(self, database: Database, progress: Progress) -> None:
        self.database, self.progress = database, progress
        self.wrote_at = self._rested_at = time.monotonic()
        self._name = f"{database.owner} {secrets.token_hex(8)}"

    @contextlib.contextmanager
    def on_duty(self) -> Iterator["Janitor"]:
        while not (self.database.read(self._is_vacant) and self.database.write_alone(self._take_over)):
            self.progress("Waiting for another deletion", 0, None)
            time.sleep(_POLL_SECONDS)
        try:
            yield self
        finally:
            with contextlib.suppress(KitaruBackendError):  # the next one takes the ticket over
                self.database.write(lambda db: tickets.take(db, CLEANUP_TICKET, self._name))

    def write(self, operation: Callable[[Transaction], T]) -> T:
        """Write alone, having left the store to the others for half as long as the last write took."""

        def fenced(db: Transaction) -> T:
            ticket = tickets.get(db, CLEANUP_TICKET)
            if ticket is None or ticket.text != self._name:
                raise KitaruStateError(
                    f"Another process took over the deleting in {self.database.location}, since this one was silent "
                    f"for {SILENCE_SECONDS:g} s. The store is sound; run the same command again."
                )
            self._sign(db)
            return operation(db)

        time.sleep(max(0.0, self._rested_at - time.monotonic()))
        began = time.monotonic()
        result = self.database.write_alone(fenced)
        self.wrote_at = time.monotonic()
        self._rested_at = self.wrote_at + min((self.wrote_at - began) / 2, _LONGEST_REST_SECONDS)
        return result

    def _is_vacant(self, db: Transaction) -> bool:
        ticket = tickets.get(db, CLEANUP_TICKET)
        if ticket is None or self.database.now() - ticket.opened_at > SILENCE_SECONDS:
            return True
        return self.database.is_dead(int(ticket.text.split()[0]))

    def _take_over(self, db: Transaction) -> bool:
        if is_vacant := self._is_vacant(db):
            self._sign(db)
        return is_vacant

    def _sign(self, db: Transaction) -> None:
        tickets.put(db, CLEANUP_TICKET, tickets.Ticket(self._name, self.database.now()))


def owned(db: Transaction, database: Database) -> dict[int, int]:
    """By number, the epoch of each execution whose owner could still write. One whose lease has run out could."""
    query = "SELECT number, epoch, owner FROM executions WHERE status IN ('running', 'cancelled') AND owner IS NOT NULL"
    rows = db.execute(query).fetchall()
    dead = set(filter(database.is_dead, {owner for _, _, owner in rows}))
    return {number: epoch for number, epoch, owner in rows if owner not in dead}

"""Which keys have sealed or signed something in the store, so that a lost one is never replaced by accident."""

import functools
import hmac
import logging
from typing import Final

from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.store.database import Database, MissingKey, Transaction
from kitaru_adk.values.sealing import LostKey

logger = logging.getLogger("kitaru_adk")

UNKNOWN: Final = "unknown"
"""The fingerprint of whichever key sealed in a store before its migration from format 1."""

_IF_LOST: Final = "If it is lost for good, supply a new one in that way: what the old one sealed stays unreadable."


class _LostKey(LostKey, MissingKey):
    """It fails the execution, as any missing key does, so that no worker repeats the call."""


class Keys:
    """The store's side of a `Sealer`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._noted: set[bytes] = set()

    def stored(self, to_seal: bool) -> bytes:
        """The key to use when none is configured. One is made only for a store in which no key has been used."""
        if not to_seal:
            return self._database.stored_key(False)
        used = set() if self._noted else self._used()
        try:
            key = self._database.stored_key(not (self._noted or used))
        except KitaruBackendError as error:
            if not (self._noted or used):
                raise
            raise _LostKey(f"{error} {_IF_LOST}") from None
        if key not in self._noted and self._is_another(key):
            raise _LostKey(
                f"The store {self._database.location} was sealed with another key than the one in its key file. Put "
                f"that one back, or supply it with configure(encryption_key=...) or $KITARU_ADK_KEY. {_IF_LOST}"
            )
        return key

    def note(self, key: bytes) -> None:
        """Record that this key is about to seal or sign. The record rides in the next commit, as what it seals does."""
        if key not in self._noted:
            if self._is_another(key):
                logger.warning(
                    "The store %s was sealed with another key, and this one cannot read what that one sealed.",
                    self._database.location,
                )
            self._database.riders.add(functools.partial(record, fingerprint=_fingerprint(key)))
            self._noted.add(key)

    def _is_another(self, key: bytes) -> bool:
        known = self._used() - {UNKNOWN}
        return bool(known) and _fingerprint(key) not in known

    def _used(self) -> set[str]:
        rows = self._database.read(lambda db: db.execute("SELECT fingerprint FROM used_keys").fetchall())
        return {fingerprint for (fingerprint,) in rows}


def record(db: Transaction, fingerprint: str) -> None:
    """Write down that the key of this fingerprint has been used."""
    db.execute("INSERT INTO used_keys VALUES (?) ON CONFLICT DO NOTHING", (fingerprint,))


def _fingerprint(key: bytes) -> str:
    return hmac.digest(key, b"fingerprint", "sha256")[:16].hex()

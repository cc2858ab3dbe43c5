"""Appending to a run's chain. Its head is read inside each transaction, since other processes append too."""

import hashlib
import secrets
import time
from typing import Any, Final

from kitaru_adk import settings
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.governance.evidence import canonical, keys, records, vault
from kitaru_adk.store import Store
from kitaru_adk.store.database import Transaction
from kitaru_adk.store.governance import evidence
from kitaru_adk.store.governance.evidence import Head

_OWN_NAMES: Final = frozenset(
    {"run_id", "seq", "kind", "time", "commitments", "in_vault", "assurance", "previous", "key_id", "signature"}
)
_LONG_FIELD_BYTES: Final = 2**14


class EvidenceLog:
    def __init__(self, store: Store, *, vault: bool, assurance: str) -> None:
        if assurance not in records.ASSURANCES:
            raise KitaruUsageError(f"assurance must be one of {', '.join(records.ASSURANCES)}; got {assurance!r}.")
        self._store, self._has_vault, self._assurance = store, vault, assurance
        self._cached: tuple[object, keys.Keys] | None = None

    def append(
        self,
        db: Transaction,
        run_id: str,
        kind: str,
        fields: dict[str, Any],
        contents: dict[str, Any],
        record_id: str | None = None,
    ) -> None:
        """`fields` stay readable, and `contents` become commitments. A `record_id` that the run has is skipped."""
        if not _OWN_NAMES.isdisjoint(fields) or not all(map(str.isidentifier, (*fields, *contents))):
            raise KitaruUsageError(
                f"A {kind} record's fields and contents need identifiers for names, and no field may be named "
                f"{', '.join(sorted(_OWN_NAMES))}."
            )
        head, signer = evidence.head(db, run_id), self._keys()
        seq = head.seq + 1 if head else 1
        record = {"run_id": run_id, "seq": seq, "kind": kind, "time": self._store.database.now()}
        fields = canonical.plain(fields)
        texts = {name: canonical.content(content) for name, content in contents.items()}
        line, salted = self._signed(signer, head, record | fields, texts)
        if len(line) > records.MAX_LINE_BYTES:  # a model can invent a tool's name of any length
            sizes = {name: len(canonical.line({name: value})) for name, value in fields.items()}
            long = [name for name, size in sizes.items() if size > _LONG_FIELD_BYTES]
            texts |= {f"field_{name}": canonical.content(fields[name]) for name in long}
            line, salted = self._signed(signer, head, record | fields | dict.fromkeys(long, ("$long",)), texts)
        if len(line) > records.MAX_LINE_BYTES:
            raise KitaruUsageError(f"A {kind} record cannot go into the evidence: it is over the limit of 1 MiB.")
        is_closed = kind == "close" or (kind in records.CUSTODY_KINDS and head is not None and head.is_closed)
        once = None if record_id is None else hashlib.sha256(ascii((run_id, record_id)).encode()).digest()
        if evidence.add(db, run_id, kind, Head(seq, is_closed, line), once) and self._has_vault and salted:
            vault.keep(db, signer, run_id, seq, salted)

    def close(self, db: Transaction, run_id: str) -> None:
        """Mark the end of a run that has begun and not ended. A later turn may still add to it."""
        if (head := evidence.head(db, run_id)) and not head.is_closed:
            self.append(db, run_id, "close", {}, {})

    def _keys(self) -> keys.Keys:
        """A newly configured key is used at once, and a replaced key file within a second."""
        validity, cached = (settings.encryption_key(), int(time.monotonic())), self._cached
        if cached is None or cached[0] != validity:
            cached = self._cached = validity, keys.current(self._store.sealer, create=True)
        return cached[1]

    def _signed(
        self, signer: keys.Keys, head: Head | None, record: dict[str, Any], texts: dict[str, bytes]
    ) -> tuple[bytes, list[tuple[bytes, bytes]]]:
        # The vault's salts are random and kept nowhere else, so that after an erasure nobody can test a guess.
        salted = {
            name: (secrets.token_bytes(vault.SALT_BYTES) if self._has_vault else signer.salt(record, name), text)
            for name, text in texts.items()
        }
        record |= {
            "commitments": {name: records.commitment(*pair) for name, pair in salted.items()},
            "in_vault": self._has_vault and bool(texts),
            "assurance": self._assurance,
            "previous": records.line_hash(head.line) if head else None,
        }
        return signer.signed(records.RECORD, record), list(salted.values())

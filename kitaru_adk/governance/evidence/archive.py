"""A store's evidence, as the holder of its key exports, reveals and erases it."""

import contextlib
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kitaru_adk import settings
from kitaru_adk.client import files
from kitaru_adk.errors import KitaruBackendError, KitaruStateError, KitaruUsageError
from kitaru_adk.governance import os_users
from kitaru_adk.governance.evidence import bundle, keys, records, vault, verifier
from kitaru_adk.governance.evidence.log import EvidenceLog
from kitaru_adk.governance.evidence.vault import Opening
from kitaru_adk.governance.evidence.verifier import Verification
from kitaru_adk.runtime import find_execution
from kitaru_adk.store import Store, open_existing_store
from kitaru_adk.store.database import Transaction
from kitaru_adk.store.governance import evidence


class Evidence:
    """A store's evidence, to export, reveal or erase. `Evidence()` uses the configured store.

        run_id = Evidence().export(to="run.zip")

    A run is named by its execution's id or, outside a flow, by its invocation's. Most methods default to the latest.
    """

    def __init__(self, store: settings.StoreLocation | None = None) -> None:
        self._location = settings.store_location(store)

    def pin_key(self, to: str | os.PathLike[str]) -> list[str]:
        """Add the store's present public key to a keys file, and give the ids of all that it now holds."""
        store = self._store()
        # A key that has signed something and is now missing must not be quietly replaced by a new one.
        is_unused = self._latest(store) is None
        return keys.pin(Path(to), keys.current(store.sealer, create=is_unused).public)

    def records(self, run_id: str | None = None) -> list[dict[str, Any]]:
        """A run's records as they are stored, unverified. By default the latest run's."""
        store = self._store()
        return list(self._records(store, self._run(store, run_id)))

    def export(self, run_id: str | None = None, *, to: str | os.PathLike[str], content: bool = False) -> str:
        """Write a run's bundle, by default the latest run's, and give its id. With `content`, that is a reveal."""
        store, path = self._store(), Path(to)
        run_id, signer = self._run(store, run_id), keys.current(store.sealer, create=False)
        if files.has_data(path) and not _is_bundle(path):
            raise KitaruUsageError(f"{path} exists and is not a bundle, so it was left as it is. Choose another path.")
        if content and store.database.read(lambda db: evidence.seed(db, run_id)) is None:
            raise KitaruStateError(
                f"Run {run_id} has no content to export: the vault was off, or it was erased. "
                "Export it without content. To keep that of later runs, turn the vault on."
            )
        with files.replacing(path, mode=0o600 if content else 0o666) as file:
            if content:
                self._note_reveal(store, run_id, {"of": None, "exported": True})
            head = store.database.read(lambda db: _head(db, run_id))
            store.database.flush()
            manifest = {"run_id": run_id, "count": head.seq, "head": records.line_hash(head.line)}
            manifest["exported_at"] = store.database.now()
            lines = evidence.lines(store.database, run_id, head.seq)
            bundle.write(
                file, signer, manifest, lines, self._contents(store, signer, run_id, head.seq) if content else None
            )
        return run_id

    def last(
        self,
        *,
        to: str | os.PathLike[str] | None = None,
        trust: str | os.PathLike[str] | None = None,
        allow_open: bool = False,
    ) -> Verification:
        """Export the latest run and verify that bundle, by default against the store's present key."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "bundle.zip") if to is None else Path(to)
            pins = None if trust is None else keys.read_pins(Path(trust))
            run_id = self.export(to=path)
            if pins is None:
                own = keys.current(self._store().sealer, create=False)
                pins = {own.key_id: own.public}
            return verifier.verify_with(path, pins, allow_open=allow_open, label=f"The evidence of run {run_id}")

    def reveal(self, run_id: str | None = None, *, seq: int | None = None) -> list[Opening]:
        """Open the commitments of a run, or of one record. It is logged before anything is given out."""
        store = self._store()
        run_id, signer = self._run(store, run_id), keys.current(store.sealer, create=False)
        chosen = [record for record in self._records(store, run_id) if seq in (None, record["seq"])]
        if not chosen:
            raise KitaruStateError(f"Run {run_id} has no record {seq!r}. Records are numbered from 1.")
        openings = [opening for record in chosen for opening in vault.openings(store.database, signer, record)]
        if openings and all(opening.status == "other_key" for opening in openings):
            raise KitaruBackendError(
                f"Run {run_id} was recorded under another key. Supply that key with configure(encryption_key=...) "
                "or $KITARU_ADK_KEY, or put the store's key file back."
            )
        if any(opening.salt for opening in openings):
            self._note_reveal(store, run_id, {"of": seq, "exported": False})
        return openings

    def erase(self, run_id: str) -> int:
        """Destroy a run's vault key and contents, and say of how many records. The records stay, and still verify."""
        store = self._store()
        if (found := self._run(store, settings.checked_name(run_id, "The run's id"))) != run_id:
            raise KitaruStateError(
                f"There is no run {run_id!r}, and erasing takes no prefix. If you mean {found}, give its whole id."
            )
        keys.current(store.sealer, create=False)

        def erase(db: Transaction) -> int:
            if erased := evidence.erase_vault(db, run_id):
                _note(store, db, run_id, "erase", {"erased": erased})
            return erased

        erased = store.database.write(erase)
        try:
            store.database.purge()
        except KitaruBackendError as error:
            raise KitaruBackendError(
                f"The vault of run {run_id} is erased, but the store's files may still hold a copy. {error}"
            ) from error
        return erased

    def _store(self) -> Store:
        return open_existing_store(self._location)

    def _latest(self, store: Store) -> str | None:
        return store.database.read(lambda db: evidence.latest_run(db, ignoring=records.CUSTODY_KINDS))

    def _run(self, store: Store, given: str | None) -> str:
        def is_known(run_id: str) -> bool:
            return store.database.read(lambda db: evidence.head(db, run_id)) is not None

        run_id = self._latest(store) if given is None else settings.checked_name(given, "The run's id")
        if run_id is not None and not is_known(run_id):
            with contextlib.suppress(KitaruStateError):
                run_id = find_execution(store, run_id).exec_id  # it may be a prefix
        if run_id is None or not is_known(run_id):
            raise KitaruStateError(
                f"There is no evidence{'' if given is None else f' of run {given!r}'} in {store.database.location}. "
                "Only a run under Governance leaves any, and with a signer it is in the signer's store."
            )
        return run_id

    def _records(self, store: Store, run_id: str, last: int | None = None) -> Iterator[dict[str, Any]]:
        last = last or store.database.read(lambda db: _head(db, run_id)).seq
        return map(_parsed, evidence.lines(store.database, run_id, last))

    def _contents(self, store: Store, signer: keys.Keys, run_id: str, last: int) -> Iterator[Opening]:
        for record in self._records(store, run_id, last):
            openings = vault.openings(store.database, signer, record)
            yield from (opening for opening in openings if opening.status == "revealed")

    def _note_reveal(self, store: Store, run_id: str, fields: dict[str, Any]) -> None:
        store.database.write(lambda db: _note(store, db, run_id, "reveal", fields))
        store.database.flush()


def _head(db: Transaction, run_id: str) -> evidence.Head:
    head = evidence.head(db, run_id)
    assert head is not None, "records are never deleted"
    return head


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        raise records.EvidenceError("A record in the store is not JSON. Restore the store from a backup.") from None


def _note(store: Store, db: Transaction, run_id: str, kind: str, fields: dict[str, Any]) -> None:
    # Whoever can run this holds the key that signed the run, so the assurance is the same.
    log = EvidenceLog(store, vault=False, assurance=_parsed(_head(db, run_id).line)["assurance"])
    log.append(db, run_id, kind, {"by": os_users.own_name(), **fields}, {})


def _is_bundle(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return bundle.RECORDS in archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False

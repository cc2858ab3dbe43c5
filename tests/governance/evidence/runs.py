"""Writing runs into the test's store, and taking bundles apart."""

import warnings
import zipfile
from pathlib import Path

from kitaru_adk.governance.evidence import Evidence
from kitaru_adk.governance.evidence.log import EvidenceLog
from kitaru_adk.store import open_store

BUNDLE, KEYS = Path("run.zip"), Path("keys.json")


class Writer:
    def __init__(self, run_id="run", *, vault=False, assurance="same-process"):
        self.run_id, self.store = run_id, open_store()
        self.log = EvidenceLog(self.store, vault=vault, assurance=assurance)

    def add(self, record_id=None, fields=None, **contents):
        fields = fields or {"name": "refund", "verdict": "allow"}
        self.store.database.write(lambda db: self.log.append(db, self.run_id, "decision", fields, contents, record_id))
        return self

    def close(self):
        self.store.database.write(lambda db: self.log.close(db, self.run_id))
        return self


def kinds(run_id="run"):
    return [record["kind"] for record in Evidence().records(run_id)]


def exported(run_id="run", **options):
    """The members of the run's bundle, which is left at `BUNDLE` with its key pinned in `KEYS`."""
    Evidence().pin_key(KEYS)
    Evidence().export(run_id, to=BUNDLE, **options)
    with zipfile.ZipFile(BUNDLE) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rezip(members, *more, method=zipfile.ZIP_DEFLATED):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(BUNDLE, "w", method, compresslevel=1) as archive:
        for name, data in [*members.items(), *more]:
            archive.writestr(name, data)

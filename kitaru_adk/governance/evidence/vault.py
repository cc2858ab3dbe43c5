"""Contents kept under a key for each run, and the opening of a record's commitments."""

import json
import secrets
from dataclasses import dataclass
from typing import Any, Final, Literal

from cryptography.exceptions import InvalidTag

from kitaru_adk.governance.evidence import records
from kitaru_adk.governance.evidence.keys import Keys
from kitaru_adk.store.database import Database, Transaction
from kitaru_adk.store.governance import evidence

SALT_BYTES: Final = 32
_NONCE_BYTES: Final = 12


@dataclass(frozen=True, kw_only=True)
class Opening:
    """One commitment of a record, as `Evidence.reveal` opens it.

    `name` says what was committed to, such as "arguments". Only if `status` is "revealed" is there a `content`.
    """

    run_id: str
    seq: int
    kind: str
    name: str
    commitment: str
    status: Literal["revealed", "not_kept", "erased", "other_key"]
    salt: str | None = None
    text: str | None = None
    """The JSON text that was committed to."""

    @property
    def content(self) -> Any:
        """The recorded content, parsed from `text`. None if the vault does not hold it."""
        return None if self.text is None else json.loads(self.text)


def keep(db: Transaction, keys: Keys, run_id: str, seq: int, salted: list[tuple[bytes, bytes]]) -> None:
    """Seal a record's salts and contents, in the order of its commitments."""
    cipher = keys.cipher(evidence.seed(db, run_id) or evidence.new_seed(db, run_id))
    data = b"\n".join(salt.hex().encode() + content for salt, content in salted)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    evidence.keep(db, run_id, seq, nonce + cipher.encrypt(nonce, data, str(seq).encode()))


def openings(database: Database, keys: Keys, record: dict[str, Any]) -> list[Opening]:
    run_id, seq, commitments = record["run_id"], record["seq"], record["commitments"]
    kept = database.read(lambda db: evidence.kept(db, run_id, seq)) if record["in_vault"] else None
    found: list[dict[str, Any]]
    if record["in_vault"] and kept is None:
        found = [{"status": "erased"}] * len(commitments)
    elif record["key_id"] != keys.key_id:
        found = [{"status": "other_key"}] * len(commitments)
    elif kept is None:
        found = [{"status": "not_kept", "salt": keys.salt(record, name).hex()} for name in commitments]
    else:
        salted = _unsealed(keys, seq, *kept)
        if salted is None or [records.commitment(*pair) for pair in salted] != list(commitments.values()):
            raise records.EvidenceError(
                f"The vault does not hold what record {seq} of run {run_id} commits to. "
                "The store was changed or is corrupt: restore it from a backup."
            )
        found = [{"status": "revealed", "salt": salt.hex(), "text": content.decode()} for salt, content in salted]
    return [
        Opening(run_id=run_id, seq=seq, kind=record["kind"], name=name, commitment=commitment, **details)
        for (name, commitment), details in zip(commitments.items(), found, strict=True)
    ]


def _unsealed(keys: Keys, seq: int, seed: bytes, sealed: bytes) -> list[tuple[bytes, bytes]] | None:
    try:
        data = keys.cipher(seed).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], str(seq).encode())
    except (InvalidTag, ValueError):
        return None
    return [(bytes.fromhex(part[: 2 * SALT_BYTES].decode()), part[2 * SALT_BYTES :]) for part in data.split(b"\n")]

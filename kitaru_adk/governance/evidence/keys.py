"""The keys that follow from a store's key, and the file in which a verifier pins the public ones."""

import hashlib
import hmac
import json
from pathlib import Path
from typing import Any, Final

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kitaru_adk.client import files
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.governance.evidence import canonical, records
from kitaru_adk.values import Sealer

_MAX_FILE_BYTES: Final = 2**20


class Keys:
    def __init__(self, root: bytes) -> None:
        signing, self._salts, self._vault = (hmac.digest(root, use, "sha256") for use in (b"sign", b"salt", b"vault"))
        self._private = Ed25519PrivateKey.from_private_bytes(signing)
        self.public = self._private.public_key()
        self.key_id = key_id(self.public)

    def signed(self, purpose: bytes, plain_object: dict[str, Any]) -> bytes:
        body = canonical.line({**plain_object, "key_id": self.key_id})
        return records.with_signature(body, self._private.sign(purpose + body))

    def salt(self, record: dict[str, Any], name: str) -> bytes:
        """For content that the vault does not keep. Whoever has both it and the store's key can still prove it."""
        place = ascii((record["run_id"], record["seq"], record["time"], name)).encode()
        return hashlib.blake2s(place, key=self._salts).digest()

    def cipher(self, seed: bytes) -> AESGCM:
        """A run's vault key, which takes both the store's key and the run's seed."""
        return AESGCM(hmac.digest(self._vault, seed, "sha256"))


def current(sealer: Sealer, *, create: bool) -> Keys:
    return Keys(sealer.derived_key("evidence", create=create))


def key_id(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:32]


def read_pins(path: Path) -> dict[str, Ed25519PublicKey]:
    with files.reading(path, "keys file") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise KitaruUsageError(f"{path} is not a keys file: it is larger than the limit of 1 MiB.")
    try:
        listed = json.loads(data)["keys"]
        keys = [Ed25519PublicKey.from_public_bytes(bytes.fromhex(entry["public_key"])) for entry in listed]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise KitaruUsageError(
            f'{path} is not a keys file, which is JSON like {{"keys": [{{"public_key": "<64 hex digits>"}}]}}. '
            "Write a new one with `kitaru-adk evidence keys --to FILE`."
        ) from None
    for entry, key in zip(listed, keys, strict=True):
        if entry.get("key_id", key_id(key)) != key_id(key):  # a person compares the ids, and the keys are what counts
            raise KitaruUsageError(
                f"{path} lists the key {key_id(key)} under another id, so it was edited or damaged. "
                "Get the keys file again from the store's owner."
            )
    return {key_id(key): key for key in keys}


def pin(path: Path, key: Ed25519PublicKey) -> list[str]:
    """Add a key to those in the file, and give the ids of them all."""
    pins = (read_pins(path) if files.has_data(path) else {}) | {key_id(key): key}
    listed = [{"key_id": name, "public_key": pinned.public_bytes_raw().hex()} for name, pinned in pins.items()]
    with files.replacing(path) as file:
        file.write(json.dumps({"keys": listed}, indent=2).encode() + b"\n")
    return list(pins)

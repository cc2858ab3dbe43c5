"""What the writer and the verifier agree on. A signature covers a line's own bytes, so nothing is encoded twice."""

import hashlib
import hmac
from typing import Final

from kitaru_adk.errors import KitaruError

FORMAT: Final = 1
RECORD: Final = b"kitaru-adk evidence record\n"
MANIFEST: Final = b"kitaru-adk evidence manifest\n"
"""What a signed message starts with, so that the one can never pass for the other."""

ASSURANCES: Final = ("same-process", "signer")
"""The weakest first."""
CUSTODY_KINDS: Final = ("reveal", "erase")
"""About the evidence and not the run, so they leave it as closed or as open as it was."""
MAX_LINE_BYTES: Final = 2**20

_SIGNATURE: Final = b',"signature":"'
_TAIL_BYTES: Final = len(_SIGNATURE) + 128 + 2


class EvidenceError(KitaruError):
    """Raised when evidence fails verification: it is edited, cut short, still open or signed by an unknown key."""


def line_hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def commitment(salt: bytes, content: bytes) -> str:
    return hmac.digest(salt, content, "sha256").hex()


def with_signature(body: bytes, signature: bytes) -> bytes:
    return b'%b%b%b"}' % (body[:-1], _SIGNATURE, signature.hex().encode())


def without_signature(line: bytes) -> tuple[bytes, bytes]:
    """The body and the signature. Raises `ValueError` unless `with_signature` gives exactly this line."""
    body, signature = line[:-_TAIL_BYTES] + b"}", bytes.fromhex(line[-130:-2].decode())
    if with_signature(body, signature) != line:
        raise ValueError("no signature")
    return body, signature

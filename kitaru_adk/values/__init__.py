"""Exact JSON and content hashes.

A value is written as JSON. What JSON lacks becomes a list that starts with a tag, such as `["$tuple", 1, 2]`.
Any part of over 1 KiB is cut out as a *blob*, named by its SHA-256 and replaced by `["$ref", hash]`, so a large
result is stored once however many records, events and requests hold it.

A value's *fingerprint* hashes the same tree with keys sorted, and with secrets and links left out.
"""

from kitaru_adk.values.chains import extend_chain, read_chain
from kitaru_adk.values.decoding import View, decode, members
from kitaru_adk.values.display import as_json
from kitaru_adk.values.encoding import UnstorableError, fingerprint, freeze, hash_of, pack, shared
from kitaru_adk.values.markers import Digest, Link, Packed, Secret
from kitaru_adk.values.sealing import Sealer, with_secrets_marked

__all__ = [
    "Digest",
    "Link",
    "Packed",
    "Sealer",
    "Secret",
    "UnstorableError",
    "View",
    "as_json",
    "decode",
    "extend_chain",
    "fingerprint",
    "freeze",
    "hash_of",
    "members",
    "pack",
    "read_chain",
    "shared",
    "with_secrets_marked",
]

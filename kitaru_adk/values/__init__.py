"""Exact JSON and content hashes.

A value is written as JSON. What JSON lacks becomes a list that starts with a tag, such as `["$tuple", 1, 2]`.
Any part of over 1 KiB is cut out as a *blob*, named by its SHA-256 and replaced by `["$ref", hash]`, so a large
result is stored once however many records, events and requests hold it.

A value's *fingerprint* hashes the same tree with keys sorted, and with secrets and links left out.
"""

from kitaru_adk.values.chains import extend_chain, read_chain
from kitaru_adk.values.decoding import View, decode, members
from kitaru_adk.values.display import as_json, reads_as_text
from kitaru_adk.values.encoding import UnstorableError
from kitaru_adk.values.known_secrets import hide_secrets, holds_declared, note_credentials, note_sensitive
from kitaru_adk.values.markers import Digest, Link, Packed, Private, Secret, Sensitive, Withheld
from kitaru_adk.values.packing import exact_fingerprint, fingerprint, freeze, hash_of, pack, shared
from kitaru_adk.values.sealing import Sealer, with_secrets_marked, with_temp_state_marked
from kitaru_adk.values.sections import Sectioned

__all__ = [
    "Digest",
    "Link",
    "Packed",
    "Private",
    "Sealer",
    "Secret",
    "Sectioned",
    "Sensitive",
    "UnstorableError",
    "View",
    "Withheld",
    "as_json",
    "decode",
    "exact_fingerprint",
    "extend_chain",
    "fingerprint",
    "freeze",
    "hash_of",
    "hide_secrets",
    "holds_declared",
    "members",
    "note_credentials",
    "note_sensitive",
    "pack",
    "read_chain",
    "reads_as_text",
    "shared",
    "with_secrets_marked",
    "with_temp_state_marked",
]

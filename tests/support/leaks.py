"""Searching all that a test has written for a marker."""

import base64
import gzip
import os
from pathlib import Path

from tests.support.postgres import stored_bytes


def spellings(secret):
    """Plain, and in base64 at each of the three offsets."""
    encoded = (base64.b64encode(b"\0" * offset + secret.encode())[4:-4] for offset in range(3))
    return [secret.encode(), *encoded]


def places_holding(marker, *, ignoring=()):
    """The files under the working directory, unzipped, and any PostgreSQL store, that hold this text."""
    contents = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    if (url := os.environ.get("KITARU_ADK_STORE", "")).startswith("postgres"):
        contents["PostgreSQL"] = stored_bytes(url)
    assert contents
    unzipped = {name: gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data for name, data in contents.items()}
    holding = (name for name, data in unzipped.items() if any(spelling in data for spelling in spellings(marker)))
    return sorted(set(holding).difference(ignoring))

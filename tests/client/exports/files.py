"""Reading and rewriting an export, as docs/guides/exports.md describes it."""

import gzip
import hashlib
import json
from pathlib import Path


def unpacked(path):
    return gzip.decompress(Path(path).read_bytes())


def rows_of(path):
    return [json.loads(line) for line in unpacked(path).splitlines()[1:]]


def first(rows, kind):
    return next(row[kind] for row in rows if kind in row)


def write(path, rows, /, **header):
    body = "".join(json.dumps(row) + "\n" for row in rows).encode()
    honest = {"format": "kitaru-adk-execution", "version": 2, "rows": len(rows), "bytes": len(body)}
    honest["sha256"] = hashlib.sha256(body).hexdigest()
    Path(path).write_bytes(gzip.compress(json.dumps(honest | header).encode() + b"\n" + body))


def add_blob(rows, text):
    """A reference to it."""
    address = hashlib.sha256(text.encode()).hexdigest()
    rows.append({"blob": {"address": address, "data": text}})
    return f'["$ref","{address}"]'

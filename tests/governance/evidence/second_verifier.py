"""A verifier that follows docs/guides/governance/evidence.md, and uses nothing of the package."""

import hashlib
import hmac
import json
import zipfile

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def lines_of(data):
    assert data.isascii() and data.endswith(b"\n")
    return data[:-1].split(b"\n")


def verify(bundle, keys_file):
    """The records and the contents of a closed run."""
    raw_keys = [bytes.fromhex(entry["public_key"]) for entry in json.loads(keys_file.read_text())["keys"]]
    pins = {sha256(raw)[:32]: Ed25519PublicKey.from_public_bytes(raw) for raw in raw_keys}

    def signed(line, prefix):
        body, signature = line[:-144] + b"}", bytes.fromhex(line[-130:-2].decode())
        assert line[-144:] == b',"signature":"' + signature.hex().encode() + b'"}'
        pins[json.loads(body)["key_id"]].verify(signature, prefix + b"\n" + body)
        return json.loads(body)

    with zipfile.ZipFile(bundle) as archive:
        names, members = sorted(archive.namelist()), {name: archive.read(name) for name in archive.namelist()}
    [line] = lines_of(members["manifest.json"])
    manifest = signed(line, b"kitaru-adk evidence manifest")
    assert manifest["format"] == 1
    assert names == ["contents.jsonl"] * bool(manifest["contents"]) + ["manifest.json", "records.jsonl"]
    records, head, contents = [], None, []
    for seq, line in enumerate(lines_of(members["records.jsonl"]), 1):
        records.append(record := signed(line, b"kitaru-adk evidence record"))
        assert (record["run_id"], record["seq"], record["previous"]) == (manifest["run_id"], seq, head)
        head = sha256(line)
    assert (manifest["count"], manifest["head"]) == (len(records), head)
    if manifest["contents"]:
        data = members["contents.jsonl"]
        assert manifest["contents"] == {"bytes": len(data), "sha256": sha256(data)}
        for content in map(json.loads, lines_of(data)):
            found = hmac.digest(bytes.fromhex(content["salt"]), content["text"].encode(), "sha256").hex()
            assert found == records[content["seq"] - 1]["commitments"][content["name"]]
            contents.append(json.loads(content["text"]))
    assert [record["kind"] for record in records if record["kind"] not in ("reveal", "erase")][-1] == "close"
    return records, contents

import io
import json
import random
import struct
import zipfile
import zlib

import pytest
from cryptography.exceptions import InvalidSignature

from kitaru_adk import KitaruUsageError, configure
from kitaru_adk.governance.evidence import Evidence, EvidenceError, verify
from tests.governance.evidence import second_verifier
from tests.governance.evidence.runs import BUNDLE, KEYS, Writer, exported, rezip

RECORDS = "records.jsonl"


@pytest.fixture
def members():
    Writer(vault=True).add(n=1).add(n=2).close().add(n=3).close()
    return exported(content=True)


def fails(cause=None):
    with pytest.raises(EvidenceError, match=cause):
        verify(BUNDLE, trust=KEYS, allow_open=True)


def test_any_removal_reordering_repetition_or_truncation_fails(members):
    lines = members[RECORDS].splitlines(keepends=True)
    Writer("other").add().add().close()
    foreign = exported("other")[RECORDS].splitlines(keepends=True)
    changes = [foreign, [lines[0], foreign[1], *lines[2:]], [*lines, members["manifest.json"]], [*lines, b"\n"]]
    for at in range(len(lines)):
        changes += [lines[:at], lines[:at] + lines[at + 1 :], lines[: at + 1] + lines[at:]]
        changes += [[*lines[: at - 1], lines[at], lines[at - 1], *lines[at + 1 :]]] if at else []
    for changed in changes:
        rezip(members | {RECORDS: b"".join(changed)})
        fails()
        with pytest.raises((AssertionError, InvalidSignature, ValueError)):
            second_verifier.verify(BUNDLE, KEYS)
    rezip(members)
    assert verify(BUNDLE, trust=KEYS).records == len(second_verifier.verify(BUNDLE, KEYS)[0]) == 6


def test_a_changed_byte_in_any_member_fails(members):
    dice = random.Random(5)
    for name, data in members.items():
        for at in [*dice.sample(range(len(data)), 60), *range(len(data) - 12, len(data))]:
            rezip(members | {name: data[:at] + bytes([data[at] ^ dice.choice([1, 32, 128])]) + data[at + 1 :]})
            fails()


def test_a_damaged_zip_never_verifies_as_something_else(members):
    whole, passed = BUNDLE.read_bytes(), verify(BUNDLE, trust=KEYS)
    for at in [*range(60), *range(len(whole) - 210, len(whole))]:
        BUNDLE.write_bytes(whole[:at] + bytes([whole[at] ^ 0xC8]) + whole[at + 1 :])
        try:
            assert verify(BUNDLE, trust=KEYS) == passed  # such as a member's date
        except EvidenceError as error:
            assert "fails verification" in str(error)
    for data in (b"", b"not a zip", whole[:-1], whole + b"x", whole + whole):
        BUNDLE.write_bytes(data)
        fails("not a zip|outside its members")


def test_a_bundle_has_its_members_once_and_no_other(members):
    rezip(members, ("notes.txt", b""))
    fails("extra member, 'notes.txt'")
    rezip(members, (RECORDS, members[RECORDS]))
    fails("records.jsonl twice")
    for missing in members:
        rezip({name: data for name, data in members.items() if name != missing})
        fails(f"it has no {missing}")
    rezip(exported(), ("contents.jsonl", members["contents.jsonl"]))
    fails("extra member, 'contents.jsonl'")
    with zipfile.ZipFile(BUNDLE, "w") as archive:
        archive.writestr("unlisted", b"")
        archive.filelist.clear()
        for name, data in members.items():
            archive.writestr(name, data)
    fails("outside its members")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_record_past_the_size_that_the_zip_declares_fails(members, method):
    signed = members.pop(RECORDS)
    with zipfile.ZipFile(BUNDLE, "w", method) as archive:
        archive.writestr(RECORDS, signed + b'{"kind":"approval"}\n')
        member, end = archive.getinfo(RECORDS), archive.fp.tell()
        member.file_size, member.CRC = len(signed), zlib.crc32(signed)
        archive.fp.seek(0)
        archive.fp.write(member.FileHeader())
        archive.fp.seek(end)
        for name, data in members.items():
            archive.writestr(name, data)
    assert zipfile.ZipFile(BUNDLE).read(RECORDS) == signed
    fails("records.jsonl does not end where its zip says")


def test_a_zip_that_other_tools_would_read_otherwise_fails(members):
    whole = BUNDLE.read_bytes()
    for at in range(4, 30):  # the first member's own header
        BUNDLE.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        fails("does not match its directory")
    BUNDLE.write_bytes(whole[:-14] + struct.pack("<HH", 1, 1) + whole[-10:])
    fails("miscounts")
    last_comment = whole.rindex(b"PK\1\2") + 32
    BUNDLE.write_bytes(whole[:last_comment] + b"\1" + whole[last_comment + 1 :])
    fails("comment")
    renamed = zipfile.ZipInfo(RECORDS)
    renamed.extra = struct.pack("<HHBI", 0x7075, 6, 1, zlib.crc32(RECORDS.encode())) + b"x"
    records = members.pop(RECORDS)
    rezip(members, (renamed, records))
    fails("extra field")


def test_a_bundle_that_was_zipped_again_by_a_streaming_tool_verifies(members):
    class Pipe(io.BytesIO):
        def seek(self, *place):
            raise OSError

    with zipfile.ZipFile(pipe := Pipe(), "w") as archive:
        for name in sorted(members):
            archive.writestr(name, members[name])
    BUNDLE.write_bytes(pipe.getvalue())
    assert verify(BUNDLE, trust=KEYS).contents == 3
    rezip(members | {RECORDS: members[RECORDS].replace(b"\n", b"\r\n")})
    fails("CRLF")


def test_input_past_a_limit_is_refused(members):
    rezip(members | {RECORDS: b"0" * 2**22})
    fails("longer than the limit of 1 MiB")
    data = bytearray(BUNDLE.read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 2**31)  # the size that records.jsonl declares
    BUNDLE.write_bytes(data)
    fails("larger than the limit of 512 MiB")
    rezip(members | {"contents.jsonl": b"0" * 2**22})
    fails("contents.jsonl is not the one")
    rezip(members, *((str(n), b"") for n in range(1500)), method=zipfile.ZIP_STORED)
    fails("directory is larger")
    rezip(members, method=zipfile.ZIP_BZIP2)
    fails("another method")


def test_an_open_run_passes_only_when_that_is_allowed():
    Writer().add().close().add()
    exported()
    with pytest.raises(EvidenceError, match="--allow-open"):
        verify(BUNDLE, trust=KEYS)
    assert verify(BUNDLE, trust=KEYS, allow_open=True).integrity == "verified-open"


def test_a_bundle_signed_by_another_key_fails(members):
    configure(store="forger.db")
    Writer().add().close()
    Evidence().export(to=BUNDLE)
    fails("not pinned")


def test_a_record_edited_in_the_store_fails_though_the_manifest_is_signed():
    database = Writer().add().close().store.database
    [(line,)] = database.read(lambda db: db.execute("SELECT line FROM evidence WHERE seq = 1").fetchall())
    edited = line.replace(b"allow", b"deny")
    database.write(lambda db: db.execute("UPDATE evidence SET line = ? WHERE seq = 1", (edited,)))
    with pytest.raises(EvidenceError, match="record 1 does not match its signature"):
        Evidence().last()


def test_the_assurance_is_that_of_the_weakest_record():
    Writer(assurance="signer").add(n=1).close()
    Evidence().reveal()
    assert Evidence().last().assurance == "signer"
    Writer().add()
    Writer(assurance="signer").close()
    assert Evidence().last().assurance == "same-process"


def test_a_keys_file_loads_as_editors_save_it_or_says_what_it_lacks(members):
    text = KEYS.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        KEYS.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert verify(BUNDLE, trust=KEYS).integrity == "verified"
    KEYS.write_text(json.dumps({"keys": [json.loads(text)["keys"][0] | {"key_id": "0" * 32}]}))
    with pytest.raises(KitaruUsageError, match="under another id"):
        verify(BUNDLE, trust=KEYS)
    for bad in ("", "[]", "[" * 10**5, " " * 2**21, json.dumps({"keys": [{"public_key": "ab"}]})):
        KEYS.write_text(bad)
        with pytest.raises(KitaruUsageError, match="not a keys file"):
            verify(BUNDLE, trust=KEYS)

import copy
import os
import random
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, KitaruUsageError, checkpoint, flow, wait
from kitaru_adk.client.exports import archive
from tests.cli.terminal import executions
from tests.client.exports import files
from tests.client.exports.files import add_blob, first


@flow
def sample():
    checkpoint(lambda size: "x" * size, name="step")(2000)
    wait(name="ok")


@pytest.fixture
def rows():
    sample.with_options(exec_id="x", store="elsewhere.db").run()
    KitaruClient("elsewhere.db").executions.export("x", to="x.gz")
    return files.rows_of("x.gz")


def put(kind, **fields):
    return lambda rows: first(rows, kind).update(fields)


def nest(levels, copies):
    def edit(rows):
        text = '"x"'
        for _ in range(levels):
            text = add_blob(rows, f"[{','.join([text] * copies)}]")
        first(rows, "execution")["result"] = text

    return edit


EDITS = [
    (put("blob", data='"other"'), "does not match its hash"),
    (lambda rows: rows.pop(), "names a value that is missing"),
    (lambda rows: add_blob(rows, "1"), "nothing uses"),
    (lambda rows: rows.append(rows[0]), "holds 2 executions"),
    (lambda rows: rows.append(rows[1]), "two checkpoints have one id"),
    (put("execution", reference='{"module":"a","file":"a.py"}'), "line 2 is not a row"),
    (put("checkpoint", cache_key="k"), "line 3 is not a row"),
    (put("execution", started_at="now"), "unfit started_at"),
    (put("execution", flow="a\0b"), "unfit flow"),
    (put("execution", exec_id="\x1b[2J"), "unprintable"),
    (put("execution", status="paused"), "unknown status"),
    (put("execution", status="failed"), "failed with no error"),
    (put("execution", tags="[1]"), "its tags has the wrong shape"),
    (put("execution", result="{"), "malformed"),
    (put("execution", result='["$decimal","many"]'), "malformed"),
    (put("execution", result='[ "$sealed", "AAAA" ]'), "sealed secret"),
    (put("execution", result=f'["$ref", "{"0" * 64}"]'), "malformed reference"),
    (put("checkpoint", parent="nowhere"), "nested in one"),
    (put("checkpoint", attempts=2**63), "unfit attempts"),
    (put("checkpoint", usage='{"total_tokens":"9"}'), "wrong shape"),
    (put("wait", question="{}"), "wrong shape"),
    (nest(40, 2), "past the limits of a value"),
    (nest(22, 2), "64 MiB"),
    (put("execution", result="[" * 210 + "]" * 210), "200 levels"),
    (nest(300, 1), "past the limits of a value"),
]


def test_a_file_that_no_store_could_have_written_is_refused_and_writes_nothing(rows, client):
    for edit, complaint in EDITS:
        edit(edited := copy.deepcopy(rows))
        files.write("bad.gz", edited)
        with pytest.raises(KitaruUsageError, match=complaint):
            client.executions.import_("bad.gz")
    assert client.executions.list() == []
    files.write("good.gz", rows)
    assert client.executions.import_("good.gz").exec_id == "x"


def test_a_header_that_is_wrong_or_past_a_limit_is_refused(rows, client):
    for header, complaint in [
        ({"version": 3}, "Upgrade kitaru-adk"),
        ({"format": "other"}, "not a file that"),
        ({"sha256": "0" * 64}, "do not match"),
        ({"bytes": 10}, "do not match"),
        ({"bytes": None}, "malformed"),
        ({"bytes": archive.MAX_UNPACKED_BYTES + 1}, "limit of 256 MiB"),
        ({"rows": archive.MAX_ROWS + 1}, "limit of 500,000 rows"),
    ]:
        files.write("bad.gz", rows, **header)
        with pytest.raises(KitaruUsageError, match=complaint):
            client.executions.import_("bad.gz")


def test_a_bad_file_is_bad_usage_and_leaves_no_store_behind(rows, store):
    Path("cut.gz").write_bytes(Path("x.gz").read_bytes()[:-9])
    Path("huge.gz").touch()
    os.truncate("huge.gz", archive.MAX_FILE_BYTES + 1)
    for name, complaint in [("cut.gz", "not a whole gzip"), ("huge.gz", "limit of 128 MiB"), ("none.gz", "be read")]:
        refused = executions("import", name)
        assert refused.code == 2 and complaint in refused.err
    assert not store.exists()


def test_what_could_not_be_imported_is_not_exported(rows, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ROWS", 2)
    with pytest.raises(KitaruUsageError, match="cannot be exported"):
        KitaruClient("elsewhere.db").executions.export("x", to="x.gz")
    assert files.rows_of("x.gz") == rows


def test_whatever_is_accepted_can_be_read_and_compared(rows, client):
    chance, accepted = random.Random(0), 0
    oddities = [None, "", "null", "[]", "{}", "7", '["$tuple"]', '["$dict",1,2]', '{"state":[]}', 0.0, 1e200, True]
    files.write("x.gz", rows)
    client.executions.import_("x.gz")
    for trial in range(150):
        fields = first(edited := copy.deepcopy(rows), chance.choice(["execution", "checkpoint", "wait"]))
        fields[chance.choice(list(fields))] = chance.choice(oddities)
        first(edited, "execution")["exec_id"] = f"odd-{trial}"
        files.write("odd.gz", edited)
        try:
            found = client.executions.import_("odd.gz")
        except KitaruUsageError:
            continue
        accepted += 1
        _ = found.result, found.failure, found.metadata, found.usage
        _ = [row.changes for row in client.executions.diff("x", found.exec_id).rows]
    assert 20 < accepted < 130

import asyncio
import hashlib
import json
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, flow
from kitaru_adk.store import open_store, schema
from kitaru_adk.testing import call
from tests.adk.shapes.parts import agent
from tests.cli.terminal import cli, executions
from tests.client.retention.parts import (
    PRUNE_ALL,
    Stepwise,
    assert_sound,
    delete,
    ids,
    large,
    prune,
    refusal_to_delete,
    run,
    sql,
    succeeding,
    tables_with_rows,
)
from tests.governance.gate.desk import ASK, answer, clerk, desk, governed, pending, say
from tests.support.postgres import query

both_stores = pytest.mark.both_stores


@flow(name="cleanup_nested")
def nested(word):
    """Its row names a value that names this word's."""
    return {"page": large(word), "numbers": list(range(300))}


def literal(store, data):
    return f"x'{data.hex()}'" if isinstance(store, Path) else f"'\\x{data.hex()}'"


def where_value(store, word):
    return f"WHERE address = {literal(store, hashlib.sha256(json.dumps(large(word)).encode()).digest())}"


def faults():
    done = cli("store", "check", "-o", "json")
    assert (done.code, done.json["error"]["type"]) == (1, "KitaruBackendError")
    return [(fault["kind"], fault["exec_ids"]) for fault in done.json["item"]["faults"]]


@pytest.mark.both_stores(on_request=True)
def test_a_sound_store_passes_and_is_not_changed(store):
    def rows():
        return [sql(store, f"SELECT * FROM {table.name}") for table in schema.TABLES]

    run("a")
    desk(lambda: governed(clerk(500), ASK)).run()
    before = rows()
    done = cli("store", "check")
    assert (done.code, done.err, done.out.splitlines()[-1]) == (0, "", "No faults.")
    assert "2 executions" in done.out
    assert ("PostgreSQL has no built-in check" in done.out) != isinstance(store, Path)
    assert "hunter2" not in done.out
    assert rows() == before


@pytest.mark.thorough(but=1)
@both_stores
@pytest.mark.parametrize("kind", ["missing_value", "damaged_value"])
def test_a_bad_value_names_its_executions_and_goes_with_them(store, kind):
    run("direct", "bad")
    nested.with_options(exec_id="indirect").run("bad")
    run("unharmed")
    change = "DELETE FROM blobs" if kind == "missing_value" else f"UPDATE blobs SET data = {literal(store, b'7')}"
    sql(store, f"{change} {where_value(store, 'bad')}")
    assert faults() == [(kind, ["direct", "indirect"])]
    done = cli("store", "check")
    assert (done.code, "it affects direct, indirect" in done.out, "executions delete ID" in done.out) == (1, True, True)
    delete("direct")
    delete("indirect")
    assert_sound()
    assert run("again", "bad").get() == large("bad")


@pytest.mark.both_stores(on_request=True)
def test_an_unused_value_is_no_fault_unless_it_is_damaged(store):
    run("a")
    for table in ("executions", "checkpoints"):
        sql(store, f"DELETE FROM {table}")
    found = assert_sound()
    assert (found["unused_values"], found["unused_bytes"]) == (1, len(large("a")) + 2)
    sql(store, f"UPDATE blobs SET data = {literal(store, b'7')}")
    assert faults() == [("damaged_value", [])]
    assert prune("100y")["freed_values"] == 1


@pytest.mark.both_stores(on_request=True)
@pytest.mark.parametrize(
    "change",
    [
        "executions SET result = '{' WHERE exec_id = 'a'",
        "executions SET tags = '[\"$nonsense\"]' WHERE exec_id = 'a'",
        f"checkpoints SET inputs = 'no JSON' WHERE id = {schema.POSITIONS}",
        f"checkpoints SET status = 'odd' WHERE id = {schema.POSITIONS}",
    ],
)
def test_an_undecodable_row_goes_with_its_execution(store, change):
    run("a")
    run("b")
    sql(store, f"UPDATE {change}")
    assert faults() == [("undecodable_row", ["a"])]
    delete("a")
    assert_sound()


def test_an_execution_of_unknown_status_is_deleted_only_once_it_is_cancelled(store):
    run("a")
    sql(store, "UPDATE executions SET status = 'odd'")
    assert faults() == [("undecodable_row", ["a"])]
    assert succeeding(*PRUNE_ALL)["spared"] == ["a"]
    assert "executions cancel a" in refusal_to_delete("a")
    assert executions("cancel", "a").code == 0
    assert delete("a")["exec_ids"] == ["a"]


@both_stores
def test_stray_rows_go_with_any_prune(store):
    run("lost", then="wait", tags=["t"])
    sql(store, "DELETE FROM executions")
    assert faults() == [("stray_rows", [])] * 3
    assert "--older-than 100y --yes" in cli("store", "check").out
    assert prune("100y")["freed_values"] == 1
    assert tables_with_rows(store) == []


@pytest.mark.both_stores(on_request=True)
def test_what_is_deleted_at_any_step_of_a_check_is_no_fault(client):
    for n in range(12):
        nested.with_options(exec_id=str(n)).run(n)
    checking = Stepwise("store", "check")
    for n, _ in enumerate(checking):
        client.executions.delete(str(n))
    assert (checking.finish().code, len(ids()) < 10) == (0, True)


def test_an_index_that_does_not_match_its_table_fails_the_integrity_check(store):
    run("the-original")
    open_store().database.purge()
    copy = store.with_name("copy.db")
    sql(store, f"VACUUM INTO '{copy}'")
    copy.write_bytes(copy.read_bytes().replace(b"cleanup_report", b"cleanup_rePORT", 1))
    done = cli("store", "check", "--store", copy, "-o", "json")
    assert (done.code, done.json["item"]["integrity"]) == (1, "failed")
    assert done.json["item"]["faults"][0]["kind"] == "integrity"
    assert done.json["error"]["message"].endswith("Restore it from a backup.")


@pytest.mark.parametrize(
    "ruin", [lambda data: data[:6000], lambda data: b"no database" * 99, lambda data: data[:-8192] + b"\xff" * 8192]
)
def test_a_ruined_file_is_reported_and_left_as_it_is(store, ruin):
    run("a", "a" * 100)
    copy = store.with_name("copy.db")
    sql(store, f"VACUUM INTO '{copy}'")
    sql(copy, "PRAGMA journal_mode = WAL")
    copy.write_bytes(ruined := ruin(copy.read_bytes()))
    done = cli("store", "check", "--store", copy)
    assert (done.code, "backup" in done.out + done.err) == (1, True)
    assert copy.read_bytes() == ruined


def test_a_check_creates_no_schema_on_postgresql(postgres):
    url = postgres.url("mistyped")
    done = cli("store", "check", "--store", url)
    assert (done.code, "There is no store" in done.err, "hunter2" in done.err) == (1, True, False)
    assert query(url, "SELECT 1 FROM pg_namespace WHERE nspname = 'mistyped'") == []


@pytest.mark.both_stores(on_request=True)
async def test_an_approval_outside_any_flow_keeps_its_value(store):
    def refund(amount: int, note: str) -> dict:
        return {}

    run("a", "note")
    asker = agent("clerk", [call("refund", amount=500, note=large("note")), "Done."], tools=[refund])
    turn = asyncio.create_task(say(governed(asker, ASK)))
    await pending()
    assert (await asyncio.to_thread(KitaruClient().executions.delete, "a")).freed_values == 0
    assert answer(True).args["note"] == large("note")
    await turn

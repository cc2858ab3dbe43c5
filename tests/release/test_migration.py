"""A format 1 store becomes what the tables' descriptions say, in one transaction."""

import dataclasses
from pathlib import Path

import pytest

from kitaru_adk import KitaruBackendError
from kitaru_adk.store import migration, open_store, schema
from kitaru_adk.store.coordination import workers
from kitaru_adk.store.schema import Table
from tests.client.retention.parts import assert_sound, delete, ids, sql, tables_with_rows

pytestmark = pytest.mark.both_stores(every_case=True)

SQLITE_SCHEMA = (
    'SELECT t.name, c.name, c.type, c."notnull", c.dflt_value, c.pk FROM sqlite_master t, pragma_table_info(t.name) c',
    "SELECT name, sql FROM sqlite_master WHERE type != 'table'",
    "PRAGMA user_version",
)
POSTGRES_SCHEMA = (
    "SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default, collation_name, "
    "is_identity) FROM information_schema.columns WHERE table_schema = current_schema",
    "SELECT replace(indexdef, schemaname, '') FROM pg_indexes WHERE schemaname = current_schema",
    "SELECT version FROM format",
)


def rows(location, query):
    return open_store(location).database.read(lambda db: db.execute(query).fetchall())


def schema_of(location):
    queries = SQLITE_SCHEMA if isinstance(location, Path) else POSTGRES_SCHEMA
    return {row for query in queries for row in rows(location, query)}


def beside(store):
    return store.with_name("new.db") if isinstance(store, Path) else f"{store}_new"


def test_a_migrated_store_has_the_schema_of_a_new_one(released, store):
    assert schema_of(store) == schema_of(beside(store))


def test_described_columns_tables_and_indexes_are_added_with_their_defaults(released, store, monkeypatch):
    columns = {"flag": bool, "count": int, "share": float, "word": str, "blank": str, "absent": bytes}
    defaults = {"flag": False, "count": 3, "share": 0.5, "word": "it's", "blank": ""}
    old = schema.EXECUTIONS
    wider = dataclasses.replace(old, columns=columns | old.columns, defaults=defaults | old.defaults)
    added = Table("added", {"number": int, "note": str}, ("number",))
    monkeypatch.setattr(schema, "TABLES", [added, *(wider if table is old else table for table in schema.TABLES)])
    monkeypatch.setattr(
        schema, "INDEXES", [*schema.INDEXES, "CREATE UNIQUE INDEX by_word ON executions (word, number)"]
    )
    assert rows(store, f"SELECT DISTINCT {', '.join(columns)} FROM executions") == [(*defaults.values(), None)]
    assert schema_of(store) == schema_of(beside(store))


def test_a_migration_that_fails_leaves_nothing_of_itself(released, store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "TABLES", [*schema.TABLES, Table("added", {"number": int}, ("number",))])
        patch.setitem(migration.DATA_STEPS, 2, [lambda db: db.execute("DELETE FROM executions"), lambda db: 1 / 0])
        with pytest.raises(ZeroDivisionError):
            open_store()
    assert rows(store, "SELECT count(*) FROM executions") == [(8,)]
    assert schema_of(store) == schema_of(beside(store))


def test_each_meaning_of_a_ticket_goes_to_its_own_table(released, store):
    tickets = {
        "cleanup": "7 abc",
        "channel sender": "8 def",
        "deleted 1f": "[[40, 41], [[3, 1]]]",
        "highest execution": "41",
        "temporal store id": "c0ffee",
        "channel call": "row terms",
    }
    sql(store, "DELETE FROM tickets")
    sql(store, f"INSERT INTO tickets VALUES {', '.join(str((*ticket, 5)) for ticket in tickets.items())}")
    assert rows(store, "SELECT name, owner FROM duties ORDER BY owner") == [("cleanup", 7), ("channel sender", 8)]
    assert rows(store, "SELECT execution, readers FROM tombstones ORDER BY 1") == [(40, "[[3, 1]]"), (41, "[[3, 1]]")]
    assert rows(store, "SELECT execution FROM highest_deleted") == [(41,)]
    assert open_store().database.write(workers.store_id) == "c0ffee"
    assert rows(store, "SELECT name FROM tickets") == [("channel call",)]


@pytest.mark.parametrize("newest_first", [False, True])
def test_each_migrated_value_goes_with_its_last_holder(released, store, newest_first):
    sql(store, "UPDATE executions SET status = 'cancelled', owner = NULL")
    for (exec_id,) in rows(store, f"SELECT exec_id FROM executions ORDER BY number {'DESC' * newest_first}"):
        delete(exec_id)
        assert assert_sound()["unused_values"] == 0
    assert (ids(), tables_with_rows(store)) == ([], [])


@pytest.mark.sqlite
def test_the_key_of_a_migrated_store_is_not_replaced(released, store, monkeypatch):
    monkeypatch.delenv("KITARU_ADK_KEY")
    sql(store, "DELETE FROM evidence")  # so that only its sealed values tell
    with pytest.raises(KitaruBackendError, match="Put it back"):
        open_store().sealer.seal(b"new")
    assert not Path(f"{store}.key").exists()

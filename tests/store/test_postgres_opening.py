"""A PostgreSQL store that cannot be used says why, and never with its password."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import traceback

import pytest

from kitaru_adk import (
    KitaruBackendError,
    KitaruClient,
    KitaruExecutionError,
    KitaruUsageError,
    checkpoint,
    configure,
    flow,
    wait,
)
from kitaru_adk.store import migration, open_store, schema
from kitaru_adk.store.postgres.address import Address
from kitaru_adk.store.postgres.database import PostgresDatabase
from tests.cli.terminal import executions
from tests.store.test_store import echo
from tests.support.ledger import Ledger
from tests.support.postgres import PASSWORD, query, stored_bytes
from tests.support.processes import Child, in_child, wait_until
from tests.support.servers import free_port

on_postgres = pytest.mark.parametrize("store", ["postgres"], indirect=True)


def assert_refused(url, kind, cause):
    with pytest.raises(kind, match=cause) as raised:
        open_store(url)
    run = executions("list", "--store", url)
    assert run.code and cause in run.err
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + run.out + run.err
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://u:a@hunter2@127.0.0.1:PORT/d", "percent-encode"),
        ("postgresql://u:hunter2/a@127.0.0.1:PORT/d", "percent-encode"),
        ("postgresql://u:hunter2?a@127.0.0.1:PORT/d", "percent-encode"),
        ("postgresql://u:hunter2%zz@127.0.0.1:PORT/d", "percent-encode"),
        ("postgresql://u:hunter2%ff@127.0.0.1:PORT/d", "percent-encode"),
        ("postgresql://u:hunter2\udcff@127.0.0.1:PORT/d", "percent-encode"),
        ("postgresql://127.0.0.1:hunter2/d", "cannot be read"),
        ("postgresql://u:hunter2@127.0.0.1:PORT/d?shema=s", "cannot be read"),
        ("postgresql://u:hunter2@127.0.0.1:PORT/d?schema=", "lower-case letters"),
        ("postgresql://u:hunter2@127.0.0.1:PORT/d?schema=a;b", "lower-case letters"),
        ("postgresql+psycopg://u:hunter2@127.0.0.1:PORT/d", "neither"),
        ('"postgresql://u:hunter2@127.0.0.1:PORT/d"', "neither"),
        ("host=127.0.0.1 password=hunter2", "neither"),
    ],
)
def test_a_malformed_url_is_refused(url, cause):
    assert_refused(url.replace("PORT", str(free_port())), KitaruUsageError, cause)


@pytest.mark.parametrize("url", ["u:hunter2@127.0.0.1:PORT/d", "u@127.0.0.1:PORT/d?password=hunter2"])
def test_a_refused_connection_is_named_at_once(url):
    assert_refused(f"postgresql://{url}".replace("PORT", str(free_port())), KitaruBackendError, "refused")


@on_postgres
def test_a_wrong_password_is_named_at_once(store):
    assert_refused(store.replace(PASSWORD, "hunter2-wrong"), KitaruBackendError, "authentication failed")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "kitaru_adk.store.postgres.database")
    assert_refused(f"postgresql://u:hunter2@127.0.0.1:{free_port()}/d", KitaruUsageError, "`postgres` extra")


@pytest.mark.costly
@on_postgres
def test_a_hint_names_the_store_without_its_password_unless_the_environment_does(store, postgres, caplog):
    job = flow(name="asks")(lambda: wait(name="go"))
    job.run()
    assert "executions input" in caplog.text and "--store" not in caplog.text
    other = postgres.url()
    job.with_options(store=other).run()
    assert f"--store '{other.replace(f':{PASSWORD}', '')}'" in caplog.text
    assert PASSWORD.encode() not in caplog.text.encode() + stored_bytes(other)


@pytest.mark.costly
@on_postgres
def test_eight_processes_can_create_the_schema_at_once(store):
    barrier = multiprocessing.get_context("fork").Barrier(8)

    def run(number):
        barrier.wait()
        return echo.run(number).get()

    assert [child.result() for child in [Child(run, number) for number in range(8)]] == list(range(8))
    assert len(KitaruClient().executions.list()) == 8


@on_postgres
def test_a_newer_format_is_refused_also_by_a_process_that_has_the_store_open(store):
    echo.run(1)
    query(store, "UPDATE format SET version = 99")
    with pytest.raises(KitaruBackendError, match="newer release"):
        echo.run(2)
    assert_refused(store + "&application_name=second", KitaruBackendError, "newer release")
    assert query(store, "SELECT count(*) FROM executions") == [(1,)]


@on_postgres
def test_a_write_that_waited_for_a_migration_sees_the_new_format(store, monkeypatch):
    def migrate(db):
        db.execute("CREATE TABLE added (n int)")
        barrier.wait()
        wait_until(lambda: query(store, "SELECT 1 FROM pg_locks WHERE NOT granted"))

    def newer_release():
        monkeypatch.setattr(schema, "FORMAT", schema.FORMAT + 1)
        monkeypatch.setitem(migration.DATA_STEPS, schema.FORMAT, [migrate])
        return PostgresDatabase(Address.parse(store)).read(lambda db: db.execute("SELECT n FROM added").fetchall())

    barrier = multiprocessing.get_context("fork").Barrier(2)
    echo.run(1)
    child = Child(newer_release)
    barrier.wait(30)
    with pytest.raises(KitaruBackendError, match="newer release"):
        echo.run(2)
    assert (child.result(), query(store, "SELECT count(*) FROM executions")) == ([], [(1,)])


@on_postgres
def test_another_programs_schema_is_left_alone(store):
    query(store, f"CREATE SCHEMA {store.partition('schema=')[2]} CREATE TABLE orders (n int)")
    assert_refused(store, KitaruBackendError, "another program")


@on_postgres
def test_a_read_only_server_can_be_read_and_says_why_it_takes_no_write(store):
    exec_id = echo.run(1).exec_id
    configure(store=store + "&options=-c%20default_transaction_read_only%3Don")
    assert KitaruClient().executions.get(exec_id).result == 1
    with pytest.raises(KitaruBackendError, match="read-only"):
        echo.run(2)


@pytest.mark.costly
@on_postgres
def test_a_store_without_a_key_works_until_it_must_seal(store, monkeypatch):
    monkeypatch.delenv("KITARU_ADK_KEY")
    configure(secret_state_keys=["token"])
    assert echo.run({"name": "ann"}).get() == {"name": "ann"}
    with pytest.raises(KitaruBackendError, match="KITARU_ADK_KEY"):
        echo.run({"token": "tell-no-one"})
    configure(encryption_key="a key")
    assert echo.run({"token": "tell-no-one"}).get() == {"token": "tell-no-one"}
    assert b"tell-no-one" not in stored_bytes(store) and os.listdir() == []


@checkpoint
def log_in():
    Ledger().note("log in")
    return {"token": "tell-no-one"}


@flow
def session():
    return list(log_in())


@on_postgres
def test_a_result_that_cannot_be_sealed_fails_its_execution_so_that_no_worker_repeats_it(client, ledger, monkeypatch):
    monkeypatch.delenv("KITARU_ADK_KEY")
    configure(secret_state_keys=["token"])
    with pytest.raises(KitaruExecutionError, match="KITARU_ADK_KEY"):
        session.with_options(exec_id="s").run()
    assert client.executions.recover() == [] and ledger.counts == {"log in": 1}
    configure(encryption_key="a key")
    assert client.executions.retry("s").result == ["token"]


@on_postgres
def test_a_store_that_is_let_go_leaves_no_thread_and_no_connection(store):
    def use_and_drop():
        for _ in range(5):
            database = PostgresDatabase(Address.parse(store + "&application_name=dropped"))
            database.threads.submit(database.read, lambda db: db.execute("SELECT 1")).result()
        del database
        gc.collect()
        wait_until(lambda: threading.active_count() == 1)
        wait_until(lambda: not query(store, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'dropped'"))

    assert in_child(use_and_drop) is None


@on_postgres
def test_a_fork_leaves_its_parents_connections_alone(store):
    def backend():
        return open_store().database.read(lambda db: db.execute("SELECT pg_backend_pid()").fetchone())

    own = backend()
    assert in_child(lambda: (backend(), gc.collect())[0]) != own
    assert backend() == own


@pytest.mark.costly
@on_postgres
def test_a_process_exits_in_silence_and_its_exit_handlers_can_use_the_store(store):
    script = """
import atexit
atexit.register(lambda: print(len(client.executions.list())))
import kitaru_adk
client = kitaru_adk.KitaruClient()
kitaru_adk.flow(name="job")(lambda: 1).run()
"""
    done = subprocess.run([sys.executable, "-Wall", "-c", script], capture_output=True, text=True, timeout=30)
    assert (done.stdout, done.stderr) == ("1\n", "")

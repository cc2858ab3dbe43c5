import contextlib
import os
import stat
from pathlib import Path

import pytest

import kitaru_adk
from kitaru_adk import KitaruClient, KitaruExecutionError, KitaruStateError, checkpoint, flow, recover, sleep, wait
from kitaru_adk.store import open_store
from kitaru_adk.store.coordination import workers
from tests.cli.terminal import executions
from tests.client.exports import files
from tests.support.ledger import Ledger
from tests.support.processes import die, in_child

SECRET = "marker-secret-71d0"
SCRIPT = """
from kitaru_adk import checkpoint, flow
open("ledger.txt", "a").write("loaded\\n")

@checkpoint
def greet(name):
    open("ledger.txt", "a").write("greet\\n")
    return f"Hello {name}"

@flow
def welcome(name):
    return greet(name)
"""


@checkpoint
def fetch(login):
    Ledger().note("fetch")
    return {"pages": [{"text": "x" * 2000, "login": login}], "ratio": 0.1}


@flow
def report(login, ending="return"):
    pages = fetch(login)
    if ending == "wait":
        wait(name="ok", schema=bool, expires_in=60, default=True)
    elif ending == "sleep":
        sleep(60)
    elif ending == "die":
        die()
    elif ending == "fail":
        raise ValueError("no good")
    return pages


def exported(ending="return", exec_id="x", **options):
    """From a store of its own, into x.gz."""
    job = report.with_options(exec_id=exec_id, store="elsewhere.db", **options)

    def run():
        with contextlib.suppress(KitaruExecutionError):
            (job.submit if ending == "queue" else job.run)({"token": SECRET}, ending)

    in_child(run)
    KitaruClient("elsewhere.db").executions.export(exec_id, to="x.gz")


@pytest.mark.costly
@pytest.mark.both_stores
def test_an_execution_moves_between_stores_and_comes_out_as_the_same_bytes(store):
    exported(tags=["night"])
    assert executions("import", "x.gz").out == "Imported execution x.\n"
    there, here = (executions("get", "x", "-o", "json", *at).json["item"] for at in (["--store", "elsewhere.db"], []))
    assert here["imported"] and here | {"imported": False, "next_commands": []} == there
    assert [found.exec_id for found in KitaruClient().executions.list(tags=["night"])] == ["x"]
    assert executions("export", "x", "--to", "again.gz").code == 0
    assert Path("again.gz").read_bytes() == Path("x.gz").read_bytes()
    assert stat.S_IMODE(os.stat("again.gz").st_mode) == 0o600


@pytest.mark.both_stores
def test_secrets_stay_behind_and_a_replay_still_matches(store, ledger):
    kitaru_adk.configure(secret_state_keys=["token"])
    report.with_options(exec_id="x").run({"token": SECRET})
    assert executions("export", "x", "--to", "x.gz").code == 0
    assert SECRET.encode() not in files.unpacked("x.gz") and b"$sealed" not in files.unpacked("x.gz")
    KitaruClient("other.db").executions.import_("x.gz")
    result = report.with_options(store="other.db").replay("x").get()
    assert (result["pages"][0]["login"], ledger.calls) == ({"token": "<secret>"}, ["fetch"])


@pytest.mark.costly
@pytest.mark.both_stores
def test_importing_twice_is_harmless_and_a_namesake_is_refused(store, client):
    exported()
    assert [executions("import", "x.gz", "-o", "json").json["item"]["added"] for _ in range(2)] == [True, False]
    assert "already holds" in executions("import", "x.gz", "--store", "elsewhere.db").out
    exported(exec_id="y")
    report.with_options(exec_id="y").run("mine")
    refused = executions("import", "x.gz")
    assert refused.code == 1 and "another execution called y" in refused.err
    assert not client.executions.get("y").imported


@pytest.mark.both_stores
@pytest.mark.parametrize("ending", ["queue", "wait", "sleep", "die", "fail"])
def test_nothing_continues_an_import(store, client, ledger, ending):
    exported(ending)
    ledger.clear()
    imported, opened = client.executions.import_("x.gz"), open_store()
    assert imported.status == ("failed" if ending == "fail" else "cancelled")
    opened.attempts.requeue(opened.executions.get("x"))
    assert recover(report) == client.executions.pending_waits("x") == []
    assert workers.due(opened.database, "report", (0, 0), 9) == workers.ownerless(opened.database, ["report"]) == []
    for go_on in (client.executions.resume, client.executions.retry):
        with pytest.raises(KitaruStateError, match="it was imported"):
            go_on("x")
    with pytest.raises(KitaruStateError, match="was imported"):
        report.with_options(exec_id="x").run({"token": SECRET}, ending)
    assert ledger.calls == []


def test_an_import_and_its_replay_give_the_cache_nothing(client, ledger):
    exported(cache=True)
    client.executions.import_("x.gz")
    report.with_options(cache=True).replay("x")
    report.with_options(cache=True).run({"token": SECRET})
    assert ledger.calls == ["fetch", "fetch"]


def test_an_import_runs_only_code_that_the_user_names(ledger):
    Path("app.py").write_text(SCRIPT)
    start = f"{SCRIPT}\nwelcome.with_options(exec_id='x', store='elsewhere.db').run('Ada')"
    in_child(lambda: exec(start, {"__name__": "app", "__file__": "app.py"}))
    executions("export", "x", "--to", "x.gz", "--store", "elsewhere.db")
    executions("import", "x.gz")
    ledger.clear()
    refused = executions("replay", "x")
    assert (refused.code, ledger.calls) == (1, []) and "--code FILE" in refused.err
    assert executions("replay", "x", "--code", "app.py", "-o", "json").json["item"]["result"] == "Hello Ada"
    assert ledger.calls == ["loaded"]


def test_a_replay_without_its_source_can_be_seen_and_replayed(client, ledger):
    exported()
    report.with_options(exec_id="again", store="elsewhere.db").replay("x")
    KitaruClient("elsewhere.db").executions.export("again", to="x.gz")
    assert client.executions.import_("x.gz").original_exec_id == "x"
    assert "reused: unchanged" in executions("get", "again").out
    assert (client.executions.replay("again").status, ledger.calls) == ("completed", ["fetch"])


@pytest.mark.both_stores
def test_a_running_execution_can_be_exported(store, client):
    @flow
    def watched():
        fetch("a")
        checkpoint(lambda: client.executions.export("x", to="x.gz").exec_id, name="export")()

    watched.with_options(exec_id="x").run()
    imported = KitaruClient("other.db").executions.import_("x.gz")
    assert [checkpoint.status for checkpoint in imported.checkpoints] == ["completed", "in_doubt"]
    assert "It was running" in imported.failure.message
    assert "at another stage" in executions("import", "x.gz").err


def test_an_export_replaces_only_an_export(store):
    report.with_options(exec_id="x").run("a")
    assert [executions("export", "x", "--to", "x.gz").code for _ in range(2)] == [0, 0]
    Path("notes.txt").write_text("mine")
    assert "is not an export" in executions("export", "x", "--to", "notes.txt").err
    assert Path("notes.txt").read_text() == "mine"
    assert executions("export", "x", "--to", "no/folder.gz").code == 2

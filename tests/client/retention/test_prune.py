import contextlib
import os
import pty
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from kitaru_adk import KitaruExecutionError, KitaruUsageError, flow, wait
from kitaru_adk.client.retention import age_in_seconds
from kitaru_adk.store.cleanup import tombstones, walk
from tests.benchmarks.agents import durable_turn, make_runner
from tests.cli.terminal import cli, executions
from tests.client.retention.parts import (
    PRUNE_ALL,
    assert_sound,
    ids,
    large,
    let_go,
    make_older,
    prune,
    report,
    run,
    sql,
    start_held,
    succeeding,
    tables_with_rows,
)
from tests.support.processes import Child, wait_until

both_stores = pytest.mark.both_stores


class Terminal:
    """A command whose standard input and error are a terminal."""

    def __init__(self, *words):
        self._keyboard, self._device = pty.openpty()
        self._shown = b""

        def attach():
            os.environ["TERM"] = "xterm"
            os.dup2(self._device, 2)
            sys.stdin = os.fdopen(self._device)

        self._child = Child(cli, *words, prepare=attach)
        os.close(self._device)
        os.set_blocking(self._keyboard, False)

    @property
    def screen(self):
        with contextlib.suppress(OSError):  # there is no more for now, or for good
            while more := os.read(self._keyboard, 2**16):
                self._shown += more
        return self._shown.decode(errors="replace")

    def wait_for(self, text):
        wait_until(lambda: text in self.screen)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def finish(self):
        done = self._child.result()
        done.err = self.screen
        os.close(self._keyboard)
        return done


def fail(exec_id):
    with pytest.raises(KitaruExecutionError):
        run(exec_id, then="fail")


@pytest.mark.costly
@both_stores
def test_old_finished_executions_go_and_the_rest_can_go_on(store, client, ledger):
    run("completed")
    fail("failed")
    for exec_id in ("cancelled", "waiting", "ended-lately"):
        run(exec_id, then="wait")
    client.executions.cancel("cancelled")
    report.with_options(exec_id="queued").submit("queued")
    crashing = start_held("crashed", lambda: run("crashed", then="hold"))
    os.kill(crashing.pid, 9)
    crashing.result()
    running = start_held("running", lambda: run("running", then="hold").get())
    for exec_id in ids():
        make_older(store, exec_id, days=31)
    client.executions.cancel("ended-lately")
    run("young")
    make_older(store, "young", days=29)

    done = executions("prune", "--older-than", "30d", "--yes")
    assert (done.code, done.err) == (0, "")
    assert [line.split() for line in done.out.splitlines()[:5]] == [
        ["Deleted", "3", "executions", "that", "ended", "more", "than", "30d", "ago."],
        ["1", "cleanup_report", "cancelled"],
        ["1", "cleanup_report", "completed"],
        ["1", "cleanup_report", "failed"],
        ["cancelled,", "failed,", "completed"],
    ]
    assert "Freed " in done.out
    assert ids() == ["crashed", "ended-lately", "queued", "running", "waiting", "young"]
    assert let_go("running", running) == large("running")
    Path("crashed.free").touch()
    client.executions.input("waiting", wait="go", value="on")
    results = {execution.exec_id: execution.result for execution in client.executions.recover()}
    assert results == {"crashed": large("crashed"), "queued": large("queued"), "waiting": [large("waiting"), "on"]}
    assert set(ledger.counts.values()) == {1}


@pytest.mark.both_stores(on_request=True)
@pytest.mark.parametrize(("keys", "left"), [("y\n", []), ("\n", ["a"]), ("no\n", ["a"]), ("\x04", ["a"])])
def test_it_shows_what_would_go_and_asks(keys, left):
    run("a")
    terminal = Terminal("executions", "prune", "--older-than", "0s", "-o", "json")
    terminal.wait_for("Delete for good? [y/N] ")
    assert "This would delete 1 execution that ended more than 0s ago:" in terminal.screen
    assert ids() == ["a"]
    terminal.type(keys)
    done = terminal.finish()
    assert (done.code, done.json["item"]["deleted"], ids()) == (0, 1 - len(left), left)


@pytest.mark.both_stores(on_request=True)
def test_a_yes_covers_only_what_was_shown_and_is_still_finished(store, client):
    run("shown")
    run("source")
    report.with_options(exec_id="replay").replay("source", flow_overrides={"then": "wait"})
    fail("retried")
    terminal = Terminal("executions", "prune", "--older-than", "0s", "-o", "json")
    terminal.wait_for("[y/N]")
    assert "still needs them: source" in terminal.screen
    client.executions.cancel("replay")
    report.with_options(exec_id="retried").submit("retried", "fail")
    run("later")
    terminal.type("y\n")
    item = terminal.finish().json["item"]
    assert (item["exec_ids"], item["spared"]) == (["shown"], ["source"])


def test_without_a_terminal_it_shows_what_would_go_and_deletes_nothing():
    run("a")
    done = executions("prune", "--older-than", "0s")
    assert (done.code, done.out, ids()) == (2, "", ["a"])
    assert "cleanup_report" in done.err
    assert "Add --yes to delete 1 execution." in done.err
    done = executions("prune", "--older-than", "1d")
    assert (done.code, done.out) == (0, "There is nothing to delete that ended more than 1d ago.\n")


@pytest.mark.parametrize(
    ("words", "stage"),
    [(PRUNE_ALL, "Deleting executions"), (("executions", "delete", "a"), "Freeing"), (("store", "check"), "Checking")],
)
def test_a_terminal_is_shown_the_progress_apart_from_the_result(words, stage):
    run("a")
    done = Terminal(*words, "-o", "json").finish()
    assert (done.code, "item" in done.json) == (0, True)
    assert stage in done.err
    assert "━" in done.err


@pytest.mark.both_stores(on_request=True)
def test_a_dry_run_names_what_a_prune_deletes_page_after_page(store, client, monkeypatch):
    monkeypatch.setattr(walk, "PAGE", 2)
    monkeypatch.setattr(tombstones, "ROWS_AT_ONCE", 1)
    for exec_id in ("kept", "a", "b", "c"):
        run(exec_id)
    report.with_options(exec_id="waits").replay("kept", flow_overrides={"then": "wait"})
    with pytest.raises(KitaruExecutionError):
        report.with_options(exec_id="fails").replay("a", flow_overrides={"then": "fail"})
    planned = client.executions.prune(older_than=timedelta(0), dry_run=True)
    assert (planned.exec_ids, planned.spared, planned.freed_values) == (["fails", "c", "b", "a"], ["kept"], 0)
    assert len(ids()) == 6
    item = succeeding(*PRUNE_ALL)
    assert (item["exec_ids"], item["spared"]) == (planned.exec_ids, ["kept"])
    assert item["by_flow"] == planned.by_flow == {"cleanup_report": {"completed": 3, "failed": 1}}
    assert sql(store, "SELECT count(*) FROM checkpoints") == [(2,)]
    assert assert_sound()["values"] == 1


def test_an_import_of_an_unfinished_execution_ages_from_its_arrival(client):
    run("w", then="wait", store="other.db")
    assert executions("export", "w", "--to", "w.gz", "--store", "other.db").code == 0
    client.executions.import_("w.gz")
    assert client.executions.prune(older_than="1h").exec_ids == []
    assert client.executions.prune(older_than="0s").exec_ids == ["w"]


@pytest.mark.both_stores(on_request=True)
def test_a_long_session_is_freed_but_for_the_history_that_an_unfinished_turn_needs(store, client):
    runner = make_runner(1, 2000)

    @flow(name="cleanup_chat")
    async def chat(parks=False):
        await durable_turn(runner, "s")
        return wait(name="go") if parks else None

    for _ in range(6):
        chat.run()
    handle = chat.run(parks=True)
    events, before = list(handle.events()), assert_sound()
    item = succeeding(*PRUNE_ALL)
    after = assert_sound()
    assert (item["deleted"], after["executions"], after["unused_values"]) == (6, 1, 0)
    assert after["values"] == before["values"] - item["freed_values"] > 6 * 4
    assert list(handle.events()) == events
    client.executions.input(handle.exec_id, wait="go", value="on")
    assert handle.wait(timeout=5) == "on"
    assert [call.reused for call in client.executions.replay(handle.exec_id).checkpoints if call.kind == "tool"] == [
        True
    ]
    prune("0s")
    assert tables_with_rows(store) == []
    assert len(runner.session_service.sessions["bench"]["u"]["s"].events) == 7 * 4


def test_ages_add_up_their_units():
    given = ("45s", "90min", "1d12h", " 2 Weeks ", "1.5h", "1y")
    assert [age_in_seconds(age, "age") for age in given] == [45, 5400, 129_600, 1_209_600, 5400, 31_536_000]
    for age in (timedelta(days=-1), 30):
        with pytest.raises(KitaruUsageError):
            age_in_seconds(age, "age")


def test_a_doubtful_age_deletes_nothing():
    run("a")
    problems = {"6m": "minutes or months", "30": "no unit", "-1d": "negative", "": "not an age", "1,0s": "not an age"}
    for age, problem in problems.items():
        done = executions("prune", f"--older-than={age}", "--yes")
        assert (done.code, problem in done.err) == (2, True), done
    assert ids() == ["a"]

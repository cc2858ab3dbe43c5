import itertools
import shlex
import time
from datetime import timedelta
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, KitaruStateError, checkpoint, flow, log, probes
from kitaru_adk.runtime.engine.attempt import Attempt
from kitaru_adk.runtime.execution import launcher
from kitaru_adk.store.cleanup import janitor, sweep, tombstones
from tests.cli.terminal import executions
from tests.client.retention.parts import (
    PRUNE_ALL,
    Stepwise,
    assert_sound,
    delete,
    fetch,
    hold,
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
from tests.support.processes import KILLED, Child, die, in_child, wait_until

pytestmark = pytest.mark.both_stores

PRUNE_OLD = ("executions", "prune", "--older-than", "1d", "--yes")


@flow(name="cleanup_keep")
def keep(value):
    return len(value)


@checkpoint
def nothing():
    return None


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_value_that_is_stored_again_at_any_step_of_a_prune_stays(store, client):
    """Each is about to be freed, and comes back in one of the three ways in which a value is written."""
    steps = range(24)
    keep.with_options(exec_id="old").run([large(f"{way} {n}") for way in ("input", "call", "answer") for n in steps])
    make_older(store, "old", days=2)
    for n in steps:
        run(f"answer {n}", "asks", "wait")
    pruning, seen = Stepwise(*PRUNE_OLD), []
    for n, step in enumerate(pruning):
        seen.append(step)
        keep.with_options(exec_id=f"input {n}").run(large(f"input {n}"))
        run(f"call {n}")
        client.executions.input(f"answer {n}", wait="go", value=large(f"answer {n}"))
    item = pruning.finish().json["item"]
    assert {"after commit", "Finding the values in use", "Freeing unused values"} <= set(seen)
    assert (item["exec_ids"], item["freed_values"] > 3 * (len(steps) - len(seen))) == (["old"], True)
    assert_sound()


@pytest.mark.both_stores(on_request=True)
def test_a_value_that_an_attempt_will_not_write_twice_stays_though_no_row_names_it(store):
    @flow(name="cleanup_forgetful")
    def forgetful():
        for note in (large("note"), "another"):
            log(note=note)
            nothing()
        hold("f")
        return large("note")

    child = start_held("f", lambda: forgetful.run().get())
    assert sql(store, "SELECT metadata FROM executions") == [('{"note":"another"}',)]
    assert prune("100y")["freed_values"] == 0
    assert let_go("f", child) == large("note")
    assert assert_sound()["values"] == 1
    assert sql(store, "SELECT count(*) FROM blobs") == [(1,)]


def test_a_cached_result_outlasts_its_execution_for_a_flow_that_has_found_it(store, ledger):
    def reuse():
        def find_and_hold(*arguments):
            found = find(*arguments)
            hold("reader")
            return found

        find, Attempt.find_cached = Attempt.find_cached, find_and_hold
        return run("reader", "page", cache=True).get()

    run("cached", "page", cache=True)
    child = start_held("reader", reuse)
    done = executions("delete", "cached")
    assert "The contents of 1 deleted execution stay for now" in done.out
    assert (ids(), assert_sound()["half_deleted"]) == (["reader"], 1)
    assert let_go("reader", child) == large("page")
    assert ledger.counts == {"fetch page": 1}
    assert succeeding(*shlex.split(done.out.splitlines()[-1])[1:])["deferred"] == 0
    assert sql(store, "SELECT count(*) FROM checkpoints") == [(1,)]
    assert_sound()


@pytest.mark.both_stores(on_request=True)
def test_contents_that_stay_for_now_are_neither_reused_nor_taken_for_a_new_executions(client, ledger):
    child = start_held("bystander", lambda: run("bystander", then="hold").exec_id)
    run("newest", "page", cache=True)
    assert delete("newest")["deferred"] == 1
    run("newest", "page", "wait", cache=True)
    assert ledger.counts["fetch page"] == 2
    let_go("bystander", child)
    assert prune("100y")["deferred"] == 0
    client.executions.input("newest", wait="go", value="on")
    assert client.executions.resume("newest").result == [large("page"), "on"]
    assert ledger.counts["fetch page"] == 2


@pytest.mark.both_stores(on_request=True)
def test_a_deleted_result_does_not_hide_an_older_one_from_the_cache(ledger):
    child = start_held("bystander", lambda: run("bystander", then="hold").exec_id)
    run("older", "page", cache=True)
    run("newer", "page", cache=timedelta(microseconds=1))
    assert delete("newer")["deferred"] == 1
    run("reader", "page", cache=True)
    let_go("bystander", child)
    assert ledger.counts["fetch page"] == 2


@pytest.mark.both_stores(on_request=True)
def test_a_replay_whose_source_goes_as_it_starts_runs_nothing(ledger, monkeypatch):
    def delete_first(*arguments, **options):
        delete("source")
        return new_execution(*arguments, **options)

    run("source")
    new_execution = launcher.new_execution
    monkeypatch.setattr(launcher, "new_execution", delete_first)
    with pytest.raises(KitaruStateError, match="has just been deleted"):
        report.replay("source")
    assert (ids(), ledger.counts) == ([], {"fetch source": 1})


def test_a_second_deletion_waits_and_spares_what_has_taken_the_id_meanwhile():
    run("a")
    first = Stepwise(*PRUNE_ALL)
    next(first)
    second = Stepwise("executions", "delete", "a")
    assert next(second) == "Waiting for another deletion"
    assert first.finish().json["item"]["exec_ids"] == ["a"]
    run("a", "another")
    done = second.finish()
    assert (done.code, ids()) == (1, ["a"])
    assert "deleted nothing" in done.json["error"]["message"]


@pytest.mark.both_stores(on_request=True)
def test_a_prune_that_was_silent_too_long_is_replaced_and_then_frees_nothing(client, monkeypatch):
    run("a")
    silent = Stepwise(*PRUNE_ALL)
    assert "Freeing unused values" in silent  # it has found that nothing uses the value
    monkeypatch.setattr(janitor, "SILENCE_SECONDS", 0.0)
    assert prune("100y")["freed_values"] == 1
    run("b", "a")
    assert "took over" in silent.finish().json["error"]["message"]
    assert client.executions.get("b").result == large("a")


@pytest.mark.costly
@pytest.mark.both_stores(on_request=True)
def test_a_prune_that_is_killed_harms_nothing_and_the_next_finishes_its_work(store, client, monkeypatch):
    def prune_and_die(commits):
        count = itertools.count(1)

        def observe(reached):
            if reached == "before commit" and next(count) == commits:
                die()

        probes.observer = observe
        prune("0s")

    monkeypatch.setattr(tombstones, "ROWS_AT_ONCE", 2)
    monkeypatch.setattr(sweep, "BYTES_AT_ONCE", 1)
    run("stays", "shared", "wait")
    for commits in itertools.count(1):
        for word in ("shared", "one", "two"):
            run(word)
        if in_child(prune_and_die, commits) != KILLED:
            break
        assert_sound()
        client.executions.prune(older_than="0s")
        counts = [sql(store, f"SELECT count(*) FROM {table}") for table in ("executions", "checkpoints", "blobs")]
        assert counts == [[(1,)]] * 3
    assert commits > 8
    client.executions.input("stays", wait="go", value="on")
    assert client.executions.resume("stays").result == [large("shared"), "on"]


@pytest.mark.thorough(but=1)
def test_prunes_and_checks_beside_busy_processes_lose_nothing(store):
    @flow(name="cleanup_busy")
    def busy(n):
        return [fetch(f"page {(n + offset) % 7}") for offset in range(3)]

    def work(cache):
        """Every fifth execution stays. The others are old at once."""
        n = 0
        while not Path("stop").exists():
            busy.with_options(exec_id=f"{cache} {n}", cache=cache).run(n)
            if n % 5:
                make_older(store, f"{cache} {n}", days=2)
            n += 1
            time.sleep(0.02)  # or the two would starve the prunes of the processor
        return n

    run("first")
    workers = [Child(work, cache) for cache in (True, False)]
    try:
        wait_until(lambda: len(ids()) > 6)
        deleted = [len(prune("1d")["exec_ids"]) for _ in range(2) if assert_sound()]
    finally:
        Path("stop").touch()
        counts = [worker.result() for worker in workers]
    assert sum(deleted) > 0
    prune("1d")
    kept = KitaruClient().executions.list(flow="cleanup_busy")
    assert len(kept) == sum(len(range(0, count, 5)) for count in counts)
    for execution in kept:
        n = int(execution.exec_id.split()[1])
        assert execution.result == [large(f"page {(n + offset) % 7}") for offset in range(3)]
    assert_sound()
    prune("0s")
    assert tables_with_rows(store) == []

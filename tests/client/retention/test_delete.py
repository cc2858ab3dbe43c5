import shlex

import pytest

from kitaru_adk import KitaruBackendError, KitaruExecutionError, KitaruStateError
from kitaru_adk.governance.evidence import Evidence
from kitaru_adk.store import open_store
from kitaru_adk.store.sqlite import database as sqlite
from kitaru_adk.values import pack
from tests.cli.terminal import cli, executions
from tests.client.retention.parts import (
    assert_sound,
    delete,
    ids,
    large,
    let_go,
    refusal_to_delete,
    report,
    run,
    sql,
    start_held,
    succeeding,
    tables_with_rows,
)
from tests.governance.gate.desk import ASK, answer, clerk, desk, evidence, governed
from tests.support.postgres import stored_bytes

both_stores = pytest.mark.both_stores


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_nothing_is_left_of_a_deleted_execution(store, client):
    handle = run("private-id", "private-word", "wait", tags=["private-tag"])
    client.executions.input("private-id", wait="go", value=large("private-answer"))
    handle.wait(timeout=5)
    assert b"private-answer" in stored_bytes(store)
    done = executions("delete", "private-id")
    assert (done.code, done.err) == (0, "")
    assert done.out.startswith("Deleted execution private-id.\nFreed 2 values, ")
    assert tables_with_rows(store) == []
    assert b"private" not in stored_bytes(store)
    assert "There is no execution 'private-id'" in refusal_to_delete("private-id")


@pytest.mark.both_stores(on_request=True)
def test_a_shared_value_goes_with_the_last_execution_that_holds_it(client):
    run("a", "same")
    run("b", "same")
    assert delete("a")["freed_values"] == 0
    assert client.executions.get("b").result == large("same")
    assert succeeding("executions", "delete", "b") == {
        "exec_id": "b",
        "deleted": 1,
        "exec_ids": ["b"],
        "by_flow": {"cleanup_report": {"completed": 1}},
        "spared": [],
        "vaults": [],
        "freed_values": 1,
        "freed_bytes": len(large("same")) + 2,
        "deferred": 0,
    }


@pytest.mark.both_stores(on_request=True)
def test_an_unfinished_execution_is_refused_with_the_command_that_cancels_it():
    run("w", then="wait")
    message = refusal_to_delete("w")
    assert "it is waiting" in message
    assert cli(*shlex.split(message.split("`")[1])[1:]).code == 0
    assert delete("w")["by_flow"] == {"cleanup_report": {"cancelled": 1}}


@pytest.mark.both_stores(on_request=True)
def test_a_cancelled_execution_stays_while_its_process_is_in_it(client):
    child = start_held("c", lambda: run("c", then="hold").exec_id)
    assert "it is running" in refusal_to_delete("c")
    client.executions.cancel("c")
    assert "still finishing" in refusal_to_delete("c")
    let_go("c", child)
    assert delete("c")["exec_ids"] == ["c"]


def test_a_prefix_deletes_nothing():
    exec_id = report.run("a").exec_id
    assert f"If you mean {exec_id}" in refusal_to_delete(exec_id[:2])
    assert ids() == [exec_id]


@pytest.mark.both_stores(on_request=True)
def test_a_deleted_id_runs_anew_with_its_effects(ledger):
    run("a")
    delete("a")
    assert run("a").get() == large("a")  # this process has written that value before
    assert ledger.counts == {"fetch a": 2}
    assert_sound()


@pytest.mark.both_stores(on_request=True)
def test_what_was_read_before_a_deletion_does_not_act_on_the_ids_next_holder(client):
    store = open_store()
    run("a", then="wait")
    seen = store.executions.get("a")
    [question] = store.executions.waits(seen.number)
    client.executions.cancel("a")
    delete("a")
    run("a", then="wait")
    assert store.attempts.claim(seen, 10) is None
    store.attempts.cancel(seen)
    with pytest.raises(KitaruStateError, match="deleted"):
        store.answer(seen.number, question, pack("late", store.sealer))
    assert client.executions.get("a").pending_wait.name == "go"


def test_a_result_that_is_read_after_its_deletion_says_so(client):
    run("a")
    execution = client.executions.get("a")
    client.executions.delete("a")
    with pytest.raises(KitaruBackendError, match="has been deleted"):
        _ = execution.result


@pytest.mark.both_stores(on_request=True)
def test_a_source_stays_while_its_replay_could_go_on(client, ledger):
    run("source")
    report.with_options(exec_id="waits").replay("source", flow_overrides={"then": "wait"})
    with pytest.raises(KitaruExecutionError):
        report.with_options(exec_id="fails").replay("source", flow_overrides={"then": "fail"})
    client.executions.input("waits", wait="go", value="on")
    assert "needs it to go on" in refusal_to_delete("source")
    client.executions.resume("waits")
    assert "its replay fails is failed" in refusal_to_delete("source")
    delete("fails")
    assert delete("source")["freed_values"] == 0
    assert client.executions.replay("waits").result == [large("source"), "on"]
    assert ledger.counts == {"fetch source": 1}


def test_an_imported_replay_never_goes_on_so_it_keeps_no_source(client):
    run("source")
    with pytest.raises(KitaruExecutionError):
        report.with_options(exec_id="fails").replay("source", flow_overrides={"then": "fail"})
    client.executions.export("fails", to="fails.gz")
    client.executions.delete("fails")
    client.executions.import_("fails.gz")
    assert delete("source")["exec_ids"] == ["source"]


@pytest.mark.costly
@pytest.mark.both_stores(on_request=True)
def test_approvals_go_and_evidence_stays_until_its_vault_is_erased(store, ledger):
    def refund():
        handle = desk(lambda: governed(clerk(500), ASK, vault=True)).run()
        answer(True)
        handle.wait(timeout=5)

    refund()
    records = evidence("x")
    done = executions("delete", "x")
    assert tables_with_rows(store) == []
    assert evidence("x") == records
    assert {"amount": 500} in [opening.content for opening in Evidence().reveal("x")]
    assert "vault still holds the contents of x" in done.out
    assert cli(*shlex.split(done.out.splitlines()[-1])[1:]).code == 0
    assert sql(store, "SELECT * FROM vault_contents") == []

    refund()  # it has to ask again, and its records follow the earlier ones
    assert ledger.counts["refund 500"] == 2
    kinds = [record["kind"] for record in evidence("x")]
    assert (kinds.count("approval"), kinds.count("outcome")) == (2, 2)


@pytest.mark.parametrize("is_small", [True, False])
def test_only_a_small_sqlite_file_shrinks_and_a_large_one_uses_the_space_again(store, monkeypatch, is_small):
    def size():
        return sql(store, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0]

    if not is_small:
        monkeypatch.setattr(sqlite, "_REWRITTEN_UP_TO_BYTES", 0)
    run("a", "a" * 4000)
    before = size()
    delete("a")
    assert store.stat().st_size < before / 4 if is_small else store.stat().st_size == before
    run("b", "b" * 4000)
    assert size() < before * 1.1


@pytest.mark.parametrize("words", ["executions delete a", "executions prune --older-than 1d -y", "store check"])
def test_no_command_creates_a_store(store, words):
    done = cli(*words.split())
    assert done.code == 1
    assert "There is no store" in done.err
    assert list(store.parent.iterdir()) == []

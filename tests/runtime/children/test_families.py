"""What listings, usage, exports and pruning know of parents and children."""

import json
import time
from datetime import timedelta

import pytest
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruClient, KitaruStateError, KitaruUsageError, flow, wait
from kitaru_adk.cli import main
from kitaru_adk.store import open_store
from kitaru_adk.testing import ScriptedModel, StillWaiting, replay_export
from tests.client.exports import files
from tests.runtime.children.family import children_of, pay, pay_all, pay_if_approved, pay_one_by_one, work_off

pytestmark = pytest.mark.both_stores(on_request=True)


@flow
def grandparent():
    return pay_one_by_one.with_options(exec_id="middle").run([1, 2]).get()


def test_a_listing_shows_parents_and_finds_children(executions, capsys):
    def said(*words):
        with pytest.raises(SystemExit):
            main(["executions", *words])
        return capsys.readouterr().out

    pay_all.with_options(exec_id="top").run([1, 2])
    first, second = children_of("top")
    executions.resume(first.exec_id)

    assert [child.exec_id for child in executions.list(parent="top", status="queued")] == [second.exec_id]
    assert [row["parent_exec_id"] for row in json.loads(said("list", "--parent", "top", "-o", "json"))["items"]] == [
        "top"
    ] * 2
    assert "PARENT" in said("list")
    assert "1 completed, 1 queued" in (shown := said("get", "top")) and "list --parent=top" in shown
    assert "executions resume top" in said("resume", second.exec_id)


def test_a_parents_usage_includes_its_descendants(executions):
    runner = KitaruADKRunner(InMemoryRunner(agent=Agent(name="writer", model=ScriptedModel(lambda _: "Done."))))

    @flow
    def nested(depth):
        runner.run_sync(ADKRunRequest(user_id="u", session_id=f"s{depth}", message="Write."))
        return nested.run(depth - 1).get() if depth else None

    top = executions.get(nested.run(2).exec_id)
    each = top.children[0].children[0].usage.total_tokens
    assert each > 0 and (top.usage.total_tokens, top.spent_usage.total_tokens) == (3 * each, 3 * each)
    replay = executions.replay(top.exec_id)
    assert (replay.reused_usage.total_tokens, replay.spent_usage.total_tokens) == (3 * each, 0)
    spending = executions.diff(top.exec_id, replay.exec_id).spending_b
    assert (spending.reused.calls, spending.reused.tokens, spending.spent.calls) == (3, 3 * each, 0)


def test_an_export_holds_the_family_and_replays_without_running_anything(executions, tmp_path, ledger):
    grandparent.with_options(exec_id="top").run()
    executions.export("top", to="top.gz")
    executions.export("middle", to="middle.gz")
    assert replay_export(grandparent, "top.gz") == [10, 20] and len(ledger.calls) == 2

    other = KitaruClient(tmp_path / "other.db").executions
    assert other.import_("middle.gz").parent_exec_id is None
    with pytest.raises(KitaruStateError, match="already has execution middle"):
        other.import_("top.gz")
    assert len(other.list()) == 3

    other.delete("middle")
    for _ in range(2):
        [middle] = other.import_("top.gz").children
        assert [(child.result, child.imported) for child in middle.children] == [(10, True), (20, True)]


def test_deleting_a_parent_takes_its_finished_descendants_and_frees_the_others(executions):
    @flow
    def top():
        pay.with_options(exec_id="later").submit(3)
        grandparent.run()

    top.with_options(exec_id="top").run()
    deletion = executions.delete("top")

    assert (len(deletion.exec_ids), deletion.spared) == (5, ["later"])
    flow(name="stranger")(lambda: wait(name="go")).with_options(exec_id="top").run()
    executions.cancel("top")
    work_off()
    assert (executions.get("later").result, children_of("top")) == (30, [])


def test_a_child_is_kept_for_as_long_as_its_parent(executions):
    @flow
    def slow():
        grandparent.run()
        wait(name="go")

    handle = slow.run()
    with pytest.raises(KitaruStateError, match=r"its parent .* is waiting"):
        executions.delete(children_of(handle.exec_id)[0].exec_id)
    assert len(executions.prune(older_than=timedelta(0)).spared) == len(executions.list()) - 1 == 4

    executions.cancel(handle.exec_id)
    time.sleep(0.05)
    preview = executions.prune(older_than=timedelta(0), dry_run=True)
    assert executions.prune(older_than=timedelta(0)).exec_ids == preview.exec_ids and executions.list() == []


def test_pruning_a_parent_keeps_a_child_that_is_not_old_enough(executions):
    flow(name="hasty")(lambda: pay.with_options(exec_id="young").submit(3).exec_id).with_options(exec_id="old").run()
    work_off()
    open_store().database.write(lambda db: db.execute("UPDATE executions SET ended_at = 1 WHERE exec_id = 'old'"))

    assert executions.prune(older_than="1d").exec_ids == ["old"]
    assert (executions.get("young").result, executions.get("young").parent_exec_id) == (30, None)


@pytest.mark.sqlite
def test_an_export_of_a_parent_whose_child_was_waiting_replays_up_to_that_wait(executions):
    @flow
    def careful():
        return pay_if_approved.run(4).get()

    executions.export(careful.run().exec_id, to="careful.gz")
    assert replay_export(careful, "careful.gz") == StillWaiting("approve")


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda rows: [{"child_of": "stranger"} if "child_of" in row else row for row in rows], "after its parent"),
        (lambda rows: [*rows, {"child_of": "top"}, *rows], "two executions have one id"),
        (lambda rows: [*rows, {"child_of": "top"}], "holds 0 executions"),
    ],
)
def test_an_export_whose_family_makes_no_sense_is_refused(edit, problem, executions):
    pay_one_by_one.with_options(exec_id="top").run([1])
    executions.export("top", to="top.gz")
    files.write("top.gz", edit(files.rows_of("top.gz")))
    with pytest.raises(KitaruUsageError, match=problem):
        executions.import_("top.gz")

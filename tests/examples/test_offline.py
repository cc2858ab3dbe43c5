import shlex

import pytest

from tests.cli.terminal import cli, executions
from tests.examples import scripts
from tests.support.processes import wait_until

REFUND_LEDGER = {
    "model": [2, 0, 1, 0, 3],
    "look_up_order": [1, 0, 0, 0, 1],
    "issue_refund": [0, 1, 0, 0, 1],
    "send_email": [0, 0, 1, 1, 2],
}


def test_the_refund_is_paid_once_each_time_it_is_run_and_the_commands_shown_work(monkeypatch, tmp_path):
    monkeypatch.delenv("KITARU_ADK_STORE")
    for run in (scripts.run_in_new_python("refund_flow.py"), scripts.run("refund_flow.py")):
        assert (run.code, run.err) == (0, "")
        assert scripts.ledger_rows(run.out) == REFUND_LEDGER
        assert "killed by SIGKILL" in run.out
        assert "completed: Your $40 is on its way." in run.out
    assert (tmp_path / ".kitaru/store.db").exists()

    commands = [shlex.split(line)[1:] for line in run.out.partition("Try:\n")[2].splitlines()]
    listing, details, replay = (cli(*words) for words in commands)
    assert (listing.code, details.code, replay.code) == (0, 0, 0)
    assert (listing.out.count("cancelled"), listing.out.count("completed")) == (2, 2)
    assert "reused" in details.out
    assert [line.split()[1] for line in replay.out.splitlines() if line.startswith("   ran ")] == ["send_email"]


@pytest.mark.costly
def test_the_backtest_catches_the_refunds_that_a_kinder_prompt_would_make_and_makes_none(tmp_path):
    run = scripts.run("backtest_prompt.py")
    assert (run.code, run.err) == (0, "")
    assert "`refund` is now called in 3 more cases" in run.out
    assert "The refunds are still those for A-101, A-104." in run.out
    assert "ticket-A-105" in (tmp_path / "backtest.html").read_text()


def test_the_adapter_reports_its_turn_and_stores_nothing(store):
    run = scripts.run("google_adk_adapter.py")
    assert (run.code, run.err) == (0, "")
    assert run.out.splitlines() == [
        "ran track_parcel for A-17",
        "Status: completed",
        "Preview: Your parcel arrives on Friday.",
        "Events: 3",
        "Handoffs: 0",
        "Strategy: calls",
    ]
    assert not store.exists()


def calls(run):
    return run.out.count("ran the model"), run.out.count("ran cancel_order")


def test_the_workflow_approves_by_default_and_denies_when_told():
    approved, denied = scripts.run("google_adk_workflow.py"), scripts.run("google_adk_workflow.py", "--deny")
    assert (approved.code, approved.err, calls(approved)) == (0, "", (2, 1))
    assert "Reply: Order A-17 is cancelled." in approved.out
    assert (denied.code, denied.err, calls(denied)) == (0, "", (2, 0))
    assert "Reply: The order stands." in denied.out


def test_the_interactive_workflow_takes_its_answer_from_another_process(client):
    process = scripts.Forked("google_adk_workflow.py", "--interactive-wait")
    try:
        wait_until(lambda: client.executions.list(status="waiting"))
        assert executions("input", client.executions.latest().exec_id, "--value", "true").code == 0
    finally:
        run = process.finish()
    assert (run.code, calls(run)) == (0, (2, 1))
    assert "kitaru-adk executions input" in run.err


@pytest.mark.thorough
def test_the_research_job_gathers_fifty_children_past_a_429_and_takes_its_webhook_once():
    run = scripts.run_in_new_python("research_job.py")
    assert run.code == 0, run.err
    assert "Result: 50 findings" in run.out and "published by the night desk" in run.out
    assert "Model calls: 50, of which 1 had to be retried" in run.out and "Messages taken: 1" in run.out

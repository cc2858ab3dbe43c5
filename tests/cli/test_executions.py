import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kitaru_adk import checkpoint, flow, wait
from tests.cli.terminal import cli, executions
from tests.support.ledger import Ledger
from tests.support.processes import die, in_child

pytestmark = pytest.mark.both_stores

NASTY = "[red]x[/red] \x1b[2J\x9b\x07"


@checkpoint
def price(order):
    Ledger().note("price")
    return 4


@checkpoint
def look_up(order):
    return price(order)


@checkpoint
def pay(amount):
    Ledger().note("pay")
    print("noise")
    os.system("echo more noise")
    if Path("crash").exists():
        die()
    if Path("decline").exists():
        raise ValueError(NASTY)
    return amount


@flow(name="cli_refund")
def refund(order):
    amount = look_up(order)
    return {"order": order, "paid": wait(schema=bool, name="approve", question=order) and pay(amount)}


@pytest.fixture
def waiting():
    return refund.with_options(exec_id="r1", tags=["eu"]).run(NASTY).exec_id


def approve(*more):
    return executions("input", "r1", "--value", "true", "--resume", *more)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_script_is_continued_by_the_command_that_it_printed(tmp_path):
    (tmp_path / "job.py").write_text(
        "from kitaru_adk import flow, wait\n@flow\ndef job():\n    return wait(schema=bool)\n"
        "if __name__ == '__main__':\n    job.run()\n"
    )
    hint = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True).stderr
    words = shlex.split(re.search("kitaru-adk (.*)", hint)[1])
    run = subprocess.run([Path(sys.executable).with_name("kitaru-adk"), *words], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.endswith("Result\n  true\n")


@pytest.mark.costly
def test_listing_imports_neither_adk_nor_pydantic(waiting):
    command = [sys.executable, "-X", "importtime", "-m", "kitaru_adk", "executions", "list"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "r1" in run.stdout
    assert not re.search(r"google\.(adk|genai)|pydantic|sqlite_utils", run.stderr)


def test_get_draws_the_tree_the_question_and_the_next_command(waiting):
    out = executions("get", "r1").out
    assert re.search(r"look_up +function +completed .* ran\n +└─ price ", out)
    assert "Waiting for approve" in out
    assert re.search(r"kitaru-adk executions input r1 --wait \w+ --value true --resume", out)


def test_stdout_is_only_json_when_the_flow_prints(waiting):
    run = approve("-o", "json")
    assert (run.code, run.json["command"]) == (0, "executions.input")
    assert run.json["item"]["result"] == {"order": NASTY, "paid": 4}
    assert "more noise" in run.err


def test_an_answer_runs_nothing_until_resume(waiting, ledger):
    assert "executions resume r1" in executions("input", "r1", "--value", "true", "--by", "ops").out
    assert "by ops" in executions("input", "r1", "--wait", "approve", "--value", "false").err
    assert ledger.calls == ["price"]
    assert executions("resume", "r1").code == 0
    assert ledger.calls == ["price", "pay"]


def test_a_failure_exits_1_shows_only_text_and_gives_the_next_command_once(waiting, ledger):
    Path("decline").touch()
    run = approve()
    assert (run.code, (run.out + run.err).count("executions retry r1")) == (1, 1)
    assert r"[red]x[/red] \x1b[2J\x9b\x07" in run.out
    assert not re.search("[\x1b\x9b\x07]", run.out + run.err)
    again = executions("retry", "r1", "-o", "json")
    assert (again.code, again.json["error"]["type"]) == (1, "KitaruExecutionError")
    replay = executions("replay", "r1", "-o", "json")
    assert replay.code == 1
    Path("decline").unlink()
    assert executions("retry", replay.json["item"]["exec_id"]).code == 0  # the replay has taken r1 over
    assert ledger.counts["price"] == 1


def test_a_dry_run_succeeds_and_says_what_would_run(waiting, ledger):
    approve()
    run = executions("replay", "r1", "--dry-run", "--at", "pay")
    assert (run.code, ledger.calls) == (0, ["price", "pay"])
    assert re.search(r"pay +function +would run .* forced by", run.out)
    assert "reused: unchanged" in run.out
    assert executions("replay", "r1", "--outputs", '{"pay": 9}', "-o", "json").json["item"]["result"]["paid"] == 9


@pytest.mark.parametrize(("after", "code", "status"), [("fine", 0, "completed"), ("decline", 1, "failed")])
def test_recover_continues_a_crashed_execution(waiting, client, after, code, status):
    Path("crash").touch()
    client.executions.input("r1", wait="approve", value=True)
    in_child(client.executions.resume, "r1")
    assert "crashed" in executions("list").out
    Path("crash").rename(after)
    run = executions("recover", "-o", "json")
    assert (run.code, [item["status"] for item in run.json["items"]]) == (code, [status])


@pytest.mark.costly
def test_list_filters_and_pages(waiting, store):
    refund.with_options(exec_id="r2").run("B")
    assert executions("cancel", "r2").code == 0

    def ids(*options):
        listed = cli("-o", "json", "--store", store, "executions", "list", *options).json
        assert listed["count"] == len(listed["items"])
        return [item["exec_id"] for item in listed["items"]]

    assert ids() == ids("--flow", "cli_refund") == ["r2", "r1"]
    assert ids("--tag", "eu") == ids("--status", "waiting") == ids("--after", "r2") == ["r1"]
    assert ids("--limit", 1) == ["r2"]
    assert ids("--flow", "other") == []


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("get nope", 1, "no execution 'nope'"),
        ("retry r1", 1, "it is waiting"),
        ("get", 2, "Missing argument"),
        ("frob", 2, "No such command"),
        ("list --bogus", 2, "--bogus"),
        ("list --limit 0", 2, "--limit"),
        ("list --flow \udcff", 2, "--flow"),
        ("input r1 --value yes", 2, "not JSON"),
        ("input r1 --value 3", 2, "boolean"),
        ("replay r1 --outputs []", 2, "JSON object"),
        ("replay r1 --at nope", 2, "no checkpoint"),
    ],
)
def test_bad_input_is_explained_in_both_formats(waiting, client, words, code, message):
    text, as_json = executions(*words.split()), executions(*words.split(), "-o", "json")
    assert (text.code, text.out, as_json.code) == (code, "", code)
    assert message in text.err
    assert message in as_json.json["error"]["message"]
    assert client.executions.get("r1").pending_wait.name == "approve"


def test_looking_at_a_missing_store_creates_nothing():
    listed, got = executions("list", "--store", "no/s.db", "-o", "json"), executions("get", "x", "--store", "no/s.db")
    assert (listed.code, listed.json["count"], got.code) == (0, 0, 1)
    assert "There is no store" in got.err and "no/s.db" in got.err
    assert not Path("no").exists()


def test_version():
    assert re.fullmatch(r"kitaru-adk \d\S+\n", cli("--version").out)

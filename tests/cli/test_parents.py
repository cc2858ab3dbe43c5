"""What `executions get` says of a flow that waits for its children, or for its turn."""

import contextlib

import pytest

from kitaru_adk import KitaruExecutionError, RateLimit, checkpoint, flow, gather
from kitaru_adk.runtime.engine.tries import limits
from tests.cli.terminal import executions as command


@checkpoint
def read(text):
    return int(text)


@flow
def parse(text):
    return read(text)


@flow
def parse_all(texts):
    return gather(*[parse.submit(text) for text in texts])


def fail_one(executions):
    handle = parse_all.with_options(exec_id="all").run(["7", "seven"])
    executions.recover()
    with contextlib.suppress(KitaruExecutionError):
        handle.wait()
    return executions.get("all").children


def rows(output, name):
    return [line.split() for line in output.out.splitlines() if line.split()[:2] == [name, "flow"]]


def test_a_childs_row_has_its_own_id_and_status(client):
    good, bad = fail_one(client.executions)
    shown = [(row[2], row[-1]) for row in rows(command("get", "all"), "parse")]
    assert shown == [("completed", good.exec_id), ("failed", bad.exec_id)]


def test_a_retried_parent_that_waits_no_longer_shows_the_failure(client):
    fail_one(client.executions)
    retried = command("retry", "all")
    assert [row[2] for row in rows(retried, "parse") + rows(retried, "gather")] == ["completed", "queued", "paused"]
    assert "ValueError" not in retried.out


def test_a_dry_run_leaves_no_child_in_doubt(client):
    fail_one(client.executions)
    _, stopped = rows(command("replay", "all", "--dry-run"), "parse")
    assert stopped[2:4] == ["would", "run"]


@pytest.mark.costly
def test_a_flow_that_waits_for_its_turn_names_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "SETTLING_SECONDS", 0.02)
    text = checkpoint(name="text", rate_limit=RateLimit("sms", calls=1, per=3600))(lambda number: number)
    handle = flow(name="notify")(lambda: [text(1), text(2)]).run()
    assert "Once its turn has come under the rate limit 'sms'" in command("get", handle.exec_id).out

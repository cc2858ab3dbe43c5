"""However executions share their values, and in whatever order they go, each value goes with its last holder."""

import random

import pytest

from kitaru_adk import checkpoint, flow, log, probes
from kitaru_adk.store import open_store
from kitaru_adk.store.cleanup import janitor, sweep
from tests.client.retention.parts import assert_sound, delete, large, make_older, prune, sql, tables_with_rows


def nest(depth):
    """A value that names a value, and so on."""
    return {"page": large(depth), "numbers": list(range(300)), "inner": nest(depth - 1) if depth else None}


@checkpoint
def build(depth):
    return nest(depth)


@flow(name="sharing_nests")
def nests(depth):
    build(depth)


class Stop(BaseException):
    """Ends a deletion before one of its commits."""


def stopped_deletion(exec_id, commits, monkeypatch):
    def observe(reached):
        nonlocal commits
        if reached == "before commit" and (commits := commits - 1) == 0:
            raise Stop

    with monkeypatch.context() as patch:
        patch.setattr(probes, "observer", observe)
        try:
            delete(exec_id)
        except Stop:
            return


@pytest.mark.thorough(but=1)
@pytest.mark.both_stores(on_request=True)
@pytest.mark.parametrize("seed", range(3))
def test_runs_replays_and_interrupted_deletions_lose_nothing_and_leave_nothing(store, client, monkeypatch, seed):
    monkeypatch.setattr(sweep, "BYTES_AT_ONCE", 1)
    monkeypatch.setattr(janitor, "SILENCE_SECONDS", 0.0)  # one that is stopped as it resigns keeps the duty
    monkeypatch.setattr(open_store().database, "vacuum", lambda: None)
    chance, alive = random.Random(seed), []
    for number in range(40):
        action = chance.choice(["run", "run", "replay", "delete", "delete"]) if alive else "run"
        if action == "run":
            nests.with_options(exec_id=f"e{number}", cache=chance.random() < 0.5).run(chance.randrange(5))
            alive.append(f"e{number}")
        elif action == "replay":  # it copies rows, and writes no value
            alive.append(nests.replay(chance.choice(alive)).exec_id)
        else:
            stopped_deletion(alive.pop(chance.randrange(len(alive))), chance.randrange(3, 12), monkeypatch)
            assert_sound()
    while alive:
        delete(alive.pop(chance.randrange(len(alive))))
        assert assert_sound()["unused_values"] == 0
    prune("0s")
    assert tables_with_rows(store) == []


@pytest.mark.both_stores
def test_an_overwritten_value_goes_with_its_execution_or_with_a_search(store):
    @flow(name="sharing_notes")
    def notes(word):
        for text in (large(word), large("shared"), "last"):
            log(note=text)
            build(0)

    for word in ("a", "b", "c"):
        notes.with_options(exec_id=word).run(word)
    assert delete("a")["freed_values"] == 1
    assert assert_sound()["unused_values"] == 3
    assert prune("100y")["freed_values"] == 3
    assert assert_sound()["unused_values"] == 0
    prune("0s")
    assert tables_with_rows(store) == []


def test_no_statement_of_a_deletion_walks_a_table_that_grows(store):
    for number in range(3):
        nests.with_options(exec_id=str(number), tags=["t"]).run(number)
    make_older(store, "1", days=2)
    statements = []
    open_store().database.read(lambda db: db.set_trace_callback(statements.append))
    delete("0")
    assert prune("1d")["exec_ids"] == ["1"]
    queries = {text for text in statements if text.startswith(("SELECT", "UPDATE", "DELETE", "INSERT"))}
    steps = {step[-1] for text in queries for step in sql(store, f"EXPLAIN QUERY PLAN {text}")}
    walks = {step for step in steps if step.startswith("SCAN") or "executions_by_status" in step}
    grows = ("executions", "checkpoints", "entries", "waits", "blobs", "shares", "tags", "approvals")
    assert [step for step in walks if step.split()[1] in grows] == []

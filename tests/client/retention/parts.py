"""Flows to delete, and ways to look into a store and to hold a command still."""

import contextlib
import importlib
import multiprocessing
import sqlite3
from pathlib import Path

from kitaru_adk import KitaruClient, checkpoint, flow, probes, wait
from kitaru_adk.store import open_store
from kitaru_adk.store.cleanup import checkup, walk
from tests.cli.terminal import cli, executions
from tests.support import postgres
from tests.support.ledger import Ledger
from tests.support.processes import Child, wait_until

for module in ("kitaru_adk.cli.executions", "kitaru_adk.cli.store", "rich.console", "rich.progress"):
    importlib.import_module(module)  # once, and not in each command's process

PRUNE_ALL = ("executions", "prune", "--older-than", "0s", "--yes")
EXECUTION_TABLES = (
    "executions",
    "checkpoints",
    "entries",
    "waits",
    "tags",
    "turn_queue",
    "approvals",
    "blobs",
    "shares",
)


def large(word):
    """Too large for a row, so it is stored once for all who hold it."""
    return f"<{word}>" * 500


@checkpoint
def fetch(word):
    Ledger().note(f"fetch {word}")
    return large(word)


@flow(name="cleanup_report")
def report(word, then="return"):
    page = fetch(word)
    if then == "wait":
        return [page, wait(name="go", schema=str)]
    if then == "fail":
        raise ValueError("no paper")
    if then == "hold":
        hold(word)
    return page


def hold(name):
    """Stay in the flow until the test says `let_go`."""
    Path(f"{name}.held").touch()
    wait_until(Path(f"{name}.free").exists)


def start_held(name, function):
    child = Child(function)
    wait_until(Path(f"{name}.held").exists)
    return child


def let_go(name, child):
    Path(f"{name}.free").touch()
    return child.result()


def run(exec_id, word=None, then="return", **options):
    return report.with_options(exec_id=exec_id, **options).run(word or exec_id, then)


def ids():
    return sorted(execution.exec_id for execution in KitaruClient().executions.list())


def sql(store, statement):
    if not isinstance(store, Path):
        return postgres.query(store, statement)
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        return db.execute(statement).fetchall()


def tables_with_rows(store):
    return [table for table in EXECUTION_TABLES if sql(store, f"SELECT 1 FROM {table} LIMIT 1")]


def make_older(store, exec_id, days):
    seconds = days * 86400
    times = f"started_at = started_at - {seconds}, ended_at = ended_at - {seconds}"
    sql(store, f"UPDATE executions SET {times} WHERE exec_id = '{exec_id}'")


def succeeding(*words):
    done = cli(*words, "-o", "json")
    assert done.code == 0, done
    return done.json["item"]


def delete(exec_id):
    return vars(KitaruClient().executions.delete(exec_id))


def prune(older_than):
    return vars(KitaruClient().executions.prune(older_than=older_than))


def refusal_to_delete(exec_id):
    done = executions("delete", exec_id)
    assert (done.code, done.out) == (1, "")
    return done.err


def assert_sound():
    found = vars(checkup.check(open_store().database))
    assert found["faults"] == []
    return found


class Stepwise:
    """A command that stands still after each of its commits and at each report of its progress."""

    def __init__(self, *words):
        self._ours, theirs = multiprocessing.Pipe()

        def pause(step, *_):
            if step != "before commit":  # there it holds the store's lock
                theirs.send(step)
                theirs.recv()

        def prepare():
            probes.observer = walk.silently = pause

        def command():
            try:
                return cli(*words, "-o", "json", prepare=prepare)
            finally:
                theirs.send(None)

        self._child, self._is_paused, self._is_over = Child(command), False, False

    def __iter__(self):
        return self

    def __next__(self):
        if self._is_paused:
            self._ours.send("go on")
        if not self._is_over:
            assert self._ours.poll(30)
            step = self._ours.recv()
            self._is_paused, self._is_over = step is not None, step is None
        if self._is_over:
            raise StopIteration
        return step

    def finish(self):
        list(self)
        return self._child.result()

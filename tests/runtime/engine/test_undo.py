"""Work that goes on after its error handler has undone a step asks first."""

import asyncio

import pytest

from kitaru_adk import checkpoint, flow
from tests.runtime.steps import answer, failure_of

pytestmark = pytest.mark.both_stores


def trip(mode, ledger, *, failing="charge", undo=None, **options):
    def note(name):
        if ledger.note(name) == 1 and name == failing:
            raise ConnectionError

    @mode.checkpoint
    async def book():
        note("book")

    @mode.checkpoint(**(undo or {}))
    async def unbook():
        note("unbook")

    @mode.checkpoint
    async def charge():
        note("charge")

    @mode.checkpoint
    async def confirm():
        note("confirm")

    @mode.flow(**options)
    async def job():
        await book()
        try:
            if failing == "plain":
                note("plain")
            await charge()
        except ConnectionError:
            await unbook()
            raise
        await confirm()

    return job


@pytest.mark.parametrize("failing", ["charge", "plain"])
@pytest.mark.parametrize("verb", ["retry", "replay"])
def test_going_on_after_an_undo_asks_once_and_names_the_undo(verb, failing, mode, executions, ledger):
    source = failure_of(trip(mode, ledger, failing=failing).run).exec_id
    charges = ledger.counts["charge"]
    going_on = getattr(executions, verb)(source)
    asked = going_on.pending_wait
    assert (asked.name, asked.metadata["undone_by"]["name"], ledger.counts["charge"]) == ("charge", "unbook", charges)
    assert "'unbook'" in asked.question
    assert "replay(at=...)" in asked.question
    assert answer(executions, going_on.exec_id, {"action": "retry"}).status == "completed"
    assert ledger.calls[-2:] == ["charge", "confirm"]


def test_a_replay_at_the_undone_call_does_it_again(mode, executions, ledger):
    source = failure_of(trip(mode, ledger).run).exec_id
    executions.retry(source)
    assert executions.replay(source, at="charge").status == "waiting"
    assert executions.replay(source, at="book").status == "completed"
    assert ledger.calls == ["book", "charge", "unbook", "book", "charge", "confirm"]
    assert executions.pending_waits(source) == []


def test_a_flows_own_retries_ask_too(mode, ledger):
    assert trip(mode, ledger, retries=1).run().status == "waiting"
    assert ledger.calls == ["book", "charge", "unbook"]


def test_a_read_only_call_undoes_nothing(mode, executions, ledger):
    source = failure_of(trip(mode, ledger, undo={"read_only": True}).run).exec_id
    assert executions.retry(source).status == "completed"


@pytest.mark.sqlite
@pytest.mark.parametrize("where", ["task", "thread"])
def test_an_undo_is_seen_in_a_task_or_thread_that_the_handler_starts(where, executions, ledger):
    @checkpoint
    async def charge():
        if ledger.note("charge") == 1:
            raise ConnectionError

    unbook = checkpoint(name="unbook")(ledger.note)

    async def unbook_in_task():
        unbook("unbook")

    @flow
    async def job():
        try:
            await charge()
        except ConnectionError:
            await (asyncio.gather(unbook_in_task()) if where == "task" else asyncio.to_thread(unbook, "unbook"))
            raise

    assert executions.retry(failure_of(job.run).exec_id).status == "waiting"
    assert ledger.calls == ["charge", "unbook"]


@pytest.mark.sqlite
def test_running_all_that_follow_does_not_cover_a_later_undo(executions, ledger):
    unbook = checkpoint(name="unbook")(ledger.note)

    @checkpoint
    def charge(leg):
        if ledger.note(leg) == 1:
            raise ConnectionError

    @flow
    def job():
        for leg in ("out", "back"):
            try:
                charge(leg)
            except ConnectionError:
                unbook(f"unbook {leg}")
                raise

    exec_id = executions.retry(failure_of(job.run).exec_id).exec_id
    failure_of(answer, executions, exec_id, {"action": "retry_all"})
    assert (executions.retry(exec_id).status, ledger.counts["back"]) == ("waiting", 1)

"""`configure(on_wait=)` tells a person of each wait."""

import asyncio

import pytest

from kitaru_adk import KitaruClient, KitaruUsageError, configure, flow, sleep, wait
from kitaru_adk.runtime.sync_async import running_loop
from tests.support.processes import KILLED, die, in_child

pytestmark = pytest.mark.both_stores


@flow
def review():
    sleep(0)
    return [wait(schema=bool, name=name, question=f"Is the {name} right?") for name in ("text", "price")]


@flow
async def review_async():
    return wait(schema=bool, name="text")


def test_each_wait_is_announced_once_and_no_sleep(client):
    told = []
    configure(on_wait=told.append)
    exec_id = review.run().exec_id
    assert told == client.executions.pending_waits(exec_id)
    client.executions.resume(exec_id)
    client.executions.input(told[0].exec_id, wait=told[0].wait_id, value=True)
    client.executions.resume(exec_id)
    assert [each.question for each in told] == ["Is the text right?", "Is the price right?"]


def test_a_crash_before_the_person_is_told_loses_no_announcement(client):
    def killed():
        configure(on_wait=lambda _: die())
        review.run()

    assert in_child(killed) == KILLED
    told = []
    configure(on_wait=told.append)
    assert [found.status for found in client.executions.recover()] == ["waiting"]
    assert [each.name for each in told] == ["text"]


def approve(pending):
    assert running_loop() is None
    KitaruClient().executions.input(pending.exec_id, wait=pending.wait_id, value=True)


async def approve_async(pending):
    await asyncio.to_thread(approve, pending)


@pytest.mark.parametrize("hook", [approve, approve_async])
def test_an_answer_given_at_once_is_acted_on(hook):
    configure(on_wait=hook)
    assert review.run().get() == [True, True]
    assert review_async.run().get() is True


def test_a_hook_that_raises_is_logged_and_the_wait_stays_open(client, caplog):
    configure(on_wait=lambda _: 1 / 0)
    assert client.executions.get(review.run().exec_id).pending_wait.name == "text"
    assert "on_wait failed for wait 'text'" in caplog.text and "ZeroDivisionError" in caplog.text


@pytest.mark.sqlite
def test_what_cannot_be_called_is_refused():
    with pytest.raises(KitaruUsageError, match="on_wait must be a function"):
        configure(on_wait="https://example.com/hook")

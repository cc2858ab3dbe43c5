import asyncio
import itertools

import pytest

from kitaru_adk import KitaruExecutionError, KitaruUsageError, flow
from kitaru_adk.testing import ScriptedModel, call
from tests.adk.streaming.chat import ANSWER, chat, gist, request, runner
from tests.support.processes import KILLED, Child, die, wait_until
from tests.support.services import STRATEGIES


def held_elsewhere(ledger, strategy, then=lambda: None, **options):
    """Another process runs the chat up to its tool, which goes on once "release" is noted. It, and a handle."""

    async def hold():
        ledger.note("tool")
        await asyncio.to_thread(wait_until, lambda: ledger.counts["release"])
        then()

    async def own():
        held = chat(strategy, during_tool=hold, **options)
        if strategy == "runner_call":  # unless it is streamed, such a turn commits its events only at its end
            async for _ in held.stream():
                pass
        return (await held.run_async()).get()

    child = Child(lambda: asyncio.run(own()))
    wait_until(lambda: ledger.counts["tool"])
    return child, chat(strategy).run()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_cursor_follows_an_execution_in_another_process(strategy, ledger):
    child, handle = held_elsewhere(ledger, strategy)
    [first] = itertools.islice(handle.events(), 1)
    ledger.note("release")
    assert gist([first, *handle.events(after=first.id)]) == ["call", "result", ANSWER]
    assert child.result() == ANSWER


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_cursor_leaves_no_gap_or_repeat_across_a_crash(strategy, ledger):
    child, handle = held_elsewhere(ledger, strategy, then=die)
    ledger.note("release")
    before = list(handle.events())
    assert (child.result(), gist(before)) == (KILLED, ["call"])
    chat(strategy).run()
    after = list(handle.events(after=before[-1].id))
    assert gist(after) == ["result", ANSWER]
    assert [event.id for event in before + after] == [event.id for event in handle.events()]


def test_a_cursor_outlives_an_event_that_a_repeated_turn_did_not_make_again(ledger):
    model = ScriptedModel([["Let me see.", call("track")]])
    child, handle = held_elsewhere(ledger, "runner_call", then=die, model=model)
    ledger.note("release")
    [seen] = handle.events()
    assert child.result() == KILLED
    chat("runner_call").run()
    assert gist(handle.events(after=seen.id)) == ["call", "result", ANSWER]


async def test_a_cursor_from_a_failed_attempt_goes_on_after_the_retry():
    seen = []
    with pytest.raises(KitaruExecutionError):
        async for event in chat(model=ScriptedModel([call("track"), ConnectionError("down")])).stream():
            seen.append(event)
    handle = await chat().run_async()
    assert gist(handle.events(after=seen[-1].id)) == [ANSWER]


async def test_every_cursor_into_concurrent_turns_gives_exactly_the_rest():
    @flow
    async def several():
        await asyncio.gather(*(runner(during_tool=lambda: asyncio.sleep(0.01)).run(request(n)) for n in "abc"))

    live = [event.id async for event in several.with_options(exec_id="x").stream() if not event.partial]
    handle = await several.with_options(exec_id="x").run_async()
    assert len(live) == 9
    for index, cursor in enumerate(live):
        assert [event.id async for event in handle.events(after=cursor)] == live[index + 1 :]


def test_an_unknown_cursor_is_refused():
    with pytest.raises(KitaruUsageError, match="no event 'unknown'"):
        list(chat().run().events(after="unknown"))

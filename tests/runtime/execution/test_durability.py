"""No kill can show a missing sync, since the kernel keeps what a process wrote. These tests watch the sync itself."""

import asyncio
import contextlib
import errno
import os
import sqlite3
import time

import pytest
from google.adk.agents import BaseAgent, LlmAgent, ParallelAgent
from google.adk.events import Event
from google.adk.runners import InMemoryRunner, Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruBackendError, checkpoint, flow
from kitaru_adk.store.sqlite import write_ahead_log
from kitaru_adk.testing import ScriptedModel, call


class Disk:
    """A slow disk. What it holds is what had been committed when the last sync that has ended began."""

    def __init__(self, store, monkeypatch):
        self.store, self.holds, self.delay = store, [], 0.02
        self._sync = write_ahead_log.sync_file
        monkeypatch.setattr(write_ahead_log, "sync_file", self.sync)

    def sync(self, descriptor):
        assert os.path.samestat(os.fstat(descriptor), os.stat(f"{self.store}-wal"))
        with contextlib.closing(sqlite3.connect(self.store)) as db:
            committed = db.execute("SELECT name, status FROM checkpoints WHERE kind != 'turn' ORDER BY id").fetchall()
        time.sleep(self.delay)
        self._sync(descriptor)
        self.holds = committed

    def finished(self):
        return sum(status == "completed" for _, status in self.holds)


@pytest.fixture
def disk(store, monkeypatch):
    return Disk(store, monkeypatch)


def test_a_result_is_on_disk_before_a_sync_body_gets_it(disk):
    step = checkpoint(lambda number: None, name="step")
    assert flow(lambda: [step(number) or disk.finished() for number in range(3)]).run().get() == [1, 2, 3]


async def test_each_call_of_a_turn_is_on_disk_before_the_next_starts(disk):
    seen = []

    def look():
        seen.append(disk.finished())

    model = ScriptedModel([call("look"), call("look"), "done"], on_call=lambda request: look())
    runner = KitaruADKRunner(InMemoryRunner(agent=LlmAgent(name="clerk", model=model, tools=[look])))

    @flow
    async def turn():
        await runner.run(ADKRunRequest(user_id="u", session_id="s", message="go"))
        look()

    await turn.run_async()
    assert seen == [0, 1, 2, 3, 4, 5]


async def test_an_event_that_comes_during_another_branchs_sync_reaches_the_session_only_once_it_is_on_disk(
    store, monkeypatch
):
    on_disk, is_on_disk = [""], []

    def sync(descriptor):
        with contextlib.closing(sqlite3.connect(store)) as db:
            committed = str(db.execute("SELECT data FROM entries").fetchall())
        time.sleep(0.1)
        on_disk.append(committed)

    class Sessions(SqliteSessionService):
        async def append_events(self, session, events):
            is_on_disk.extend(event.id in on_disk[-1] for event in events)
            return await super().append_events(session, events)

    class Speaker(BaseAgent):
        async def _run_async_impl(self, ctx):
            await asyncio.sleep(0.03 if self.name == "second" else 0)
            event = Event(author=self.name, invocation_id=ctx.invocation_id, branch=ctx.branch)
            if self.name == "second":  # the runner appends what is yielded one event at a time
                await ctx.session_service.append_event(ctx.session, event)
            else:
                yield event

    monkeypatch.setattr(write_ahead_log, "sync_file", sync)
    agent = ParallelAgent(name="both", sub_agents=[Speaker(name="first"), Speaker(name="second")])
    runner = KitaruADKRunner(Runner(app_name="a", agent=agent, session_service=Sessions("sessions.db")))

    @flow
    async def turn():
        await runner.run(ADKRunRequest(user_id="u", session_id="s", message="go"))

    await turn.run_async()
    assert is_on_disk == [True] * 3


@pytest.mark.parametrize(("on_interrupt", "held"), [("ask", [("charge", "running")]), ("retry", [])])
def test_only_an_asking_call_has_its_start_on_disk(disk, on_interrupt, held):
    charge = checkpoint(lambda: disk.holds, name="charge", on_interrupt=on_interrupt)
    assert flow(lambda: charge()).run().get() == held


async def test_executions_share_syncs_and_the_loop_runs_during_them(disk, monkeypatch):
    ticks, ticks_per_sync = 0, []

    def sync(descriptor):
        before = ticks
        disk.sync(descriptor)
        ticks_per_sync.append(ticks - before)

    monkeypatch.setattr(write_ahead_log, "sync_file", sync)

    @checkpoint
    async def step():
        pass

    @flow
    async def one_step():
        await step()

    running = asyncio.gather(*(one_step.run_async() for _ in range(40)))
    while not running.done():
        ticks += 1
        await asyncio.sleep(0)
    await running
    assert len(ticks_per_sync) < 40 and any(ticks_per_sync)


async def test_no_call_starts_after_a_sync_has_failed_although_the_next_would_succeed(monkeypatch, ledger):
    def fail_once(descriptor):
        if ledger.note("sync") == 1:
            raise OSError(errno.EIO, "Input/output error")

    @checkpoint
    async def step(name):
        ledger.note(name)

    @checkpoint
    async def both():
        await step("first")
        await asyncio.sleep(0.05)  # the sync that was started early fails meanwhile
        await step("second")

    @flow
    async def work():
        await both()

    monkeypatch.setattr(write_ahead_log, "sync_file", fail_once)
    with pytest.raises(KitaruBackendError, match="Input/output error"):
        await work.with_options(exec_id="x").run_async()
    assert ledger.counts["second"] == 0
    await work.with_options(exec_id="x").run_async()
    assert (ledger.counts["first"], ledger.counts["second"]) == (1, 1)
